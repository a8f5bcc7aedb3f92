shoal_folder(worker_profile USES worker_engine proto)
if(SHOAL_HAS_CUDA)
  # CUPTI is loaded at the first profile, and not linked: a worker starts without it.
  target_include_directories(worker_profile SYSTEM PRIVATE
    ${CUDAToolkit_INCLUDE_DIRS} $<TARGET_PROPERTY:CUDA::cupti,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_definitions(worker_profile PRIVATE CUPTI_LIBRARY="libcupti.so.${CUDAToolkit_VERSION_MAJOR}")
  target_link_options(worker_profile INTERFACE LINKER:-rpath,$<TARGET_FILE_DIR:CUDA::cupti>)
endif()
