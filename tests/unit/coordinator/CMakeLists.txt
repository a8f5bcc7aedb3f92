shoal_unit_tests(USES coordinator_http)

# tests/harness/scripted.py plays teams and clients through this.
add_executable(wire-bridge bridge/main.c bridge/message_json.c)
target_link_libraries(wire-bridge PRIVATE proto)
