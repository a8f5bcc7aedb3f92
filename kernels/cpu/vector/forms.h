// The inner loops of the CPU back end, compiled once for each instruction set.
//
// Within one instruction set, each result has one order of sums, whatever else the call computes.
#pragma once

#include "kernels/tensor.h"

enum {
    TILE_ROWS = 32,   // of weights, or of attention's keys
    TILE_INPUTS = 48, // rows of activations
    MAX_LANES = 16,
};

// One value for each row of a tile.
typedef float tile_row[TILE_ROWS];

// A softmax over the tiles seen so far.
typedef struct running_softmax {
    float peak;  // the largest logit
    float total; // of exp(logit - peak)
} running_softmax;

typedef struct vector_forms {
    const char *name;
    // The next narrower set, which this machine then has too; NULL in the portable one.
    const struct vector_forms *narrower;

    // sums[i][r] = inputs[i] . weight[first_row + r], for count <= TILE_INPUTS and the r below
    // TILE_ROWS that the matrix has. FP8's two NaN codes may be read as 480 and -480.
    void (*multiply)(const matrix *weight, int first_row, const float *const *inputs, int count,
                     tile_row *sums);

    // Decodes `count` weights, a multiple of MAX_LANES, that share a scale. The formats without
    // scales ignore it.
    void (*decode)(matrix_format format, const void *codes, float scale, int count, float *values);

    // gates <- factor * silu(min(gates, limit)) * clamp(ups, -limit, limit)
    void (*activate)(tile_row gates, const tile_row ups, float limit, float factor);

    // Adds the first `count` logits, times `scale`, to the softmax, and their share of `values`
    // ([count][width]) to `output`, which is left to be divided by the total. It spoils `logits`.
    // `width` is a multiple of MAX_LANES.
    void (*attend)(running_softmax *softmax, tile_row logits, float scale, int count,
                   const float *values, int width, float *output);
} vector_forms;

extern const vector_forms portable_forms, avx2_forms, avx512_forms;
