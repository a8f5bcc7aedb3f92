shoal_folder(worker_link USES proto worker_engine)
