// A weight row on its way through shared memory, a chunk of columns at a time.
//
// Four neighbouring lanes share a row, as in mma's fragments. They copy it together, and each
// decodes whole runs. Which column meets which place of a product does not matter, as long as the
// inputs agree.
#pragma once

#include "cuda/barrier.cuh"
#include "cuda/packed/decode.cuh"

namespace packed {

constexpr int TILE_ROWS = 16;
constexpr int PIECE = 16; // bytes of a copy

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

// A row's codes or its scales. Unless `Aligned` they lie at any even address, so a chunk of them is
// copied as the whole pieces that hold it.
template <int ChunkBytes, bool Aligned, bool ReadOnce>
struct byte_row {
    static constexpr int PIECES = CEIL_DIV(ChunkBytes + (Aligned ? 0 : PIECE - 2), PIECE);
    const uint8_t *pieces;
    unsigned skew;

    __device__ __forceinline__ void point(const uint8_t *start) {
        skew = Aligned ? 0 : skew_of(start);
        pieces = start - skew;
    }

    // A chunk is too short for memory to read it well, so L2 is asked for its surroundings.
    __device__ __forceinline__ void fetch(unsigned row_bytes, unsigned chunk, uint8_t *to) const {
        unsigned own = PIECE * lane_in_row(),
                 at = (skew + chunk * ChunkBytes) / PIECE * PIECE + own;
        int left = skew + row_bytes - at;
#pragma unroll
        for (int step = 0; step < PIECE * PIECES; step += 4 * PIECE) {
            uint32_t place = shared_address(to + own) + step;
            if (step >= left || step + own >= PIECE * PIECES)
                continue;
            if constexpr (ReadOnce)
                asm volatile(
                    "cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2;" ::"r"(
                        place),
                    "l"(pieces + at + step), "l"(evict_first_policy())
                    : "memory");
            else
                asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(place),
                             "l"(pieces + at + step)
                             : "memory");
        }
    }

    __device__ __forceinline__ const uint8_t *start_in(const uint8_t *copy, unsigned chunk) const {
        return copy + (skew + chunk * ChunkBytes) % PIECE;
    }
};

// A chunk has at least `Least` columns, and more where that takes too few bytes.
template <matrix_format Format, int Least, bool ReadOnce>
struct weight_row {
    static constexpr int BLOCK = columns_of_block(Format);
    static constexpr int CHUNK = bytes_of_256(Format) < 256   ? 256
                                 : bytes_of_256(Format) < 512 ? 128
                                                              : Least;
    static constexpr int CODE_BYTES = bytes_of_256(Format) * CHUNK / 256;
    static constexpr bool ALIGNED = BLOCK == 1 || CODE_BYTES * BLOCK / CHUNK % PIECE == 0;
    static constexpr bool SCALED = Format == MATRIX_NVFP4 || Format == MATRIX_FP8_ANY;
    static constexpr int SCALE_BYTES = Format == MATRIX_NVFP4 ? CHUNK / NVFP4_GROUP : sizeof(float);
    using code_row = byte_row<CODE_BYTES, ALIGNED, ReadOnce>;
    using scale_row = byte_row<SCALE_BYTES, false, ReadOnce>;
    // An odd number of pieces puts a tile's rows in different banks.
    static constexpr int STRIDE = PIECE * ((code_row::PIECES + SCALED * scale_row::PIECES) | 1);
    static_assert(Format != MATRIX_FP8_ANY || CHUNK == FP8_TILE);

    code_row codes;
    scale_row scales;

    __device__ __forceinline__ static unsigned bytes_of(unsigned columns) {
        constexpr unsigned UNIT = MAX(BLOCK, 2);
        return columns / UNIT * (UNIT * CODE_BYTES / CHUNK);
    }

    __device__ __forceinline__ static unsigned scale_bytes_of(unsigned columns) {
        return Format == MATRIX_NVFP4 ? columns / NVFP4_GROUP
                                      : CEIL_DIV(columns, FP8_TILE) * sizeof(float);
    }

    // Rows past the end of the matrix repeat its last one.
    __device__ __forceinline__ void point(const matrix &weight, int wanted) {
        size_t row = (size_t)min(wanted, weight.rows - 1);
        codes.point(static_cast<const uint8_t *>(weight.data) + row * bytes_of(weight.cols));
        if constexpr (Format == MATRIX_NVFP4)
            scales.point(weight.scales + NVFP4_HEAD + row * scale_bytes_of(weight.cols));
        if constexpr (Format == MATRIX_FP8_ANY)
            scales.point(weight.scales + row / FP8_TILE * scale_bytes_of(weight.cols));
    }

    __device__ __forceinline__ void fetch(int cols, int chunk, uint8_t *to) const {
        codes.fetch(bytes_of(cols), chunk, to);
        if constexpr (SCALED)
            scales.fetch(scale_bytes_of(cols), chunk, to + PIECE * code_row::PIECES);
    }

    // The run that starts at this column of the chunk.
    __device__ __forceinline__ void decode(const uint8_t *staged, int chunk, unsigned column,
                                           run_pairs &pairs) const {
        const uint8_t *own = codes.start_in(staged, chunk) + bytes_of(column);
        if constexpr (SCALED) {
            const uint8_t *scale = scales.start_in(staged + PIECE * code_row::PIECES, chunk);
            if constexpr (Format == MATRIX_NVFP4)
                decode_nvfp4(own, scale[column / NVFP4_GROUP], pairs);
            else
                decode_fp8(own, *reinterpret_cast<const float *>(scale), pairs);
        } else if constexpr (BLOCK == 1) {
            decode_halves<Format>(own, pairs);
        } else if constexpr (Format == MATRIX_Q2_0) {
            decode_q2_0(own, column % BLOCK, pairs);
        } else {
            decode_block<Format, ALIGNED>(own, column % BLOCK, pairs);
        }
    }
};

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
