// Paged attention in decode, which is bound by reading the cache. A block has up to eight heads of
// one row that share a KV head. The keys are dealt in tiles of 16 to the warps of several blocks,
// and a warp works alone, with keys on mma's 16-row side and heads on its 8-column side.
// Tiles go straight to registers, the first before the kernel's wait, so a block fits beside a
// product.
#include "attention.cuh"
#include "instructions.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int TILE = NARROW_PAGE_TOKENS, HEADS = 8;
constexpr int BLOCKS_PER_SM = 2;

// What each warp has found, by its threads: outputs as F16, and log2 of their total weights.
template <int Dim>
struct warp_results {
    union {
        uint2 outputs[WARPS][Dim / 16][WARP];
        uint4 queries[WARPS][Dim / 32][WARP]; // until then, to spare registers
    };
    float2 weights[WARPS][4];
};

// Thread (g, t) = (lane / 4, lane % 4) has the t-th eight of every 32 elements of query g, and of
// keys and values g and g + 8. Its sums are for heads 2 * t and 2 * t + 1.
template <int Dim>
struct warp_attention {
    using tile = uint4[Dim / 32][2];
    tile keys, values;
    uint32_t probabilities[2];
    float peaks[2] = {NO_LOGIT, NO_LOGIT}, totals[2] = {}, kept[2]; // totals are the thread's own
    float sums[Dim / 16][4] = {};

    // Lines from `count` on are zeros, as the cache may hold NaN there. After the wait, L1 may join
    // the requests for a line.
    template <bool Waited>
    __device__ static void load(tile &to, const void *cache, size_t offset, int count) {
        int lane = threadIdx.x % WARP;
        auto *from =
            reinterpret_cast<const uint4 *>(static_cast<const uint16_t *>(cache) + offset) +
            lane / 4 * (Dim / 8) + lane % 4;
#pragma unroll
        for (int i = 0; i < Dim / 16; i++) {
            int half = i / (Dim / 32), piece = i % (Dim / 32);
            const uint4 *own = from + half * Dim + 4 * piece;
            to[piece][half] = 8 * half + lane / 4 >= count ? uint4{}
                              : Waited                     ? __ldca(own)
                                                           : __ldcg(own);
        }
    }

    __device__ void transpose_values() {
#pragma unroll
        for (int i = 0; i < Dim / 16; i++) {
            uint4 &v = values[i / 2][i % 2];
            v = {transpose_fragment(v.x), transpose_fragment(v.y), transpose_fragment(v.z),
                 transpose_fragment(v.w)};
        }
    }

    __device__ void weigh(const uint4 (&query)[Dim / 32], int count, float scale) {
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
            const uint4 &upper = values[i / 2][0], &lower = values[i / 2][1];
            if (i % 2)
                mma_bf16(sums[i], {upper.z, upper.w, lower.z, lower.w}, probabilities[0],
                         probabilities[1]);
            else
                mma_bf16(sums[i], {upper.x, upper.y, lower.x, lower.y}, probabilities[0],
                         probabilities[1]);
        }
    }

    __device__ void hand_in(warp_results<Dim> &results) {
        int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
#pragma unroll
        for (int i = 0; i < 6; i++)
            totals[i % 2] += __shfl_xor_sync(ALL_LANES, totals[i % 2], 4 << i / 2);
        float even = totals[0] == 0 ? 0 : fast_inverse(totals[0]),
              odd = totals[1] == 0 ? 0 : fast_inverse(totals[1]);
#pragma unroll
        for (int i = 0; i < Dim / 16; i++)
            results.outputs[warp][i][lane] = {pack_f16(even * sums[i][0], odd * sums[i][1]),
                                              pack_f16(even * sums[i][2], odd * sums[i][3])};
        if (lane < 4)
            results.weights[warp][lane] = {peaks[0] + fast_log2(totals[0]),
                                           peaks[1] + fast_log2(totals[1])};
    }
};

// Warp w merges sums[w]. Gives the half w % 2 of the thread's eight among the (w / 2)-th 32
// elements of head g, and the log2 of the total weight of head 2 * t + g % 2.
template <int Dim>
__device__ float merge_warps(const warp_results<Dim> &results, uint2 &pairs) {
    int lane = threadIdx.x % WARP;
    float2 peak = {NO_LOGIT, NO_LOGIT}, total = {};
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < WARPS; i++)
        peak = {fmaxf(peak.x, results.weights[i][lane % 4].x),
                fmaxf(peak.y, results.weights[i][lane % 4].y)};
