// Paged attention on tensor cores. A block has one KV head and some adjacent rows of one sequence;
// each row with each head of the group is a query, 16 to a warp. Keys and values pass through
// shared memory in tiles of 64 positions.
//
// In prefill the four warps have different queries. In decode they have the same 16 and a quarter
// of each tile, and the tiles are dealt to several blocks, whose results a second kernel merges.
#include "attention.cuh"
#include "instructions.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP;
constexpr int TILE = 16 * WARPS, STAGES = 2;
constexpr int DECODE_QUERIES = 16, PREFILL_QUERIES = 16 * WARPS;

struct tiling {
    int group; // heads to a KV head
    int rows;  // to a block
    split_results split;
};

// Rows are padded so that ldmatrix meets no bank conflict.
template <int Dim>
struct stage {
    alignas(16) uint16_t keys[TILE][Dim + 8], values[TILE][Dim + 8];
};

// A warp copies 16 positions, of which lane i has found the offset of number i % 16. Those past
// `last` become zeros, as the cache may hold NaN there.
template <int Dim>
__device__ void copy_tile(const kv_cache &cache, stage<Dim> &to, size_t offset, int first,
                          int last) {
    constexpr int CHUNKS = Dim / 8;
    int lane = threadIdx.x % WARP, column = 8 * (lane % CHUNKS);
#pragma unroll
    for (int i = 0; i < 16; i += WARP / CHUNKS) {
        int place = threadIdx.x / WARP * 16 + i + lane / CHUNKS;
        size_t from = __shfl_sync(ALL_LANES, offset, i + lane / CHUNKS) + column;
        copy_async_or_zero(shared_address(&to.keys[place][column]),
                           static_cast<const uint16_t *>(cache.keys) + from, first + place <= last);
        copy_async_or_zero(shared_address(&to.values[place][column]),
                           static_cast<const uint16_t *>(cache.values) + from,
                           first + place <= last);
    }
}

// A warp's 16 queries. Thread (g, t) = (lane / 4, lane % 4) has parts of queries g and g + 8.
template <int Dim>
struct warp_queries {
    uint32_t fragments[Dim / 16][4];
    int positions[2];
    float peaks[2] = {NO_LOGIT, NO_LOGIT}, totals[2] = {}; // totals are the thread's own
    float sums[Dim / 8][4] = {};

    // Attends to `Keys` places of a tile from `place` on, which is at position `first`.
    template <int Keys>
    __device__ void attend(const stage<Dim> &tile, int place, int first, float scale) {
        int lane = threadIdx.x % WARP;
        float logits[Keys / 8][4] = {};
#pragma unroll
        for (int step = 0; step < Dim / 16; step++)
#pragma unroll
            for (int j = 0; j < Keys / 8; j += 2) {
                uint32_t keys[4];
                load_fragments<false>(
                    keys, shared_address(&tile.keys[place + 8 * j + lane / 16 * 8 + lane % 8]
                                                   [16 * step + lane / 8 % 2 * 8]));
                mma_bf16(logits[j], fragments[step], keys[0], keys[1]);
                mma_bf16(logits[j + 1], fragments[step], keys[2], keys[3]);
            }
        uint32_t weights[Keys / 16][4];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int visible = positions[i] - first - 2 * (lane % 4);
            float highest = peaks[i];
#pragma unroll
            for (int k = 0; k < Keys / 4; k++) {
                float &logit = logits[k / 2][2 * i + k % 2];
                logit = 8 * (k / 2) + k % 2 <= visible ? scale * logit : -INFINITY;
                highest = fmaxf(highest, logit);
            }
            highest = warp_max<4>(highest);
            float kept = fast_exp2(peaks[i] - highest);
            peaks[i] = highest;
            totals[i] *= kept;
#pragma unroll
            for (int k = 0; k < Dim / 4; k++)
                sums[k / 2][2 * i + k % 2] *= kept;
#pragma unroll
            for (int j = 0; j < Keys / 8; j++) {
                float even = fast_exp2(logits[j][2 * i] - highest);
                float odd = fast_exp2(logits[j][2 * i + 1] - highest);
                totals[i] += even + odd;
                weights[j / 2][2 * (j % 2) + i] = pack_bf16(even, odd);
            }
        }
#pragma unroll
        for (int step = 0; step < Keys / 16; step++)
#pragma unroll
            for (int j = 0; j < Dim / 8; j += 2) {
                uint32_t values[4];
                load_fragments<true>(
                    values,
                    shared_address(
                        &tile.values[place + 16 * step + lane % 16][8 * j + lane / 16 * 8]));
                mma_bf16(sums[j], weights[step], values[0], values[1]);
                mma_bf16(sums[j + 1], weights[step], values[2], values[3]);
            }
    }
};

