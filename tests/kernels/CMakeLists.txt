file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(kernel_cases ${sources})
target_link_libraries(kernel_cases PRIVATE kernels)
# It chooses the CPU's instruction set, which only the back end's own headers allow.
target_include_directories(kernel_cases PRIVATE ${PROJECT_SOURCE_DIR}/kernels)
# It can be copied to a GPU host that has only libc, the driver and cuBLASLt.
target_link_options(kernel_cases PRIVATE -Wl,--as-needed -static-libstdc++ -static-libgcc)
set_target_properties(kernel_cases PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_test(NAME kernel_cases COMMAND kernel_cases)
set_tests_properties(kernel_cases PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)

# The CPU's vector forms against its portable ones, on small cases that reach every form and format.
set(small_cases linear/formats linear/plain linear/groups experts/plain experts/packed_mixed/4 experts/guests
    experts/dense_a8 experts/fp8_a8/3 experts/bf16/23 /first /drafts)
if(SHOAL_SANITIZE)
  # These are the edges of a GPU's tiles, and would take a third of the time. 129 and 300 rows remain.
  foreach(rows 128 192 193 256 257)
    list(APPEND small_cases ^linear/formats/${rows} ^linear/formats_a8/${rows} ^linear/formats_norm/${rows})
  endforeach()
endif()
add_test(NAME widest_vector_forms COMMAND kernel_cases --cpu --quiet ${small_cases})
foreach(steps 1 2 3)
  list(APPEND narrower --narrower)
  add_test(NAME narrower_vector_forms_${steps} COMMAND kernel_cases --cpu ${narrower} --quiet ${small_cases})
  set_tests_properties(narrower_vector_forms_${steps} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
