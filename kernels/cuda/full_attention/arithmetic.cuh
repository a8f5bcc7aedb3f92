// The two products of a tile, and the weights between them, in BF16 and in 8 bits.
//
// Thread (g, t) = (lane / 4, lane % 4) of a warp has parts of the warp's queries g and g + 8.
// Element [4 j + 2 i + e] of its arrays is of query 8 i + g, and of key or channel 8 j + 2 t + e.
#pragma once

#include "cuda/attention/panel.cuh"
#include "cuda/products/wide_instructions.cuh"
#include "operands.cuh"

namespace full {

constexpr int SCORES = TILE / 2; // of a thread

struct softmax {
    float peaks[2] = {NO_LOGIT, NO_LOGIT}, totals[2] = {}; // totals are the thread's own
    float kept[2] = {};                                    // the share of the sums so far

    // Given the thread's largest logit of query i, gives what to add to a logit before exp2.
    __device__ __forceinline__ float raise(int i, float highest, float headroom) {
        float peak = fmaxf(peaks[i], warp_max<4>(highest));
        kept[i] = fast_exp2(peaks[i] - peak);
        peaks[i] = peak;
        return headroom - peak;
    }
};

// The place of the k-th score of query i.
__device__ constexpr int score_at(int i, int k) {
    return k / 2 * 4 + 2 * i + k % 2;
}

__device__ __forceinline__ bool is_key_among(int count, int place) {
    return place / 4 * 8 + place % 2 < count - 2 * (int)(threadIdx.x % 4);
}

template <int Dim>
struct in_bf16 {
    static constexpr int DIM = Dim, TILE_BYTES = Dim / 64 * BLOCK_BYTES, SLOTS = 512 / Dim;
    static constexpr bool SCALED = false;
    softmax state;
    float scores[SCORES] = {}, sums[Dim / 2] = {};
    uint4 weights[TILE / 16];

    __device__ __forceinline__ void start_scores(uint64_t queries, uint64_t keys) {
        pin(scores);
        begin_multiplying();
#pragma unroll
        for (int i = 0; i < Dim / 16; i++)
            asm volatile("{ .reg .pred p; setp.ne.u32 p, %66, 0; "
                         "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" OPERANDS_64
                         "}, %64, %65, p, 1, 1, 0, 0; }"
                         : SUMS_64(scores)
                         : "l"(advance(queries, i / 4 * 2, i % 4)),
                           "l"(advance(keys, i / 4 * 2, i % 4)), "r"(i));
        commit_products();
    }

    template <bool Ragged>
    __device__ __forceinline__ void weigh(int keys) {
        float factor = logit_factor(Dim);
        pin(scores);
#pragma unroll
        for (int k = 0; Ragged && k < SCORES; k++)
            scores[k] = is_key_among(keys, k) ? scores[k] : -INFINITY;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float highest[] = {-INFINITY, -INFINITY}, added[2] = {};
#pragma unroll
            for (int k = 0; k < SCORES / 2; k++)
                highest[k % 2] = fmaxf(highest[k % 2], scores[score_at(i, k)]);
            float shift = state.raise(i, factor * fmaxf(highest[0], highest[1]), 0);
#pragma unroll
            for (int k = 0; k < SCORES / 2; k++) {
                float &score = scores[score_at(i, k)];
                added[k % 2] += score = fast_exp2(fmaf(score, factor, shift));
            }
            state.totals[i] = state.totals[i] * state.kept[i] + (added[0] + added[1]);
        }
        pin(scores);
    }

    __device__ __forceinline__ void take_weights() {
#pragma unroll
        for (int k = 0; k < Dim / 2; k++)
            sums[k] *= state.kept[k / 2 % 2];
        pin(sums);
#pragma unroll
        for (int i = 0; i < TILE / 16; i++) {
            auto pair = [&](int j) { return pack_bf16(scores[8 * i + j], scores[8 * i + j + 1]); };
            weights[i] = {pair(0), pair(2), pair(4), pair(6)};
            pin(weights[i]);
        }
    }

    __device__ __forceinline__ void start_sums(uint32_t values) {
        uint64_t rows = describe_swizzled(values, BLOCK_BYTES);
        begin_multiplying();
#pragma unroll
        for (int i = 0; i < TILE / 16; i++)
            multiply_fragments<OVER_ROWS>(sums, weights[i], advance_rows(rows, i), true);
        commit_products();
    }
};

#define FOUR_WHOLE(s, i) "+r"(s[i]), "+r"(s[i + 1]), "+r"(s[i + 2]), "+r"(s[i + 3])
#define SIXTEEN_WHOLE(s, i)                                                                        \
    FOUR_WHOLE(s, i), FOUR_WHOLE(s, i + 4), FOUR_WHOLE(s, i + 8), FOUR_WHOLE(s, i + 12)

