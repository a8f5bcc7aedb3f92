// Sparse attention for few rows or few heads, built for latency.
//
// A cluster has NARROW_HEADS heads of one row, and deals the row's entries to its blocks in tiles
// of 16. Warp w has elements 64 * w .. 64 * w + 63 of the queries, entries and outputs: it loads
// them straight into mma fragments and unpacks them once, to serve as keys and, transposed, as
// values. Only partial logits and probabilities pass through shared memory. At the end each warp
// sends its sums to one block of the cluster, which merges them.
#include "entries.cuh"

namespace {

constexpr int WARPS = ENTRY_DIM / KV8_GROUP, THREADS = WARPS * WARP;
constexpr int TILE = 16;
constexpr int TILES = 5; // at once: a window and 512 picks are one round for MOST_SPLITS blocks
constexpr int ROUND = TILES * TILE;
constexpr int MOST_SPLITS = 8;
constexpr int STEPS = KV8_GROUP / 16;
constexpr int PREFETCHED_ENTRIES = 4096;
static_assert(WARPS == NARROW_HEADS, "a warp also does one head's softmax");

// Rows are padded to spread a warp's accesses over the banks.
struct workspace {
    float logits[WARPS][NARROW_HEADS][ROUND + 4];
    float4 sums[WARPS][STEPS][WARP + 2];       // received: [warp / splits * splits + its block]
    float4 weights[MOST_SPLITS][NARROW_HEADS]; // received: the largest logit, and the total weight
    const char *entries[ROUND];
    alignas(8) float kept[NARROW_HEADS]; // how much of the earlier rounds' sums
    alignas(4) uint16_t probabilities[NARROW_HEADS][ROUND + 8];
    alignas(16) float squares[NARROW_HEADS][WARPS];
    float2 turns[ROTARY_PAIRS];
    mailbox mail;
};

// Thread (g, t) = (lane / 4, lane % 4) has elements 16 * t .. 16 * t + 15 of its warp's 64, for
// head g and for entries g and g + 8 of a tile.
struct slice {
    uint4 low, high;

    __device__ uint2 step(int index) const {
        uint4 half = index < 2 ? low : high;
        return index % 2 ? uint2{half.z, half.w} : uint2{half.x, half.y};
    }
};

using tile_slices = slice[TILES][2];

__device__ void load_entries(const workspace &space, tile_slices &slices) {
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    auto entry = [&](int i) {
        return reinterpret_cast<const packed_entry *>(space.entries[8 * i + lane / 4]);
    };
    if (warp == CODED_GROUPS) {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            slices[i / 2][i % 2] = {};
            if (const packed_entry *from = entry(i)) {
                auto *pairs = reinterpret_cast<const uint4 *>(from->rotated) + 2 * (lane % 4);
                slices[i / 2][i % 2] = {__ldcg(pairs), __ldcg(pairs + 1)};
            }
        }
        return;
    }
    uint4 codes[2 * TILES] = {};
    uint32_t scales[2 * TILES] = {};
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++)
        if (const packed_entry *from = entry(i)) {
            codes[i] = __ldcg(reinterpret_cast<const uint4 *>(from->codes) + 4 * warp + lane % 4);
            scales[i] = __ldcg(&from->scales[warp]);
        }
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++)
        unpack_codes(codes[i], scales[i], slices[i / 2][i % 2].low, slices[i / 2][i % 2].high);
}

__device__ slice load_query(const sparse_attention_args &args, int row_index, int first_head) {
    int lane = threadIdx.x % WARP;
    int column =
        (first_head + lane / 4) * ENTRY_DIM + threadIdx.x / WARP * KV8_GROUP + lane % 4 * 16;
    if (column >= args.queries.width)
        return {};
    auto *pairs = static_cast<const uint4 *>(args.queries.data) +
                  ((size_t)row_index * args.queries.width + column) / 8;
    return {pairs[0], pairs[1]};
}

// The query keeps its length; the softmax divides the logits by its rms.
__device__ void prepare_query(workspace &space, slice &query) {
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    float squares = warp_sum<4>(add_squares(add_squares(0, query.low), query.high));
    if (lane % 4 == 0)
        space.squares[lane / 4][warp] = squares;
    if (warp == CODED_GROUPS) {
        const float2 *turns = space.turns + 8 * (lane % 4);
        query = {rotate_bf16(query.low, turns), rotate_bf16(query.high, turns + 4)};
    }
}

__device__ void write_logits(workspace &space, const tile_slices &slices, slice query) {
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        float logits[4] = {};
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint2 upper = slices[tile][0].step(step), lower = slices[tile][1].step(step);
            mma_bf16(logits, {upper.x, lower.x, upper.y, lower.y}, query.step(step).x,
                     query.step(step).y);
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            space.logits[warp][2 * (lane % 4) + i % 2][TILE * tile + 8 * (i / 2) + lane / 4] =
                logits[i];
    }
}

