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
constexpr int PANELS = ENTRY_DIM / 64, HALF = PANELS / 2;
constexpr int LOOKED_UP = 10;  // tiles at once: a window and 512 picks
constexpr int TURNED_ROWS = 3; // the scorer may be two rows ahead of the adders
// Sums are rescaled only for a logit this much above their reference, which F16 has room for.
constexpr float LOGIT_SLACK = 8;

// Named barriers; all but the first take a number for each buffer.
enum barrier {
    QUERIES = 1,
    HALF_FILLED,
    FILLED = HALF_FILLED + 2,
    WEIGHED = FILLED + 2,
    EMPTIED = WEIGHED + 2
};

struct workspace {
    panel queries[PANELS], entries[2][PANELS], probabilities[2];
    alignas(8) uint16_t present[2][TILE / 16]; // a bit for each entry
    float2 factors[2][WIDE_HEADS]; // the share of the sums kept; at the end, 1 / total weight
    bool last[2];                  // of its row
    const char *found[LOOKED_UP][TILE];
    float2 turns[TURNED_ROWS][WARPGROUP / WARP][ROTARY_PAIRS]; // a copy for each warp
};

// Where the block's heads start in a row.
__device__ uint16_t *heads_of(tensor rows, int row_index) {
    return static_cast<uint16_t *>(rows.data) + (size_t)row_index * rows.width +
           blockIdx.y * WIDE_HEADS * ENTRY_DIM;
}

__device__ int head_count(const sparse_attention_args &args) {
    return min(args.queries.width / ENTRY_DIM - (int)blockIdx.y * WIDE_HEADS, WIDE_HEADS);
}

__device__ int own_warp() {
    return threadIdx.x % WARPGROUP / WARP;
}

// The first of a thread's two heads or entries; the other is eight later.
__device__ int own_line() {
    return own_warp() * 16 + threadIdx.x % WARP / 4;
}

// Even pairs go before odd ones, so that an adder's thread ends with four adjacent elements.
__device__ void store_slice(panel &to, int line, slice from) {
#pragma unroll
    for (int i = 0; i < 2; i++)
        to.chunk(line, 2 * (threadIdx.x % 4) + i) = {from.pairs[i], from.pairs[2 + i],
                                                     from.pairs[4 + i], from.pairs[6 + i]};
}

// The loader.

// The places that a row needs, leaving out a tail of empty picks. A whole warp calls this.
__device__ int used_places(const entry_list &list) {
    if (!list.args.picks || list.complete >= list.args.pick_count)
        return list.length;
    int used = 0;
#pragma unroll 8
    for (int i = threadIdx.x % WARP; i < list.args.pick_count; i += WARP)
        used = list.holds(list.pick(i)) ? i + 1 : used;
    return WINDOW + __reduce_max_sync(ALL_LANES, used);
}

// Finds the warp's entries of the next tiles, with the loads of each kind side by side.
__device__ void look_up(const entry_list &list, workspace &space, int first) {
    constexpr int EACH = LOOKED_UP / 2;
    const sparse_attention_args &args = list.args;
    int own = threadIdx.x % WARP / 16 * TILE + own_warp() * 16 + threadIdx.x % 16;
    int indices[EACH], pages[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++)
        indices[i] = list.index_at(first + 2 * TILE * i + own);
#pragma unroll
    for (int i = 0; i < EACH; i++)
        pages[i] = list.holds(indices[i])
                       ? load_page(args.batch, list.row.slot, indices[i] >> page_shift(args.cache))
                       : 0;
    const char *in_window = list.in_window(first + own);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < EACH; i++)
        (&space.found[2 * i][0])[own] = list.holds(indices[i])
                                            ? entry_in_page(args.cache, pages[i], indices[i])
                                        : i ? nullptr
                                            : in_window;
    __syncwarp();
}

// A quarter of an entry: a slice of each panel. Entries straddle sectors, so they are read through
// L1, which joins the requests for one line.
struct entry_quarter {
    uint4 codes[CODED_GROUPS], rotated[2];
    uint2 scales;

