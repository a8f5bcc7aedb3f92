#include "peer_rig.h"

#include "common/clock.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

void must(shoal_status status) {
    if (status == SHOAL_OK)
        return;
    fprintf(stderr, "%s\n", status_message());
    _Exit(EXIT_FAILURE);
}

// Streams that share a queue, and a kernel that is loaded on first use, would wait for the others.
bool rig_has_gpu(void) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    return device_gpu_count() > 0;
}

static bool yield(double began, double seconds) {
    sched_yield();
    return clock_seconds() < began + seconds;
}

static void fill(device *dev, void *data, int count) {
    fill_pattern pattern = {.kind = FILL_F32, .key = 1, .deviation = 0.01f, .whole_cols = count};
    op_fill_random(dev, &(fill_random_args){pattern, {0, 1, 0, count}, data});
}

static void declare(rig_rank *self) {
    mix_streams_args *mix = &self->mix;
    *mix = (mix_streams_args){.count = RIG_ROWS,
                              .first = true,
                              .branch = {NULL, ELEMENT_F32, RIG_WIDTH},
                              .streams = {NULL, ELEMENT_BF16, STREAMS * RIG_WIDTH},
                              .weights.logit_count = MIX_LOGITS,
                              .norm_epsilon = 1e-6f,
                              .mix_epsilon = 1e-6f,
                              .sinkhorn_steps = 20,
                              .output = {NULL, ELEMENT_BF16, RIG_WIDTH}};
    self->delay = (linear_args){.count = 1,
                                .input.type = ELEMENT_F32,
                                .product_count = 1,
                                .products = {{.weight = {.format = MATRIX_F32, .rows = 4},
                                              .output = {NULL, ELEMENT_F32, 4}}}};
    device_arena *memory = &self->memory;
    arena_add(memory, &self->circle.windows[self->circle.own],
              sizeof(peer_board) + peer_tray_bytes(&self->circle));
    arena_add(memory, &self->landings, sizeof(float) * 2 * self->circle.count * RIG_FLOATS);
    arena_add(memory, &mix->branch.data, sizeof(float) * RIG_FLOATS);
    arena_add(memory, &mix->streams.data, sizeof(uint16_t) * STREAMS * RIG_FLOATS);
    arena_add(memory, &mix->output.data, sizeof(uint16_t) * RIG_FLOATS);
    arena_add(memory, &mix->logits, sizeof(float) * RIG_ROWS * MIX_LOGITS);
    arena_add(memory, &mix->weights.projection, sizeof(float) * MIX_LOGITS * STREAMS * RIG_WIDTH);
    arena_add(memory, &self->delay.products[0].output.data, 4 * sizeof(float));
}

static void open_rank(rig_rank *self, bool on_gpu) {
    must(on_gpu ? device_open_gpu(0, &self->dev) : device_open_cpu(1, &self->dev));
    device *dev = self->dev;
    declare(self);
    must(arena_commit(&self->memory, dev));
    must(device_allocate_host(dev, sizeof(int32_t), (void **)&self->circle.trouble));
    *self->circle.trouble = 0;
    device_set_bytes(dev, self->memory.base, 0, self->memory.bytes);
    device_set_bytes(dev, self->circle.windows[self->circle.own] + 1, 0xff,
                     peer_tray_bytes(&self->circle));
    // One array serves as every weight.
    mix_weights *weights = &self->mix.weights;
    fill(dev, weights->projection, MIX_LOGITS * STREAMS * RIG_WIDTH);
    weights->base = weights->scale = weights->gain = weights->projection;
    self->delay.input.data = self->delay.products[0].weight.data = weights->projection;

    dev->measuring = true;
    op_mix_streams(dev, &self->mix);
    rig_delay(self, LONGEST_DELAY);
    must(device_reserve_scratch(dev));
    must(device_finish(dev, 60));
}

void rig_open(peer_rig *rig, int count, bool on_gpu) {
    *rig = (peer_rig){.count = count};
    for (int rank = 0; rank < count; rank++) {
        rig->ranks[rank].circle = (peer_circle){.count = count,
                                                .own = rank,
                                                .tray_floats = RIG_FLOATS,
                                                .seconds = on_gpu ? 2 : 30,
                                                .pause = yield};
        open_rank(&rig->ranks[rank], on_gpu);
    }
    for (int rank = 0; rank < count; rank++)
        for (int peer = 0; peer < count; peer++)
            rig->ranks[rank].circle.windows[peer] = rig->ranks[peer].circle.windows[peer];
}

void rig_finish(const rig_rank *rank, const char *what) {
    const peer_circle *circle = &rank->circle;
    if (device_finish(rank->dev, 2 * circle->seconds) != SHOAL_OK)
        must(FAIL(SHOAL_INTERNAL, "rank %d of %d, in %s (late: rank %d): %s", circle->own,
                  circle->count, what, *circle->trouble - 1, status_message()));
}

void rig_close(peer_rig *rig) {
    for (rig_rank *rank = rig->ranks; rank < rig->ranks + rig->count; rank++) {
        device_release_host(rank->dev, rank->circle.trouble);
        arena_release(&rank->memory, rank->dev);
        device_close(rank->dev);
    }
}

mix_streams_args rig_mix(const rig_rank *rank, int rows, int width) {
    mix_streams_args mix = rank->mix;
    mix.count = rows;
    mix.branch.width = mix.output.width = width;
    mix.streams.width = STREAMS * width;
    return mix;
}

void rig_delay(const rig_rank *rank, int cols) {
    linear_args work = rank->delay;
    work.input.width = work.products[0].weight.cols = cols;
    op_linear(rank->dev, &work);
}