// Warp h's part of the softmax of head h. `total` is the lane's own.
__device__ void write_probabilities(workspace &space, float epsilon, float &peak, float &total) {
    constexpr int PER_LANE = CEIL_DIV(ROUND, WARP);
    int lane = threadIdx.x % WARP, head = threadIdx.x / WARP;
    auto *parts = reinterpret_cast<const float4 *>(space.squares[head]);
    float4 squares = parts[0] + parts[1];
    float scale = ENTRY_LOGIT_SCALE *
                  rsqrtf((squares.x + squares.y + squares.z + squares.w) / ENTRY_DIM + epsilon);
    float logits[PER_LANE], highest = peak;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        int place = min(i * WARP + lane, ROUND - 1);
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++)
            sum += space.logits[warp][head][place];
        logits[i] = i * WARP + lane < ROUND && space.entries[place] ? scale * sum : -INFINITY;
        highest = fmaxf(highest, logits[i]);
    }
    // One instruction instead of five shuffles: with the magnitudes of negative floats flipped,
    // their bits are in order as integers.
    auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    highest = __int_as_float(flip(__reduce_max_sync(ALL_LANES, flip(__float_as_int(highest)))));
    float kept = fast_exp2(peak - highest);
    peak = highest;
    total *= kept;
    if (lane == 0)
        space.kept[head] = kept;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        float weight = fast_exp2(logits[i] - highest);
        total += weight;
        if (i * WARP + lane < ROUND)
            space.probabilities[head][i * WARP + lane] = pack_bf16(weight, 0);
    }
}

// sums[step][2 * i + e] is for head 2 * t + e and element 16 * (g / 2) + 4 * step + 2 * i + g % 2.
__device__ void add_values(const workspace &space, const tile_slices &slices,
                           float (&sums)[STEPS][4]) {
    int lane = threadIdx.x % WARP;
    float2 kept = reinterpret_cast<const float2 *>(space.kept)[lane % 4];
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i++)
        sums[i / 4][i % 4] *= i % 2 ? kept.y : kept.x;
    auto *weights = reinterpret_cast<const uint32_t *>(space.probabilities[lane / 4]) + lane % 4;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint2 upper = slices[tile][0].step(step), lower = slices[tile][1].step(step);
            mma_bf16(sums[step],
                     {transpose_fragment(upper.x), transpose_fragment(upper.y),
                      transpose_fragment(lower.x), transpose_fragment(lower.y)},
                     weights[8 * tile], weights[8 * tile + 4]);
        }
}

// Block b gets the sums of warps b, b + splits, ..., and every head's weights, from all blocks.
__device__ void exchange(workspace &space, const float (&sums)[STEPS][4], float peak, float total) {
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, splits = gridDim.x;
    auto deliver = [&](int block, float4 *to, float4 value) {
        if (splits > 1)
            space.mail.send(block, to, value);
        else
            *to = value;
    };
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        deliver(warp & (splits - 1), &space.sums[(warp & -splits) + blockIdx.x][step][lane],
                {sums[step][0], sums[step][1], sums[step][2], sums[step][3]});
    total = warp_sum(total);
    if (lane < splits)
        deliver(lane, &space.weights[blockIdx.x][warp], {peak, total, 0, 0});
    if (splits > 1)
        space.mail.wait();
    else
        __syncthreads();
}

// Which of a group's outputs a thread merges: one pair of one head.
struct merged_pair {
    int head, pair, step, word;

    __device__ merged_pair() {
        int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
        int t = 2 * (warp % 2) + lane / 4 % 2;
        head = 2 * t + lane % 2;
        step = lane / 8;
        pair = 8 * (warp / 2) + 2 * step + lane / 2 % 2;
        word = 32 * (warp / 2) + 4 * t + lane % 4; // and 16 later
    }
};

