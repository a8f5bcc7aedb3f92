// Sparse attention for many rows, built for throughput. A block stays on its SM and takes
// WIDE_HEADS heads of one row after another, in tiles of 64 entries. A tile passes through one of
// two buffers, from warpgroup to warpgroup:
//   the loader gathers and unpacks the entries;
//   the scorer holds the queries, and makes logits and probabilities;
//   two adders each sum half of the output's elements.
#include "entries.cuh"
#include "panel.cuh"

namespace {

constexpr int THREADS = 4 * WARPGROUP;
constexpr int TILE = 64, STEPS = TILE / 16;
constexpr int WARP_LINES = 16; // heads or entries
constexpr int PANELS = ENTRY_DIM / 64, HALF = PANELS / 2;
constexpr int LOOKED_UP = 10;  // tiles at once: a window and 512 picks
constexpr int TURNED_ROWS = 3; // the scorer may be two rows ahead of the adders
// Sums are rescaled only for a logit this much above their reference, which F16 has room for.
constexpr float LOGIT_SLACK = 8;

// Named barriers. All but the first take two numbers: for each adder, or else for each buffer.
enum barrier {
    QUERIES = 1,
    ADDED,
    HALF_FILLED = ADDED + 2,
    FILLED = HALF_FILLED + 2,
    WEIGHED = FILLED + 2,
    EMPTIED = WEIGHED + 2
};

struct workspace {
    panel queries[PANELS], entries[2][PANELS];
    // From each thread of the scorer to the same one of each adder. The factors are for its two
    // heads: the share of the sums kept, and at the end 1 / total weight.
    uint4 probabilities[2][STEPS][WARPGROUP];
    float4 factors[2][WARPGROUP];
    float2 turns[TURNED_ROWS][WARPGROUP / WARP][ROTARY_PAIRS]; // a copy for each warp
    const char *found[LOOKED_UP][TILE];
    alignas(8) uint16_t present[2][TILE / WARP_LINES]; // a bit for each entry
    bool last[2];                                      // of its row
    mbarrier queries_copied[WARPGROUP / WARP];
};

struct wide_job {
    CUtensorMap heads; // of one row of the queries or the output, in boxes of WARP_LINES
    sparse_attention_args args;
};

__device__ int own_warp() {
    return threadIdx.x % WARPGROUP / WARP;
}

// The first of a thread's two heads or entries; the other is eight later.
__device__ int own_line() {
    return own_warp() * WARP_LINES + threadIdx.x % WARP / 4;
}

__device__ const uint16_t *row_of(tensor rows, int row_index) {
    return static_cast<uint16_t *>(rows.data) + (size_t)row_index * rows.width;
}

__device__ bool has_heads(const wide_job &job, int warp) {
    return (blockIdx.y * WIDE_HEADS + warp * WARP_LINES) * ENTRY_DIM < job.args.queries.width;
}

// A panel of a warp's heads.
__device__ box box_of(const wide_job &job, tensor rows, int row_index, int warp, int panel_index) {
    return {&job.heads, row_of(rows, row_index), (int)blockIdx.y * WIDE_HEADS + warp * WARP_LINES,
            panel_index};
}

// Thread t has the t-th sixteen elements of a panel's line.
__device__ void store_slice(panel &to, int line, slice from) {
#pragma unroll
    for (int i = 0; i < 2; i++)
        to.chunk(line, 2 * (threadIdx.x % 4) + i) = {from.pairs[4 * i], from.pairs[4 * i + 1],
                                                     from.pairs[4 * i + 2], from.pairs[4 * i + 3]};
}

// The loader.

// The places that a row needs, to the tile, leaving out a tail of empty picks. A whole warp calls
// this.
__device__ int used_places(const entry_list &list) {
    if (!list.args.picks || list.complete >= list.args.pick_count)
        return list.length;
    int used = 0;
#pragma unroll 4
    for (int first = WINDOW; first < list.length; first += WARP)
        used = list.holds(list.index_at(first + threadIdx.x % WARP)) ? first + 1 : used;
    return max(WINDOW, __reduce_max_sync(ALL_LANES, used));
}

// Finds the warp's entries of the next tiles, with the loads of each kind side by side. An empty
// place gets the row's own entry, to be masked. Lane i is given the bits of those present in tile
// i.
__device__ uint32_t look_up(const entry_list &list, workspace &space, int first) {
    constexpr int EACH = LOOKED_UP / 2;
    int lane = threadIdx.x % WARP,
        own = lane / WARP_LINES * TILE + own_warp() * WARP_LINES + lane % WARP_LINES;
    int indices[EACH], pages[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++)
        indices[i] = list.index_at(first + 2 * TILE * i + own);
#pragma unroll
    for (int i = 0; i < EACH; i++)
        pages[i] = list.page_of(indices[i]);
    const char *in_window = list.in_window(first + own);
    uint32_t present = 0;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const char *entry = list.holds(indices[i]) ? list.in_page(pages[i], indices[i])
                            : i                    ? nullptr
                                                   : in_window;
        (&space.found[2 * i][0])[own] = entry ? entry : list.own_entry();
        uint32_t bits = __ballot_sync(ALL_LANES, entry != nullptr);
        present = lane / 2 == i ? bits >> lane % 2 * WARP_LINES : present;
    }
    __syncwarp();
    return present;
}

