// AVX2 with FMA and F16C: 16 registers of 8 lanes.
#include "cpu/vector/forms.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define BLOCK_INPUTS 3
#include "cpu/vector/lanes.h"
#include "cpu/vector/x86.h"

INLINE vector multiply_add(vector a, vector b, vector sum) {
    return _mm256_fmadd_ps(a, b, sum);
}

// For MXFP4, a table of the eight scaled magnitudes. Each has its index XORed into bits 28 to 30,
// so that one XOR with the whole code both clears those and sets the sign.
INLINE vector prepare_scale(matrix_format format, float scale) {
    if (format != MATRIX_MXFP4)
        return splat(scale * E4M3_OVER_HALF);
    vector magnitudes = (vector){0, 0.5f, 1, 1.5f, 2, 3, 4, 6} * scale;
    return (vector)((lane_bits)magnitudes ^ ((lane_bits){0, 1, 2, 3, 4, 5, 6, 7} << 28));
}

INLINE vector load_weights(matrix_format format, const uint8_t *codes, vector scale) {
    if (format == MATRIX_F32)
        return load((const float *)codes);
    if (format == MATRIX_BF16)
        return (vector)((lane_bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)codes))
                        << 16);
    if (format == MATRIX_FP8) {
        __m128i wide = _mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)codes));
        return _mm256_cvtph_ps(_mm_slli_epi16(wide, 7) & _mm_set1_epi16(HALF_MASK)) * scale;
    }
    uint32_t nibbles;
    memcpy(&nibbles, codes, sizeof nibbles);
    lane_bits code = nibbles >> (lane_bits){0, 4, 8, 12, 16, 20, 24, 28};
    return (vector)((lane_bits)_mm256_permutevar8x32_ps(scale, (__m256i)code) ^ (code << 28));
}

INLINE void store_totals(const block_sums sums, float *totals) {
    _mm_storeu_ps(totals, four_totals(sums[0], sums[1], sums[2], sums[3]));
}

#define NARROWER portable_forms
#include "cpu/vector/multiply.h"
#include "cpu/vector/nonlinear.h"

const vector_forms avx2_forms = {"AVX2", &NARROWER, multiply, decode, activate, attend};
#endif
