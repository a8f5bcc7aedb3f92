add_executable(text-driver driver.c)
target_link_libraries(text-driver PRIVATE coordinator_text)
set_target_properties(text-driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
