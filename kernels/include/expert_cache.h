// A cache, in a device's memory, of routed experts whose home is pinned host memory. All layers
// share it, and the device runs it: only a miss that goes to the CPU lane involves the host.
// docs/tiers.md has the design.
#pragma once

#include "common/numbers.h"
#include "lane.h"

// An expert's key is its layer's first key plus its id. Its place is a slot, or one of these.
enum {
    PLACE_HOME = -1,      // only on the host
    PLACE_ANCHORED = -2,  // on the device for good, with no home
    PLACE_ELSEWHERE = -3, // on another rank
};

// Stamps order the slots for eviction, lowest first. Those of experts that are kept follow these.
enum {
    STAMP_EMPTY,
    STAMP_PASSING, // fetched for one use
    STAMP_FIRST,
};

// Of the distinct experts that each operation has needed.
typedef struct cache_counts {
    uint64_t hits;
    uint64_t fetched;  // over the link, while the step waited
    uint64_t computed; // by the lane
    uint64_t admitted; // of those, copied beside the step; the latest ticket
    uint64_t fetch_nanoseconds, lane_nanoseconds; // of waiting
    uint64_t lane_timeouts;                       // after one, results are wrong
} cache_counts;

typedef struct cache_move {
    int32_t home, slot;
} cache_move;

typedef struct cache_ledger {
    uint64_t clock; // the latest stamp
    cache_counts counts;
    uint64_t arrived; // the host's copies raise this to each ticket in turn
    uint64_t orders;  // that the lane has had
    // From the latest claim:
    int32_t lane_jobs, fetch_count;
    cache_move fetches[MAX_EXPERTS];
} cache_ledger;

// An expert is one record, at home and in a slot alike.
typedef struct record_layout {
    size_t bytes;              // a multiple of 16
    expert shapes;             // with no pointers
    size_t data[3], scales[3]; // offsets, for gate, up and down
} record_layout;

typedef struct expert_cache {
    record_layout record;
    char *homes, *slots; // records
    int slot_count;      // at least as many as a layer has homes
    // An operation keeps this many of its misses, those of its last rows. The others pass through
    // the coldest slots, so that neither a prompt nor a large batch flushes the cache.
    int most_kept;
    int32_t *places, *home_of; // by key
    int32_t *owners;           // by slot: a key, or -1
    uint64_t *stamps;          // by slot
    uint64_t *tickets;         // by slot: it is being filled until this has arrived
    cache_ledger *ledger;
} expert_cache;

// The lane, as the device sees it. All its pointers are to pinned host memory.
typedef struct cache_lane {
    lane_mailbox *mailbox; // NULL without a lane
    uint16_t *input;       // the mailbox's two
    const float *output;
    float link_cost; // what a fetch costs, over what a job does
    double timeout;  // seconds
    // What the lane computes is copied to a slot by the host, at its leisure. Nothing waits for
    // that: with `most_pending` copies under way, further experts stay at home.
    uint64_t *requests; // [REQUEST_RING], by ticket
    int most_pending;
} cache_lane;

enum {
    REQUEST_RING = 16,
    INDEX_BITS = 22, // of a slot's or a home's number
};

// Deals the picked experts that are not on the device between the lane, which starts at once, and
// the list of fetches. Slots are taken from the least recently used. After fetch_experts, the
// table's entries for the picks hold; those of the lane's experts are NULL.
typedef struct claim_experts_args {
    expert_cache cache;
    cache_lane lane; // for up to LANE_MAX_ROWS rows of BF16
    int first_key;
    experts_args work; // whose table this writes
} claim_experts_args;

// Copies what the latest claim has listed.
typedef struct fetch_experts_args {
    expert_cache cache;
} fetch_experts_args;

// Waits for the lane, if the latest claim gave it work, and adds its result to the output.
typedef struct await_lane_args {
    cache_ledger *ledger;
    cache_lane lane;
    int count;
    tensor output;
} await_lane_args;

// One word, so that the host sees all of it or none.
HOST_DEVICE uint64_t request_of(uint64_t ticket, cache_move move) {
    return (ticket << INDEX_BITS | (uint64_t)move.home) << INDEX_BITS | (uint64_t)move.slot;
}

// How many of these misses the lane takes, so that it and the link end together.
HOST_DEVICE int lane_share(float link_cost, int misses) {
    int jobs = MIN(misses, (int)LANE_MAX_JOBS);
    while (jobs > 0 && (float)(misses - jobs + 1) * link_cost < (float)jobs)
        jobs--;
    return jobs;
}

HOST_DEVICE matrix record_matrix(const record_layout *layout, matrix shape, int index,
                                 char *record) {
    shape.data = record + layout->data[index];
    if (format_has_scales(shape.format))
        shape.scales = (uint8_t *)record + layout->scales[index];
    return shape;
}

// The index-th record of `records`.
HOST_DEVICE expert record_expert(const record_layout *layout, char *records, int index) {
    char *record = records + (size_t)index * layout->bytes;
    expert found = {record_matrix(layout, layout->shapes.gate, 0, record),
                    record_matrix(layout, layout->shapes.up, 1, record),
                    record_matrix(layout, layout->shapes.down, 2, record)};
    return found;
}

HOST_DEVICE lane_job job_for(const claim_experts_args *args, int id, int home) {
    const experts_args *work = &args->work;
    lane_job job = {record_expert(&args->cache.record, args->cache.homes, home), 0, {0}};
    for (int row = 0; row < LANE_MAX_ROWS; row++)
        for (int k = 0; row < work->count && k < work->pick_count; k++)
            if (work->picks[row * work->pick_count + k] == id) {
                job.rows |= 1u << row;
                job.factors[row] += work->weights[row * work->pick_count + k];
            }
    return job;
}

HOST_DEVICE void describe_order(const claim_experts_args *args, int jobs) {
    lane_mailbox *mailbox = args->lane.mailbox;
    mailbox->job_count = jobs;
    mailbox->row_count = args->work.count;
    mailbox->quantise = args->work.quantise;
    mailbox->limit = args->work.limit;
}
