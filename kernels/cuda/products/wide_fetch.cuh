// The three warps that feed a wide kernel: one lists its tiles, one fetches their weights, and one
// their tokens. For dense jobs, only the last waits for the kernels before.
#pragma once

#include "cuda/attention/instructions.cuh"
#include "cuda/products/wide_job.cuh"

namespace wide {

// Dense tiles go down the weights a band of token tiles at a time, so that the tiles in progress
// share both in L2.
constexpr int BAND = 8;

// The next tile is claimed this many stages before it is needed: any sooner, and a slow block would
// hold work that an idle one could do.
constexpr int NOTICE = 4;

__device__ __forceinline__ void describe_dense(const work &all, int index, tile &part) {
    int token_tiles = CEIL_DIV(all.count, all.tile_tokens), band_tiles = BAND * all.dense_row_tiles;
    int first = index / band_tiles * BAND, width = min(BAND, token_tiles - first);
    int row_tile = index % band_tiles / width, job = 0;
    while (row_tile >= all.jobs[job].row_tiles)
        row_tile -= all.jobs[job++].row_tiles;
    part.job = job;
    part.first_row = row_tile * (all.gated ? HALF_ROWS : TILE_ROWS);
    part.first_token = (first + index % band_tiles % width) * all.tile_tokens;
    part.tokens = min(all.tile_tokens, all.count - part.first_token);
    for (int half = 0; half < 2; half++) {
        const matrix &weight = all.gated && half ? all.jobs[job].up : all.jobs[job].weight;
        part.data[half] = static_cast<const uint8_t *>(weight.data);
        part.scales[half] = weight.scales;
    }
}

// The plan is older than the latest product when `down` begins.
__device__ __forceinline__ void describe_routed(const work &all, int index, tile &part) {
    if (all.gated)
        wait_for_inputs();
    int runs = all.jobs[all.dense_jobs].row_tiles / all.run;
    if (index / runs >= __ldcg(&all.plan.totals->parties))
        return;
    const party &guests = all.plan.parties[index / runs];
    const expert &host = all.table[__ldcg(&guests.expert)];
    part.job = all.dense_jobs;
    part.first_row = index % runs * all.run * (all.gated ? HALF_ROWS : TILE_ROWS);
    part.first_token = __ldcg(&guests.first_slot);
    part.tokens = __ldcg(&guests.count);
    auto fresh = [](const void *pointer) {
        return reinterpret_cast<const uint8_t *>(__ldcg(static_cast<const uintptr_t *>(pointer)));
    };
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const matrix &weight = !all.gated ? host.down : half ? host.up : host.gate;
        part.data[half] = fresh(&weight.data);
        part.scales[half] = fresh(&weight.scales);
    }
}

__device__ __forceinline__ void describe(const work &all, int index, tile &part) {
    int dense_tiles = all.dense_row_tiles * CEIL_DIV(all.count, all.tile_tokens);
    part.job = -1;
    if (index < dense_tiles)
        describe_dense(all, index, part);
    else if (all.claimed)
        describe_routed(all, index - dense_tiles, part);
    if (part.job < 0)
        return;
    int stages = stages_of(all.jobs[part.job].weight), share = blockIdx.x % all.split;
    part.first_stage = stages * share / all.split;
    part.stages = stages * (share + 1) / all.split - part.first_stage;
}

// An MXFP4 tile's scales are consecutive, and reach L2 sooner whole than 8 bytes at a time.
__device__ __forceinline__ void prefetch_scales(const work &all, const tile &part) {
    const matrix &weight = all.jobs[part.job].weight;
    int row_bytes = weight.cols / MXFP4_GROUP;
    int bytes =
        min(all.gated ? HALF_ROWS : TILE_ROWS, weight.rows - part.first_row) * row_bytes & ~15;
    for (int half = 0; weight.format == MATRIX_MXFP4 && bytes && half <= all.gated; half++)
        prefetch_to_l2(part.scales[half] + part.first_row * row_bytes, bytes);
}

