// What linear, route and experts share: inputs made ready as floats, and products with them.
#pragma once

#include "cpu/cpu.h"

// Floats from one prepared row to the next. Rows a power of two apart would share cache sets.
static inline size_t padded_width(int width) {
    return (size_t)ROUND_UP(width, MAX_LANES) + MAX_LANES;
}

static inline size_t padded_bytes(size_t count, int width) {
    return count * padded_width(width) * sizeof(float);
}

// Each is [count][padded_width(input.width)], in scratch that the caller has set aside.
typedef struct prepared_inputs {
    float *plain;
    float *quantised; // used only if the operation quantises
} prepared_inputs;

// Applies the norm and quantisation that `args` asks for; its products are not looked at.
void prepare_inputs(device *dev, const linear_args *args, const prepared_inputs *inputs);

static inline const float *inputs_for(const prepared_inputs *inputs, bool quantise,
                                      matrix_format format) {
    return quantise && format_has_scales(format) ? inputs->quantised : inputs->plain;
}

// The whole of `linear`, with the caller's scratch.
void run_products(device *dev, const linear_args *args, const prepared_inputs *inputs);
