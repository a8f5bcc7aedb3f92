// Paged attention in decode, which is bound by reading the cache. A block has up to eight heads of
// one row that share a KV head. The keys are dealt in tiles of 16 to the warps of several blocks,
// and a warp works alone, with keys on mma's 16-row side and heads on its 8-column side. Before the
// kernel's wait it has one tile in its registers and the next in shared memory.
#include "attention.cuh"
#include "instructions.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int TILE = NARROW_PAGE_TOKENS, HEADS = 8;
constexpr int BLOCKS_PER_SM = 2;

// Keys or values, in chunks of 16 bytes.
template <int Dim>
struct tile {
    static constexpr int CHUNKS = Dim / 8;
    uint4 chunks[TILE][CHUNKS];

    // Neither four chunks of two adjacent lines nor one chunk of eight lines share a bank.
    __device__ uint4 &chunk(int line, int index) {
        return chunks[line][index ^ (line % 2 * 4 + line / 2 % 4)];
    }

    // Lines from `count` on become zeros, as the cache may hold NaN there.
    __device__ void copy(const void *cache, size_t offset, int count) {
        int lane = threadIdx.x % WARP;
        auto *from =
            reinterpret_cast<const uint4 *>(static_cast<const uint16_t *>(cache) + offset) + lane;
        if (count > 0)
#pragma unroll
            for (int i = 0; i < TILE * CHUNKS; i += WARP) {
                int line = i / CHUNKS + lane / CHUNKS;
                copy_async_or_zero(shared_address(&chunk(line, lane % CHUNKS)), from + i,
                                   line < count);
            }
        commit_copies();
    }
};

template <int Dim>
struct warp_space {
    tile<Dim> keys;
    union {
        tile<Dim> values;
        float4 sums[Dim / 16][WARP];
    };
    float4 weights[4]; // by t: two heads' largest logits, and their total weights
};

// Thread (g, t) = (lane / 4, lane % 4) has the t-th eight of every 32 elements of query g and of
// keys g and g + 8. Its sums are for heads 2 * t and 2 * t + 1, and elements g and g + 8 of
// every 16.
template <int Dim>
struct warp_attention {
    uint4 query[Dim / 32] = {}, keys[Dim / 32][2];
    uint32_t values[Dim / 16][4], probabilities[2];
    float peaks[2] = {NO_LOGIT, NO_LOGIT}, totals[2] = {}, kept[2]; // totals are the thread's own
    float sums[Dim / 16][4] = {};

    __device__ void take_keys(tile<Dim> &from) {
        int lane = threadIdx.x % WARP;
        wait_for_copies<1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < Dim / 16; i++)
            keys[i / 2][i % 2] = from.chunk(i % 2 * 8 + lane / 4, i / 2 * 4 + lane % 4);
        __syncwarp();
    }

    __device__ void take_values(tile<Dim> &from) {
        int lane = threadIdx.x % WARP;
        wait_for_copies<1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < Dim / 16; i++)
            load_fragments<true>(values[i], shared_address(&from.chunk(lane / 16 * 8 + lane % 8,
                                                                       2 * i + lane / 8 % 2)));
        __syncwarp();
    }

    __device__ void weigh(int count, float scale) {
        float parts[2][4] = {}, logits[4];
#pragma unroll
        for (int i = 0; i < Dim / 32; i++) {
            const uint4 &upper = keys[i][0], &lower = keys[i][1];
            mma_bf16(parts[0], {upper.x, lower.x, upper.y, lower.y}, query[i].x, query[i].y);
            mma_bf16(parts[1], {upper.z, lower.z, upper.w, lower.w}, query[i].z, query[i].w);
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            logits[i] = i / 2 * 8 + (int)threadIdx.x % WARP / 4 < count
                            ? scale * (parts[0][i] + parts[1][i])
                            : -INFINITY;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float highest = fmaxf(peaks[i], fmaxf(logits[i], logits[2 + i]));
#pragma unroll
            for (int step = 4; step < WARP; step *= 2)
                highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, step));
            kept[i] = fast_exp2(peaks[i] - highest);
            peaks[i] = highest;
            logits[i] = fast_exp2(logits[i] - highest);
            logits[2 + i] = fast_exp2(logits[2 + i] - highest);
            totals[i] = totals[i] * kept[i] + (logits[i] + logits[2 + i]);
        }
