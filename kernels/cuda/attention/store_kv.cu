// Norms and rotates queries and keys, and fills the paged cache. A warp has one query head, or one
// head's key and value.
#include "attention.cuh"

namespace {

constexpr int WARPS = 4;
constexpr int MOST_PAIRS = 256 / 2 / WARP; // to a lane

__global__ void __launch_bounds__(WARPS *WARP) store_kv(store_kv_args args, int query_heads) {
    start_next();
    const kv_cache &cache = args.cache;
    batch_row row = load_row(args.batch, blockIdx.x);
    int lane = threadIdx.x % WARP, head = blockIdx.y * WARPS + threadIdx.x / WARP;
    if (row.position < 0 || head >= query_heads + cache.kv_heads) {
        wait_for_inputs();
        return;
    }
    bool is_key = head >= query_heads;
    head -= is_key ? query_heads : 0;
    tensor source = is_key ? args.keys : args.queries;
    const float *gain = is_key ? args.key_gain : args.query_gain;
    int half = cache.head_dim / 2, start = head * cache.head_dim;
    size_t offset = is_key ? kv_offset(args.batch, cache, row.slot, head, row.position)
                           : (size_t)blockIdx.x * source.width + start;
    float2 turns[MOST_PAIRS], gains[MOST_PAIRS], pairs[MOST_PAIRS] = {};
    float4 values[MOST_PAIRS / 2];
#pragma unroll
    for (int i = 0; i < MOST_PAIRS; i++)
        if (int pair = i * WARP + lane; pair < half) {
            turns[i] = turn_by(row.position, args.frequencies[pair]);
            gains[i] = gain ? float2{gain[pair], gain[half + pair]} : float2{1, 1};
        }
    wait_for_inputs();

#pragma unroll
    for (int i = 0; i < MOST_PAIRS; i++)
        if (int pair = i * WARP + lane; pair < half)
            pairs[i] = {tensor_load(source, blockIdx.x, start + pair),
                        tensor_load(source, blockIdx.x, start + half + pair)};
#pragma unroll
    for (int i = 0; i < MOST_PAIRS / 2; i++)
        if (int column = 4 * (i * WARP + lane); is_key && column < cache.head_dim)
            values[i] = load4(args.values, blockIdx.x, start + column);
    float squares = 0;
#pragma unroll
    for (float2 pair : pairs)
        squares += pair.x * pair.x + pair.y * pair.y;
    float scale = gain ? inverse_rms(warp_sum(squares), cache.head_dim, args.epsilon) : 1.0f;

    tensor target = is_key ? tensor{cache.keys, cache.type, 0} : source;
#pragma unroll
    for (int i = 0; i < MOST_PAIRS; i++)
        if (int pair = i * WARP + lane; pair < half) {
            float2 turned = rotate(
                {pairs[i].x * scale * gains[i].x, pairs[i].y * scale * gains[i].y}, turns[i]);
            tensor_store(target, 0, offset + pair, turned.x);
            tensor_store(target, 0, offset + half + pair, turned.y);
        }
#pragma unroll
    for (int i = 0; i < MOST_PAIRS / 2; i++)
        if (int column = 4 * (i * WARP + lane); is_key && column < cache.head_dim)
            store4({cache.values, cache.type, 0}, 0, offset + column, values[i]);
}

} // namespace

void cuda_store_kv(device *dev, const store_kv_args *args) {
    int query_heads = args->queries.width / args->cache.head_dim;
    dim3 grid(args->batch.count, CEIL_DIV(query_heads + args->cache.kv_heads, WARPS));
    launch(dev, store_kv, {grid, WARPS * WARP}, *args, query_heads);
}
