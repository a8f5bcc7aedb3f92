#include "worker/experts/shard.h"

#include <stdlib.h>

void expert_shard_declare(expert_shard *shard, int expert_count, int rank, int ranks,
                          device_arena *buffers) {
    shard->expert_count = expert_count;
    shard->first = expert_count * rank / ranks;
    shard->count = expert_count * (rank + 1) / ranks - shard->first;
    shard->experts = NEW(expert, expert_count);
    arena_add(buffers, &shard->table, expert_count * sizeof(expert));
}

void expert_shard_bind(expert_shard *shard, device *dev) {
    device_copy(dev, shard->table, shard->experts, shard->expert_count * sizeof(expert));
}

void expert_shard_release(expert_shard *shard) {
    free(shard->experts);
}

void experts_begin(const expert_shard *shard, device *dev, experts_args args) {
    if (shard->count) {
        const matrix *gate = &shard->experts[shard->first].gate;
        args.table = shard->table;
        args.expert_count = shard->expert_count;
        args.routed_format = gate->format;
        args.routed_hidden = gate->rows;
    } else {
        args.pick_count = 0;
    }
    op_experts(dev, &args);
}

void experts_finish(comm *team, tensor output, int rows) {
    comm_all_reduce(team, output.data, (size_t)rows * output.width);
}
