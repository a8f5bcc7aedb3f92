// Times this host's cores on the back end's own products.
#pragma once

#include "worker/planner/hardware.h"

// Sets read_rate, flops, scaled_flops, and the seconds of an operation, a row and staging.
shoal_status cpu_rates_measure(int threads, hardware *host);
