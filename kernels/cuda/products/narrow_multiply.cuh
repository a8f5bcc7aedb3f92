// One warp's chunk of a stage, times the input: the weights are on mma's 16-row side and the
// input's rows on its 8-column side. Scales are applied to the sums, not to each weight.
#pragma once

#include "cuda/products/narrow_input.cuh"

namespace narrow {

constexpr float E2M1_FROM_F16 = 0x1p14f;

// Eight E2M1 codes as FP16 pairs in a unit's order, at their values over E2M1_FROM_F16. A code is
// shifted to bits 9 to 12, and the addition carries its sign from there to bit 15.
__device__ __forceinline__ void widen_e2m1(uint32_t word, uint32_t (&pairs)[4]) {
    constexpr uint32_t CARRY = 0x70007000u, KEPT = 0x8e008e00u;
    uint32_t even = word & 0x0f0f0f0fu, odd = word - even;
    pairs[0] = (even * 512 + CARRY) & KEPT;
    pairs[1] = (odd * 32 + CARRY) & KEPT;
    pairs[2] = (even * 2 + CARRY) & KEPT;
    pairs[3] = ((odd >> 3) + CARRY) & KEPT;
}

// The `unit`-th eight weights of a 16-byte piece.
template <matrix_format Format>
__device__ __forceinline__ void widen(uint4 piece, int unit, uint32_t (&pairs)[4]) {
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] =
            Format == MATRIX_BF16 ? words[i] : e4m3_to_f16(words[2 * unit + i / 2] >> (i % 2 * 16));
}

template <matrix_format Format>
__device__ __forceinline__ void multiply_unit(float (&sums)[4], const uint32_t (&low)[4],
                                              const uint32_t (&high)[4], uint4 x) {
    constexpr auto mma = Format == MATRIX_BF16 ? mma_bf16 : mma_f16;
    mma(sums, {low[0], high[0], low[1], high[1]}, x.x, x.y);
    mma(sums, {low[2], high[2], low[3], high[3]}, x.z, x.w);
}

__device__ __forceinline__ float scale_in_word(uint32_t word, int byte) {
    return __uint_as_float((byte < 3 ? word << (23 - 8 * byte) : word >> 1) & 0x7f800000u);
}

// Where a lane's operands are, for chunk 0 of stage 0.
template <matrix_format Format>
struct chunk_reader {
    static constexpr int UNITS = Format == MATRIX_BF16 ? 8 : Format == MATRIX_FP8 ? 16 : 32;
    static constexpr int GROUPS = UNITS * 8 / A8_GROUP;
    const uint8_t *weights, *scales;
    const uint4 *input;
    const float2 *input_scales;
    const uint8_t *skews;

    __device__ __forceinline__ chunk_reader(const uint8_t *memory, const settings &common,
                                            const job &work) {
        int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP,
            part = work.folds ? warp & ((work.chunks >> work.folds) - 1) : warp, row = lane / 4,
            quad = lane % 4;
        bool e2m1 = Format == MATRIX_MXFP4;
        weights = memory + warp * CHUNK_BYTES +
                  (e2m1 ? lane % TILE_ROWS * ROW_STRIDE + lane / TILE_ROWS * 16
                        : row * ROW_STRIDE + quad * 32);
        skews = memory + STAGE_SCALES + SKEW_BYTE;
        scales = memory + STAGE_SCALES + (e2m1 ? row * SCALE_STRIDE + warp * CHUNK_SCALES : part);
        input =
            reinterpret_cast<const uint4 *>(
                memory + common.input + min(row, common.count - 1) * staged_row_bytes(work.cols)) +
            part * UNITS + quad * (e2m1 ? 1 : UNITS / 4);
        input_scales = reinterpret_cast<const float2 *>(memory + common.input_scales) +
                       part * GROUPS * NARROW_ROWS / 2 + quad % (NARROW_ROWS / 2);
    }

    // sums[0..1] are of weight row lane / 4, and [2..3] of the row 8 further on.
    __device__ __forceinline__ void multiply(int stage, int chunk, float (&sums)[4]) const {
        const uint4 *x = input + chunk * UNITS;
        const float2 *x_scales = input_scales + chunk * (GROUPS * NARROW_ROWS / 2);
        if constexpr (Format == MATRIX_MXFP4) {
            // A quad shares each group of 32, so that one scale serves its sums.
            uint2 codes[2];
#pragma unroll
            for (int half = 0; half < 2; half++)
                codes[half] = *reinterpret_cast<const uint2 *>(scales + stage +
                                                               half * HALF_ROWS * SCALE_STRIDE);
#pragma unroll
            for (int side = 0; side < GROUPS; side++) {
                float scaled[4] = {};
                uint32_t words[4];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    int group = 4 * side + i;
                    if (i % 2 == 0)
                        load_fragments<false>(words, shared_address(weights) + stage + 16 * group);
                    uint32_t low[4], high[4];
                    widen_e2m1(words[i % 2 * 2], low);
                    widen_e2m1(words[i % 2 * 2 + 1], high);
                    float part[4] = {};
                    multiply_unit<Format>(part, low, high, x[4 * group]);
#pragma unroll
                    for (int k = 0; k < 4; k++)
                        scaled[k] +=
                            part[k] * scale_in_word(side ? codes[k / 2].y : codes[k / 2].x, i);
                }
                float2 factors = x_scales[side * NARROW_ROWS / 2];
#pragma unroll
                for (int k = 0; k < 4; k++)
                    sums[k] += scaled[k] * (k % 2 ? factors.y : factors.x);
            }
        } else {
            uint4 pieces[2][2]; // [half][side]
            float factors[2] = {};
#pragma unroll
            for (int half = 0; half < 2; half++) {
#pragma unroll
                for (int side = 0; side < 2; side++)
                    pieces[half][side] = reinterpret_cast<const uint4 *>(
                        weights + stage + half * HALF_ROWS * ROW_STRIDE)[side];
                int at = stage + half * HALF_ROWS * SCALE_STRIDE;
                if constexpr (Format == MATRIX_FP8)
                    factors[half] = scale_in_word(scales[at + skews[at]], 0);
            }
            float parts[2][4] = {};
#pragma unroll
            for (int unit = 0; unit < UNITS / 8; unit++)
#pragma unroll
                for (int side = 0; side < 2; side++) {
                    uint32_t low[4], high[4];
                    widen<Format>(pieces[0][side], unit, low);
                    widen<Format>(pieces[1][side], unit, high);
                    multiply_unit<Format>(parts[side], low, high, x[side * UNITS / 8 + unit]);
                }
            float2 x_factors = Format == MATRIX_FP8 ? *x_scales : float2{};
#pragma unroll
            for (int k = 0; k < 4; k++) {
                float part = parts[0][k] + parts[1][k];
                sums[k] += Format == MATRIX_FP8
                               ? part * factors[k / 2] * (k % 2 ? x_factors.y : x_factors.x)
                               : part;
            }
        }
    }
};

} // namespace narrow