// A quarter of an entry: a slice of each panel. Entries straddle sectors, so they are read through
// L1, which joins the requests for one line. It has room for only half a tile's.
struct entry_quarter {
    uint4 pieces[PANELS + 1];
    uint32_t scales[2];

    __device__ void load(const char *from, int half) {
        auto *entry = reinterpret_cast<const packed_entry *>(from);
        int quarter = threadIdx.x % 4;
        scales[half] = __ldca(reinterpret_cast<const uint32_t *>(entry->scales) + half);
#pragma unroll
        for (int i = HALF * half; i < HALF + (HALF + 1) * half; i++)
            pieces[i] = __ldca(i < CODED_GROUPS
                                   ? reinterpret_cast<const uint4 *>(entry->codes) + 4 * i + quarter
                                   : reinterpret_cast<const uint4 *>(entry->rotated) + 2 * quarter +
                                         i - CODED_GROUPS);
    }

    __device__ slice unpack(int i) const {
        return i < CODED_GROUPS
                   ? slice_of_codes(pieces[i], scales[i / HALF] >> 8 * (i % HALF) & 0xff)
                   : slice_of_bf16(pieces[i], pieces[i + 1]);
    }
};

// Passes on `count` tiles that have been looked up. `sent` counts all that the block has had.
__device__ void send_tiles(workspace &space, int count, uint32_t present, bool ends_row,
                           unsigned &sent) {
    entry_quarter quarters[2];
    auto load = [&](int tile, int half) {
        quarters[0].load(space.found[tile][own_line()], half);
        quarters[1].load(space.found[tile][own_line() + 8], half);
    };
    load(0, 0);
    load(0, 1);
    for (int tile = 0; tile < count; tile++, sent++) {
        int buffer = sent % 2;
        if (sent >= 2)
            wait_at(EMPTIED + buffer, 3 * WARPGROUP);
        if (threadIdx.x % WARP == tile)
            space.present[buffer][own_warp()] = present;
        if (threadIdx.x % WARPGROUP == 0)
            space.last[buffer] = ends_row && tile + 1 == count;
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int i = 2 * HALF * half; i < 2 * HALF * (half + 1); i++)
                store_slice(space.entries[buffer][i / 2], own_line() + i % 2 * 8,
                            quarters[i % 2].unpack(i / 2));
            arrive_at((half ? FILLED : HALF_FILLED) + buffer, 2 * WARPGROUP);
            if (tile + 1 < count)
                load(tile + 1, half);
        }
    }
}

__device__ void run_loader(const sparse_attention_args &args, workspace &space) {
    unsigned sent = 0;
    for (int row_index = blockIdx.x; row_index < args.batch.count; row_index += gridDim.x)
        for (int first = 0, left = 1; left > 0; first += LOOKED_UP * TILE) {
            entry_list list(args, row_index);
            int tiles = __shfl_sync(ALL_LANES, CEIL_DIV(used_places(list) - first, TILE), 0);
            uint32_t present = look_up(list, space, first);
            left = tiles - LOOKED_UP;
            send_tiles(space, min(tiles, LOOKED_UP), present, left <= 0, sent);
        }
    for (unsigned tile = sent - 2; tile < sent; tile++)
        wait_at(EMPTIED + tile % 2, 3 * WARPGROUP);
}