template <typename Size>
__device__ __forceinline__ void list_tiles(const work &all, pipeline<Size> &line) {
    int lane = threadIdx.x % WARP, index = blockIdx.x / all.split, left_in_run = 0, before = 0;
    if (all.split > 1)
        arrive_in_cluster();
    ring_cursor<Size::TILE_SLOTS> cursor;
    for (int listed = 0;; listed++, before = cursor.slot, cursor.advance()) {
        tile &part = line.tiles[cursor.slot];
        line.tile_free[cursor.slot].wait(cursor.parity ^ 1);
        if (lane == 0 && left_in_run) {
            part = line.tiles[before];
            part.first_row += all.gated ? HALF_ROWS : TILE_ROWS;
            left_in_run--;
        } else if (lane == 0) {
            if (listed && all.claimed) {
                wait_for_inputs();
                index = gridDim.x + atomicAdd(all.claimed, 1);
            } else if (listed) {
                index += gridDim.x / all.split;
            }
            describe(all, index, part);
            left_in_run = part.job == all.dense_jobs ? all.run - 1 : 0;
        }
        __syncwarp();
        if (part.job < 0)
            break;
        if (lane == 0 && !(all.knob & 8))
            prefetch_scales(all, part);
        line.tile_full[cursor.slot].arrive();
        float *weights = line.pick_weights[cursor.slot];
        if (all.gated)
#pragma unroll 2
            for (int token = lane; token < part.tokens; token += WARP)
                weights[token] =
                    part.job < all.dense_jobs
                        ? 1
                        : all.pick_weights[all.plan.pair_of_slot[part.first_token + token]];
        line.weights_full[cursor.slot].arrive();
        line.tile_wanted.wait(listed & 1);
    }
    line.tile_full[cursor.slot].arrive();

    // These waits are the whole block's deadline.
    if (before != cursor.slot)
        line.tile_free[before].wait(cursor.parity ^ (before > cursor.slot));
    if (all.split > 1)
        wait_for_cluster();
}

// Calls use(tile, its job, its place in the ring) for each of the block's tiles.
template <typename Size, typename Use>
__device__ __forceinline__ void for_each_tile(const work &all, pipeline<Size> &line, Use use) {
    for (ring_cursor<Size::TILE_SLOTS> cursor;; cursor.advance()) {
        line.tile_full[cursor.slot].wait_watched(cursor.parity);
        const tile &part = line.tiles[cursor.slot];
        int job = __shfl_sync(ALL_LANES, part.job, 0);
        if (job < 0)
            return;
        use(part, all.jobs[job], cursor);
        release(line.tile_free[cursor.slot]);
    }
}

// MXFP4 has 8 bytes of scales for each row. FP8 has the aligned word that holds each half's.
__device__ __forceinline__ void fetch_scales(const work &all, const job &task, const tile &part,
                                             int stage, uint32_t to) {
    int lane = threadIdx.x % WARP;
    if (task.weight.format == MATRIX_FP8 && lane < 2) {
        uintptr_t address = reinterpret_cast<uintptr_t>(fp8_scales(task, part, lane) + stage);
        copy_async<4>(to + 4 * lane, reinterpret_cast<const void *>(address & ~uintptr_t(3)));
    } else if (task.weight.format == MATRIX_MXFP4) {
#pragma unroll
        for (int i = 0; i < TILE_ROWS / WARP; i++) {
            int place = i * WARP + lane,
                row = part.first_row + (all.gated ? place % HALF_ROWS : place);
            uint32_t offset = min(row, task.weight.rows - 1) * (task.weight.cols / MXFP4_GROUP) +
                              8 * (part.first_stage + stage);
            copy_async<8>(to + 8 * place, part.scales[i * WARP / HALF_ROWS] + offset);
        }
    }
}