#pragma unroll
        for (int i = 0; i < 2; i++)
            probabilities[i] = transpose_fragment(pack_bf16(logits[2 * i], logits[2 * i + 1]));
    }

    __device__ void add_values(bool first) {
#pragma unroll
        for (int i = 0; i < Dim / 16; i++) {
#pragma unroll
            for (int j = 0; !first && j < 4; j++)
                sums[i][j] *= kept[j % 2];
            mma_bf16(sums[i], values[i], probabilities[0], probabilities[1]);
        }
    }

    __device__ void hand_in(warp_space<Dim> &space) {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < Dim / 16; i++)
            space.sums[i][lane] = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
#pragma unroll
        for (int i = 0; i < 6; i++)
            totals[i % 2] += __shfl_xor_sync(ALL_LANES, totals[i % 2], 4 << i / 2);
        if (lane < 4)
            space.weights[lane] = {peaks[0], peaks[1], totals[0], totals[1]};
    }
};

// Warp w merges the w-th 16 elements. Gives pairs t and t + 4 of those for head g, and the log2 of
// the total weight of head 2 * t + g % 2.
template <int Dim>
__device__ float merge_warps(const warp_space<Dim> *spaces, uint32_t (&pairs)[2]) {
    int lane = threadIdx.x % WARP;
    float2 peak = {NO_LOGIT, NO_LOGIT}, total = {};
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < WARPS; i++)
        peak = {fmaxf(peak.x, spaces[i].weights[lane % 4].x),
                fmaxf(peak.y, spaces[i].weights[lane % 4].y)};
#pragma unroll
    for (int i = 0; i < WARPS; i++) {
        float4 weights = spaces[i].weights[lane % 4];
        float2 share = {fast_exp2(weights.x - peak.x), fast_exp2(weights.y - peak.y)};
        total = {total.x + share.x * weights.z, total.y + share.y * weights.w};
        sum = sum +
              float4{share.x, share.y, share.x, share.y} * spaces[i].sums[threadIdx.x / WARP][lane];
    }
    float2 scale = {fast_inverse(total.x), fast_inverse(total.y)};
    auto pack = [&](float even, float odd) {
        even *= scale.x, odd *= scale.y;
        return transpose_fragment(gridDim.x > 1 ? pack_f16(even, odd) : pack_bf16(even, odd));
    };
    pairs[0] = pack(sum.x, sum.y);
    pairs[1] = pack(sum.z, sum.w);
    return lane / 4 % 2 ? peak.y + fast_log2(total.y) : peak.x + fast_log2(total.x);
}

