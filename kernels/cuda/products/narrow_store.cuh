// Adding up the warps' shares of a narrow product's sums, and storing them.
//
// With one row this is rare, and the multipliers do it themselves. With several it follows
// every tile, and would hold them up, so warps of its own do it meanwhile.
#pragma once

#include "cuda/mail.cuh"
#include "cuda/products/narrow_multiply.cuh"

namespace narrow {

// Comparisons, unlike fminf, let NaN through.
__device__ __forceinline__ float swiglu(float gate, float up, float limit) {
    gate = gate > limit ? limit : gate;
    up = fabsf(up) > limit ? copysignf(limit, up) : up;
    return __fdividef(gate, 1 + __expf(-gate)) * up;
}

__device__ __forceinline__ void store_sum(const tensor &output, size_t at, float value) {
    if (output.type == ELEMENT_F32)
        mail::post(static_cast<float *>(output.data) + at, value);
    else
        static_cast<uint16_t *>(output.data)[at] = pack_bf16(value, 0);
}

// For one row, by all the multipliers: a quad of lanes for each row of the tiles.
template <bool MayGate>
__device__ __forceinline__ void store_held(const pipeline &line, const settings &common,
                                           const float *shares, const job &work, int first_tile,
                                           int end_tile) {
    static_assert(THREADS == 4 * HELD_PIECES * TILE_ROWS && WARPS == 16);
    unsigned thread = own_thread();
    int quarter = thread % 4, piece = thread / (4 * TILE_ROWS);
    int row = thread / 4 % TILE_ROWS;
    // A row of the gate and the same of `up` go to neighbouring quads.
    bool gated = MayGate && common.gated;
    int source = gated ? row / 2 + row % 2 * HALF_ROWS : row;
    int tile = first_tile + piece, slot = work.slots[0], folds = work.folds;
    row = gated ? tile * HALF_ROWS + row / 2 : tile * TILE_ROWS + row;
    int span = folds ? work.chunks >> folds : WARPS; // warps that share one sum
    int first = 4 * quarter, column = (row << folds) + (first >> (__ffs(span) - 1));
    bool stores = tile < end_tile && row < work.rows && first < span << folds &&
                  (first & (span - 1)) == 0 && !(gated && source >= HALF_ROWS);
    const tensor output = work.output;
    size_t at = (size_t)slot * output.width + column;
    float factor = work.format == MATRIX_MXFP4 ? E2M1_FROM_F16 : 1;
    float weight = gated && work.weighted ? line.weights[slot] : 1;
    sync_multipliers();

    float4 v = factor * reinterpret_cast<const float4 *>(shares + (piece * TILE_ROWS + source) *
                                                                      SHARE_STRIDE)[quarter];
    float sum = (v.x + v.y) + (v.z + v.w);
    float other = __shfl_xor_sync(ALL_LANES, sum, 1);
    sum += span > 4 ? other : 0;
    other = __shfl_xor_sync(ALL_LANES, sum, 2);
    sum += span > 8 ? other : 0;
    if (gated)
        sum = weight * swiglu(sum, __shfl_down_sync(ALL_LANES, sum, 4), common.limit);
    if (stores) {
        store_sum(output, at, span >= 4 ? sum : span == 2 ? v.x + v.y : v.x);
        if (span < 4)
            store_sum(output, at + 1, span == 2 ? v.z + v.w : v.y);
        if (span == 1) {
            store_sum(output, at + 2, v.z);
            store_sum(output, at + 3, v.w);
        }
    }
    sync_multipliers();
}

// For several rows: a thread for each row of each piece.
template <bool MayGate>
class storer {
  public:
    __device__ storer(pipeline &line, const settings &common, const uint8_t *memory, int thread)
        : line(line), common(common), piece(thread / TILE_ROWS), own_row(thread % TILE_ROWS),
          shares(reinterpret_cast<const float4 *>(memory + common.shares) +
                 thread * (SHARE_STRIDE / 4)) {}

    __device__ __forceinline__ void run() {
#pragma unroll 1
        for (int index = 0;; index++) {
            line.job_ready[index].wait(0);
            const job &work = line.jobs[index];
            if (work.first_tile == work.end_tile)
                break;
            store_job(work);
        }
    }

  private:
    __device__ __forceinline__ void store_job(const job &work) {
        bool gated = MayGate && common.gated;
        bool has_sums = piece < work.count && !(gated && own_row >= HALF_ROWS);
        int slot = has_sums ? work.slots[piece] : 0;
        int folds = work.folds, span = folds ? work.chunks >> folds : WARPS;
        float factor = work.format == MATRIX_MXFP4 ? E2M1_FROM_F16 : 1;
        float weight = gated && work.weighted ? line.weights[slot] : 1;
        const tensor output = work.output;
        wait_for_inputs();
#pragma unroll 1
        for (int tile = work.first_tile; tile < work.end_tile; tile++) {
            int row = tile * (gated ? HALF_ROWS : TILE_ROWS) + own_row;
            bool stores = has_sums && row < work.rows;
            size_t at = (size_t)slot * output.width + (row << folds);
            float sums[WARPS];
            take_sums(span, sums);
            sums[0] *= factor;
            if (gated)
                sums[0] = weight * swiglu(sums[0], __shfl_down_sync(ALL_LANES, sums[0], HALF_ROWS),
                                          common.limit);
#pragma unroll
            for (int i = 0; i < MAX_FOLDED; i++)
                if (stores && !(i >> folds))
                    store_sum(output, at + i, i ? factor * sums[i] : sums[0]);
        }
    }

    // sums[i] is of the i-th `span` of warps.
    __device__ __forceinline__ void take_sums(int span, float (&sums)[WARPS]) {
        line.shares.full.wait(parity);
        parity ^= 1;
#pragma unroll
        for (int i = 0; i < WARPS; i += 4) {
            float4 four = shares[i / 4];
            sums[i] = four.x, sums[i + 1] = four.y, sums[i + 2] = four.z, sums[i + 3] = four.w;
        }
        line.shares.free.arrive_as_warp(common.lanes_arrive_singly);
        add_pairs<8>(span > 1, sums);
        add_pairs<4>(span > 2, sums);
        add_pairs<2>(span > 4, sums);
        add_pairs<1>(span > 8, sums);
    }

    template <int Count>
    __device__ __forceinline__ static void add_pairs(bool wanted, float (&sums)[WARPS]) {
#pragma unroll
        for (int i = 0; i < Count; i++)
            sums[i] = wanted ? sums[2 * i] + sums[2 * i + 1] : sums[i];
    }

    pipeline &line;
    const settings &common;
    const int piece, own_row;
    const float4 *const shares;
    unsigned parity = 0;
};

} // namespace narrow
