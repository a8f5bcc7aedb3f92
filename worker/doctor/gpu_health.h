// Asks nvidia-smi, which comes with every driver, how a GPU is doing.
#pragma once

#include "worker/doctor/findings.h"

gpu_health gpu_health_read(const char *bus_id);

// The worst of the reasons that point to a fault or a setting, in words; NULL if there is none.
const char *gpu_health_throttling(const gpu_health *health);
