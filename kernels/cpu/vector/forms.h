// The inner loops of the CPU back end, compiled once for each instruction set.
//
// Within one instruction set, each result has one order of sums, whatever else the call computes.
#pragma once

#include "kernels/tensor.h"

// Without the optimiser to drop the other formats' branches, inlining only multiplies the code.
#ifdef __OPTIMIZE__
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#else
#define ALWAYS_INLINE static inline
#endif

enum {
    TILE_ROWS = 32,   // of weights, or of attention's keys
    BAND_ROWS = 16,   // the fewest that keep a product at full speed
    TILE_INPUTS = 48, // rows of activations
    MAX_LANES = 16,
    CACHE_LINE = 64,
};

// One value for each row of a tile.
typedef float tile_row[TILE_ROWS];

// Some columns of one input: a group of the quantiser, or less.
typedef float input_run[A8_GROUP];

// Up to TILE_INPUTS inputs of a product, laid out for the loop that multiplies them.
typedef struct panel {
    const struct panel_form *form;
    int count, width;
    void *data; // panel_bytes(count, width), on a cache line
} panel;

// Floats from one row to the next. Rows a power of two apart would share cache sets.
static inline size_t padded_width(int width) {
    return (size_t)ROUND_UP(width, MAX_LANES) + MAX_LANES;
}

// Enough for any form.
static inline size_t panel_bytes(size_t count, int width) {
    return count * padded_width(width) * sizeof(float);
}

// At most TILE_ROWS rows of a matrix, from a multiple of BAND_ROWS.
typedef struct weight_rows {
    const matrix *weight;
    int row, end;
} weight_rows;

// The first `count` from `row` on, or as many as there are.
static inline weight_rows rows_of(const matrix *weight, int row, int count) {
    return (weight_rows){weight, row, MIN(row + count, weight->rows)};
}

typedef struct panel_form {
    // Sets some columns of every input. They are one group of the quantiser, or the panel's last.
    void (*pack)(const panel *inputs, int first, int columns, input_run *values);

    // As vector_forms.multiply, with the panel's columns from `first` on. `next` is a hint, if it
    // has rows: this thread will read those rows next.
    void (*multiply)(weight_rows tile, const panel *inputs, int first, weight_rows next,
                     tile_row *sums);
} panel_form;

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

    // The best form for a matrix, given its inputs' type, whether they are rounded to A8, and how
    // many
    // share a panel. Only with AMX, BF16 inputs and a matrix with scales does the last matter.
    const panel_form *(*form_for)(const matrix *weight, element_type type, bool a8, int count);

    // Rounds to A8 and back.
    void (*quantise)(input_run values);

    // Decodes `count` weights, a multiple of MAX_LANES, that share a scale. The formats without
    // scales ignore it.
    void (*decode)(matrix_format format, const void *codes, float scale, int count, float *values);

    // gates <- factor * silu(min(gates, limit)) * clamp(ups, -limit, limit), for a band.
    void (*activate)(float *gates, const float *ups, float limit, float factor);

    // Adds the first `count` logits, times `scale`, to the softmax, and their share of `values`
    // ([count][width]) to `output`, which is left to be divided by the total. It spoils `logits`.
    // `width` is a multiple of MAX_LANES.
    void (*attend)(running_softmax *softmax, tile_row logits, float scale, int count,
                   const float *values, int width, float *output);

    // The sum of exp((logit - peak) / temperature).
    double (*weigh)(const float *logits, int count, float peak, float temperature);
} vector_forms;

extern const vector_forms portable_forms, avx2_forms, avx512_forms, vnni_forms, amx_forms;

// Whether the processor has AMX and Linux lets this process use it.
bool amx_start(void);
// NULL if the tiles cannot take it. Its inputs are values that BF16 holds.
const panel_form *amx_form_for(const matrix *weight);
