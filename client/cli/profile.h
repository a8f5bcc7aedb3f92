// The parts of `shoal profile`.
#pragma once

#include "client/cli/figures.h"

#include <shoal/shoal.pb-c.h>

// Seconds. A span's `charged` time runs from the end of the device's previous span to its own,
// less any time in which the device had nothing at all: that is `idle_before`.
typedef struct span_time {
    double charged, idle_before;
    double overlapped; // of a copy or a fill: while a kernel ran
} span_time;

// One for each span; all zero for calls. The caller frees them.
span_time *profile_time_spans(const Shoal__RankProfile *rank);

static inline double span_seconds(const Shoal__ProfileSpan *span) {
    return 1e-9 * (double)(span->end_ns - span->start_ns);
}

static inline const char *step_phase(const Shoal__ProfileStep *step) {
    return step->rows > step->sequences ? "prefill" : "decode";
}

// The figures that docs/profiling.md lists.
json_t *profile_summary(const Shoal__ProfileReply *reply);

void profile_print(const json_t *summary, const settings *values);

// In the Trace Event Format.
void profile_write_trace(const Shoal__ProfileReply *reply, FILE *out);
