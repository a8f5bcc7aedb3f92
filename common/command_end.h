// How each command of `shoal` ends, whichever program runs it.
#pragma once

#include "common/status.h"

enum {
    EXIT_USAGE = 2 // for flags that cannot be read
};

// Writes this thread's message as "shoal NAME: error: ...". Gives `exit_status`.
int command_report(const char *name, int exit_status);

// Reports a failure, or output that could not be written. Gives the exit status.
int command_end(const char *name, shoal_status status);
