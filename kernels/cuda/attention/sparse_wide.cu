// Sparse attention for many rows, built for throughput. A block stays on its SM and takes
// WIDE_HEADS heads of one row after another, in tiles of 64 entries. A tile passes through one of
// two buffers, from warpgroup to warpgroup:
//   the loader gathers and unpacks the entries;
//   the scorer holds the queries, and makes logits and probabilities;
//   two adders each sum half of the output's elements.
// If there are SMs to spare, the blocks along z take turns at one row's tiles.
#include "entries.cuh"
#include "panel.cuh"

namespace {

constexpr int THREADS = 4 * WARPGROUP;
constexpr int TILE = 64, STEPS = TILE / 16;
constexpr int WARP_LINES = 16; // heads or entries
constexpr int PANELS = ENTRY_DIM / 64, HALF = PANELS / 2;
constexpr int LOOKED_UP = 10;  // tiles at once: a window and 512 picks
constexpr int TURNED_ROWS = 3; // the scorer may be two rows ahead of the adders
// Weights are relative to a logit that is raised only when they outgrow this, which F16 holds.
constexpr float MOST_WEIGHT = 0x1p14f;

// Named barriers. Each half of a buffer's panels is filled and emptied on its own.
enum barrier {
    QUERIES = 1,
    ADDED,                // + half
    FILLED = ADDED + 2,   // + 2 * half + buffer
    EMPTIED = FILLED + 4, // likewise
    WEIGHED = EMPTIED + 4 // + buffer
};

struct workspace {
    panel queries[PANELS], entries[2][PANELS];
    // From each thread of the scorer to the same one of each adder. The factors are for its two
    // heads: the share of the sums kept, and at the end 1 / total weight.
    uint4 probabilities[2][STEPS][WARPGROUP];
    float4 factors[2][WARPGROUP];
    float2 turns[TURNED_ROWS][WARPGROUP / WARP][ROTARY_PAIRS]; // a copy for each warp
    const char *found[LOOKED_UP][TILE];
    uint16_t found_present[LOOKED_UP][TILE / WARP_LINES];
    alignas(8) uint16_t present[2][TILE / WARP_LINES]; // a bit for each entry
    bool last[2];                                      // of its row
    mbarrier queries_copied[WARPGROUP / WARP][PANELS];
};

struct wide_job {
    CUtensorMap queries, outputs; // of one row, in boxes of WARP_LINES heads
    tensor output;                // or the splits' results
    float *weights;               // likewise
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
__device__ box box_of(const CUtensorMap &map, tensor rows, int row_index, int warp,
                      int panel_index) {
    return {&map, row_of(rows, row_index), (int)blockIdx.y * WIDE_HEADS + warp * WARP_LINES,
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

// How many of a row's tiles are the block's.
__device__ int own_tiles(const entry_list &list) {
    return (unsigned)(CEIL_DIV(list.length, TILE) + gridDim.z - 1 - blockIdx.z) / gridDim.z;
}

// Finds the warp's entries of the block's tiles from `first` on, with the loads of each kind side
// by side. An empty place gets the row's own entry, to be masked.
__device__ void look_up(const entry_list &list, workspace &space, int first) {
    constexpr int EACH = LOOKED_UP / 2;
    int lane = threadIdx.x % WARP,
        own = lane / WARP_LINES * TILE + own_warp() * WARP_LINES + lane % WARP_LINES;
    int place = ((first + lane / WARP_LINES) * gridDim.z + blockIdx.z) * TILE + own % TILE;
    int indices[EACH], pages[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++)
        indices[i] = list.index_at(place + 2 * TILE * i * gridDim.z);
#pragma unroll
    for (int i = 0; i < EACH; i++)
        pages[i] = list.page_of(indices[i]);
    const char *in_window = list.in_window(place);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const char *entry = list.holds(indices[i]) ? list.in_page(pages[i], indices[i])
                            : i                    ? nullptr
                                                   : in_window;
        (&space.found[2 * i][0])[own] = entry ? entry : list.own_entry();
        uint32_t bits = __ballot_sync(ALL_LANES, entry != nullptr);
        if (lane < 2)
            space.found_present[2 * i + lane][own_warp()] = bits >> lane * WARP_LINES;
    }
    __syncwarp();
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
__device__ void send_tiles(workspace &space, int count, bool ends_row, unsigned &sent) {
    entry_quarter quarters[2];
    auto load = [&](int tile, int half) {
        quarters[0].load(space.found[tile][own_line()], half);
        quarters[1].load(space.found[tile][own_line() + 8], half);
    };
    load(0, 0);
    load(0, 1);
    for (int tile = 0; tile < count; tile++, sent++) {
        int buffer = sent % 2;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (sent >= 2)
                wait_at(EMPTIED + 2 * half + buffer, 2 * WARPGROUP);
            if (half && threadIdx.x % WARP == 0)
                space.present[buffer][own_warp()] = space.found_present[tile][own_warp()];
            if (half && threadIdx.x % WARPGROUP == 0)
                space.last[buffer] = ends_row && tile + 1 == count;
#pragma unroll
            for (int i = 2 * HALF * half; i < 2 * HALF * (half + 1); i++)
                store_slice(space.entries[buffer][i / 2], own_line() + i % 2 * 8,
                            quarters[i % 2].unpack(i / 2));
            arrive_at(FILLED + 2 * half + buffer, 2 * WARPGROUP);
            if (tile + 1 < count)
                load(tile + 1, half);
        }
    }
}

__device__ void run_loader(const sparse_attention_args &args, workspace &space) {
    unsigned sent = 0;
    for (int row_index = blockIdx.x; row_index < args.batch.count; row_index += gridDim.x)
        for (int first = 0, left = 1; left > 0; first += LOOKED_UP) {
            entry_list list(args, row_index);
            int tiles = __shfl_sync(ALL_LANES, own_tiles(list) - first, 0);
            look_up(list, space, first);
            left = tiles - LOOKED_UP;
            send_tiles(space, min(tiles, LOOKED_UP), left <= 0, sent);
        }
    for (int i = 0; i<4; i += sent> 1 ? 1 : 2)
        wait_at(EMPTIED + i, 2 * WARPGROUP);
}

// The scorer.

// Starts to copy the warp's heads as they are, and asks L2 for those of the row after.
__device__ void fetch_queries(const wide_job &job, workspace &space, int row_index) {
    const sparse_attention_args &args = job.args;
    int warp = __shfl_sync(ALL_LANES, own_warp(), 0), next = row_index + gridDim.x;
    if (row_index >= args.batch.count || !is_elected())
        return;
    bool present = has_heads(job, warp);
#pragma unroll 1
    for (int i = 0; i < PANELS; i++) {
        mbarrier &copied = space.queries_copied[warp][i];
        copied.arrive_expecting(present ? WARP_LINES * LINE_BYTES : 0);
        if (present)
            copy_box(shared_address(space.queries[i].chunks[warp * WARP_LINES]),
                     box_of(job.queries, args.queries, row_index, warp, i), copied,
                     evict_first_policy());
    }
    int first = blockIdx.y * WIDE_HEADS * ENTRY_DIM;
    if (warp == 0 && next < args.batch.count)
        prefetch_to_l2(row_of(args.queries, next) + first,
                       min(args.queries.width - first, WIDE_HEADS * ENTRY_DIM) * sizeof(uint16_t));
}

// Turns the copied heads into slices, in place, and gives the scales of the thread's two. The loops
// stay rolled so that the whole kernel nearly fits in the instruction cache.
__device__ void prepare_queries(workspace &space, int parity, const float2 *turns, float epsilon,
                                float (&scales)[2]) {
    int t = threadIdx.x % 4;
    uint4 chunks[2][2];
    auto load = [&](int index) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            chunks[i / 2][i % 2] =
                space.queries[index].chunk(own_line() + 8 * (i / 2), 2 * t + i % 2);
    };
    float2 squares[2] = {};
    space.queries_copied[own_warp()][0].wait(parity);
    load(0);
#pragma unroll 1
    for (int j = 0; j < CODED_GROUPS; j++) {
        space.queries_copied[own_warp()][j + 1].wait_watched(parity);
        slice made[] = {slice_of_query(chunks[0][0], chunks[0][1], squares[0]),
                        slice_of_query(chunks[1][0], chunks[1][1], squares[1])};
        load(j + 1);
        store_slice(space.queries[j], own_line(), made[0]);
        store_slice(space.queries[j], own_line() + 8, made[1]);
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        store_slice(space.queries[CODED_GROUPS], own_line() + 8 * i,
                    slice_of_bf16(chunks[i][0], chunks[i][1], [&](float2 pair, int j) {
                        return rotate_back(add_squares(squares[i], pair),
                                           {turns[8 * t + j].x, -turns[8 * t + j].y});
                    }));
        scales[i] = logit_scale(warp_sum<4>(squares[i].x + squares[i].y), epsilon);
    }
}

// The barriers also gather the queries. The fence is on this side of them because in the loader it
// would wait for the loads in flight.
__device__ void start_logits(const workspace &space, int buffer, panel_sums &logits) {
    uint64_t queries = space.queries[0].columns(0), entries = space.entries[buffer][0].columns(0);
    pin(logits);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        wait_at(FILLED + 2 * half + buffer, 2 * WARPGROUP);
        publish_shared();
        begin_multiplying();
#pragma unroll
        for (int i = 4 * HALF * half; i < 4 * HALF * (half + 1); i++)
            multiply_panels(logits, advance(queries, i / 4, i % 4), advance(entries, i / 4, i % 4),
                            i > 0);
    }
    commit_products();
}

// The softmax of a thread's two heads.
struct head_softmax {
    float scales[2], references[2], totals[2]; // totals are the thread's own until the last tile

