# `client` is the library's code, which the `shoal` command holds too.
shoal_folder(client USES proto)
target_include_directories(client PUBLIC include)
set(messages ${PROJECT_BINARY_DIR}/proto/generated/proto/shoal.pb-c)
shoal_export_headers(client ${messages}.h shoal/shoal.pb-c.h)

# The shared library compiles the messages again, to export them.
add_library(libshoal SHARED ${messages}.c)
set_source_files_properties(${messages}.c PROPERTIES GENERATED ON)
set_target_properties(libshoal PROPERTIES
  OUTPUT_NAME shoal VERSION ${PROJECT_VERSION} SOVERSION 0
  C_VISIBILITY_PRESET default LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(libshoal PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,client> PUBLIC PkgConfig::protobuf)
target_link_options(libshoal PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(libshoal INTERFACE include ${PROJECT_SOURCE_DIR}/common/public)
shoal_export_headers(libshoal ${messages}.h shoal/shoal.pb-c.h)

install(TARGETS libshoal COMPONENT client)
install(FILES include/shoal/client.h ${PROJECT_SOURCE_DIR}/common/public/shoal/status.h ${messages}.h
        DESTINATION include/shoal COMPONENT client)

add_executable(example-stream examples/stream.c)
target_link_libraries(example-stream PRIVATE libshoal)

add_subdirectory(cli)
