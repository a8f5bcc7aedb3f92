# Languages, warnings and output folders.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_FLAGS_RELEASE "-O2 -g1")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_definitions(SHOAL_VERSION="${PROJECT_VERSION}" $<$<COMPILE_LANGUAGE:C>:_GNU_SOURCE>)
set(if_strict $<BOOL:${SHOAL_WERROR}>)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;$<${if_strict}:-Werror>;-Wshadow;-Wvla;-Wmissing-prototypes>")
# RUNPATH, unlike RPATH, gives way to LD_LIBRARY_PATH, by which a site chooses its MPI, NCCL and CUDA.
add_link_options(LINKER:--enable-new-dtags)

if(SHOAL_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C>:-fsanitize=${SHOAL_SANITIZE};-fno-sanitize-recover=all;-fno-omit-frame-pointer>")
  add_link_options(-fsanitize=${SHOAL_SANITIZE})
endif()

set(SHOAL_HAS_CUDA OFF)
if(SHOAL_CUDA)
  find_package(CUDAToolkit 12.9 QUIET)
  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR} $ENV{NCCL_ROOT}/lib)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} $ENV{NCCL_ROOT}/include)
  if(CUDAToolkit_FOUND AND NCCL_LIBRARY AND NCCL_INCLUDE_DIR)
    set(SHOAL_HAS_CUDA ON)
  elseif(NOT SHOAL_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "SHOAL_CUDA is on, but the CUDA toolkit (12.9 or later) or NCCL is missing")
  endif()
endif()
message(STATUS "CUDA back end: ${SHOAL_HAS_CUDA}")

if(SHOAL_HAS_CUDA)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  # CMake 3.25 cannot name sm_90a, which wgmma needs.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(CMAKE_CUDA_STANDARD 17)
  enable_language(CUDA)
  set(CMAKE_CUDA_FLAGS_RELEASE "-O3")
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CUDA>:SHELL:-gencode=arch=compute_90a,code=sm_90a -lineinfo>"
    "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,${if_strict}>:SHELL:-Werror all-warnings -Xcompiler=-Wall,-Wextra,-Werror>")
  add_compile_definitions(SHOAL_HAS_CUDA)
endif()
