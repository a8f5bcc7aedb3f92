shoal_folder(worker_weights USES kernels PkgConfig::xxhash)
