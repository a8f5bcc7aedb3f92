// A batch's picks, sorted by expert on the device.
//
// A pair is a row's pick: row * pick_count + k. Each pair whose expert is on this rank gets a slot,
// and an expert's slots are consecutive. Their order varies from run to run; no result depends on
// it.
#pragma once

#include "cuda/primitives.cuh"

// Consecutive slots of one expert: the rows of one tile.
struct party {
    int expert, first_slot, count;
};

struct visit_totals {
    int parties, slots;
    int claimed[2]; // zeros, for two products to count their tiles in
};

struct visit_plan {
    int *slot_of_pair; // -1 where it has none
    int *pair_of_slot; // or NULL, if it is not wanted
    party *parties;
    visit_totals *totals;
};

static inline int most_parties(const experts_args &args, int party_rows) {
    int pairs = args.count * args.pick_count;
    return MIN(pairs, pairs / party_rows + args.expert_count);
}

void plan_visits(device *dev, const experts_args &args, int party_rows, const visit_plan &plan);

// output += each row's slots of `results`, in the order of its picks; output is first taken as zero
// unless there is a shared expert.
void sum_visits(device *dev, const experts_args &args, const visit_plan &plan, tensor results);

// Comparisons, unlike fminf, let NaN through.
__device__ __forceinline__ float2 clamp_gate_and_up(float gate, float up, float limit) {
    return {gate > limit ? limit : gate, fabsf(up) > limit ? copysignf(limit, up) : up};
}
