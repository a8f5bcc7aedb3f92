shoal_folder(worker_models USES kernels worker_cache worker_comm worker_experts worker_weights)
file(GLOB families CONFIGURE_DEPENDS */*.c)
target_sources(worker_models PRIVATE ${families})
