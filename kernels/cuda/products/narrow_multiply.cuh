// One warp's chunk of a stage, times the input: the weights are on mma's 16-row side and the
// input's rows on its 8-column side. Scales are applied to the sums, not to each weight.
#pragma once

#include "cuda/products/narrow_input.cuh"

namespace narrow {

constexpr float E2M1_FROM_F16 = 0x1p14f;

// Left to itself, the compiler moves masks past the product, and ends with more instructions.
__device__ __forceinline__ uint32_t multiply_add(uint32_t value, uint32_t factor, uint32_t term) {
    asm("mad.lo.u32 %0, %0, %1, %2;" : "+r"(value) : "r"(factor), "r"(term));
    return value;
}

// Eight E2M1 codes as FP16 pairs in a unit's order, at their values over E2M1_FROM_F16. A code is
// shifted to bits 9 to 12, and the addition carries its sign from there to bit 15.
__device__ __forceinline__ void widen_e2m1(uint32_t word, uint32_t carry, uint32_t (&pairs)[4]) {
    constexpr uint32_t KEPT = 0x8e008e00u;
    uint32_t even = word & 0x0f0f0f0fu, odd = word - even;
    pairs[0] = multiply_add(even, 512, carry) & KEPT;
    pairs[1] = multiply_add(odd, 32, carry) & KEPT;
    pairs[2] = multiply_add(even, 2, carry) & KEPT;
    pairs[3] = ((odd >> 3) + carry) & KEPT;
}

// The `unit`-th eight weights of a 16-byte piece.
template <matrix_format Format>
__device__ __forceinline__ void widen(uint4 piece, int unit, uint32_t (&pairs)[4]) {
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
        if constexpr (Format == MATRIX_BF16) {
            pairs[i] = words[i];
            pairs[i + 1] = words[i + 1];
        } else {
            asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; "
                "cvt.rn.f16x2.e4m3x2 %1, high; }"
                : "=r"(pairs[i]), "=r"(pairs[i + 1])
                : "r"(words[2 * unit + i / 2]));
        }
    }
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

// The same value, which the compiler then keeps in a register. Otherwise it works addresses out
// again for every stage, from special registers that are slow to read.
__device__ __forceinline__ uint32_t kept(uint32_t value) {
    return __shfl_sync(ALL_LANES, value, threadIdx.x % WARP);
}

// In a register, so that a shift and this addition are one multiply-add. With a constant they would
// share a half-rate pipe with the masks, which sets the whole loop's speed.
__device__ __forceinline__ uint32_t e2m1_carry() {
    return kept(0x70007000u + own_thread() / THREADS);
}

template <typename T>
__device__ __forceinline__ T &shared_at(uint32_t address) {
    return *static_cast<T *>(__cvta_shared_to_generic(address));
}

// In multiply(), `stage` is an offset in bytes and `chunk` is the stage's first. sums[0..1] are of
// weight row lane / 4, and [2..3] of the row 8 further on.
template <matrix_format Format>
class chunk_reader {
  public:
    __device__ __forceinline__ chunk_reader(uint32_t memory, const settings &common,
                                            const job &work) {
        unsigned thread = own_thread();
        int lane = thread % WARP, warp = thread / WARP, row = lane / 4, quad = lane % 4;
        int part = work.folds ? warp & ((work.chunks >> work.folds) - 1) : warp;
        weights = kept(memory + warp * CHUNK_BYTES +
                       (E2M1 ? lane % TILE_ROWS * ROW_STRIDE + lane / TILE_ROWS * 16
                             : row * ROW_STRIDE + quad * 32));
        scales =
            kept(memory + STAGE_SCALES + (E2M1 ? row * SCALE_STRIDE + warp * CHUNK_SCALES : part));
        skews = kept(memory + STAGE_SCALES + SKEW_BYTE);
        int unit = part * UNITS + quad * (E2M1 ? 1 : UNITS / 4);
        input =
            kept(memory + common.input + row * staged_row_bytes(work.cols) + unit * sizeof(uint4));
        input_scales = kept(memory + common.input_scales +
                            sizeof(float) * (part * GROUPS * NARROW_ROWS + 2 * quad));
        has_input = work.columns >> row & 1;
    }