// What the warps of a decode block have found; it takes the place of the stages.
template <int Dim>
struct warp_results {
    alignas(16) float sums[WARPS][DECODE_QUERIES][Dim + 8];
    float2 weights[WARPS][DECODE_QUERIES];
};

struct query_place {
    size_t row;
    int head;
};

// Merges the warps of a decode block, into the output or, if there are splits, the scratch.
template <int Dim, typename Locate>
__device__ void merge_warps(const paged_attention_args &args, const tiling &plan,
                            const warp_queries<Dim> &own, warp_results<Dim> &results, int queries,
                            Locate locate) {
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int query = 8 * i + lane / 4;
        float total = warp_sum<4>(own.totals[i]);
        if (query >= queries)
            continue;
        if (lane % 4 == 0)
            results.weights[warp][query] = {own.peaks[i], total};
#pragma unroll
        for (int j = 0; j < Dim / 8; j++)
            *reinterpret_cast<float2 *>(&results.sums[warp][query][8 * j + 2 * (lane % 4)]) = {
                own.sums[j][2 * i], own.sums[j][2 * i + 1]};
    }
    __syncthreads();
    for (int item = threadIdx.x; item < queries * (Dim / 4); item += THREADS) {
        int query = item / (Dim / 4), column = 4 * (item % (Dim / 4));
        float peak = NO_LOGIT, total = 0;
        float4 sum = {};
#pragma unroll
        for (int other = 0; other < WARPS; other++)
            peak = fmaxf(peak, results.weights[other][query].x);
#pragma unroll
        for (int other = 0; other < WARPS; other++) {
            float share = fast_exp2(results.weights[other][query].x - peak);
            total += share * results.weights[other][query].y;
            sum = sum + share * *reinterpret_cast<float4 *>(&results.sums[other][query][column]);
        }
        query_place at = locate(query);
        sum = __fdividef(1, total) * sum;
        if (gridDim.z == 1) {
            store4(args.output, at.row, at.head * Dim + column, sum);
            continue;
        }
        // A row before the block's last may have no key here, and then no one reads this.
        size_t index = (at.row * gridDim.y * plan.group + at.head) * gridDim.z + blockIdx.z;
        *reinterpret_cast<uint2 *>(plan.split.outputs + index * Dim +
                                   column) = {pack_f16(sum.x, sum.y), pack_f16(sum.z, sum.w)};
        if (column == 0)
            plan.split.weights[index] = peak + __log2f(total);
    }
}