template <typename Size>
__device__ __forceinline__ void fetch_stages(const work &all, pipeline<Size> &line,
                                             uint32_t rings) {
    int lane = threadIdx.x % WARP, ahead = all.stages_ahead;
    uint64_t policy = all.read_once ? evict_first_policy() : evict_normal_policy();
    slot_cursor cursor;
    for_each_tile(all, line, [&](const tile &part, const job &task, auto) {
        int second = !all.gated && (all.knob & 4 || part.first_row + HALF_ROWS < task.weight.rows)
                         ? HALF_ROWS
                         : 0;
        auto half_box = [&](int half, int stage) {
            return box{&task.weight_map, part.data[half], part.first_row + half * second,
                       part.first_stage + stage};
        };
        for (int stage = 0; stage < part.stages; stage++, cursor.advance(all.stage_slots)) {
            if (ahead && stage == all.stage_slots) {
                for (int i = lane; i < 2 * min(ahead, part.stages - stage); i += WARP)
                    prefetch_box(half_box(i % 2, stage + i / 2));
                ahead = 0;
            }
            uint32_t to = rings + stage_offset(cursor.slot);
            mbarrier &full = line.stage_full[cursor.slot];
            line.stage_free[cursor.slot].wait_watched(cursor.parity ^ 1);
            if (stage == max(part.stages - NOTICE, 0) && lane == 0)
                line.tile_wanted.arrive();
            if (lane == 0) {
                full.arrive_expecting(STAGE_SCALES);
                copy_box(to, half_box(0, stage), full, policy);
                copy_box(to + HALF_ROWS * LINE_BYTES, half_box(1, stage), full, policy);
            }
            fetch_scales(all, task, part, stage, to + STAGE_SCALES);
            full.arrive_after_copies();
        }
    });
    TRACE(3);
    commit_copies();
    wait_for_copies<0>();
}

// A thread's sums are of tokens 2 q, 2 q + 1, 2 q + 8 and 2 q + 9 of each 16, so their scales go
// together.
__device__ __forceinline__ int scale_place(int token) {
    return (token & ~14) | (token & 6) << 1 | (token & 8) >> 2;
}

template <typename Size>
__device__ __forceinline__ void fetch_panels(const work &all, pipeline<Size> &line,
                                             uint32_t rings) {
    constexpr int BOX_BYTES = Size::BOX_TOKENS * LINE_BYTES;
    int lane = threadIdx.x % WARP;
    uint64_t policy = evict_normal_policy();
    slot_cursor cursor;
    if (lane < all.dense_jobs)
        prefetch_map(&all.jobs[lane].input_map);
    wait_for_inputs();
    TRACE(1);
    int until = all.knob >> 8;
    if (all.knob & 1)
        start_next();
    for_each_tile(all, line, [&](const tile &part, const job &task, auto) {
        int each = panels_per_stage(task), tokens = part.tokens;
        int group = part.first_row / task.group_rows, boxes = CEIL_DIV(tokens, Size::BOX_TOKENS);
        int first = (group * stages_of(task.weight) + part.first_stage) * each;
        for (int panel = first, end = first + part.stages * each; panel < end; panel++) {
            uint32_t to = rings + panel_offset(all, cursor.slot);
            mbarrier &full = line.panel_full[cursor.slot];
            line.panel_free[cursor.slot].wait_watched(cursor.parity ^ 1);
            if (lane == 0) {
                full.arrive_expecting(boxes * BOX_BYTES);
#pragma unroll 1
                for (int i = 0; i < boxes; i++)
                    copy_box(to + i * BOX_BYTES,
                             {&task.input_map, task.input.data,
                              part.first_token + i * Size::BOX_TOKENS, panel},
                             full, policy);
            }
            if (task.input.form != AS_BF16) {
                const float *scales =
                    task.input.scales + (size_t)panel * task.input.rows + part.first_token + lane;
                to += all.tile_tokens * LINE_BYTES + 4 * scale_place(lane);
#pragma unroll
                for (int token = 0; token < Size::TOKENS; token += WARP)
                    if (token + lane < tokens)
                        copy_async<4>(to + 4 * token, scales + token);
            }
            full.arrive_after_copies();
            cursor.advance(all.panel_slots);
            if (--until == 0)
                start_next();
        }
    });
    // Only now, so that the next product's first weights travel while memory would be idle.
    start_next();
    commit_copies();
    wait_for_copies<0>();
}

} // namespace wide