// The grid is splits; then KV heads, each with as many blocks as its `group` needs; then rows.
template <int Dim>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    attend_paged_narrow(const __grid_constant__ paged_attention_args args, split_results results,
                        int group) {
    extern __shared__ uint4 memory[];
    auto *spaces = reinterpret_cast<warp_space<Dim> *>(memory);
    start_next();
    int lane = threadIdx.x % WARP, warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    batch_row row = load_row(args.batch, blockIdx.z);
    if ((int)blockIdx.x * WARPS * TILE > row.position) {
        if (blockIdx.x == 0)
            wait_for_inputs();
        return;
    }
    int parts = CEIL_DIV(group, HEADS), kv_head = blockIdx.y / parts,
        skipped = blockIdx.y % parts * HEADS;
    size_t first_head = ((size_t)blockIdx.z * args.cache.kv_heads + kv_head) * group + skipped;
    int heads = group - skipped, step = gridDim.x * WARPS * TILE;
    int left =
        row.position + 1 - (blockIdx.x * WARPS + warp) * TILE; // keys from the warp's tile on
    left = __shfl_sync(ALL_LANES, left, 0);
    auto offset_of = [&](int tiles_ahead) {
        int position = row.position + 1 - left + tiles_ahead * step;
        return position <= row.position
                   ? kv_offset(args.batch, args.cache, row.slot, kv_head, position)
                   : 0;
    };
    // Only a tile with one of this step's positions has to wait.
    auto wait_if_fresh = [&](int count) {
        if (count > 0 && count <= TILE + row.back)
            wait_for_inputs();
    };
    warp_space<Dim> &space = spaces[warp];
    warp_attention<Dim> own;
    size_t offset = offset_of(0), next = offset_of(1);
    wait_if_fresh(left);
    space.keys.copy(args.cache.keys, offset, left);
    space.values.copy(args.cache.values, offset, left);
    offset = offset_of(2);
    const uint4 *query = static_cast<const uint4 *>(args.queries.data) +
                         (first_head + lane / 4) * (Dim / 8) + lane % 4;
    settle(query);
    own.take_keys(space.keys);
    commit_copies();
    own.take_values(space.values);
    wait_if_fresh(left - step);
    space.keys.copy(args.cache.keys, next, left - step);
    space.values.copy(args.cache.values, next, left - step);
    wait_for_inputs();

#pragma unroll
    for (int i = 0; i < Dim / 32; i++)
        if (lane / 4 < heads)
            own.query[i] = query[4 * i];
    float scale = LOG2_E * args.scale;
    if (left > 0) {
        own.weigh(left, scale);
        own.add_values(true);
    }
#pragma unroll 1
    for (left -= step; left > 0; left -= step) {
        own.take_keys(space.keys);
        space.keys.copy(args.cache.keys, offset, left - step);
        next = offset_of(2);
        own.weigh(left, scale);
        own.take_values(space.values);
        space.values.copy(args.cache.values, offset, left - step);
        own.add_values(false);
        offset = next;
    }
    own.hand_in(space);
    __syncthreads();
    if (warp >= Dim / 16)
        return;
    uint32_t pairs[2];
    float weight = merge_warps(spaces, pairs);
    auto *to = static_cast<uint32_t *>(gridDim.x > 1 ? results.outputs : args.output.data) +
               ((first_head + lane / 4) * gridDim.x + blockIdx.x) * (Dim / 2) + 8 * warp + lane % 4;
    if (lane / 4 < heads) {
        to[0] = pairs[0];
        to[4] = pairs[1];
    }
    if (int head = 2 * (lane % 4) + lane / 4; gridDim.x > 1 && threadIdx.x < HEADS && head < heads)
        results.weights[(first_head + head) * gridDim.x + blockIdx.x] = weight;
}

template <int Dim>
void launch_narrow(device *dev, const paged_attention_args &args) {
    int group = args.queries.width / Dim / args.cache.kv_heads;
    int parts = args.cache.kv_heads * CEIL_DIV(group, HEADS), rows = args.batch.count;
    split_results results = {1, WARPS * TILE, 0, 0, Dim, nullptr, nullptr};
    // The scratch is what the most blocks would need, so that it never falls as the batch grows.
    size_t heads = (size_t)BLOCKS_PER_SM * multiprocessors(dev) * HEADS;
    if (!SCRATCH(dev, {&results.outputs, heads * Dim * sizeof(uint16_t)},
                 {&results.weights, heads * sizeof(float)}))
        return;
    // One sequence gets a block an SM, which is all that fits beside a product.
    int blocks = MIN(rows, BLOCKS_PER_SM) * multiprocessors(dev);
    int most = MIN(MOST_SPLITS, CEIL_DIV(args.batch.max_length, results.tile));
    results.splits = MAX(MIN(blocks / (rows * parts), most), 1);
    launch(dev, attend_paged_narrow<Dim>,
           {dim3(results.splits, parts, rows), THREADS, WARPS * sizeof(warp_space<Dim>)}, args,
           results, group);
    merge_splits(dev, args.batch, results, args.output);
}

} // namespace

void narrow_paged_attention(device *dev, const paged_attention_args &args) {
    if (args.cache.head_dim == 64)
        launch_narrow<64>(dev, args);
    else
        launch_narrow<128>(dev, args);
}
