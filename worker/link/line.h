// A rank's socket to the coordinator. ZeroMQ finds one that restarts at the same address; this
// finds one that has moved.
#pragma once

#include "common/run_dir.h"

#include <stdbool.h>

typedef struct line {
    char *run_path;
    run_dir_access access;
    void *context;
    void *socket; // NULL until a coordinator has been found
    int wake;     // an eventfd, which any thread may write to end line_wait
    double last_heard, next_look;
} line;

// `run_dir_path` may be NULL, for the default. The line is to be closed even on failure.
shoal_status line_open(line *self, const char *run_dir_path);
// What is unsent has `linger_ms` to leave.
void line_close(line *self, int linger_ms);

// Reads the run directory, and connects anew if it names another coordinator. UNAVAILABLE if it
// names none.
shoal_status line_look(line *self);

// Waits until `deadline` for a message or a wake, and looks again while the coordinator is silent.
// The caller keeps `last_heard`.
void line_wait(line *self, double deadline);
