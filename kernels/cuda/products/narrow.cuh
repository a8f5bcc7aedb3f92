// Products of up to eight rows, which are bound by reading the weights.
//
// One block an SM works through its jobs, 16 weight rows (a tile) at a time, as a pipeline:
//  * one warp fetches tiles into a ring of stages, starting before the kernel's wait;
//  * eight warps share each stage's columns, widen the weights to BF16 in registers, and multiply,
//    with the weights on mma's 16-row side and the input's rows on its 8-column side;
//  * one warp adds up their shares of each tile and stores it.
#pragma once

#include "cuda/products/narrow_fetch.cuh"
#include "cuda/products/narrow_input.cuh"

namespace narrow {

// Eight consecutive weights or inputs travel as four BF16 pairs (0, 4), (1, 5), (2, 6), (3, 7):
// the order in which E2M1 codes leave a word most cheaply.
//
// A code's bits are moved into a BF16 as they are, which gives its value times 2^-126 (E2M1) or
// 2^-120 (E4M3), subnormals included. One product with the scale then leaves every weight at its
// value over SCALED_DOWN, exactly, for scales from 2^-90 to 2^27.
constexpr float SCALED_DOWN = 0x1p26f;

template <matrix_format Format>
__device__ __forceinline__ uint32_t scale_factors(uint32_t code) {
    return min(code + (Format == MATRIX_FP8 ? 94 : 100), 254u) * 0x00800080u;
}

// The `index`-th eight weights of a 16-byte piece.
template <matrix_format Format>
__device__ __forceinline__ void widen(uint4 piece, int index, uint32_t factors,
                                      uint32_t (&pairs)[4]) {
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if constexpr (Format == MATRIX_BF16) {
            pairs[i] = __byte_perm(words[i / 2], words[2 + i / 2], i % 2 ? 0x7632 : 0x5410);
        } else if constexpr (Format == MATRIX_FP8) {
            uint32_t extended; // two codes, each sign-extended to 16 bits
            asm("prmt.b32 %0, %1, %2, %3;"
                : "=r"(extended)
                : "r"(words[2 * index]), "r"(words[2 * index + 1]), "r"(0xc480 + 0x1111 * i));
            pairs[i] = multiply_bf16((extended << 4) & 0x87f087f0u, factors);
        } else {
            uint32_t word = words[index] >> (i / 2 * 8);
            uint32_t doubled =
                i % 2 ? (word & 0x00f000f0u) * 0x104u : (word & 0x000f000fu) * 0x1040u;
            pairs[i] = multiply_bf16(doubled & 0x81c081c0u, factors);
        }
    }
}

// This warp's chunk of a stage. sums[.][0..1] are weight row lane / 4, and [2..3] are 8 rows on.
template <matrix_format Format>
__device__ __forceinline__ void multiply_chunk(const uint8_t *stage, const stage_label &label,
                                               mbarrier &stage_free, const uint4 *input,
                                               bool has_input, float (&sums)[2][4]) {
    constexpr int UNITS = Format == MATRIX_BF16 ? 1 : Format == MATRIX_FP8 ? 2 : 4; // in a piece
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, row = lane / 4, quad = lane % 4;
    uint4 pieces[2][2]; // [half][side]
    uint32_t factors[2][2] = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const uint8_t *scales = stage + STAGE_SCALES;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            int own_row = half * HALF_ROWS + row, piece = warp * 8 + side * 4 + quad;
            pieces[half][side] =
                reinterpret_cast<const uint4 *>(stage + own_row * ROW_STRIDE)[piece];
            if constexpr (Format == MATRIX_MXFP4)
                factors[half][side] = scale_factors<Format>(scales[own_row * SCALE_STRIDE + piece]);
        }
        if constexpr (Format == MATRIX_FP8)
            factors[half][0] = factors[half][1] = scale_factors<Format>(
                scales[half * SCALE_STRIDE + label.scale_offsets[half] + warp]);
    }
    __syncwarp();
    if (lane == 0)
        stage_free.arrive();

    uint4 x[2] = {};
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++)
#pragma unroll
        for (int side = 0; side < 2; side++) {
            if (has_input)
                x[side] = input[label.first_chunk * 8 * UNITS +
                                staged_unit((warp * 8 + side * 4 + quad) * UNITS + unit)];
            uint32_t low[4], high[4];
            widen<Format>(pieces[0][side], unit, factors[0][side], low);
            widen<Format>(pieces[1][side], unit, factors[1][side], high);
            mma_bf16(sums[side], {low[0], high[0], low[1], high[1]}, x[side].x, x[side].y);
            mma_bf16(sums[side], {low[2], high[2], low[3], high[3]}, x[side].z, x[side].w);
        }
}

