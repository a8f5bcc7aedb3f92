// Norms and rotates queries and keys, and fills the paged cache. A warp has one query head, or one
// head's key and value.
#include "attention.cuh"
#include "instructions.cuh"

namespace {

constexpr int WARPS = 4;

// A lane has `Pairs` pairs. The types are known to the compiler where it matters, so that nothing
// stands between the wait and the loads.
template <int Pairs, bool AllBf16>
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
    const float *gain = is_key ? args.key_gain : args.query_gain;
    int half = AllBf16 ? Pairs * WARP : cache.head_dim / 2;
    auto from_element = [&](void *data, element_type type, size_t first) {
        char *start = static_cast<char *>(data) + (first + lane) * element_bytes(type);
        settle(start);
        return tensor{start, AllBf16 ? ELEMENT_BF16 : type, 0};
    };
    auto own_head = [&](tensor rows) {
        return from_element(rows.data, rows.type,
                            (size_t)blockIdx.x * rows.width + head * cache.head_dim);
    };
    size_t offset = is_key ? kv_offset(args.batch, cache, row.slot, head, row.position) : 0;
    tensor source = own_head(is_key ? args.keys : args.queries), values = own_head(args.values);
    tensor target = is_key ? from_element(cache.keys, cache.type, offset) : source;
    tensor cached_values = from_element(cache.values, cache.type, offset);
    float2 turns[Pairs], gains[Pairs], pairs[Pairs] = {}, value_pairs[Pairs];
#pragma unroll
    for (int i = 0; i < Pairs; i++)
        if (int pair = i * WARP + lane; pair < half) {
            turns[i] = turn_by(row.position, args.frequencies[pair]);
            gains[i] = gain ? float2{gain[pair], gain[half + pair]} : float2{1, 1};
        }
    wait_for_inputs();

    auto load_pair = [&](tensor from, int i) {
        return float2{tensor_load(from, 0, i * WARP), tensor_load(from, 0, half + i * WARP)};
    };
    auto store_pair = [&](tensor to, int i, float2 pair) {
        if (!AllBf16) {
            tensor_store(to, 0, i * WARP, pair.x);
            tensor_store(to, 0, half + i * WARP, pair.y);
            return;
        }
        uint32_t both = pack_bf16(pair.x, pair.y);
        static_cast<uint16_t *>(to.data)[i * WARP] = both;
        static_cast<uint16_t *>(to.data)[half + i * WARP] = both >> 16;
    };
    float squares = 0;
#pragma unroll
    for (int i = 0; i < Pairs; i++)
        if (i * WARP + lane < half) {
            pairs[i] = load_pair(source, i);
            value_pairs[i] = load_pair(is_key ? values : source, i);
        }
#pragma unroll
    for (float2 pair : pairs)
        squares += pair.x * pair.x + pair.y * pair.y;
    float scale = gain ? inverse_rms(warp_sum(squares), 2 * half, args.epsilon) : 1.0f;
#pragma unroll
    for (int i = 0; i < Pairs; i++)
        if (i * WARP + lane < half) {
            store_pair(target, i,
                       rotate({pairs[i].x * scale * gains[i].x, pairs[i].y * scale * gains[i].y},
                              turns[i]));
            if (is_key)
                store_pair(cached_values, i, value_pairs[i]);
        }
}

} // namespace

void cuda_store_kv(device *dev, const store_kv_args *args) {
    int query_heads = args->queries.width / args->cache.head_dim;
    dim3 grid(args->batch.count, CEIL_DIV(query_heads + args->cache.kv_heads, WARPS));
    int dim = args->cache.head_dim;
    bool bf16 = args->cache.type == ELEMENT_BF16 && args->queries.type == ELEMENT_BF16 &&
                args->keys.type == ELEMENT_BF16 && args->values.type == ELEMENT_BF16;
    auto kernel = bf16 && dim == 64    ? store_kv<1, true>
                  : bf16 && dim == 128 ? store_kv<2, true>
                                       : store_kv<256 / 2 / WARP, false>;
    launch(dev, kernel, {grid, WARPS * WARP}, *args, query_heads);
}
