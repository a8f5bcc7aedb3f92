// What the findings of a job's ranks say should be changed.
#pragma once

#include "worker/doctor/findings.h"

typedef struct advice {
    string_array faults; // a cluster would fail, or compute wrongly
    string_array hints;  // it would be slower than it could be
} advice;

advice advice_from(const rank_findings *ranks, int count);
void advice_free(advice *given);
