// The warps that copy weights into the stages, each its half of every tile.
//
// They use bulk copies, because per-thread ones hold an L1 line each while in flight, and beside
// this much shared memory there are too few lines to cover the latency.
#pragma once

#include "cuda/products/narrow_job.cuh"

namespace narrow {

class fetcher {
  public:
    static constexpr int ARRIVALS = FETCHERS * (WARP + 1);

    __device__ fetcher(pipeline &line, const settings &common, uint8_t *stages, int half)
        : line(line), common(common), stages(stages), half(half) {}

    __device__ __forceinline__ void run() {
        due = clock() + half * common.early_cycles / FETCHERS;
#pragma unroll 1
        for (int index = 0;; index++) {
            line.job_ready[index].wait(0);
            const job &work = line.jobs[index];
            if (work.first_tile == work.end_tile)
                break;
            fetch_job(work);
        }
        prefetch(line.upcoming);
        // A warp's end would not wait for its copies, and the multipliers' waits have no deadline.
        while (in_flight)
            await_oldest();
    }

  private:
    // More bytes in flight than the latency needs only make a queue, in which every other load on
    // the GPU then waits.
    static constexpr int MOST_IN_FLIGHT = 2; // stages

    __device__ __forceinline__ void fetch_job(const job &work) {
        int lane = threadIdx.x % WARP, chunks = work.chunks, rows = work.rows, folds = work.folds;
        int step = common.gated ? HALF_ROWS : TILE_ROWS,
            first = common.gated ? 0 : half * HALF_ROWS;
        unsigned row_bytes = chunks * CHUNK_BYTES;
        matrix_format format = work.format;
        const uint8_t *data = work.data[half], *scales = work.scales[half];
#pragma unroll 1
        for (int row = work.first_tile * step + first, end = work.end_tile * step, chunk = 0;
             row < end;) {
            // Rows past the matrix's end repeat its last.
            int count = min(WARPS, chunks - chunk), top = min(row, rows - 1),
                own_row = min(row + lane / 4, rows - 1);
            const uint8_t *from = data + (size_t)top * row_bytes + chunk * CHUNK_BYTES;
            uint8_t *stage = claim();
            mbarrier &full = line.stages[cursor.slot].full;
            uint8_t *to = stage + STAGE_SCALES + half * HALF_ROWS * SCALE_STRIDE;
            if (format == MATRIX_MXFP4)
                copy_group_scales(to, scales + ((size_t)own_row * chunks + chunk) * CHUNK_SCALES,
                                  count);
            else if (format == MATRIX_FP8)
                copy_tile_scales(to, scales + (top << folds) / FP8_TILE * (chunks >> folds) + chunk,
                                 count >> folds);
            full.arrive_after_copies();
            if (is_elected()) {
                uint32_t rows_to = shared_address(stage) + half * HALF_ROWS * ROW_STRIDE;
                full.arrive_expecting(HALF_ROWS * count * CHUNK_BYTES);
#pragma unroll
                for (int i = 0; i < HALF_ROWS; i++)
                    copy_bulk(rows_to + i * ROW_STRIDE, from + min(i, rows - 1 - top) * row_bytes,
                              count * CHUNK_BYTES, full, policy);
            }
            cursor.advance(common.stages);
            chunk += WARPS;
            row += chunk >= chunks ? step : 0;
            chunk = chunk >= chunks ? 0 : chunk;
        }
    }

    __device__ __forceinline__ void await_oldest() {
        line.stages[oldest.slot].full.wait(oldest.parity);
        oldest.advance(common.stages);
        in_flight--;
    }

    __device__ __forceinline__ uint8_t *claim() {
        if (in_flight == MOST_IN_FLIGHT)
            await_oldest();
        in_flight++;
        while ((int)(due - (unsigned)clock()) > 0 && !line.inputs_ready.has_passed(0))
            __nanosleep(20);
        due += common.early_cycles;
        line.stages[cursor.slot].free.wait(cursor.parity ^ 1);
        return stages + cursor.slot * STAGE_BYTES;
    }

    // The next product's blocks start only as these end, and memory is to stay busy meanwhile.
    __device__ __forceinline__ void prefetch(span upcoming) {
        constexpr int PIECE_BYTES = HALF_ROWS * WARPS * CHUNK_BYTES;
        int end = min(upcoming.bytes, MOST_IN_FLIGHT * FETCHERS * PIECE_BYTES);
#pragma unroll 1
        for (int at = half * PIECE_BYTES; at < end; at += FETCHERS * PIECE_BYTES) {
            if (in_flight)
                await_oldest();
            if (is_elected())
                prefetch_bulk(upcoming.start + at, min(PIECE_BYTES, end - at));
        }
    }

    // Four lanes a row.
    __device__ __forceinline__ static void copy_group_scales(uint8_t *to, const uint8_t *from,
                                                             int chunks) {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < WARPS; i += 4)
            if (int chunk = i + lane % 4; chunk < chunks)
                copy_async<CHUNK_SCALES>(shared_address(to) + lane / 4 * SCALE_STRIDE +
                                             chunk * CHUNK_SCALES,
                                         from + chunk * CHUNK_SCALES);
    }

    __device__ __forceinline__ static void copy_tile_scales(uint8_t *to, const uint8_t *from,
                                                            int chunks) {
        int lane = threadIdx.x % WARP, skew = reinterpret_cast<uintptr_t>(from) % 4;
        if (4 * lane < skew + chunks)
            copy_async<4>(shared_address(to) + 4 * lane, from - skew + 4 * lane);
        to[SKEW_BYTE] = skew;
    }

    pipeline &line;
    const settings &common;
    uint8_t *const stages;
    const int half;
    const uint64_t policy = evict_first_policy();
    stage_cursor cursor, oldest;
    int in_flight = 0;
    unsigned due; // on the SM's clock
};

} // namespace narrow
