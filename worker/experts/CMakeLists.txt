shoal_folder(worker_experts USES kernels worker_comm)
