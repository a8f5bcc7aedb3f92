# tests/harness/streams.py keeps libshoal's streams open through this.
add_executable(streamer streamer.c)
target_link_libraries(streamer PRIVATE libshoal pthread)
