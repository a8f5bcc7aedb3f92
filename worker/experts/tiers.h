// Routed experts that do not all fit on a rank's device. Some are anchored there. The others have
// a home in pinned host memory, and share a cache of slots. In order: tiers_census, tiers_open,
// load the weights and bind the model, tiers_prepare, then steps.
#pragma once

#include "worker/experts/shard.h"
#include "worker/experts/usage.h"
#include "worker/weights/loader.h"

typedef struct expert_tiers expert_tiers;

// The experts that can leave the device: those of this rank that fit a slot.
typedef struct expert_census {
    size_t record_bytes; // of a slot
    int experts;
    int layer_experts;  // the most in one layer
    size_t slack_bytes; // by which they are smaller than as many slots
} expert_census;

expert_census tiers_census(shard_list shards);

// Prefill holds two layers at once.
static inline int tiers_least_slots(expert_census census) {
    return 2 * census.layer_experts;
}

typedef struct tier_options {
    int homes;
    int layers;                // the model's own, which a step runs in order
    const expert_usage *usage; // or NULL; the most used are anchored, and the next fill the cache
    double timeout;            // of every wait, in seconds
} tier_options;

// Pins the homes, and has `weights` load them there. *opened is to be closed even on failure.
shoal_status tiers_open(device *dev, shard_list shards, weight_plan *weights, tier_options options,
                        expert_tiers **opened);
// `slots` is from tiers_least_slots to the number of homes.
shoal_status tiers_prepare(expert_tiers *self, int slots);

typedef struct lane_facts {
    const char *name;
    double link_rate, cpu_rate; // bytes a second, with both running
} lane_facts;

// What a fetch costs a step, over what a job of the lane does.
double tiers_link_cost(const lane_facts *facts);

// Starts the CPU lane, and measures it. With `forced`, it takes half the misses even if it is slow.
shoal_status tiers_add_lane(expert_tiers *self, int threads, bool forced, lane_facts *facts);

// After the device has finished. This and those below take NULL.
void tiers_close(expert_tiers *self);

// Around each step's launch. Only with `may_stream`, which a graph rules out, does the host copy
// experts for large operations; it then first waits for the device.
void tiers_begin_step(expert_tiers *self, bool may_stream);
shoal_status tiers_end_step(expert_tiers *self);
// Queues the copies that the device has asked for. Call it often, and between seeing that a step
// has finished and trusting its results.
shoal_status tiers_poll(expert_tiers *self);

// op_experts, with the experts that are not on the device too.
void tiers_run(tier_layer *layer, device *dev, const experts_args *args);

// How long the link takes over all the experts that the device lacks: the least time of a chunk.
double tiers_pass_seconds(const expert_tiers *self);

// Of the rank's experts that can leave the device, the share that it has room for.
double tiers_resident_share(const expert_tiers *self);

typedef struct tier_counts {
    cache_counts cache; // as of the last step that has finished
    uint64_t streamed;
    size_t record_bytes;
} tier_counts;

tier_counts tiers_counts(const expert_tiers *self);
// Queues a copy of the cache's counts. Not for NULL.
void tiers_copy_counts(const expert_tiers *self, cache_counts *pinned);