    __device__ explicit entry_quarter(const char *from) {
        auto *entry = reinterpret_cast<const packed_entry *>(from);
        int quarter = threadIdx.x % 4;
        scales = __ldca(reinterpret_cast<const uint2 *>(entry->scales));
#pragma unroll
        for (int i = 0; i < CODED_GROUPS; i++)
            codes[i] = __ldca(reinterpret_cast<const uint4 *>(entry->codes) + 4 * i + quarter);
#pragma unroll
        for (int i = 0; i < 2; i++)
            rotated[i] = __ldca(reinterpret_cast<const uint4 *>(entry->rotated) + 2 * quarter + i);
    }

    __device__ slice unpack(int i) const {
        return i < CODED_GROUPS
                   ? slice_of_codes(codes[i], (i < 4 ? scales.x : scales.y) >> 8 * (i % 4) & 0xff)
                   : slice_of_bf16(rotated[0], rotated[1]);
    }
};

__device__ void run_loader(const sparse_attention_args &args, workspace &space) {
    unsigned tiles = 0;
    for (int row_index = blockIdx.x; row_index < args.batch.count; row_index += gridDim.x) {
        entry_list list(args, row_index);
        int length = used_places(list);
        for (int first = 0, tile = LOOKED_UP; first < length; first += TILE, tile++, tiles++) {
            if (tile == LOOKED_UP) {
                look_up(list, space, first);
                tile = 0;
            }
            // An empty place gets the row's own entry, and is masked.
            const char *own = entry_at(args.cache, args.cache.fresh, row_index);
            const char *const *found = space.found[tile];
            entry_quarter upper(found[own_line()] ? found[own_line()] : own);
            entry_quarter lower(found[own_line() + 8] ? found[own_line() + 8] : own);
            uint32_t present =
                __ballot_sync(ALL_LANES, found[own_warp() * 16 + threadIdx.x % 16] != nullptr);
            int buffer = tiles % 2;
            if (tiles >= 2)
                wait_at(EMPTIED + buffer, 3 * WARPGROUP);
            if (threadIdx.x % WARP == 0)
                space.present[buffer][own_warp()] = present;
            if (threadIdx.x % WARPGROUP == 0)
                space.last[buffer] = first + TILE >= length;
#pragma unroll
            for (int i = 0; i < PANELS; i++) {
                store_slice(space.entries[buffer][i], own_line(), upper.unpack(i));
                store_slice(space.entries[buffer][i], own_line() + 8, lower.unpack(i));
                if (i % HALF == HALF - 1) {
                    publish_shared();
                    arrive_at((i < HALF ? HALF_FILLED : FILLED) + buffer, 2 * WARPGROUP);
                }
            }
        }
    }
    for (unsigned tile = tiles - 2; tile < tiles; tile++)
        wait_at(EMPTIED + tile % 2, 3 * WARPGROUP);
}

// The scorer.

// Starts to copy the warp's heads as they are, and asks L2 for those of the row after.
__device__ void fetch_queries(const sparse_attention_args &args, workspace &space, int row_index) {
    int lane = threadIdx.x % WARP, heads = head_count(args);
    if (row_index >= args.batch.count)
        return;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int head = own_warp() * 16 + 4 * i + lane / 8;
        const uint16_t *from =
            heads_of(args.queries, row_index) + min(head, heads - 1) * ENTRY_DIM + lane % 8 * 8;
        uint32_t to = shared_address(&space.queries[0].chunk(head, lane % 8));
#pragma unroll
        for (int j = 0; j < PANELS; j++)
            copy_async<16>(to + j * sizeof(panel), from + 64 * j);
    }
    commit_copies();
    if (int next = row_index + gridDim.x; threadIdx.x % WARPGROUP == 0 && next < args.batch.count)
        prefetch_to_l2(heads_of(args.queries, next), heads * ENTRY_DIM * sizeof(uint16_t));
}

