shoal_folder(worker_cache USES common kernels PkgConfig::sodium)
