# Other people's libraries. deploy/dependencies lists the packages that hold them.

find_package(Threads REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)
find_package(CURL 7.85 REQUIRED) # its pkg-config file asks for those of all that it links
find_package(PkgConfig REQUIRED)
pkg_check_modules(ucx REQUIRED IMPORTED_TARGET ucx)
# Read from the cache, its -isystem flag moves, and a second `cmake` would rebuild all that uses it.
unset(zmq_FOUND CACHE)
pkg_check_modules(zmq REQUIRED IMPORTED_TARGET libzmq)
pkg_check_modules(protobuf REQUIRED IMPORTED_TARGET libprotobuf-c)
pkg_check_modules(event REQUIRED IMPORTED_TARGET libevent libevent_pthreads)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(sodium REQUIRED IMPORTED_TARGET libsodium)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc)
if(BUILD_TESTING)
  pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
  if(cmocka_VERSION VERSION_GREATER_EQUAL 2) # it deprecates macros for which version 1 has no substitute
    target_compile_options(PkgConfig::cmocka INTERFACE -Wno-deprecated-declarations)
  endif()
endif()
