// Products of up to eight rows, which are bound by reading the weights.
//
// One block an SM works through its jobs, 16 weight rows (a tile) at a time. One warp plans the
// jobs, and two fetch their tiles into a ring of stages, starting before the kernel's wait. The
// rest share each stage's columns, and every few tiles their shares are added up and stored.
// One row, whose every microsecond counts, has a kernel of its own.
#pragma once

#include "cuda/products/narrow_fetch.cuh"
#include "cuda/products/narrow_plan.cuh"
#include "cuda/products/narrow_rows.cuh"
#include "cuda/products/narrow_store.cuh"
#include "cuda/warpgroup.cuh"

namespace narrow {

template <bool MayGate, bool MayNorm, bool Several>
class multiplier {
  public:
    __device__ multiplier(pipeline &line, const settings &common, uint8_t *memory)
        : line(line), common(common), memory(memory) {}

    __device__ __forceinline__ void run() {
#pragma unroll 1
        for (int index = 0;; index++) {
            line.job_ready[index].wait(0);
            const job &work = line.jobs[index];
            if (work.first_tile == work.end_tile)
                break;
            take_input(index);
#pragma unroll 1
            for (int tile = work.first_tile, end; tile < work.end_tile; tile = end) {
                end = Several ? work.end_tile : min(work.end_tile, tile + HELD_PIECES);
                if (work.format == MATRIX_MXFP4)
                    multiply_tiles<MATRIX_MXFP4>(work, end - tile);
                else if (work.format == MATRIX_FP8)
                    multiply_tiles<MATRIX_FP8>(work, end - tile);
                else
                    multiply_tiles<MATRIX_BF16>(work, end - tile);
                if constexpr (Several)
                    break;
                else
                    store_held<MayGate>(line, common, shares(), work, tile, end);
            }
        }
    }

  private:
    __device__ __forceinline__ float *shares() const {
        return reinterpret_cast<float *>(memory + common.shares);
    }

    __device__ __forceinline__ void take_input(int index) {
        const job &work = line.jobs[index], &before = line.jobs[max(index - 1, 0)];
        bool is_same = index && !work.input_by_slot && before.input == work.input;
        if (is_same && before.format == work.format)
            return;
        if (Several && index) { // the other warps may still be reading the last input
            publish_shared();
            sync_multipliers();
        }
        if (MayGate && is_same && before.format == MATRIX_FP8 && work.format == MATRIX_MXFP4) {
            reorder_rows(memory + common.input, work.cols, Several ? common.count : 1);
        } else if constexpr (Several) {
            row_stager<MayNorm> stager(line, work, common, memory);
            wait_for_inputs();
            stager.run(~(phases ^= 2) >> 1 & 1);
        } else {
            input_stager<MayNorm> stager(work, common, memory);
            wait_for_inputs();
            stager.run();
        }
    }

    __device__ __forceinline__ void hand_in_shares() {
        line.shares.full.arrive_as_warp(common.lanes_arrive_singly);
        phases ^= 1;
    }

    // Leaves this warp's share of each tile's sums.
    template <matrix_format Format>
    __device__ __forceinline__ void multiply_tiles(const job &work, int tiles) {
        constexpr int PIECE = TILE_ROWS * SHARE_STRIDE * sizeof(float);
        chunk_reader<Format> reader(shared_address(memory), common, work);
        unsigned thread = own_thread();
        int lane = thread % WARP, warp = thread / WARP, n = lane % 4 * 2;
        int chunks = work.chunks, own_chunks = kept(chunks - warp),
            own_columns = kept(Several ? work.columns >> n : 1 - n);
        // Column n has this piece if it is in use, and column n + 1 the next.
        int piece = Several ? __popc(work.columns & ((2u << n) - 1)) - 1 : 0;
        uint32_t first_barriers = kept(shared_address(line.stages)),
                 own = kept(shared_address(shares() + lane / 4 * SHARE_STRIDE + warp) +
                            piece * PIECE);
#pragma unroll 1
        for (; tiles > 0; tiles--) {
            float sums[4] = {};
            int chunk = 0;
#pragma unroll 1
            do {
                auto &barriers = shared_at<stage_barriers>(first_barriers +
                                                           cursor.slot * sizeof(stage_barriers));
                barriers.full.wait_watched(cursor.parity);
                if (chunk < own_chunks)
                    reader.multiply(cursor.slot * STAGE_BYTES, chunk, sums);
                // Without the fence, the next bulk copy can overtake this warp's loads.
                publish_shared();
                barriers.free.arrive_as_warp(common.lanes_arrive_singly);
                cursor.advance(common.stages);
            } while ((chunk += WARPS) < chunks);
            if (Several)
                line.shares.free.wait_watched(~phases & 1);
#pragma unroll
            for (int k = 0; k < 4; k++)
                if (Several ? own_columns >> k % 2 & 1 : k % 2 == 0 && own_columns > 0)
                    shared_at<float>(own + k % 2 * PIECE + k / 2 * PIECE / 2) = sums[k];
            if (Several)
                hand_in_shares();
            else
                own += PIECE;
        }
    }