// A tile's keys go in two halves, so that one's products run while the other is weighed.
//
// The tensor cores keep 13 bits of an FP8 sum, so each tile's starts from zero and is then added to
// a float.
struct in_8_bits {
    static constexpr int DIM = QUANTISED_HEAD, TILE_BYTES = BLOCK_BYTES, SLOTS = 8;
    static constexpr int STEPS = TILE / 32; // of the second product
    static constexpr bool SCALED = true;
    softmax state;
    float query_scales[2];
    float factors[2], shifts[2]; // from a score to the logarithm of its weight
    float kept_for_part[2];      // state.kept, as it was for the weights that made `part`
    int scores[SCORES] = {};
    float part[DIM / 2] = {}, sums[DIM / 2] = {};
    uint4 weights[STEPS];

    __device__ __forceinline__ void pin_scores(int first, int end) {
#pragma unroll
        for (int k = first; k < end; k++)
            asm volatile("" : "+r"(scores[k])::"memory");
    }

    __device__ __forceinline__ void start_scores(int half, uint64_t queries, uint64_t keys) {
        int *own = scores + half * SCORES / 2;
        pin_scores(half * SCORES / 2, (half + 1) * SCORES / 2);
        begin_multiplying();
#pragma unroll
        for (int i = 0; i < DIM / 32; i++)
            asm volatile("{ .reg .pred p; setp.ne.u32 p, %34, 0; "
                         "wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 {" OPERANDS_32
                         "}, %32, %33, p; }"
                         : SIXTEEN_WHOLE(own, 0), SIXTEEN_WHOLE(own, 16)
                         : "l"(advance(queries, 0, i)), "l"(advance(keys, half, i)), "r"(i));
        commit_products();
    }

    template <bool Ragged>
    __device__ __forceinline__ float logit(int score, int i, float shift) const {
        return Ragged && score == INT_MIN ? -INFINITY : fmaf((float)score, factors[i], shift);
    }

    template <bool Ragged>
    __device__ __forceinline__ void find_peaks(int keys, float key_scale) {
        constexpr float LOG2_448 = 8.807354922f;
        pin_scores(0, SCORES);
        hold_kept();
#pragma unroll
        for (int k = 0; Ragged && k < SCORES; k++)
            scores[k] = is_key_among(keys, k) ? scores[k] : INT_MIN;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            factors[i] = query_scales[i] * key_scale;
            int highest[] = {scores[score_at(i, 0)], scores[score_at(i, 1)]};
#pragma unroll
            for (int k = 2; k < SCORES / 2; k += 2)
                highest[k / 2 % 2] = __vimax3_s32(highest[k / 2 % 2], scores[score_at(i, k)],
                                                  scores[score_at(i, k + 1)]);
            shifts[i] = state.raise(i, logit<Ragged>(max(highest[0], highest[1]), i, 0), LOG2_448);
            state.totals[i] *= state.kept[i];
        }
        pin(shifts);
    }

    __device__ __forceinline__ void hold_kept() {
        kept_for_part[0] = state.kept[0], kept_for_part[1] = state.kept[1];
    }

    // Of one query, from the score at `first`.
    template <bool Ragged>
    __device__ __forceinline__ uint32_t four_weights(int first) {
        int i = first / 2 % 2;
        float own[4];
#pragma unroll
        for (int k = 0; k < 4; k++)
            own[k] = fast_exp2(logit<Ragged>(scores[first + k / 2 * 4 + k % 2], i, shifts[i]));
        state.totals[i] += (own[0] + own[1]) + (own[2] + own[3]);
        uint32_t codes;
        asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; "
            "cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h}; }"
            : "=r"(codes)
            : "f"(own[0]), "f"(own[1]), "f"(own[2]), "f"(own[3]));
        return codes;
    }

    template <bool Ragged>
    __device__ __forceinline__ void weigh(int half) {
#pragma unroll
        for (int step = half * STEPS / 2; step < (half + 1) * STEPS / 2; step++) {
            auto four = [&](int j) { return four_weights<Ragged>(16 * step + j); };
            weights[step] = {four(0), four(2), four(8), four(10)};
            pin(weights[step]);
        }
    }

    __device__ __forceinline__ void start_sums(int half, uint32_t values) {
        uint64_t channels = describe_swizzled(values);
        if (!half)
            pin(part);
        begin_multiplying();
#pragma unroll
        for (int i = half * STEPS / 2; i < (half + 1) * STEPS / 2; i++)
            wide::multiply_step<true, DIM>(part, weights[i], advance(channels, 0, i), i > 0);
        commit_products();
    }

    __device__ __forceinline__ void take_sums() {
        pin(part);
#pragma unroll
        for (int k = 0; k < DIM / 2; k++)
            sums[k] = fmaf(sums[k], kept_for_part[k / 2 % 2], part[k]);
        pin(sums);
    }
};

#undef SIXTEEN_WHOLE
#undef FOUR_WHOLE

} // namespace full
