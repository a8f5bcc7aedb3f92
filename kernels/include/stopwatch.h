// Times a rank's own work: that between its collectives, which leaves out its waits for other
// ranks. It runs in the device's order of work, so a graph holds it. A GPU pays a kernel for each
// start and stop, and so times only the first few stretches of a step.
#pragma once

#include "device.h"

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Sets dev->watch. Until then, and after closing, the calls below do nothing.
shoal_status stopwatch_open(device *dev);
void stopwatch_close(device *dev);

// The step counts if *counts, in the device's memory, is not 0 when it runs.
void stopwatch_begin_step(device *dev, const int32_t *counts);
void stopwatch_end_step(device *dev);

// Around a collective. Outside a step they do nothing.
void stopwatch_pause(device *dev);
void stopwatch_resume(device *dev);

// Of all the steps that count, as far as the device has come. It does not wait.
double stopwatch_seconds(const device *dev);

#ifdef __cplusplus
}
#endif