__device__ __forceinline__ void multiply_stages(pipeline &line, const settings &common,
                                                const uint8_t *stages, float *shares,
                                                uint8_t *staged, int knob) {
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    ring_cursor<STAGES> cursor;
    ring_cursor<SUM_SLOTS> out;
    int index = -1, chunks = 0;
    matrix_format format = MATRIX_BF16;
    const uint4 *input = nullptr;
    bool has_input = false;
    float sums[2][4] = {};
    for (;; cursor.advance()) {
        line.stage_full[cursor.slot].wait(cursor.parity);
        const stage_label label = line.stages[cursor.slot];
        if (label.job != index && label.job >= 0) {
            const job &work = line.jobs[label.job], &before = line.jobs[max(index, 0)];
            if (index < 0 || work.input_by_slot || before.input != work.input ||
                before.quantise != work.quantise) {
                if (index >= 0)
                    sync_multipliers();
                stage_input(work, common, staged);
            }
            index = label.job;
            chunks = work.chunks;
            format = work.format;
            input =
                reinterpret_cast<const uint4 *>(staged + lane / 4 * staged_row_bytes(work.cols));
            has_input = work.slots[lane / 4] >= 0;
        }
        if (label.job >= 0) {
            const uint8_t *stage = stages + cursor.slot * STAGE_BYTES;
            mbarrier &stage_free = line.stage_free[cursor.slot];
            if (label.first_chunk + warp >= chunks) {
                __syncwarp();
                if (lane == 0)
                    stage_free.arrive();
            } else if (format == MATRIX_MXFP4) {
                multiply_chunk<MATRIX_MXFP4>(stage, label, stage_free, input, has_input, sums);
            } else if (format == MATRIX_FP8) {
                multiply_chunk<MATRIX_FP8>(stage, label, stage_free, input, has_input, sums);
            } else {
                multiply_chunk<MATRIX_BF16>(stage, label, stage_free, input, has_input, sums);
            }
            if (label.first_chunk + WARPS < chunks)
                continue;
        }

        line.sums_free[out.slot].wait(out.parity ^ 1);
        float *own = shares + out.slot * slot_floats(common.count) +
                     warp * common.count * TILE_ROWS + lane / 4;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int n = lane % 4 * 2 + i % 2;
            if (n < common.count)
                own[n * TILE_ROWS + i / 2 * HALF_ROWS] = sums[0][i] + sums[1][i];
            sums[0][i] = sums[1][i] = 0;
        }
        if (threadIdx.x == 0)
            line.sums[out.slot] = label;
        __syncwarp();
        if (lane == 0)
            line.sums_full[out.slot].arrive();
        out.advance();
        if (label.job < 0)
            return;
    }
}

__device__ __forceinline__ void store_tiles(pipeline &line, const settings &common,
                                            const float *shares) {
    constexpr int PASSES = NARROW_ROWS * TILE_ROWS / WARP;
    int lane = threadIdx.x % WARP, row = lane % TILE_ROWS, size = common.count * TILE_ROWS;
    for (ring_cursor<SUM_SLOTS> cursor;; cursor.advance()) {
        line.sums_full[cursor.slot].wait(cursor.parity);
        const stage_label label = line.sums[cursor.slot];
        if (label.job < 0)
            return;
        const job &work = line.jobs[label.job];
        const float *slot = shares + cursor.slot * slot_floats(common.count);
#pragma unroll 1
        for (int pass = 0; pass < PASSES && pass * WARP < size; pass++) {
            int at = pass * WARP + lane, n = at / TILE_ROWS, column = label.tile * TILE_ROWS + row;
            float value = 0;
#pragma unroll
            for (int warp = 0; warp < WARPS; warp++)
                value += at < size ? slot[warp * size + at] : 0;
            value *= work.format == MATRIX_BF16 ? 1 : SCALED_DOWN;
            if (work.gated) {
                float up = __shfl_down_sync(ALL_LANES, value, HALF_ROWS);
                // Comparisons, unlike fminf, let NaN through.
                float gate = value > common.limit ? common.limit : value;
                up = fabsf(up) > common.limit ? copysignf(common.limit, up) : up;
                value = work.weights[n] * (__fdividef(gate, 1 + __expf(-gate)) * up);
                column = row < HALF_ROWS ? label.tile * HALF_ROWS + row : work.rows;
            }
            if (work.slots[n] >= 0 && column < work.rows)
                tensor_store(work.output, work.slots[n], column, value);
        }
        __syncwarp();
        if (lane == 0)
            line.sums_free[cursor.slot].arrive();
    }
}

// One warp calls Work::fetch(fetcher &), which fills in jobs and fetches them.
template <typename Work>
__global__ void __launch_bounds__(BLOCK_THREADS, 2)
    kernel(const __grid_constant__ Work work, settings common, int knob) {
    extern __shared__ __align__(128) uint8_t stages[];
    __shared__ pipeline line;
    float *shares = reinterpret_cast<float *>(stages + STAGES * STAGE_BYTES);
    uint8_t *staged = reinterpret_cast<uint8_t *>(shares + SUM_SLOTS * slot_floats(common.count));
    if (threadIdx.x < STAGES) {
        line.stage_full[threadIdx.x].init(fetcher::ARRIVALS);
        line.stage_free[threadIdx.x].init(WARPS);
        if (threadIdx.x < SUM_SLOTS) {
            line.sums_full[threadIdx.x].init(WARPS);
            line.sums_free[threadIdx.x].init(1);
        }
        publish_barriers();
    }
    __syncthreads();

    int role = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    if (role == WARPS) {
        fetcher source(line, shared_address(stages), knob);
        work.fetch(source);
        source.finish();
    } else if (role > WARPS) {
        work.prefetch();
        wait_for_inputs();
        if (knob & 1)
            start_next();
        store_tiles(line, common, shares);
    } else {
        wait_for_inputs();
        multiply_stages(line, common, stages, shares, staged, knob);
    }
}

} // namespace narrow
extern "C" int narrow_knob;