    // Gives the share of the earlier sums that is kept.
    __device__ float raise_reference(const panel_sums &logits, int head) {
        float even = -INFINITY, odd = -INFINITY;
#pragma unroll
        for (int i = 2 * head; i < 32; i += 4) {
            even = fmaxf(even, logits[i]);
            odd = fmaxf(odd, logits[i + 1]);
        }
        float before = references[head];
        references[head] = fmaxf(before, scales[head] * warp_max<4>(fmaxf(even, odd)));
        return fast_exp2(before - references[head]);
    }

    __device__ float2 write_probabilities(uint4 (&to)[STEPS][WARPGROUP],
                                          const panel_sums &logits) const {
        float sums[4] = {};
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            float eight[8];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                eight[i] = fast_exp2(
                    fmaf(logits[8 * step + i], scales[i / 2 % 2], -references[i / 2 % 2]));
                sums[i % 4] += eight[i];
            }
            to[step][threadIdx.x % WARPGROUP] = {
                pack_f16(eight[0], eight[1]), pack_f16(eight[2], eight[3]),
                pack_f16(eight[4], eight[5]), pack_f16(eight[6], eight[7])};
        }
        return {sums[0] + sums[1], sums[2] + sums[3]};
    }

    __device__ void weigh(workspace &space, int buffer, bool first, bool last, uint64_t present,
                          bool full, panel_sums &logits) {
        int lane = threadIdx.x % WARP;
        if (!full) {
            present >>= 2 * (lane % 4);
#pragma unroll
            for (int i = 0; i < 32; i++)
                logits[i] = present >> (i / 4 * 8 + i % 2) & 1 ? logits[i] : -INFINITY;
        }
        // The tensor cores wait for this, so it tries without looking for the largest logit.
        float kept[] = {1, 1}, inverses[2] = {};
        float2 added;
#pragma unroll 1
        for (bool raising = first;; raising = true) {
            if (raising) {
                kept[0] = raise_reference(logits, 0);
                kept[1] = raise_reference(logits, 1);
            }
            added = write_probabilities(space.probabilities[buffer], logits);
            if (raising || !__any_sync(ALL_LANES, added.x > MOST_WEIGHT || added.y > MOST_WEIGHT))
                break;
        }
        totals[0] = totals[0] * kept[0] + added.x;
        totals[1] = totals[1] * kept[1] + added.y;
#pragma unroll
        for (int i = 0; last && i < 2; i++) {
            totals[i] = warp_sum<4>(totals[i]);
            inverses[i] = totals[i] == 0 ? 0 : fast_inverse(totals[i]);
        }
        space.factors[buffer][threadIdx.x % WARPGROUP] = {kept[0], kept[1], inverses[0],
                                                          inverses[1]};
        arrive_at(WEIGHED + buffer, 3 * WARPGROUP);
    }
};