// The scorer.

// Starts to copy the warp's heads as they are, and asks L2 for those of the row after.
__device__ void fetch_queries(const wide_job &job, workspace &space, int row_index) {
    const sparse_attention_args &args = job.args;
    int warp = __shfl_sync(ALL_LANES, own_warp(), 0), next = row_index + gridDim.x;
    if (row_index >= args.batch.count || !is_elected())
        return;
    int panels = has_heads(job, warp) ? PANELS : 0;
    space.queries_copied[warp].arrive_expecting(panels * WARP_LINES * LINE_BYTES);
#pragma unroll 1
    for (int i = 0; i < panels; i++)
        copy_box(shared_address(space.queries[i].chunks[warp * WARP_LINES]),
                 box_of(job, args.queries, row_index, warp, i), space.queries_copied[warp],
                 evict_first_policy());
    int first = blockIdx.y * WIDE_HEADS * ENTRY_DIM;
    if (warp == 0 && next < args.batch.count)
        prefetch_to_l2(row_of(args.queries, next) + first,
                       min(args.queries.width - first, WIDE_HEADS * ENTRY_DIM) * sizeof(uint16_t));
}

// Turns the copied heads into slices, in place, and gives the scales of the thread's two. The loops
// stay rolled so that the whole kernel nearly fits in the instruction cache.
__device__ void prepare_queries(workspace &space, const float2 *turns, float epsilon,
                                float (&scales)[2]) {
    int t = threadIdx.x % 4;
    float2 squares[2] = {};
    auto chunk = [&](int panel_index, int i) {
        return space.queries[panel_index].chunk(own_line() + 8 * (i / 2), 2 * t + i % 2);
    };
    uint4 next[] = {chunk(0, 0), chunk(0, 1), chunk(0, 2), chunk(0, 3)};
#pragma unroll 1
    for (int j = 0; j < CODED_GROUPS; j++)
#pragma unroll
        for (int i = 0; i < 2; i++) {
            slice made = slice_of_query(next[2 * i], next[2 * i + 1], squares[i]);
            next[2 * i] = chunk(j + 1, 2 * i);
            next[2 * i + 1] = chunk(j + 1, 2 * i + 1);
            store_slice(space.queries[j], own_line() + 8 * i, made);
        }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        store_slice(space.queries[CODED_GROUPS], own_line() + 8 * i,
                    slice_of_bf16(next[2 * i], next[2 * i + 1], [&](float2 pair, int j) {
                        return rotate_back(add_squares(squares[i], pair),
                                           {turns[8 * t + j].x, -turns[8 * t + j].y});
                    }));
        scales[i] = logit_scale(warp_sum<4>(squares[i].x + squares[i].y), epsilon);
    }
}

// The barriers also gather the queries. The fence is on this side of them because in the loader it
// would wait for the loads in flight.
__device__ void make_logits(const workspace &space, int buffer, panel_sums &logits) {
    uint64_t queries = space.queries[0].columns(0), entries = space.entries[buffer][0].columns(0);
    pin(logits);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        wait_at((half ? FILLED : HALF_FILLED) + buffer, 2 * WARPGROUP);
        publish_shared();
        begin_multiplying();
#pragma unroll
        for (int i = 4 * HALF * half; i < 4 * HALF * (half + 1); i++)
            multiply_panels(logits, advance(queries, i / 4, i % 4), advance(entries, i / 4, i % 4),
                            i > 0);
    }
    finish_multiplying();
    pin(logits);
}

// The softmax of a thread's two heads.
struct head_softmax {
    float scales[2], references[2], totals[2]; // totals are the thread's own

