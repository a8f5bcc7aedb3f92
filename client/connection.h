// One connection to a coordinator. It is never mended: when it breaks, what it had queued goes with
// it, so a call that has failed cannot start later.
#pragma once

#include "common/run_dir.h"

// All zero is closed.
typedef struct connection {
    void *socket;
    void *monitor; // readable when the connection has broken
    run_dir_access access;
    unsigned serial; // makes each monitor's address new
} connection;

// Reads the run directory (NULL for the default), and starts to connect.
shoal_status connection_open(connection *link, void *zmq_context, const char *run_path);

// Fails, with the cause, if the connection has broken. Never blocks.
shoal_status connection_check(connection *link);

// What is unsent has `linger_ms` to leave.
void connection_close(connection *link, int linger_ms);
