shoal_folder(worker_link USES worker_profile proto worker_engine)
