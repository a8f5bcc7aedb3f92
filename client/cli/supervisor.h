// Starts a cluster's processes, watches them, and ends them.
#pragma once

#include "common/settings.h"

// Runs the cluster until a signal stops it (OK), or until it cannot go on. Either way, no process
// is left. `values` has an absolute model and run_dir. `announce` is called once all groups answer.
shoal_status supervise(const settings *values, void (*announce)(const settings *values));
