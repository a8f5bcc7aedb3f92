// Which device a rank computes on, and how much of its memory is the rank's.
#pragma once

#include "common/settings.h"
#include "worker/comm/comm.h"

// *sharers is how many ranks of the job draw on that device's memory.
shoal_status placement_open_device(const settings *options, const world *job, device **dev,
                                   int *sharers);

// To be asked before any of the sharers has allocated its part.
size_t placement_memory(const settings *options, device *dev, int sharers);
