// Collectives among the ranks of a team, on a device's memory and in its order of work.
// Every rank gets the same bits. Failures surface when the engine next waits for the device.
#pragma once

#include "kernels/device.h"

typedef struct comm comm;

// In place. On the CPU, terms are added in rank order.
void comm_all_reduce(comm *team, float *values, size_t count);

// `values` is [ranks][count], and this rank has filled its own row.
void comm_all_gather(comm *team, float *values, size_t count);
