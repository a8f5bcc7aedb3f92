#include "worker/planner/cpu_rates.h"

#include "common/clock.h"
#include "kernels/operations.h"

enum {
    WIDTH = 2048,
    FEW_ROWS = 4,
    MANY_ROWS = 96,
    WEIGHT_BYTES = 512 << 20, // more than any cache holds
    MOST_WEIGHT_ROWS = WEIGHT_BYTES / 2 / WIDTH,
    ROWS_PER_THREAD = 1024, // of the weights, in a product of many rows
    ROUNDS = 5,
    SMALL_CALLS = 200,
    FILLER = 0x3c, // two of them are about 0.01 in BF16
};

typedef struct bench {
    device *dev;
    device_arena memory;
    char *weights;
    uint8_t *scales;
    tensor input, output;
} bench;

static linear_args product_of(const bench *self, matrix_format format, int weight_rows, int rows) {
    matrix weight = {self->weights, format_has_scales(format) ? self->scales : NULL, format,
                     weight_rows, WIDTH};
    tensor output = {self->output.data, ELEMENT_F32, weight_rows};
    return (linear_args){.count = rows,
                         .input = self->input,
                         .quantise = true,
                         .product_count = 1,
                         .products = {{weight, output}}};
}

// The best of a few rounds, since other work can only add to it.
static shoal_status time_product(const bench *self, linear_args args, int calls, double *seconds) {
    self->dev->measuring = true;
    op_linear(self->dev, &args);
    TRY(device_reserve_scratch(self->dev));
    *seconds = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        double began = clock_seconds();
        for (int call = 0; call < calls; call++)
            op_linear(self->dev, &args);
        *seconds = fmin(*seconds, (clock_seconds() - began) / calls);
    }
    return SHOAL_OK;
}

static shoal_status time_all(bench *self, int threads, hardware *host) {
    int tall = MIN(ROWS_PER_THREAD * threads, MOST_WEIGHT_ROWS), least = 16 * threads;
    size_t input_bytes = sizeof(uint16_t) * MANY_ROWS * WIDTH;
    size_t scale_bytes = (size_t)tall * WIDTH / MXFP4_GROUP;
    self->input = (tensor){.type = ELEMENT_BF16, .width = WIDTH};
    arena_add(&self->memory, &self->weights, WEIGHT_BYTES);
    arena_add(&self->memory, &self->scales, scale_bytes);
    arena_add(&self->memory, &self->input.data, input_bytes);
    arena_add(&self->memory, &self->output.data,
              sizeof(float) * MAX((size_t)MANY_ROWS * tall, (size_t)FEW_ROWS * MOST_WEIGHT_ROWS));
    TRY(arena_commit(&self->memory, self->dev));
    device_set_bytes(self->dev, self->memory.base, FILLER, self->memory.bytes);
    device_set_bytes(self->dev, self->scales, e8m0_encode(1), scale_bytes);

    double reading, staged, plain, scaled, flops = 2.0 * MANY_ROWS * tall * WIDTH;
    TRY(time_product(self, product_of(self, MATRIX_BF16, MOST_WEIGHT_ROWS, 1), 1, &reading));
    TRY(time_product(self, product_of(self, MATRIX_BF16, MOST_WEIGHT_ROWS, FEW_ROWS), 1, &staged));
    TRY(time_product(self, product_of(self, MATRIX_BF16, tall, MANY_ROWS), 1, &plain));
    TRY(time_product(self, product_of(self, MATRIX_MXFP4, tall, MANY_ROWS), 1, &scaled));
    host->flops = flops / plain;
    // The model adds arithmetic to reading, and a row does one operation for each byte of BF16.
    host->read_rate = WEIGHT_BYTES / fmax(reading - WEIGHT_BYTES / host->flops, reading / 2);
    host->staging_seconds =
        fmax(staged / WEIGHT_BYTES - 1 / host->read_rate - FEW_ROWS / host->flops, 0);
    host->scaled_flops = flops / scaled;
    linear_args small = product_of(self, MATRIX_BF16, MIN(least, tall), 1);
    TRY(time_product(self, small, SMALL_CALLS, &host->operation_seconds));
    // A product with next to no weights is all converting of its input.
    small = product_of(self, MATRIX_BF16, 1, MANY_ROWS);
    TRY(time_product(self, small, 1, &host->row_seconds));
    host->row_seconds /= MANY_ROWS;
    return SHOAL_OK;
}

shoal_status cpu_rates_measure(int threads, hardware *host) {
    bench self = {0};
    TRY(device_open_cpu(threads, &self.dev));
    shoal_status status = time_all(&self, threads, host);
    arena_release(&self.memory, self.dev);
    device_close(self.dev);
    return status;
}