// There is a block for every row, and those of every plan.rows-th row of a sequence do the work.
template <int Dim, bool Decode>
__global__ void __launch_bounds__(THREADS, 3) attend_tiled(paged_attention_args args, tiling plan) {
    extern __shared__ uint4 memory[];
    auto *stages = reinterpret_cast<stage<Dim> *>(memory);
    start_next();
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, kv_head = blockIdx.y;
    int row_index = gridDim.x - 1 - blockIdx.x; // the longest first
    batch_row row = load_row(args.batch, row_index);
    int rows = min(plan.rows, row.ahead + 1), queries = rows * plan.group;
    int last = row.position + rows - 1, first = blockIdx.z * TILE, step = gridDim.z * TILE;
    if (row.position < 0 || row.back % plan.rows || first > last) {
        if (blockIdx.z == 0)
            wait_for_inputs();
        return;
    }
    auto locate = [&](int query) {
        return query_place{(size_t)(row_index + query / plan.group),
                           kv_head * plan.group + query % plan.group};
    };
    auto offset_in = [&](int tile) {
        return kv_offset(args.batch, args.cache, row.slot, kv_head,
                         min(tile + 16 * warp + lane % 16, last));
    };

    // Tiles that end before this step's positions need not wait.
    size_t offsets[STAGES + 1];
#pragma unroll
    for (int i = 0; i <= STAGES; i++)
        offsets[i] = offset_in(first + i * step);
#pragma unroll
    for (int i = 0; i < STAGES; i++) {
        if (int tile = first + i * step; tile <= last) {
            if (tile + TILE > row.position - row.back)
                wait_for_inputs();
            copy_tile(args.cache, stages[i], offsets[i], tile, last);
        }
        commit_copies();
    }
    wait_for_inputs();

    warp_queries<Dim> own;
    int own_query = (Decode ? 0 : 16 * warp) + lane / 4;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        query_place at = locate(min(own_query + 8 * i, queries - 1));
        own.positions[i] = row.position + (int)at.row - row_index;
        auto *pairs = static_cast<const uint32_t *>(args.queries.data) +
                      (at.row * args.queries.width + at.head * Dim) / 2 + lane % 4;
#pragma unroll
        for (int j = 0; j < Dim / 8; j++)
            own.fragments[j / 2][2 * (j % 2) + i] = pairs[4 * j];
    }
    size_t offset = offsets[STAGES];
    for (int turn = 0; first <= last; first += step, turn = (turn + 1) % STAGES) {
        wait_for_copies<STAGES - 1>();
        __syncthreads();
        int place = Decode ? 16 * warp : 0;
        own.template attend<Decode ? 16 : TILE>(stages[turn], place, first + place,
                                                LOG2_E * args.scale);
        __syncthreads();
        if (int tile = first + STAGES * step; tile <= last) {
            copy_tile(args.cache, stages[turn], offset, tile, last);
            offset = offset_in(tile + step);
        }
        commit_copies();
    }

    if constexpr (Decode) {
        static_assert(sizeof(warp_results<Dim>) <= STAGES * sizeof(stage<Dim>));
        merge_warps(args, plan, own, *reinterpret_cast<warp_results<Dim> *>(memory), queries,
                    locate);
    } else {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float scale = __fdividef(1, warp_sum<4>(own.totals[i]));
            query_place at = locate(own_query + 8 * i);
            auto *pairs = static_cast<uint32_t *>(args.output.data) +
                          (at.row * args.output.width + at.head * Dim) / 2 + lane % 4;
            if (own_query + 8 * i < queries)
#pragma unroll
                for (int j = 0; j < Dim / 8; j++)
                    pairs[4 * j] =
                        pack_bf16(scale * own.sums[j][2 * i], scale * own.sums[j][2 * i + 1]);
        }
    }
}

template <int Dim>
void launch_tiled(device *dev, const paged_attention_args &args) {
    int heads = args.queries.width / Dim, kv_heads = args.cache.kv_heads, rows = args.batch.count;
    tiling plan = {heads / kv_heads, 0, {1, TILE, 0, 0, Dim, nullptr, nullptr}};
    bool decode = args.batch.max_run <= RING_SLACK && plan.group <= DECODE_QUERIES;
    plan.rows = (decode ? DECODE_QUERIES : PREFILL_QUERIES) / plan.group;
    // The scratch is what the most blocks would need, so that it never falls as the batch grows.
    int most_blocks = 3 * multiprocessors(dev);
    size_t partials = (size_t)most_blocks * plan.group;
    if (!SCRATCH(dev, {&plan.split.outputs, partials * Dim * sizeof(uint16_t)},
                 {&plan.split.weights, partials * sizeof(float)}))
        return;
    if (decode) {
        // One sequence gets a block an SM, which is all that fits beside a product.
        int most = MIN(multiprocessors(dev) / kv_heads, CEIL_DIV(args.batch.max_length, TILE));
        plan.split.splits = MAX(MIN(most_blocks / (rows * kv_heads), MIN(most, MOST_SPLITS)), 1);
    }
    launch(dev, decode ? attend_tiled<Dim, true> : attend_tiled<Dim, false>,
           {dim3(rows, kv_heads, plan.split.splits), THREADS, STAGES * sizeof(stage<Dim>)}, args,
           plan);
    merge_splits(dev, args.batch, plan.split, args.output);
}

} // namespace

bool tiled_takes(const paged_attention_args &args) {
    const kv_cache &cache = args.cache;
    return cache.type == ELEMENT_BF16 && args.queries.type == ELEMENT_BF16 &&
           args.output.type == ELEMENT_BF16 && (cache.head_dim == 64 || cache.head_dim == 128) &&
           args.batch.count > 0 && args.queries.width > 0 &&
           args.queries.width <= PREFILL_QUERIES * cache.kv_heads * cache.head_dim;
}

void tiled_paged_attention(device *dev, const paged_attention_args &args) {
    if (args.cache.head_dim == 64)
        launch_tiled<64>(dev, args);
    else
        launch_tiled<128>(dev, args);
}