    __device__ void weigh(workspace &space, int buffer, bool last, panel_sums &logits) {
        int lane = threadIdx.x % WARP;
        uint64_t present = *reinterpret_cast<const uint64_t *>(space.present[buffer]);
        if (__any_sync(ALL_LANES, ~present != 0)) {
            present >>= 2 * (lane % 4);
#pragma unroll
            for (int i = 0; i < 32; i++)
                logits[i] = present >> (i / 4 * 8 + i % 2) & 1 ? logits[i] : -INFINITY;
        }
        float peaks[4] = {logits[0], logits[1], logits[2], logits[3]}, kept[2], sums[4] = {};
#pragma unroll
        for (int i = 4; i < 32; i++)
            peaks[i % 4] = fmaxf(peaks[i % 4], logits[i]);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float peak = scales[i] * warp_max<4>(fmaxf(peaks[2 * i], peaks[2 * i + 1]));
            bool raised = peak > references[i] + LOGIT_SLACK;
            kept[i] = raised ? fast_exp2(references[i] - peak) : 1;
            references[i] = raised ? peak : references[i];
        }
#pragma unroll
        for (int i = 0; i < 32; i++) {
            logits[i] = fast_exp2(fmaf(logits[i], scales[i / 2 % 2], -references[i / 2 % 2]));
            sums[i % 4] += logits[i];
        }
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const float *eight = logits + 8 * step;
            space.probabilities[buffer][step][threadIdx.x % WARPGROUP] = {
                pack_f16(eight[0], eight[1]), pack_f16(eight[2], eight[3]),
                pack_f16(eight[4], eight[5]), pack_f16(eight[6], eight[7])};
        }
        float inverses[2] = {};
#pragma unroll
        for (int i = 0; i < 2; i++)
            totals[i] = totals[i] * kept[i] + (sums[2 * i] + sums[2 * i + 1]);
        if (last)
#pragma unroll
            for (int i = 0; i < 2; i++)
                inverses[i] = fast_inverse(warp_sum<4>(totals[i]));
        space.factors[buffer][threadIdx.x % WARPGROUP] = {kept[0], kept[1], inverses[0],
                                                          inverses[1]};
        arrive_at(WEIGHED + buffer, 3 * WARPGROUP);
    }
};

__device__ void run_scorer(const wide_job &job, workspace &space) {
    const sparse_attention_args &args = job.args;
    int lane = threadIdx.x % WARP, buffer = 0, position = args.batch.rows[blockIdx.x].position;
    fetch_queries(job, space, blockIdx.x);
    float frequency = args.cache.frequencies[lane], sinks[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int head =
            min(blockIdx.y * WIDE_HEADS + own_line() + 8 * i, args.queries.width / ENTRY_DIM - 1);
        sinks[i] = fmaxf(LOG2_E * args.sinks[head], NO_LOGIT);
    }
    for (int row_index = blockIdx.x, done = 0; row_index < args.batch.count;
         row_index += gridDim.x, done++) {
        float first_weight = lane % 4 == 0; // the sink's
        head_softmax softmax = {{}, {sinks[0], sinks[1]}, {first_weight, first_weight}};
        float2 *turns = space.turns[done % TURNED_ROWS][own_warp()];
        turns[lane] = turn_by(position, frequency);
        position = args.batch.rows[min(row_index + gridDim.x, args.batch.count - 1)].position;
        __syncwarp();
        space.queries_copied[own_warp()].wait(done % 2);
        prepare_queries(space, turns, args.cache.epsilon, softmax.scales);
        panel_sums logits = {};
        for (bool last = false; !last; buffer ^= 1) {
            make_logits(space, __shfl_sync(ALL_LANES, buffer, 0), logits);
            last = __any_sync(ALL_LANES, space.last[buffer]);
            if (last) {
                wait_at(QUERIES, WARPGROUP);
                fetch_queries(job, space, row_index + gridDim.x);
                __syncwarp();
            }
            softmax.weigh(space, buffer, last, logits);
        }
    }
}

// The adders.

using half_sums = float[2][64];