template <bool Split>
__device__ void run_scorer(const wide_job &job, workspace &space) {
    const sparse_attention_args &args = job.args;
    int lane = threadIdx.x % WARP, buffer = 0;
    fetch_queries(job, space, blockIdx.x);
    for (int row_index = blockIdx.x, done = 0; row_index < args.batch.count;
         row_index += gridDim.x, done++) {
        float first_weight = lane % 4 == 0 && blockIdx.z == 0; // the sink's
        head_softmax softmax = {{}, {}, {first_weight, first_weight}};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int head = min(blockIdx.y * WIDE_HEADS + own_line() + 8 * i,
                           args.queries.width / ENTRY_DIM - 1);
            softmax.references[i] =
                blockIdx.z ? NO_LOGIT : fmaxf(LOG2_E * args.sinks[head], NO_LOGIT);
        }
        float2 *turns = space.turns[done % TURNED_ROWS][own_warp()];
        turns[lane] = turn_by(args.batch.rows[row_index].position, args.cache.frequencies[lane]);
        __syncwarp();
        prepare_queries(space, done % 2, turns, args.cache.epsilon, softmax.scales);
        panel_sums logits = {};
        for (bool first = true, last = false; !last; buffer ^= 1, first = false) {
            start_logits(space, __shfl_sync(ALL_LANES, buffer, 0), logits);
            last = __any_sync(ALL_LANES, space.last[buffer]);
            uint64_t present = *reinterpret_cast<const uint64_t *>(space.present[buffer]);
            bool full = __all_sync(ALL_LANES, ~present == 0);
            wait_for_products<0>();
            pin(logits);
            if (last) {
                wait_at(QUERIES, WARPGROUP);
                fetch_queries(job, space, row_index + gridDim.x);
                __syncwarp();
            }
            softmax.weigh(space, buffer, first, last, present, full, logits);
        }
        if (Split && lane % 4 < 2 && has_heads(job, own_warp())) {
            size_t head = (size_t)row_index * (args.queries.width / ENTRY_DIM) +
                          blockIdx.y * WIDE_HEADS + own_line() + lane % 2 * 8;
            job.weights[head * gridDim.z + blockIdx.z] =
                lane % 2 ? softmax.references[1] + fast_log2(softmax.totals[1])
                         : softmax.references[0] + fast_log2(softmax.totals[0]);
        }
    }
}

