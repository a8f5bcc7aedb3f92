// The routed experts of one layer: which are on this rank, and how rows reach them and come back.
#pragma once

#include "worker/experts/dispatch.h"
#include "worker/experts/usage.h"

// Where experts are placed by their load, what this and the operations call an expert's id is a
// slot, and one of the model's experts may be in several.
typedef struct expert_shard {
    int expert_count;
    int first, count;               // this rank's experts
    int first_hidden, hidden_count; // its share of each one's hidden width
    expert *experts;                // by id, on the host; the model fills in those of this rank
    expert *table;                  // the same, on the device
    int layer;                      // a drafter's follow the model's own
    size_t offset, record_bytes;    // in the plan of weights: of its first expert, and of each
    tier_layer *tier;               // NULL while all its experts are on the device
    int id_count;                   // the model's own experts
    // NULL unless they are placed by their load:
    int32_t *ids;        // by slot, on the host
    int32_t *slot_lists; // on the device: pick_slots' `starts`, and then its `slots`
} expert_shard;

// All zero deals whole experts in the order of their ids.
typedef struct balance_wish {
    const expert_usage *usage;
    int copies; // for each rank
} balance_wish;

typedef ARRAY(expert_shard *) shard_list;

typedef enum expert_split {
    // Each rank has some experts, or none. With few rows, some rank gets more than its share.
    SPLIT_BY_EXPERT,
    // Each rank has an equal part of every expert, so every row is the same work for all.
    SPLIT_BY_HIDDEN,
} expert_split;

void expert_shard_declare(expert_shard *shard, int expert_count, int hidden, expert_split split,
                          int rank, int ranks, device_arena *buffers);
// The same, with whole experts placed by the load of this layer.
void expert_shard_declare_balanced(expert_shard *shard, int expert_count, int hidden,
                                   balance_wish wish, int layer, int rank, int ranks,
                                   device_arena *buffers);

static inline int expert_shard_id(const expert_shard *shard, int slot) {
    return shard->ids ? shard->ids[slot] : slot;
}

// The slot's share of its expert's picks.
uint32_t expert_shard_uses(const expert_shard *shard, const expert_usage *usage, int slot);

// The busiest rank's picks over the mean one's.
typedef struct unevenness {
    double placed, in_order;
} unevenness;

// Of a balanced shard.
unevenness expert_shard_unevenness(const expert_shard *shard, const expert_usage *usage, int ranks);

// Call once the weights are placed.
void expert_shard_bind(expert_shard *shard, device *dev);
void expert_shard_release(expert_shard *shard);

// Does the work that `args` describes, less its table; the team's outputs add up to the result.
// It may write over the picks. A dense layer's shard is all zero. `dispatch` is NULL if the team
// holds all the experts.
void experts_begin(const expert_shard *shard, device *dev, dispatcher *dispatch, experts_args args);
// The output is complete only after this.
void experts_finish(const expert_shard *shard, dispatcher *dispatch);
