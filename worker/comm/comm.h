// Collectives among the ranks of a team, on a device's memory and in its order of work.
// Every rank gets the same bits. Failures surface when the engine next waits for the device.
#pragma once

#include "kernels/device.h"
#include "worker/comm/world.h"

// To the two collectives, NULL is a team of one.
typedef struct comm comm;

// In place. On the CPU, terms are added in rank order.
void comm_all_reduce(comm *team, float *values, size_t count);

// `values` is [ranks][count], and this rank has filled its own row.
void comm_all_gather(comm *team, float *values, size_t count);

// The rest is for the engine.

// Teams are runs of `ranks` ranks of the job. `timeout` bounds every wait, in seconds. On a GPU
// this connects NCCL and tries it, so that what it allocates is gone from the free memory.
// *team is set, and is to be closed, even on failure.
shoal_status comm_open(const world *job, int ranks, device *dev, double timeout, comm **team);
// After the device has finished, and its graphs have been released. Takes NULL.
void comm_close(comm *team);

// The first failure of a collective, NCCL's late ones included.
shoal_status comm_check(comm *team);

// Host bytes from the team's first rank to the others.
shoal_status comm_announce(comm *team, const void *message, size_t bytes);
shoal_status comm_listen(comm *team, void *message, size_t capacity);

// Appends the other ranks' bytes, in their order, to those of the team's first rank.
shoal_status comm_collect(comm *team, byte_array *bytes);

// Lets ranks that share a GPU use NCCL, which then takes them for separate hosts. It changes the
// environment, so call it before comm_open and before starting threads.
void comm_allow_shared_gpu(const world *job);