// The adders.

using half_sums = float[2][64];

// The output leaves through the panels that the adder has just read, as stores to global memory
// would hold up every warp's use of shared memory.
template <bool Split>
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
                return (Split ? pack_f16 : pack_bf16)(scale * two[0], scale * two[1]);
            };
            store_fragments(shared_address(&panels[i].chunk(warp * WARP_LINES + lane % 16,
                                                            2 * step + lane / 16)),
                            {pair(0), pair(1), pair(2), pair(3)});
        }
        publish_shared();
        __syncwarp();
        if (has_heads(job, warp) && is_elected())
            store_box(box_of(job.outputs, job.output, row_index, warp,
                             blockIdx.z * PANELS + half * HALF + i),
                      panels[i].chunks[warp * WARP_LINES]);
    }
    finish_storing();
    __syncwarp();
}

template <bool Split>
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
                write_output<Split>(job, row_index, half, sums, space.factors[buffer][thread],
                                    space.turns[done % TURNED_ROWS][own_warp()], values);
            arrive_at(EMPTIED + 2 * half + buffer, 2 * WARPGROUP);
        }
    }
}

template <bool Split>
__global__ void __launch_bounds__(THREADS, 1)
    attend_sparse_wide(const __grid_constant__ wide_job job) {
    extern __shared__ workspace spaces[];
    start_next();
    if (Split && blockIdx.z && own_tiles(entry_list(job.args, blockIdx.x)) == 0)
        return;
    if (threadIdx.x < WARPGROUP / WARP * PANELS) {
        spaces[0].queries_copied[threadIdx.x / PANELS][threadIdx.x % PANELS].init(1);
        publish_barriers();
    }
    __syncthreads();
    wait_for_inputs();
    // The four share the 4 * 128 registers a thread that the block starts with.
    int warpgroup = warpgroup_index();
    if (warpgroup < 2) {
        raise_registers<168>();
        run_adder<Split>(job, spaces[0], warpgroup);
    } else if (warpgroup == 2) {
        lower_registers<72>();
        run_scorer<Split>(job, spaces[0]);
    } else {
        lower_registers<104>();
        run_loader(job.args, spaces[0]);
    }
}

} // namespace

void wide_sparse_attention(device *dev, const sparse_attention_args &args) {
    int heads = args.queries.width / ENTRY_DIM, groups = CEIL_DIV(heads, WIDE_HEADS);
    split_results results;
    if (!plan_sparse_splits(dev, args, TILE, multiprocessors(dev) * WIDE_HEADS, results))
        return;
    int most = MAX(multiprocessors(dev) / groups, 1), blocks = MIN(args.batch.count, most);
    if (int tiles = results.tiles_at(args.batch.max_length); args.picks && tiles > 4)
        results.splits = CEIL_DIV(tiles, CEIL_DIV(tiles, most / blocks));
    bool split = results.splits > 1;
    size_t head_bytes = ENTRY_DIM * sizeof(uint16_t);
    wide_job job = {map_of_shape(dev, heads, head_bytes, WARP_LINES),
                    map_of_shape(dev, heads, results.splits * head_bytes, WARP_LINES),
                    split
                        ? tensor{results.outputs, ELEMENT_BF16, results.splits * args.output.width}
                        : args.output,
                    results.weights, args};
    launch(dev, split ? attend_sparse_wide<true> : attend_sparse_wide<false>,
           {dim3(blocks, groups, results.splits), THREADS, sizeof(workspace)}, job);
    merge_splits(dev, args.batch, results, args.output);
}
