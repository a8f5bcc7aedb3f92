// The routed experts of one layer: which are on this rank, and how rows reach them and come back.
#pragma once

#include "kernels/operations.h"
#include "worker/comm/comm.h"

typedef struct expert_shard {
    int expert_count;
    int first, count; // this rank's experts
    expert *experts;  // by id, on the host; the model fills in those of this rank
    expert *table;    // the same, on the device
} expert_shard;

// Deals whole experts out to the ranks. A rank may get none.
void expert_shard_declare(expert_shard *shard, int expert_count, int rank, int ranks,
                          device_arena *buffers);
// Call once the weights are placed.
void expert_shard_bind(expert_shard *shard, device *dev);
void expert_shard_release(expert_shard *shard);

// Starts the work that `args` describes, less its table. A dense layer's shard is all zero.
void experts_begin(const expert_shard *shard, device *dev, experts_args args);
// Completes `output` with what the other ranks computed.
void experts_finish(comm *team, tensor output, int rows);