// Turns the copied heads into slices, in place, and gives the scales of the thread's two.
__device__ void prepare_queries(workspace &space, const float2 *turns, float epsilon,
                                float (&scales)[2]) {
    int t = threadIdx.x % 4;
    float2 squares[2] = {};
    wait_for_copies<0>();
    __syncwarp();
    auto chunk = [&](int panel_index, int i) {
        return space.queries[panel_index].chunk(own_line() + 8 * (i / 2), 2 * t + i % 2);
    };
    uint4 next[] = {chunk(0, 0), chunk(0, 1), chunk(0, 2), chunk(0, 3)};
#pragma unroll
    for (int j = 0; j < PANELS; j++)
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint4 low = next[2 * i], high = next[2 * i + 1];
            if (j + 1 < PANELS) {
                next[2 * i] = chunk(j + 1, 2 * i);
                next[2 * i + 1] = chunk(j + 1, 2 * i + 1);
            }
            store_slice(space.queries[j], own_line() + 8 * i,
                        j < CODED_GROUPS
                            ? slice_of_query<false>(low, high, nullptr, squares[i])
                            : slice_of_query<true>(low, high, turns + 8 * t, squares[i]));
        }
#pragma unroll
    for (int i = 0; i < 2; i++)
        scales[i] = logit_scale(warp_sum<4>(squares[i].x + squares[i].y), epsilon);
    publish_shared();
    wait_at(QUERIES, WARPGROUP);
}

__device__ void make_logits(const workspace &space, int buffer, panel_sums &logits) {
    pin(logits);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        wait_at((half ? FILLED : HALF_FILLED) + buffer, 2 * WARPGROUP);
        begin_multiplying();
#pragma unroll
        for (int i = 4 * HALF * half; i < 4 * HALF * (half + 1); i++)
            multiply_panels(logits, space.queries[i / 4].columns(i % 4),
                            space.entries[buffer][i / 4].columns(i % 4), i > 0);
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
        if (~present) {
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
            store_fragments(shared_address(&space.probabilities[buffer].chunk(
                                own_warp() * 16 + lane % 16, 2 * step + lane / 16)),
                            {pack_f16(eight[0], eight[1]), pack_f16(eight[2], eight[3]),
                             pack_f16(eight[4], eight[5]), pack_f16(eight[6], eight[7])});
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            totals[i] = totals[i] * kept[i] + (sums[2 * i] + sums[2 * i + 1]);
            float inverse = last ? __fdividef(1, warp_sum<4>(totals[i])) : 0;
            if (lane % 4 == 0)
                space.factors[buffer][own_line() + 8 * i] = {kept[i], inverse};
        }
        publish_shared();
        arrive_at(WEIGHED + buffer, 3 * WARPGROUP);
    }
};

__device__ void run_scorer(const sparse_attention_args &args, workspace &space) {
    int lane = threadIdx.x % WARP, buffer = 0, turned = 0;
    fetch_queries(args, space, blockIdx.x);
    for (int row_index = blockIdx.x; row_index < args.batch.count; row_index += gridDim.x) {
        head_softmax softmax;
#pragma unroll
        for (int i = 0; i < 2; i++) { // the sink is the first logit
            int head = blockIdx.y * WIDE_HEADS + min(own_line() + 8 * i, head_count(args) - 1);
            softmax.references[i] = fmaxf(LOG2_E * args.sinks[head], NO_LOGIT);
            softmax.totals[i] = lane % 4 == 0;
        }
        float2 *turns = space.turns[turned][own_warp()];
        turns[lane] = turn_by(args.batch.rows[row_index].position, args.cache.frequencies[lane]);
        turned = (turned + 1) % TURNED_ROWS;
        prepare_queries(space, turns, args.cache.epsilon, softmax.scales);
        panel_sums logits = {};
        for (bool last = false; !last; buffer ^= 1) {
            make_logits(space, buffer, logits);
            last = space.last[buffer];
            if (last) {
                wait_at(QUERIES, WARPGROUP);
                fetch_queries(args, space, row_index + gridDim.x);
            }
            softmax.weigh(space, buffer, last, logits);
        }
    }
}

