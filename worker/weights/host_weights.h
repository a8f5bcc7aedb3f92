// Weights that stay on the host, whatever the device. They are listed in a plan like any others.
#pragma once

#include "kernels/host_table.h"
#include "worker/weights/plan.h"

typedef struct table_spec {
    int rows, cols;
    int parts; // the tensors NAME.shard_0.weight and so on, unless there is one NAME.weight
    spread random;
    int most_rows; // in an order
} table_spec;

// A checkpoint's table is mapped, so the ranks of a host share one copy, which is read in at the
// start if it fits. Random values are each rank's own.
void weights_host_table(weight_plan *plan, host_table *target, table_spec spec, const char *name);

typedef struct integer_range {
    int64_t least, most;
    const int64_t *less; // if set, a vector that is listed earlier, and lowers each value's `most`
} integer_range;

// NAME, a vector of I64. Loading checks that each value is in the range. Random weights keep the
// values given.
void weights_integers(weight_plan *plan, int64_t *values, int count, integer_range range,
                      const char *name, ...) PRINTF_LIKE(5);

// For the loader.
shoal_status host_weights_load(weight_plan *plan);
void host_weights_release(weight_plan *plan);