#pragma unroll
    for (int i = 0; i < WARPS; i++) {
        float2 weight = results.weights[i][lane % 4];
        float2 share = {fast_exp2(weight.x - peak.x), fast_exp2(weight.y - peak.y)};
        uint2 part = results.outputs[i][threadIdx.x / WARP][lane];
        float2 upper = unpack_f16(part.x), lower = unpack_f16(part.y);
        total = {total.x + share.x, total.y + share.y};
        sum = sum +
              float4{share.x * upper.x, share.y * upper.y, share.x * lower.x, share.y * lower.y};
    }
    float2 scale = {fast_inverse(total.x), fast_inverse(total.y)};
    auto pack = [&](float even, float odd) {
        even *= scale.x, odd *= scale.y;
        return transpose_fragment(gridDim.x > 1 ? pack_f16(even, odd) : pack_bf16(even, odd));
    };
    pairs = {pack(sum.x, sum.y), pack(sum.z, sum.w)};
    return lane / 4 % 2 ? peak.y + fast_log2(total.y) : peak.x + fast_log2(total.x);
}

// The grid is splits; then KV heads, each with as many blocks as its `group` needs; then rows.
template <int Dim>
__global__ void __maxnreg__(120)
    attend_paged_narrow(const __grid_constant__ paged_attention_args args, split_results results,
                        int group) {
    __shared__ warp_results<Dim> found;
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
    warp_attention<Dim> own;
    size_t offset = offset_of(0), next = offset_of(1);
    const uint4 *query = static_cast<const uint4 *>(args.queries.data) +
                         (first_head + min(lane / 4, heads - 1)) * (Dim / 8) + lane % 4;
    settle(query);
    if (left > step && gridDim.z == 1 && is_elected()) {
        prefetch_bulk(static_cast<const uint16_t *>(args.cache.keys) + next, 2 * TILE * Dim);
        prefetch_bulk(static_cast<const uint16_t *>(args.cache.values) + next, 2 * TILE * Dim);
    }
    // Only a tile with one of this step's positions has to wait.
    if (left > 0 && left <= TILE + row.back)
        wait_for_inputs();
    own.template load<false>(own.keys, args.cache.keys, offset, left);
    own.template load<false>(own.values, args.cache.values, offset, left);
    wait_for_inputs();

    float scale = LOG2_E * args.scale;
    auto attend = [&](bool first) {
        uint4 pieces[Dim / 32];
#pragma unroll
        for (int i = 0; i < Dim / 32; i++) {
            uint4 &kept = found.queries[warp][i][lane];
            pieces[i] = first ? kept = query[4 * i] : kept;
        }
        if (first)
            own.transpose_values();
        own.weigh(pieces, left, scale);
        left -= step;
        if (left > 0)
            own.template load<true>(own.keys, args.cache.keys, next, left);
        if (!first)
            own.transpose_values();
        own.add_values(first);
        if (left > 0) {
            own.template load<true>(own.values, args.cache.values, next, left);
            next = offset_of(1);
        }
    };
    attend(true);
#pragma unroll 1
    while (left > 0)
        attend(false);
    __syncwarp();
    own.hand_in(found);
    __syncthreads();
    if (warp >= Dim / 16)
        return;
    uint2 pairs;
    float weight = merge_warps(found, pairs);
    if (lane / 4 < heads)
        static_cast<uint2 *>(
            gridDim.x > 1
                ? results.outputs
                : args.output.data)[((first_head + lane / 4) * gridDim.x + blockIdx.x) * (Dim / 4) +
                                    warp / 2 * 8 + lane % 4 * 2 + warp % 2] = pairs;
    if (int head = 2 * (lane % 4) + lane / 4; gridDim.x > 1 && threadIdx.x < HEADS && head < heads)
        results.weights[(first_head + head) * gridDim.x + blockIdx.x] = weight;
}

template <int Dim>
void launch_narrow(device *dev, const paged_attention_args &args) {
    int group = args.queries.width / Dim / args.cache.kv_heads;
    int parts = args.cache.kv_heads * CEIL_DIV(group, HEADS), rows = args.batch.count;
    split_results results = {1, WARPS * TILE, 0, 0, INT_MAX, Dim, nullptr, nullptr};
    // The scratch is what the most blocks would need, so that it never falls as the batch grows.
    size_t heads = (size_t)BLOCKS_PER_SM * multiprocessors(dev) * HEADS;
    if (!SCRATCH(dev, {&results.outputs, heads * Dim * sizeof(uint16_t)},
                 {&results.weights, heads * sizeof(float)}))
        return;
    // One sequence gets a block an SM, which is all that fits beside a product.
    int blocks = MIN(rows, BLOCKS_PER_SM) * multiprocessors(dev);
    int most = MIN(MOST_SPLITS, CEIL_DIV(args.batch.max_length, results.tile));
    results.splits = MAX(MIN(blocks / (rows * parts), most), 1);
    launch(dev, attend_paged_narrow<Dim>, {dim3(results.splits, parts, rows), THREADS}, args,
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
