// The command lines of a cluster's programs.
#pragma once

#include "client/cli/child.h"

// Refuses arguments for mpirun that would clash with Shoal's own.
shoal_status launch_check(const settings *values);

shoal_status launch_coordinator(const settings *values, child *started);

// One mpirun, with all the ranks of a group.
shoal_status launch_group(const settings *values, int group, child *started);