// The adders.

using half_sums = float[2][64];

template <bool Second>
__device__ void write_head(const half_sums &sums, int lower, float scale, const float2 *turns,
                           uint2 *output) {
#pragma unroll
    for (int chunk = 0; chunk < 8 * HALF; chunk += 2) {
        auto pair = [&](int odd) {
            const float *two = &sums[chunk / 16][4 * (chunk % 16 + odd) + 2 * lower];
            float2 value = {scale * two[0], scale * two[1]};
            if (Second && chunk / 8 == HALF - 1)
                value = rotate_back(value, turns[4 * (chunk % 8) + 2 * (threadIdx.x % 4) + odd]);
            return pack_bf16(value.x, value.y);
        };
        output[2 * chunk] = {pair(0), pair(1)};
    }
}

template <bool Second>
__device__ void run_adder(const sparse_attention_args &args, workspace &space) {
    int buffer = 0, turned = 0;
    for (int row_index = blockIdx.x; row_index < args.batch.count; row_index += gridDim.x) {
        half_sums sums = {};
        float2 factors[2];
        for (bool last = false; !last; buffer ^= 1) {
            wait_at(WEIGHED + buffer, 3 * WARPGROUP);
            last = space.last[buffer];
            factors[0] = space.factors[buffer][own_line()];
            factors[1] = space.factors[buffer][own_line() + 8];
            if (__any_sync(ALL_LANES, factors[0].x != 1 || factors[1].x != 1))
#pragma unroll
                for (int i = 0; i < 32 * HALF; i++)
                    sums[i / 64][i % 64] *= factors[i / 2 % 2].x;
            pin(sums[0]);
            pin(sums[1]);
            begin_multiplying();
#pragma unroll
            for (int i = 0; i < 2 * STEPS; i++)
                multiply_two_panels(sums[i % 2], space.probabilities[buffer].columns(i / 2),
                                    space.entries[buffer][Second * HALF + i % 2 * 2].rows(i / 2));
            finish_multiplying();
            pin(sums[0]);
            pin(sums[1]);
            arrive_at(EMPTIED + buffer, 3 * WARPGROUP);
        }
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (int head = own_line() + 8 * i; head < head_count(args))
                write_head<Second>(sums, i, factors[i].y, space.turns[turned][own_warp()],
                                   reinterpret_cast<uint2 *>(heads_of(args.output, row_index) +
                                                             head * ENTRY_DIM +
                                                             Second * ENTRY_DIM / 2) +
                                       threadIdx.x % 4);
        turned = (turned + 1) % TURNED_ROWS;
    }
}

__global__ void __launch_bounds__(THREADS, 1)
    attend_sparse_wide(const __grid_constant__ sparse_attention_args args) {
    extern __shared__ workspace spaces[];
    start_next();
    wait_for_inputs();
    // The four share the 4 * 128 registers a thread that the block starts with.
    int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
        raise_registers<160>();
        run_adder<false>(args, spaces[0]);
    } else if (warpgroup == 1) {
        raise_registers<160>();
        run_adder<true>(args, spaces[0]);
    } else if (warpgroup == 2) {
        lower_registers<80>();
        run_scorer(args, spaces[0]);
    } else {
        lower_registers<112>();
        run_loader(args, spaces[0]);
    }
}

} // namespace

void wide_sparse_attention(device *dev, const sparse_attention_args &args) {
    int groups = CEIL_DIV(args.queries.width / ENTRY_DIM, WIDE_HEADS);
    int blocks = MIN(args.batch.count, MAX(multiprocessors(dev) / groups, 1));
    launch(dev, attend_sparse_wide, {dim3(blocks, groups), THREADS, sizeof(workspace)}, args);
}
