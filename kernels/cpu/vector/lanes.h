// A vector of LANES floats, for the instruction set that TARGET names.
//
// A set's source file defines those two and BLOCK_INPUTS, includes this, defines the functions
// declared at the end, and then includes the loops that are written against them.
#pragma once

#include "cpu/vector/forms.h"

#define INLINE ALWAYS_INLINE TARGET
#define UNROLLED _Pragma("GCC unroll 8")
#define IN_PAIRS _Pragma("GCC unroll 2")

// Products keep BLOCK_ROWS x BLOCK_INPUTS sums in registers.
enum {
    BLOCK_ROWS = 4
};

typedef float vector __attribute__((vector_size(4 * LANES)));
typedef uint32_t lane_bits __attribute__((vector_size(4 * LANES)));
typedef int32_t lane_mask __attribute__((vector_size(4 * LANES)));
typedef vector unaligned_vector __attribute__((aligned(4), may_alias));
typedef vector block_sums[BLOCK_ROWS];

INLINE vector load(const float *from) {
    return *(const unaligned_vector *)from;
}

INLINE void store(float *to, vector values) {
    *(unaligned_vector *)to = values;
}

INLINE vector splat(float value) {
    return value - (vector){0};
}

INLINE vector choose(lane_mask where, vector yes, vector no) {
    return (vector)((where & (lane_mask)yes) | (~where & (lane_mask)no));
}

INLINE vector multiply_add(vector a, vector b, vector sum);
// A scale, in whatever form load_weights wants it.
INLINE vector prepare_scale(matrix_format format, float scale);
// LANES weights, exactly as matrix_load gives them.
INLINE vector load_weights(matrix_format format, const uint8_t *codes, vector scale);
// The sum of each vector's lanes.
INLINE void store_totals(const block_sums sums, float *totals);
