// What a GPU and its driver really did, from CUPTI. A process has one tracer.
#pragma once

#include "common/memory.h"

#include <stdbool.h>
#include <stdint.h>

typedef enum activity_kind {
    ACTIVITY_CALL, // of CUDA's runtime or driver
    ACTIVITY_KERNEL,
    ACTIVITY_COPY,
    ACTIVITY_FILL,
} activity_kind;

typedef struct activity {
    activity_kind kind;
    const char *name;  // lasts as long as the process
    bool is_nccl;      // a kernel that the back end did not launch itself
    double start, end; // as clock_seconds()
    double ordered;    // when the call that caused it began
    uint64_t bytes;
    uint32_t call; // that call's number
    uint64_t node; // its place in its graph
} activity;

typedef ARRAY(activity) activity_list;

// Loads CUPTI and attaches it. The GPU has no work.
shoal_status tracer_start(void);

// Detaches CUPTI, so that later steps pay nothing, and lists all but the polling of events in the
// order in which it was ordered. The GPU has finished. The caller frees the list even on failure.
shoal_status tracer_stop(activity_list *found);
