// For test programs that run as the ranks of a job.
#pragma once

#include "worker/comm/world.h"

static inline void must(shoal_status status) {
    if (status != SHOAL_OK)
        world_abort();
}
