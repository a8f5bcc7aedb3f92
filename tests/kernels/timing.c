// Timing a case: many runs in one graph, rotating among copies of its buffers so that each run
// finds its weights in memory, not in a cache.
#include "trial.h"

#include "common/clock.h"
#include "common/median.h"

#include <stdlib.h>

#define ROTATED_BYTES 128e6 // well over the H100's 50 MB of L2
#define ROUND_SECONDS 4e-3  // of which a launch and its wait are 0.3%

enum {
    SMALL_BYTES = 1 << 20, // a case that moves less works on activations, which L2 does hold
    GRAPH_RUNS = 64,
    ROUNDS = 7,
};

typedef struct workload {
    device *dev;
    device_graph *graph; // or else, `runs` of the trials in turn
    trial *trials;
    int copies, runs;
} workload;

static void play(const workload *work) {
    if (work->graph)
        device_graph_launch(work->dev, work->graph);
    for (int run = 0; !work->graph && run < work->runs; run++)
        trial_play(&work->trials[run % work->copies]);
}

// device_finish sleeps between its looks, which would blur the time.
static shoal_status time_round(const workload *work, int plays, double *seconds) {
    double start = clock_seconds();
    for (int i = 0; i < plays; i++)
        play(work);
    device_mark(work->dev, 0);
    for (bool done = false; !done;) {
        TRY(device_poll(work->dev, 0, &done));
        if (!done && clock_seconds() > start + WAIT_SECONDS)
            return device_finish(work->dev, 0);
    }
    *seconds = (clock_seconds() - start) / plays / work->runs;
    return SHOAL_OK;
}

// The median time of one run, after a round to warm up and a round to size the others.
static shoal_status time_workload(const workload *work, double *seconds) {
    double rounds[ROUNDS] = {0}, estimate = 1;
    TRY(time_round(work, 1, &estimate));
    TRY(time_round(work, 1, &estimate));
    int plays = (int)fmin(ceil(ROUND_SECONDS / (estimate * work->runs)), 1000);
    for (int round = 0; round < ROUNDS; round++)
        TRY(time_round(work, plays, &rounds[round]));
    *seconds = upper_median(rounds, ROUNDS);
    return SHOAL_OK;
}

static shoal_status time_copies(const kernel_case *source, workload *work, double *seconds) {
    trial *first = &work->trials[0];
    TRY(trial_begin(first, source, work->dev));
    if (first->bytes >= SMALL_BYTES)
        while (work->copies * first->bytes < ROTATED_BYTES)
            TRY(trial_begin(&work->trials[work->copies++], source, work->dev));
    for (int i = 0; i < work->copies; i++)
        trial_reset(&work->trials[i]);
    work->runs = work->copies;
    TRY(time_round(work, 1, seconds));
    if (work->dev->kind == DEVICE_CUDA) {
        if (*seconds * work->runs < ROUND_SECONDS)
            work->runs = ROUND_UP(GRAPH_RUNS, work->copies);
        TRY(device_capture_begin(work->dev));
        play(work);
        TRY(device_capture_end(work->dev, &work->graph));
    }
    return time_workload(work, seconds);
}

static shoal_status time_source(const kernel_case *source, device *dev, double *seconds,
                                double *bytes, double *flops) {
    workload work = {dev, NULL, NEW(trial, (size_t)(ROTATED_BYTES / SMALL_BYTES) + 1), 1, 1};
    shoal_status status = time_copies(source, &work, seconds);
    *bytes = work.trials[0].bytes;
    *flops = work.trials[0].flops;
    device_graph_release(dev, work.graph);
    for (int i = 0; i < work.copies; i++)
        trial_end(&work.trials[i]);
    free(work.trials);
    return status;
}

shoal_status time_case(const kernel_case *source, device *dev, double bandwidth,
                       byte_array *report) {
    double seconds = 0, bytes, flops;
    TRY(time_source(source, dev, &seconds, &bytes, &flops));
    report_text(report, " %9.2f us  floor %7.2f us %8.2f MB %5.0f GB/s", 1e6 * seconds,
                1e6 * bytes / bandwidth, 1e-6 * bytes, 1e-9 * bytes / seconds);
    if (flops > 0)
        report_text(report, " %8.3f TFLOP/s", 1e-12 * flops / seconds);
    return SHOAL_OK;
}

shoal_status measure_bandwidth(device *dev, double *bandwidth) {
    size_t bytes = (size_t)1 << (dev->kind == DEVICE_CUDA ? 32 : 28);
    void *memory;
    TRY(device_allocate(dev, bytes, &memory));
    device_set_bytes(dev, memory, 0x5a, bytes);
    shoal_status status = device_measure_bandwidth(dev, memory, bytes, WAIT_SECONDS, bandwidth);
    device_release(dev, memory);
    return status;
}
