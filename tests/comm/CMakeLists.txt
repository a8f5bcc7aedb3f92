add_executable(time_dispatch time_dispatch.c)
target_link_libraries(time_dispatch PRIVATE worker_comm MPI::MPI_C)
set_target_properties(time_dispatch PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
