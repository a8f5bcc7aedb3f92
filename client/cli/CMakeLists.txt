shoal_folder(client_cli USES client)
add_executable(shoal main.c)
target_link_libraries(shoal PRIVATE client_cli)
