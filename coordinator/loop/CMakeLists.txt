shoal_folder(coordinator_loop USES proto PkgConfig::event)