// The output leaves through the panels that the adder has just read, as stores to global memory
// would hold up every warp's use of shared memory.
__device__ void write_output(const wide_job &job, int row_index, int half, half_sums &sums,
                             float4 factors, const float2 *turns, panel *panels) {
    int lane = threadIdx.x % WARP, warp = __shfl_sync(ALL_LANES, own_warp(), 0);
    if (half)
#pragma unroll
        for (int i = 32; i < 64; i += 2) {
            float2 pair =
                rotate_back({sums[1][i], sums[1][i + 1]}, turns[(i - 32) / 4 * 4 + lane % 4]);
            sums[1][i] = pair.x;
            sums[1][i + 1] = pair.y;
        }
    wait_at(ADDED + half, WARPGROUP);
#pragma unroll
    for (int i = 0; i < HALF; i++) {
#pragma unroll
        for (int step = 0; step < 4; step++) {
            auto pair = [&](int j) {
                const float *two = &sums[i / 2][i % 2 * 32 + 8 * step + 2 * j];
                float scale = j % 2 ? factors.w : factors.z;
                return pack_bf16(scale * two[0], scale * two[1]);
            };
            store_fragments(shared_address(&panels[i].chunk(warp * WARP_LINES + lane % 16,
                                                            2 * step + lane / 16)),
                            {pair(0), pair(1), pair(2), pair(3)});
        }
        publish_shared();
        __syncwarp();
        if (has_heads(job, warp) && is_elected())
            store_box(box_of(job, job.args.output, row_index, warp, half * HALF + i),
                      panels[i].chunks[warp * WARP_LINES]);
    }
    finish_storing();
    __syncwarp();
}

__device__ void run_adder(const wide_job &job, workspace &space, int half) {
    int thread = threadIdx.x % WARPGROUP, buffer = 0;
    for (int row_index = blockIdx.x, done = 0; row_index < job.args.batch.count;
         row_index += gridDim.x, done++) {
        half_sums sums = {};
        for (bool last = false; !last; buffer ^= 1) {
            panel *values = space.entries[buffer] + half * HALF;
            wait_at(WEIGHED + buffer, 3 * WARPGROUP);
            last = __any_sync(ALL_LANES, space.last[buffer]);
            float4 factors = space.factors[buffer][thread];
            if (__any_sync(ALL_LANES, factors.x != 1 || factors.y != 1))
#pragma unroll
                for (int i = 0; i < 32 * HALF; i++)
                    sums[i / 64][i % 64] *= i / 2 % 2 ? factors.y : factors.x;
                    // There are registers for half of the probabilities; the other adder fills the
                    // pause.
#pragma unroll
            for (int step = 0; step < STEPS; step += 2) {
                uint4 probabilities[] = {space.probabilities[buffer][step][thread],
                                         space.probabilities[buffer][step + 1][thread]};
                pin(probabilities[0]), pin(probabilities[1]), pin(sums[0]), pin(sums[1]);
                begin_multiplying();
#pragma unroll
                for (int i = 0; i < 4; i++)
                    multiply_two_panels(sums[i % 2], probabilities[i / 2],
                                        values[i % 2 * 2].rows(step + i / 2));
                finish_multiplying();
                pin(sums[0]), pin(sums[1]);
            }
            if (last)
                write_output(job, row_index, half, sums, space.factors[buffer][thread],
                             space.turns[done % TURNED_ROWS][own_warp()], values);
            arrive_at(EMPTIED + buffer, 3 * WARPGROUP);
        }
    }
}

__global__ void __launch_bounds__(THREADS, 1)
    attend_sparse_wide(const __grid_constant__ wide_job job) {
    extern __shared__ workspace spaces[];
    start_next();
    if (threadIdx.x < WARPGROUP / WARP) {
        spaces[0].queries_copied[threadIdx.x].init(1);
        publish_barriers();
    }
    __syncthreads();
    wait_for_inputs();
    // The four share the 4 * 128 registers a thread that the block starts with.
    int warpgroup = warpgroup_index();
    if (warpgroup < 2) {
        raise_registers<168>();
        run_adder(job, spaces[0], warpgroup);
    } else if (warpgroup == 2) {
        lower_registers<72>();
        run_scorer(job, spaces[0]);
    } else {
        lower_registers<104>();
        run_loader(job.args, spaces[0]);
    }
}

} // namespace

void wide_sparse_attention(device *dev, const sparse_attention_args &args) {
    int groups = CEIL_DIV(args.queries.width / ENTRY_DIM, WIDE_HEADS);
    int blocks = MIN(args.batch.count, MAX(multiprocessors(dev) / groups, 1));
    wide_job job = {
        map_of_shape(dev, args.queries.width / ENTRY_DIM, ENTRY_DIM * sizeof(uint16_t), WARP_LINES),
        args};
    launch(dev, attend_sparse_wide, {dim3(blocks, groups), THREADS, sizeof(workspace)}, job);
}