    __device__ __forceinline__ void multiply(int stage, int chunk, float (&sums)[4]) {
        if constexpr (E2M1)
            multiply_groups(stage, chunk, sums);
        else
            multiply_pieces(stage, chunk, sums);
    }

  private:
    static constexpr bool E2M1 = Format == MATRIX_MXFP4;
    static constexpr int UNITS = Format == MATRIX_BF16 ? 8 : Format == MATRIX_FP8 ? 16 : 32;
    static constexpr int GROUPS = UNITS * 8 / A8_GROUP;
    static constexpr int HIGH_SCALES = HALF_ROWS * SCALE_STRIDE;

    // Lanes of absent rows keep what they had: their loads would take most of shared memory's time.
    __device__ __forceinline__ uint4 load_input(int chunk, int unit, uint4 &x) const {
        if (has_input)
            x = shared_at<uint4>(input + (chunk * UNITS + unit) * sizeof(uint4));
        return x;
    }

    __device__ __forceinline__ uint32_t group_scales_at(int chunk, int group) const {
        return input_scales + (chunk * GROUPS + group) * NARROW_ROWS * sizeof(float);
    }

    // A quad shares each group of 32, so that one scale serves its sums.
    __device__ __forceinline__ void multiply_groups(int stage, int chunk, float (&sums)[4]) {
#pragma unroll
        for (int side = 0; side < GROUPS; side++) {
            const uint32_t codes[] = {shared_at<uint32_t>(scales + stage + 4 * side),
                                      shared_at<uint32_t>(scales + stage + 4 * side + HIGH_SCALES)};
            float scaled[4] = {};
            uint32_t words[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int group = 4 * side + i;
                if (i % 2 == 0)
                    load_fragments<false>(words, weights + stage + 16 * group);
                uint32_t low[4], high[4];
                widen_e2m1(words[i % 2 * 2], carry, low);
                widen_e2m1(words[i % 2 * 2 + 1], carry, high);
                float part[4] = {};
                multiply_unit<Format>(part, low, high, load_input(chunk, 4 * group, x[0]));
#pragma unroll
                for (int k = 0; k < 4; k++)
                    scaled[k] += part[k] * scale_in_word(codes[k / 2], i);
            }
            float2 factors = shared_at<float2>(group_scales_at(chunk, side));
#pragma unroll
            for (int k = 0; k < 4; k++)
                sums[k] += scaled[k] * (k % 2 ? factors.y : factors.x);
        }
    }

    __device__ __forceinline__ void multiply_pieces(int stage, int chunk, float (&sums)[4]) {
        float part[4] = {};
#pragma unroll
        for (int side = 0; side < 2; side++) {
            uint32_t at = weights + stage + side * sizeof(uint4);
            const uint4 pieces[] = {shared_at<uint4>(at),
                                    shared_at<uint4>(at + HALF_ROWS * ROW_STRIDE)};
#pragma unroll
            for (int i = 0; i < UNITS / 8; i++) {
                int unit = side * UNITS / 8 + i;
                uint32_t low[4], high[4];
                widen<Format>(pieces[0], i, low);
                widen<Format>(pieces[1], i, high);
                multiply_unit<Format>(Format == MATRIX_BF16 ? sums : part, low, high,
                                      load_input(chunk, unit, x[unit % 2]));
            }
        }
        if constexpr (Format == MATRIX_FP8) {
            float2 factors = shared_at<float2>(group_scales_at(chunk, 0));
#pragma unroll
            for (int half = 0; half < 2; half++) {
                int at = stage + half * HIGH_SCALES;
                float scale = scale_in_word(
                    shared_at<uint8_t>(scales + at + shared_at<uint8_t>(skews + at)), 0);
                sums[2 * half] += part[2 * half] * (scale * factors.x);
                sums[2 * half + 1] += part[2 * half + 1] * (scale * factors.y);
            }
        }
    }

    const uint32_t carry = e2m1_carry();
    uint32_t weights, scales, skews, input, input_scales; // this lane's, for chunk 0 of stage 0
    bool has_input;
    uint4 x[2] = {};
};

} // namespace narrow
