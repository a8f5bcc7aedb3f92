// The work of a narrow product, and the shared memory through which its warps pass it.
#pragma once

#include "cuda/barrier.cuh"
#include "cuda/products/products.cuh"

namespace narrow {

constexpr int WARPS = 16, THREADS = WARPS * WARP; // that multiply
constexpr int FETCHERS = 2;                       // one for each half of a tile
constexpr int BLOCK_THREADS = THREADS + (FETCHERS + 1) * WARP;
constexpr int MIN_STAGES = 3, MAX_STAGES = 5;
constexpr int TILE_ROWS = 16, HALF_ROWS = 8;
constexpr int CHUNK_BYTES = 128; // of each row of a stage, for one warp
constexpr int CHUNK_SCALES = 8;  // at most
// Both are padded, so that neighbouring rows fall on different banks.
constexpr int ROW_STRIDE = WARPS * CHUNK_BYTES + 16, SCALE_STRIDE = (WARPS + 1) * CHUNK_SCALES;
constexpr int STAGE_SCALES = TILE_ROWS * ROW_STRIDE; // their offset
// FP8 scales come in aligned words. Beside them, this byte says how far in they start.
constexpr int SKEW_BYTE = 32;
constexpr int STAGE_BYTES = STAGE_SCALES + TILE_ROWS * SCALE_STRIDE;
constexpr int HELD_PIECES = 8;          // a piece is a tile's sums for one input row
constexpr int SHARE_STRIDE = WARPS + 4; // floats, padded likewise
constexpr int MAX_FOLDED = 8;           // so that a tile has one row of FP8 scales
constexpr int MAX_JOBS = LINEAR_MAX_PRODUCTS + 1;
constexpr int STORERS = HELD_PIECES * TILE_ROWS / WARP; // further warps, with several rows
constexpr int MAX_PAIRS = 2 * WARP;                     // of a row and a pick

// This block's tiles of one matrix, or of a gated pair: a tile is then 8 rows of the gate and the
// same 8 of `up`, and its result is their SwiGLU.
//
// Short rows would leave most warps idle, so 2^folds of them count as one row.
struct job {
    int first_tile, end_tile; // an empty job ends the work
    matrix_format format;
    int rows, chunks, folds; // once folded
    int cols, input_width;
    const uint8_t *data[2], *scales[2]; // of a tile's two halves
    const uint16_t *input;
    tensor output;
    // Of mma's eight columns, `count` are in use, and each of those in turn has a row of the
    // output.
    unsigned columns; // a bit for each
    int count;
    alignas(16) int16_t slots[NARROW_ROWS];
    bool weighted;      // a gated result is multiplied by its slot's weight
    bool input_by_slot; // else input row n serves column n
};

// What is the same for all of a launch's jobs.
struct settings {
    int count; // rows
    bool gated, quantise;
    bool lanes_arrive_singly;
    int early_cycles; // between stages, until the kernel's wait ends
    float limit;
    const float *norm_gain;
    float norm_epsilon;
    // Dynamic shared memory holds the stages, then the rest at these offsets.
    int stages;
    int shares;       // float [HELD_PIECES][TILE_ROWS][SHARE_STRIDE]: the warps' shares of sums
    int input_scales; // float [cols / A8_GROUP][NARROW_ROWS]
    int input;        // [count] rows of staged_row_bytes
    unsigned bytes;
};

// What a block asks L2 for once it has fetched its own weights.
struct span {
    const uint8_t *start;
    int bytes;
};

struct stage_barriers {
    mbarrier full, free;
};

struct pipeline {
    span upcoming;
    job jobs[MAX_JOBS];
    float weights[MAX_PAIRS]; // by slot
    mbarrier inputs_ready, job_ready[MAX_JOBS];
    stage_barriers stages[MAX_STAGES];
    // With several rows:
    stage_barriers shares;
    mbarrier row_landed[NARROW_ROWS];
    float inverse_rms[NARROW_ROWS];
};

__host__ __device__ inline int chunks_of(matrix_format format, int cols) {
    return (int)(unpacked_bytes(format, cols) / CHUNK_BYTES);
}

// How the warps see a matrix.
struct tiling {
    int tiles, rows, chunks, folds;
};

inline tiling tiling_of(matrix_format format, int rows, int cols, bool gated) {
    tiling shape = {0, rows, chunks_of(format, cols), 0};
    if (!gated && shape.chunks && WARPS % shape.chunks == 0) {
        int factor = MIN(WARPS / shape.chunks, MAX_FOLDED);
        if (rows % factor == 0)
            shape = {0, rows / factor, shape.chunks * factor, __builtin_ctz(factor)};
    }
    shape.tiles = CEIL_DIV(shape.rows, gated ? HALF_ROWS : TILE_ROWS);
    return shape;
}

// Padded so that neighbouring rows fall on different banks.
__host__ __device__ inline int staged_row_bytes(int cols) {
    return 2 * cols + 16;
}

// Lays out the shared memory for inputs of up to `cols`. Fewer than MIN_STAGES means that they do
// not fit. A block always takes over half of an SM's: given room for two, the GPU puts two on one
// SM while others stand empty, and those two take twice as long.
inline settings plan_memory(int count, int cols) {
    constexpr int MOST_BYTES = 222 * 1024, LEAST_BYTES = 112 * 1024;
    settings plan = {};
    plan.count = count;

    int shares = HELD_PIECES * TILE_ROWS * SHARE_STRIDE * sizeof(float),
        scales = CEIL_DIV(cols, A8_GROUP) * NARROW_ROWS * sizeof(float),
        rest = shares + scales + count * staged_row_bytes(cols);
    plan.stages = MIN((MOST_BYTES - rest) / STAGE_BYTES, MAX_STAGES);
    plan.shares = plan.stages * STAGE_BYTES;
    plan.input_scales = plan.shares + shares;
    plan.input = plan.input_scales + scales;
    plan.bytes = MAX(plan.shares + rest, LEAST_BYTES);
    return plan;
}

inline bool input_fits(int count, int cols) {
    return count <= NARROW_ROWS && plan_memory(count, cols).stages >= MIN_STAGES;
}

} // namespace narrow
