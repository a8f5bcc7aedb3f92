// One start or stop of the stopwatch, which both back ends compile.
#pragma once

#include "common/numbers.h"

#include <stdint.h>

typedef struct stamp_state {
    uint64_t began, total; // nanoseconds
} stamp_state;

typedef struct stamp_args {
    stamp_state *state;         // on the device
    volatile uint64_t *reading; // the total again, in pinned memory of the host
    const int32_t *counts;      // NULL for a start
} stamp_args;

HOST_DEVICE void stamp_apply(const stamp_args *args, uint64_t now) {
    if (!args->counts) {
        args->state->began = now;
    } else if (*args->counts) {
        args->state->total += now - args->state->began;
        *args->reading = args->state->total;
    }
}
