// Runs a short command of the site's, such as squeue, for what it prints.
#pragma once

#include "common/status.h"

// `argv` ends with NULL, and argv[0] is found on PATH. The caller frees *output, which is set only
// on success. A failure's message holds what the command wrote to standard error.
shoal_status capture_output(const char *const *argv, double seconds, char **output);