// `output` is the head's, or null.
__device__ void merge(const workspace &space, merged_pair own, float sink, uint32_t *output) {
    int splits = gridDim.x;
    float4 weights[MOST_SPLITS];
    float peak = sink, shares[MOST_SPLITS];
#pragma unroll
    for (int block = 0; block < MOST_SPLITS; block++) {
        weights[block] =
            block < splits ? space.weights[block][own.head] : float4{NO_LOGIT, 0, 0, 0};
        peak = fmaxf(peak, weights[block].x);
    }
    float total = fast_exp2(sink - peak);
#pragma unroll
    for (int block = 0; block < MOST_SPLITS; block++) {
        shares[block] = fast_exp2(weights[block].x - peak);
        total += shares[block] * weights[block].y;
    }
    float scale = __fdividef(1, total);
#pragma unroll 1
    for (int first = 0; first < WARPS; first += splits) {
        float2 sum = {};
#pragma unroll
        for (int block = 0; block < MOST_SPLITS; block++)
            if (block < splits) {
                const float *words = &space.sums[first + block][own.step][0].x + own.word;
                sum = {sum.x + shares[block] * words[0], sum.y + shares[block] * words[16]};
            }
        int group = first + blockIdx.x;
        if (group == CODED_GROUPS)
            sum = rotate_back(sum, space.turns[own.pair]);
        if (output)
            output[group * (KV8_GROUP / 2) + own.pair] = pack_bf16(scale * sum.x, scale * sum.y);
    }
}

// While the picks are being made, brings into L2 the window and, if they are few, all the entries
// that might be picked.
__device__ void prefetch_candidates(const entry_list &list, int thread, int threads) {
    if (thread < WINDOW)
        if (const char *entry = list[thread])
            prefetch_to_l2(entry, sizeof(packed_entry));
    const sparse_attention_args &args = list.args;
    if (args.cache.ratio != OVERLAP_RATIO || list.complete > PREFETCHED_ENTRIES / args.batch.count)
        return;
    constexpr int RUN = 4;
    for (int index = RUN * thread; index < list.complete; index += RUN * threads)
        prefetch_to_l2(compressed_entry(args.batch, args.cache, list.row.slot, index),
                       RUN * sizeof(packed_entry));
}

__global__ void __launch_bounds__(THREADS, 2)
    attend_sparse_narrow(const __grid_constant__ sparse_attention_args args) {
    __shared__ workspace space;
    start_next();
    int splits = gridDim.x, first_head = blockIdx.y * NARROW_HEADS, row_index = blockIdx.z;
    entry_list list(args, row_index);
    if (list.row.position < 0) {
        wait_for_inputs();
        return;
    }
    merged_pair own;
    int column = (first_head + own.head) * ENTRY_DIM;
    bool present = column < args.queries.width;
    float sink = present ? LOG2_E * args.sinks[first_head + own.head] : 0;
    if (threadIdx.x < ROTARY_PAIRS)
        space.turns[threadIdx.x] = turn_by(list.row.position, args.cache.frequencies[threadIdx.x]);
    if (splits > 1) {
        if (threadIdx.x == 0)
            space.mail.open((THREADS * STEPS + splits * NARROW_HEADS) * sizeof(float4));
        sync_cluster();
    }

    // Without picks, the first round's entries are unpacked before the wait.
    slice query = {};
    if (args.picks) {
        if (splits > 1 && blockIdx.y == 0)
            prefetch_candidates(list, threadIdx.x * splits + blockIdx.x, THREADS * splits);
        wait_for_inputs();
        query = load_query(args, row_index, first_head);
    }
    float sums[STEPS][4] = {}, peak = NO_LOGIT, total = 0;
    int own_place = (threadIdx.x / TILE * splits + blockIdx.x) * TILE + threadIdx.x % TILE;
#pragma unroll 1
    for (int first = 0; first < list.length; first += ROUND * splits) {
        if (threadIdx.x < ROUND)
            space.entries[threadIdx.x] = list[first + own_place];
        __syncthreads();
        tile_slices slices;
        load_entries(space, slices);
        if (first == 0) {
            if (!args.picks) {
                wait_for_inputs();
                query = load_query(args, row_index, first_head);
            }
            prepare_query(space, query);
        }
        write_logits(space, slices, query);
        __syncthreads();
        write_probabilities(space, args.cache.epsilon, peak, total);
        __syncthreads();
        add_values(space, slices, sums);
    }
    exchange(space, sums, peak, total);
    auto *output = static_cast<uint32_t *>(args.output.data) +
                   ((size_t)row_index * args.output.width + column) / 2;
    merge(space, own, sink, present ? output : nullptr);
}

} // namespace

void narrow_sparse_attention(device *dev, const sparse_attention_args &args) {
    int groups = CEIL_DIV(args.queries.width / ENTRY_DIM, NARROW_HEADS);
    int most = args.picks         ? args.pick_count
               : args.cache.ratio ? args.batch.max_length / args.cache.ratio
                                  : 0;
    int splits = 1;
    while (splits < MOST_SPLITS && splits * ROUND < WINDOW + most &&
           splits * groups * args.batch.count <= multiprocessors(dev))
        splits *= 2;
    launch(dev, attend_sparse_narrow,
           {dim3(splits, groups, args.batch.count), THREADS, 0, (unsigned)splits}, args);
}
