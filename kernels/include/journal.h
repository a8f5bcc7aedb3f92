// A list of the work that a device was given, for the profiler. Set dev->journal to keep one.
// A graph keeps that of its capture, and each launch of it appends a copy.
#pragma once

#include "operations.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum work_kind {
#define WORK_KIND(name) WORK_##name,
    OPERATIONS(WORK_KIND)
#undef WORK_KIND
    // Not operations:
    WORK_COLLECTIVE,
    WORK_OTHER, // a kernel launched outside any of the above
} work_kind;

typedef struct journal_entry {
    work_kind kind;
    const char *name;  // a literal
    double start, end; // clock_seconds() around the call
    int launches;      // the back end's own kernels, which leaves out NCCL's
    union {
#define WORK_ARGUMENTS(name) name##_args name;
        OPERATIONS(WORK_ARGUMENTS)
#undef WORK_ARGUMENTS
        size_t collective_bytes;
    } args;
} journal_entry;

typedef struct journal {
    ARRAY(journal_entry) entries;
    int depth; // work inside other work belongs to the outer entry
} journal;

// These bracket a piece of work, in the journal if there is one and as an NVTX range.
void journal_begin(device *dev, work_kind kind, const char *name, const void *args, size_t bytes);
void journal_end(device *dev);

// `bytes` is this rank's contribution.
static inline void journal_begin_collective(device *dev, const char *name, size_t bytes) {
    journal_begin(dev, WORK_COLLECTIVE, name, &bytes, sizeof bytes);
}

void journal_count_launch(device *dev);
void journal_append(journal *to, const journal *from);

// An NVTX range, for Nsight. Without a tool attached it costs one test of a pointer.
void range_push(const device *dev, const char *name);
void range_pop(const device *dev);

#ifdef __cplusplus
}
#endif
