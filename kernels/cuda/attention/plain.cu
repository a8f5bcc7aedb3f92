// Both kinds of attention in float32. A block has one head of one row, and its warps take turns at
// the keys; a lane holds elements 4 * lane .. 4 * lane + 3 of every 128.
#include "entries.cuh"

namespace {

constexpr int WARPS = 8;

template <int Quads>
struct running_softmax {
    float peak = NO_LOGIT, total = 0;
    float4 sums[Quads] = {};

    // Takes in keys whose largest logit, total weight and weighted values are these.
    __device__ void add(float logit, float weight, const float4 (&values)[Quads]) {
        float highest = fmaxf(peak, logit);
        float kept = expf(peak - highest), added = expf(logit - highest);
        peak = highest;
        total = kept * total + added * weight;
#pragma unroll
        for (int i = 0; i < Quads; i++)
            sums[i] = kept * sums[i] + added * values[i];
    }

    __device__ void merge_into_first_warp() {
        __shared__ float4 warp_sums[WARPS][WARP][Quads];
        __shared__ float2 warp_weights[WARPS];
        int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
        for (int i = 0; i < Quads; i++)
            warp_sums[warp][lane][i] = sums[i];
        if (lane == 0)
            warp_weights[warp] = {peak, total};
        __syncthreads();
        for (int other = 1; warp == 0 && other < WARPS; other++)
            add(warp_weights[other].x, warp_weights[other].y, warp_sums[other][lane]);
    }
};

template <int Quads>
__device__ float warp_dot(const float4 (&a)[Quads], const float4 (&b)[Quads]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Quads; i++)
        sum += dot(a[i], b[i]);
    return warp_sum(sum);
}

__device__ int column_of(int quad) {
    return 4 * (quad * WARP + threadIdx.x % WARP);
}

__global__ void __launch_bounds__(WARPS *WARP) attend_paged_plainly(paged_attention_args args) {
    constexpr int QUADS = 2;
    start_next();
    wait_for_inputs();
    const kv_cache &cache = args.cache;
    batch_row row = load_row(args.batch, blockIdx.x);
    if (row.position < 0)
        return;
    int head = blockIdx.y, kv_head = head / (gridDim.y / cache.kv_heads);
    auto load = [&](float4(&to)[QUADS], tensor from, size_t row_index, size_t offset) {
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            to[i] = column_of(i) < cache.head_dim ? load4(from, row_index, offset + column_of(i))
                                                  : float4{};
    };
    float4 query[QUADS], key[QUADS], value[QUADS];
    load(query, args.queries, blockIdx.x, head * cache.head_dim);
    running_softmax<QUADS> softmax;
    for (int position = threadIdx.x / WARP; position <= row.position; position += WARPS) {
        size_t offset = kv_offset(args.batch, cache, row.slot, kv_head, position);
        load(key, {cache.keys, cache.type, 0}, 0, offset);
        load(value, {cache.values, cache.type, 0}, 0, offset);
        softmax.add(args.scale * warp_dot(query, key), 1, value);
    }
    softmax.merge_into_first_warp();
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        if (threadIdx.x < WARP && column_of(i) < cache.head_dim)
            store4(args.output, blockIdx.x, head * cache.head_dim + column_of(i),
                   1 / softmax.total * softmax.sums[i]);
}

__device__ float4 load_entry(bool packed, const char *from, int column) {
    auto *entry = reinterpret_cast<const packed_entry *>(from);
    if (!packed)
        return reinterpret_cast<const float4 *>(from)[column / 4];
    if (column >= CODED_DIM)
        return unpack_bf16(*reinterpret_cast<const uint2 *>(&entry->rotated[column - CODED_DIM]));
    uint32_t codes = *reinterpret_cast<const uint32_t *>(&entry->codes[column]);
    float2 low = unpack_e4m3(codes & 0xffff), high = unpack_e4m3(codes >> 16);
    return e8m0_decode(entry->scales[column / KV8_GROUP]) * float4{low.x, low.y, high.x, high.y};
}

__global__ void __launch_bounds__(WARPS *WARP)
    attend_sparse_plainly(const __grid_constant__ sparse_attention_args args) {
    constexpr int QUADS = ENTRY_DIM / 4 / WARP, LAST = QUADS - 1;
    start_next();
    wait_for_inputs();
    entry_list list(args, blockIdx.x, entry_bytes(args.cache.packed));
    if (list.row.position < 0)
        return;
    int head = blockIdx.y;
    float4 query[QUADS], entry[QUADS];
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        query[i] = load4(args.queries, blockIdx.x, head * ENTRY_DIM + column_of(i));
    float scale =
        inverse_rms(warp_dot(query, query), ENTRY_DIM, args.cache.epsilon) / sqrtf(ENTRY_DIM);
    quad_turn turn(args.cache, list.row.position, column_of(LAST), ENTRY_DIM);
    query[LAST] = turn.forwards(query[LAST]);

    running_softmax<QUADS> softmax;
    if (threadIdx.x < WARP)
        softmax.add(args.sinks[head], 1, {});
    for (int place = threadIdx.x / WARP; place < list.length; place += WARPS)
        if (const char *from = list[place]) {
#pragma unroll
            for (int i = 0; i < QUADS; i++)
                entry[i] = load_entry(args.cache.packed, from, column_of(i));
            softmax.add(scale * warp_dot(query, entry), 1, entry);
        }
    softmax.merge_into_first_warp();
    softmax.sums[LAST] = turn.backwards(softmax.sums[LAST]);
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        if (threadIdx.x < WARP)
            store4(args.output, blockIdx.x, head * ENTRY_DIM + column_of(i),
                   1 / softmax.total * softmax.sums[i]);
}

} // namespace

void plain_paged_attention(device *dev, const paged_attention_args &args) {
    dim3 grid(args.batch.count, args.queries.width / args.cache.head_dim);
    launch(dev, attend_paged_plainly, {grid, WARPS * WARP}, args);
}

void plain_sparse_attention(device *dev, const sparse_attention_args &args) {
    dim3 grid(args.batch.count, args.queries.width / ENTRY_DIM);
    launch(dev, attend_sparse_plainly, {grid, WARPS * WARP}, args);
}
