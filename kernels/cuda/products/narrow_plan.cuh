// For the warp that works out a block's jobs.
#pragma once

#include "cuda/products/narrow_job.cuh"

namespace narrow {

__device__ __forceinline__ int lanes_below(unsigned ballot) {
    return __popc(ballot & ((1u << threadIdx.x % WARP) - 1));
}

// Blocks take equal runs of a list of matrices, measured in chunks.
struct placing {
    int tiles;
    float block_tiles; // a run, in this matrix's tiles
    float before;      // and so are the matrices before it

    __host__ __device__ static placing of(int tiles, float per_chunk, float chunks_before,
                                          float block_chunks) {
        return {tiles, block_chunks * per_chunk, chunks_before * per_chunk};
    }

    // This block's first tile and the next block's.
    __device__ __forceinline__ int2 share() const {
        auto bound = [&](unsigned block) {
            int tile = __float2int_rn(fmaf(block, block_tiles, -before));
            return block == gridDim.x ? tiles : min(max(tile, 0), tiles);
        };
        return {bound(blockIdx.x), bound(blockIdx.x + 1)};
    }
};

// A job for every row. Pass one matrix twice unless it is gated.
__device__ __forceinline__ void describe(job &target, const matrix &low, const matrix &high,
                                         const tiling &shape, int2 tiles, tensor input,
                                         tensor output, int count) {
    target.first_tile = tiles.x;
    target.end_tile = tiles.y;
    target.format = low.format;
    target.rows = shape.rows;
    target.chunks = shape.chunks;
    target.folds = shape.folds;
    target.cols = low.cols;
    target.data[0] = static_cast<const uint8_t *>(low.data);
    target.data[1] = static_cast<const uint8_t *>(high.data);
    target.scales[0] = low.scales;
    target.scales[1] = high.scales;
    target.input = static_cast<const uint16_t *>(input.data);
    target.input_width = input.width;
    target.output = output;
    target.weighted = target.input_by_slot = false;
    target.columns = (1u << count) - 1;
    target.count = count;

    *reinterpret_cast<uint4 *>(target.slots) = {0x10000, 0x30002, 0x50004, 0x70006};
}

// The start of the `index`-th of `count` equal parts of a matrix.
__device__ __forceinline__ span part_of(const matrix &weight, int index, int count) {
    int bytes = (int)__fdividef(__fmul_rz((float)unpacked_bytes(weight.format,
                                                                (size_t)weight.rows * weight.cols),
                                          0.999f),
                                count) &
                -128;
    return {static_cast<const uint8_t *>(weight.data) + (size_t)index * bytes, bytes};
}

class planner {
  public:
    __device__ float *weights() const {
        return line.weights;
    }

    // A job of several rows reads other lanes' weights, so every lane publishes it.
    __device__ static int arrivals(bool several) {
        return several ? WARP : 1;
    }

    __device__ planner(pipeline &line, bool several) : line(line), several(several) {}

    // The whole warp calls it. Lanes that `have` a job fill(job &) it in; they run in lane order.
    template <typename Fill>
    __device__ __forceinline__ void add(bool have, Fill fill) {
        unsigned taken = __ballot_sync(ALL_LANES, have);
        if (have) {
            int index = planned + lanes_below(taken);
            fill(line.jobs[index]);
            if (!several)
                line.job_ready[index].arrive();
        }
#pragma unroll 1
        for (int i = 0; several && i < __popc(taken); i++)
            line.job_ready[planned + i].arrive();
        planned += __popc(taken);
    }

    __device__ __forceinline__ void finish(span upcoming) {
        add(threadIdx.x % WARP == 0, [&](job &target) {
            target.first_tile = target.end_tile = 0;
            line.upcoming = upcoming;
        });
    }

    // The first call also lets the next kernel start, and the fetchers go at full speed.
    __device__ __forceinline__ void await_inputs() {
        if (waited)
            return;
        wait_for_inputs();
        start_next();
        if (threadIdx.x % WARP == 0)
            line.inputs_ready.arrive();
        waited = true;
    }

  private:
    pipeline &line;
    const bool several;
    int planned = 0;
    bool waited = false;
};

} // namespace narrow
