#include "kernels/stopwatch.h"

#include "backend.h"

#include <limits.h>
#include <stdlib.h>

enum {
    GPU_STRETCHES = 4 // reaches past the first layer's experts, in any layout
};

typedef struct stopwatch {
    stamp_state *state;
    uint64_t *reading;
    const int32_t *counts;
    int stretches_left; // of this step
    bool running;
} stopwatch;

shoal_status stopwatch_open(device *dev) {
    stopwatch *watch = dev->watch = NEW(stopwatch, 1);
    TRY(device_allocate(dev, sizeof *watch->state, (void **)&watch->state));
    TRY(device_allocate_host(dev, sizeof *watch->reading, (void **)&watch->reading));
    device_set_bytes(dev, watch->state, 0, sizeof *watch->state);
    *watch->reading = 0;
    return SHOAL_OK;
}

void stopwatch_close(device *dev) {
    if (!dev || !dev->watch)
        return;
    device_release(dev, dev->watch->state);
    device_release_host(dev, dev->watch->reading);
    free(dev->watch);
    dev->watch = NULL;
}

static void stamp(device *dev, bool starts) {
    stopwatch *watch = dev->watch;
    watch->running = starts;
    dev->backend->stamp(dev,
                        &(stamp_args){watch->state, watch->reading, starts ? NULL : watch->counts});
}

void stopwatch_begin_step(device *dev, const int32_t *counts) {
    if (!dev->watch || dev->measuring)
        return;
    dev->watch->counts = counts;
    dev->watch->stretches_left = dev->kind == DEVICE_CUDA ? GPU_STRETCHES : INT_MAX;
    stopwatch_resume(dev);
}

void stopwatch_end_step(device *dev) {
    stopwatch_pause(dev);
    if (dev->watch)
        dev->watch->stretches_left = 0;
}

void stopwatch_pause(device *dev) {
    if (dev->watch && dev->watch->running)
        stamp(dev, false);
}

void stopwatch_resume(device *dev) {
    if (dev->watch && dev->watch->stretches_left > 0) {
        dev->watch->stretches_left--;
        stamp(dev, true);
    }
}

double stopwatch_seconds(const device *dev) {
    return dev->watch ? 1e-9 * (double)*(volatile const uint64_t *)dev->watch->reading : 0;
}
