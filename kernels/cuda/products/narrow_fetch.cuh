// The warp that copies weights into the stages.
#pragma once

#include "cuda/products/narrow_job.cuh"

namespace narrow {

// Bulk copies, because per-thread ones hold an L1 line each while in flight, and beside this much
// shared memory there are too few lines to cover the latency.
class fetcher {
  public:
    __device__ fetcher(pipeline &line, uint32_t stages, int knob)
        : line(line), stages(stages), knob(knob) {}

    __device__ job &job_at(int index) {
        return line.jobs[index];
    }

    // The warp has filled in this job.
    __device__ __forceinline__ void fetch(int index) {
        __syncwarp();
        const job &work = line.jobs[index];
        int lane = threadIdx.x % WARP, half = lane / HALF_ROWS % 2, chunks = work.chunks,
            last = work.rows - 1;
        int step = work.gated ? HALF_ROWS : TILE_ROWS, end_tile = work.end_tile;
        matrix_format format = work.format;
        const uint8_t *data = work.data[half], *scales = work.scales[half];
        for (int tile = work.first_tile; tile < end_tile; tile++) {
            // Rows past the matrix's end repeat its last.
            unsigned row = min(tile * step + lane % step, last);
            const uint8_t *weights = data + (size_t)row * (unsigned)(chunks * CHUNK_BYTES);
            uintptr_t row_scales =
                reinterpret_cast<uintptr_t>(scales) +
                (format == MATRIX_FP8 ? row / FP8_TILE : row * CHUNK_SCALES) * chunks;
            uint8_t high_offset = __shfl_sync(ALL_LANES, (unsigned)row_scales % 4, HALF_ROWS);
            for (int chunk = 0; chunk < chunks; chunk += WARPS) {
                int count = min(WARPS, chunks - chunk);
                if (!waited && cursor.parity)
                    scout(work, tile);
                uint32_t stage = claim();
                mbarrier &full = line.stage_full[cursor.slot];
                if (lane == 0) {
                    line.stages[cursor.slot] = {
                        index, tile, chunk, {(uint8_t)(row_scales % 4), high_offset}};
                    full.arrive_expecting(TILE_ROWS * count * CHUNK_BYTES);
                }
                copy_scales(format, stage + STAGE_SCALES, row_scales, chunk, count);
                full.arrive_after_copies();
                if (lane < TILE_ROWS)
                    copy_bulk(stage + lane * ROW_STRIDE, weights + chunk * CHUNK_BYTES,
                              count * CHUNK_BYTES, full, policy);
                cursor.advance();
            }
        }
    }

    __device__ __forceinline__ void await_inputs() {
        if (!waited)
            wait_for_inputs();
        waited = true;
    }

    // The next kernels start now, so that their loads follow this one's without a pause.
    __device__ __forceinline__ void finish() {
        await_inputs();
        start_next();
        claim();
        if (threadIdx.x % WARP == 0) {
            line.stages[cursor.slot].job = -1;
            line.stage_full[cursor.slot].arrive();
        }
        line.stage_full[cursor.slot].arrive();
    }

    static constexpr int ARRIVALS = WARP + 1;

  private:
    // The first round of stages is filled before the kernel's wait.
    __device__ __forceinline__ uint32_t claim() {
        if (cursor.parity)
            await_inputs();
        line.stage_free[cursor.slot].wait(cursor.parity ^ 1);
        return stages + cursor.slot * STAGE_BYTES;
    }

    // Each lane has the scales of row lane % TILE_ROWS.
    __device__ __forceinline__ void copy_scales(matrix_format format, uint32_t to,
                                                uintptr_t row_scales, int chunk, int count) {
        int lane = threadIdx.x % WARP;
        if (format == MATRIX_MXFP4) {
#pragma unroll
            for (int i = 0; i < TILE_ROWS / 4; i++) {
                int row = 4 * i + lane / WARPS, own = lane % WARPS;
                uintptr_t from =
                    __shfl_sync(ALL_LANES, row_scales, row) + (chunk + own) * CHUNK_SCALES;
                if (own < count)
                    copy_async<CHUNK_SCALES>(to + row * SCALE_STRIDE + own * CHUNK_SCALES,
                                             reinterpret_cast<const void *>(from));
            }
        } else if (format == MATRIX_FP8) {
            int word = lane % HALF_ROWS, offset = row_scales % 4;
            if (lane < TILE_ROWS && 4 * word < offset + count)
                copy_async<4>(
                    to + lane / HALF_ROWS * SCALE_STRIDE + 4 * word,
                    reinterpret_cast<const void *>(row_scales - offset + chunk + 4 * word));
        }
    }

    __device__ __forceinline__ void scout(const job &work, int tile) {
        constexpr int PIECE_BYTES = 2048;
        int budget = (knob >> 16 & 255) * 8192, period = (knob >> 24 & 255) * 4,
            step = work.gated ? HALF_ROWS : TILE_ROWS;
        unsigned due = clock();
        size_t row_bytes = work.chunks * CHUNK_BYTES,
               end = min(work.end_tile * step, work.rows) * row_bytes;
        if (threadIdx.x % WARP == 0)
            for (size_t at = tile * step * row_bytes;
                 at < end && budget > 0 && !line.stage_free[0].has_passed(0); at += PIECE_BYTES)
                for (int half = 0; half <= work.gated; half++) {
                    budget -= PIECE_BYTES;
                    asm volatile(
                        "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(work.data[half] + at),
                        "r"((unsigned)min(end - at, (size_t)PIECE_BYTES)));
                    for (due += period; (int)(due - (unsigned)clock()) > 0;)
                        ;
                }
        __syncwarp();
    }

    pipeline &line;
    const uint32_t stages;
    const int knob;
    const uint64_t policy = evict_first_policy();
    ring_cursor<STAGES> cursor;
    bool waited = false;
};

} // namespace narrow
