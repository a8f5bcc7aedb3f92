// The work of a narrow product, and the shared memory through which its warps pass it.
#pragma once

#include "cuda/barrier.cuh"
#include "cuda/products/products.cuh"

namespace narrow {

constexpr int WARPS = 8, THREADS = WARPS * WARP; // that multiply
constexpr int BLOCK_THREADS = THREADS + 2 * WARP;
#ifndef NARROW_STAGES
#define NARROW_STAGES 5
#endif
constexpr int STAGES = NARROW_STAGES;
constexpr int TILE_ROWS = 16, HALF_ROWS = 8;
constexpr int CHUNK_BYTES = 128; // of each row of a stage, for one warp
constexpr int CHUNK_SCALES = 8;  // at most
// Both are padded, so that neighbouring rows fall on different banks.
constexpr int ROW_STRIDE = WARPS * CHUNK_BYTES + 64, SCALE_STRIDE = (WARPS + 1) * CHUNK_SCALES;
constexpr int STAGE_SCALES = TILE_ROWS * ROW_STRIDE; // their offset
constexpr int STAGE_BYTES = STAGE_SCALES + TILE_ROWS * SCALE_STRIDE;
constexpr int SUM_SLOTS = 2;
constexpr int MAX_JOBS = 16;
constexpr size_t MAX_SHARED_BYTES = 222 * 1024; // the rest holds the pipeline's own

// This block's tiles of one matrix, or of a gated pair: a tile is then 8 rows of the gate and the
// same 8 of `up`, and its result is their SwiGLU.
struct job {
    const uint8_t *data[2], *scales[2]; // of a tile's two halves
    const uint16_t *input;
    tensor output;
    int input_width;
    matrix_format format;
    int rows, cols, chunks;
    int first_tile, end_tile;
    bool gated, quantise;
    bool input_by_slot;         // else input row n serves column n
    int16_t slots[NARROW_ROWS]; // each column's row of the output; -1 leaves the column out
    float weights[NARROW_ROWS]; // factors on a gated result
};

// What is the same for all of a launch's jobs.
struct settings {
    int count; // rows
    const float *norm_gain;
    float norm_epsilon;
    float limit;
};

__host__ __device__ inline int chunks_of(matrix_format format, int cols) {
    return (int)(format_bytes(format, cols) / CHUNK_BYTES);
}

// Padded so that neighbouring rows fall on different banks.
__host__ __device__ inline int staged_row_bytes(int cols) {
    return 2 * cols + 32;
}

// What a stage holds: up to WARPS chunks of one tile.
struct alignas(16) stage_label {
    int job; // -1 ends the work
    int tile, first_chunk;
    uint8_t scale_offsets[2]; // FP8 scales come in aligned words; each half's first is this far in
};

struct pipeline {
    job jobs[MAX_JOBS];
    stage_label stages[STAGES], sums[SUM_SLOTS];
    mbarrier stage_full[STAGES], stage_free[STAGES], sums_full[SUM_SLOTS], sums_free[SUM_SLOTS];
};

// One slot of the warps' shares of a tile: [WARPS][count][TILE_ROWS].
__host__ __device__ inline int slot_floats(int count) {
    return WARPS * count * TILE_ROWS;
}

// The stages, the slots of sums, and the input.
inline size_t shared_bytes(int count, int cols) {
    return STAGES * STAGE_BYTES + sizeof(float) * SUM_SLOTS * slot_floats(count) +
           (size_t)count * staged_row_bytes(cols);
}

// All but the input, the output and the share of tiles. Pass one matrix twice unless gated.
__device__ __forceinline__ void describe(job &target, const matrix &low, const matrix &high,
                                         bool gated, bool quantise) {
    target.data[0] = static_cast<const uint8_t *>(low.data);
    target.data[1] = static_cast<const uint8_t *>(high.data);
    target.scales[0] = low.scales;
    target.scales[1] = high.scales;
    target.format = low.format;
    target.rows = low.rows;
    target.cols = low.cols;
    target.chunks = chunks_of(low.format, low.cols);
    target.gated = gated;
    target.quantise = quantise && format_has_scales(low.format);
}

__device__ __forceinline__ void use_every_row(job &target, int count) {
    target.input_by_slot = false;
#pragma unroll
    for (int n = 0; n < NARROW_ROWS; n++) {
        target.slots[n] = n < count ? n : -1;
        target.weights[n] = 1;
    }
}

// Blocks take equal runs of `total` chunks. These are this block's tiles of a matrix that comes
// after `before` of them.
__device__ __forceinline__ int2 share_of_tiles(int tiles, int chunks, int before, unsigned total) {
    auto bound = [&](unsigned block) {
        int start = (int)(block * total / gridDim.x) - before + chunks / 2;
        return min(max(start, 0) / chunks, tiles);
    };
    return {bound(blockIdx.x), bound(blockIdx.x + 1)};
}

} // namespace narrow