    pipeline &line;
    const settings &common;
    uint8_t *const memory;
    stage_cursor cursor;
    unsigned phases = 0; // bit 0 is that of the shares, and bit 1 of the rows
};

// One warp calls Work::plan(planner &). Half of the registers are left to the small kernels.
// Several rows take more, as spilling would cost them more than that overlap gains.
template <typename Work>
__global__ void __maxnreg__(Work::SEVERAL ? 64 : 48)
    kernel(const __grid_constant__ settings common, const __grid_constant__ Work work) {
    extern __shared__ __align__(128) uint8_t memory[];
    __shared__ pipeline line;
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
    int of_warp = common.lanes_arrive_singly ? WARP : 1; // arrivals
    if (warp < 4 && lane < (warp == 0 ? MAX_JOBS : warp == 1 ? 1 : MAX_STAGES)) {
        mbarrier &own = warp == 0   ? line.job_ready[lane]
                        : warp == 1 ? line.inputs_ready
                        : warp == 2 ? line.stages[lane].full
                                    : line.stages[lane].free;
        own.init(warp == 0   ? planner::arrivals(Work::SEVERAL)
                 : warp == 1 ? 1
                 : warp == 2 ? fetcher::ARRIVALS
                             : WARPS * of_warp);
    }
    if (Work::SEVERAL && warp == 4 && lane < NARROW_ROWS + 2)
        (lane < NARROW_ROWS    ? line.row_landed[lane]
         : lane == NARROW_ROWS ? line.shares.full
                               : line.shares.free)
            .init(lane < NARROW_ROWS    ? 1
                  : lane == NARROW_ROWS ? WARPS * of_warp
                                        : STORERS * of_warp);
    publish_barriers();
    __syncthreads();

    if (Work::SEVERAL && warp > WARPS + FETCHERS) {
        storer<Work::MAY_GATE>(line, common, memory, threadIdx.x - BLOCK_THREADS).run();
    } else if (warp == WARPS + FETCHERS) {
        planner jobs(line, Work::SEVERAL);
        jobs.finish(work.plan(jobs, common));
        jobs.await_inputs();
    } else if (warp >= WARPS) {
        fetcher(line, common, memory, warp - WARPS).run();
    } else {
        work.prefetch(common);
        multiplier<Work::MAY_GATE, Work::MAY_NORM, Work::SEVERAL>(line, common, memory).run();
    }
}

template <typename Work>
void launch_work(device *dev, settings common, const Work &work) {
    // Beside a run of small kernels, whose loads they would hold up, stages go at about 75% of the
    // speed of an H100's memory.
    constexpr int PACED_CYCLES = 3400, UNPACED_CYCLES = 1000;
    unsigned &small_kernels = reinterpret_cast<gpu_device *>(dev)->since_narrow;
    common.early_cycles = small_kernels > 1 ? PACED_CYCLES : UNPACED_CYCLES;
    common.lanes_arrive_singly = dev->lanes_arrive_singly;
    int threads = BLOCK_THREADS + (Work::SEVERAL ? STORERS * WARP : 0);
    launch(dev, kernel<Work>, {multiprocessors(dev), threads, common.bytes}, common, work);
    small_kernels = 0;
}

} // namespace narrow
