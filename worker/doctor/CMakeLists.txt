shoal_folder(worker_doctor USES worker_host)
