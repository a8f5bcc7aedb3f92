shoal_folder(worker_host USES worker_comm PkgConfig::hwloc)
target_link_libraries(worker_host PRIVATE PkgConfig::xxhash)
