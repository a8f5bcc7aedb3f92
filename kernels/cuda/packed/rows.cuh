// A weight row of any format, in shared memory.
//
// Four neighbouring lanes share a row, as in mma's fragments, and each decodes whole runs. Which
// column meets which place of a product does not matter, as long as the inputs agree.
#pragma once

#include "cuda/barrier.cuh"
#include "cuda/packed/decode.cuh"

namespace packed {

constexpr int TILE_ROWS = 16;
constexpr int PIECE = 16; // bytes of a copy
// On mma a lane decodes a group of each step, so that it works the group's scales out once.
constexpr int GROUP_COLUMNS = 32, STEP_COLUMNS = 4 * GROUP_COLUMNS;

constexpr int columns_of_block(matrix_format format) {
    return BLOCK_FORMATS(BLOCK_COLUMNS_IF) 1;
}

constexpr int bytes_of_256(matrix_format format) {
    return format == MATRIX_NVFP4     ? 128
           : format == MATRIX_FP8_ANY ? 256
           : format < MATRIX_NVFP4
               ? 512
               : 256 / columns_of_block(format) * (BLOCK_FORMATS(BLOCK_BYTES_IF) 0);
}

__device__ __forceinline__ int lane_in_row() {
    return threadIdx.x % 4;
}

__device__ __forceinline__ int row_in_tile() { // and 8 more
    return threadIdx.x % WARP / 4;
}

__device__ __forceinline__ int skew_of(const uint8_t *address) {
    return (int)(reinterpret_cast<uintptr_t>(address) % PIECE);
}

template <matrix_format Format>
struct row_layout {
    static constexpr unsigned BLOCK = columns_of_block(Format), BYTES_OF_256 = bytes_of_256(Format);
    // Or else rows and blocks lie at any even address, as scales do.
    static constexpr bool ALIGNED = BLOCK == 1 || BYTES_OF_256 * BLOCK / 256 % PIECE == 0;

    __host__ __device__ static constexpr unsigned code_bytes(unsigned columns) {
        return columns / MAX(BLOCK, 2) * (MAX(BLOCK, 2) * BYTES_OF_256 / 256);
    }

    __host__ __device__ static constexpr unsigned scale_bytes(unsigned columns) {
        return Format == MATRIX_NVFP4     ? columns / NVFP4_GROUP
               : Format == MATRIX_FP8_ANY ? CEIL_DIV(columns, FP8_TILE) * sizeof(float)
                                          : 0;
    }

    __device__ __forceinline__ static const uint8_t *codes_of(const matrix &weight, size_t row) {
        return static_cast<const uint8_t *>(weight.data) + row * code_bytes(weight.cols);
    }

    __device__ __forceinline__ static const uint8_t *scales_of(const matrix &weight, size_t row) {
        return Format == MATRIX_NVFP4 ? weight.scales + NVFP4_HEAD + row * scale_bytes(weight.cols)
                                      : weight.scales + row / FP8_TILE * scale_bytes(weight.cols);
    }

    // The run that is `column` columns after those of the codes and the scales.
    __device__ __forceinline__ static void decode(const uint8_t *codes, const uint8_t *scales,
                                                  unsigned column, run_pairs &pairs) {
        const uint8_t *own = codes + code_bytes(column);
        if constexpr (Format == MATRIX_NVFP4)
            decode_nvfp4(own, scales[column / NVFP4_GROUP], pairs);
        else if constexpr (Format == MATRIX_FP8_ANY)
            decode_fp8(own, reinterpret_cast<const float *>(scales)[column / FP8_TILE], pairs);
        else if constexpr (BLOCK == 1)
            decode_halves<Format>(own, pairs);
        else if constexpr (Format == MATRIX_Q2_0)
            decode_q2_0(own, column % BLOCK, pairs);
        else
            decode_block<Format, ALIGNED>(own, column % BLOCK, pairs);
    }
};

// sums += 16 weight rows, of which this lane has `low` and `high`, by 8 inputs, over four runs.
__device__ __forceinline__ void multiply_run(float (&sums)[4], const run_pairs &low,
                                             const run_pairs &high, uint4 first, uint4 second) {
    mma_bf16(sums, {low[0], high[0], low[1], high[1]}, first.x, first.y);
    mma_bf16(sums, {low[2], high[2], low[3], high[3]}, first.z, first.w);
    mma_bf16(sums, {low[4], high[4], low[5], high[5]}, second.x, second.y);
    mma_bf16(sums, {low[6], high[6], low[7], high[7]}, second.z, second.w);
}

template <matrix_format Format>
struct format_tag {
    static constexpr matrix_format VALUE = Format;
};

// Calls use(format_tag). One kernel has every format, since a layer's matrices differ in theirs.
template <typename Use>
__device__ __forceinline__ void with_format(matrix_format format, Use use) {
#define FORMAT_CASE(name, ...)                                                                     \
    case MATRIX_##name:                                                                            \
        use(format_tag<MATRIX_##name>{});                                                          \
        break;
    switch (format) {
        FORMAT_CASE(BF16, )
        FORMAT_CASE(F16, )
        FORMAT_CASE(FP8_ANY, )
        FORMAT_CASE(NVFP4, )
        BLOCK_FORMATS(FORMAT_CASE)
    default:
        __trap();
    }
#undef FORMAT_CASE
}

} // namespace packed
