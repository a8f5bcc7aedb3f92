// A warp has one task of one row: a query head, an index head, a KV head, or the block's key.
#include "cuda/attention/attention.cuh"

namespace {

constexpr int WARPS = 8, QUADS = BLOCK_MOST_DIM / (4 * WARP); // of a head, for a lane

__device__ int own_column(int quad) {
    return 4 * (quad * WARP + threadIdx.x % WARP);
}

template <typename Visit>
__device__ __forceinline__ void each_column(int dim, Visit visit) {
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        if (own_column(i) < dim)
            visit(own_column(i));
}

// Norms and rotates what source(column) gives, through the warp's shared memory, into `to`.
template <typename Source>
__device__ __forceinline__ void turn_head(const store_blocks_args &args, float *head, int dim,
                                          const float *gain, int position, Source source, tensor to,
                                          int row, int first) {
    float squares = 0,
          frequency = args.frequencies[min((int)threadIdx.x % WARP, args.rotary_pairs - 1)];
    float4 values[QUADS], gains[QUADS];
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        gains[i] = floats4(gain + min(own_column(i), dim - 4));
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        values[i] = source(min(own_column(i), dim - 4));
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        squares += own_column(i) < dim ? dot(values[i], values[i]) : 0;
        floats4(head + own_column(i)) = values[i] * gains[i];
    }
    float scale = inverse_rms(warp_sum(squares), dim, args.epsilon);
    __syncwarp();
    for (int i = threadIdx.x % WARP; i < args.rotary_pairs; i += WARP) {
        float2 pair = rotate({head[i], head[i + args.rotary_pairs]},
                             turn_by(position, i < WARP ? frequency : args.frequencies[i]));
        head[i] = args.rotary_magnitude * pair.x;
        head[i + args.rotary_pairs] = args.rotary_magnitude * pair.y;
    }
    __syncwarp();
    each_column(
        dim, [&](int column) { store4(to, row, first + column, scale * floats4(head + column)); });
}

__device__ void turn_in_place(const store_blocks_args &args, float *head, int dim,
                              const float *gain, int position, tensor rows, int first) {
    turn_head(
        args, head, dim, gain, position,
        [&](int column) { return load4(rows, blockIdx.x, first + column); }, rows, blockIdx.x,
        first);
}

__device__ void store_token(const store_blocks_args &args, float *head, batch_row own,
                            int kv_head) {
    const block_cache &cache = args.cache;
    int dim = cache.head_dim, row = blockIdx.x;
    tensor token =
        token_at(&cache, token_line(&args.batch, &cache, row, own, kv_head, own.position));
    each_column(dim, [&](int column) {
        store4(token, 0, dim + column, load4(args.values, row, kv_head * dim + column));
    });
    turn_head(
        args, head, dim, args.key_gain, own.position,
        [&](int column) { return load4(args.keys, row, kv_head * dim + column); }, token, 0, 0);
}

__device__ const float *raw_key(const store_blocks_args &args, int row) {
    return static_cast<const float *>(args.index_keys.data) + (size_t)row * args.index_keys.width;
}

// Of the block that this row completes.
__device__ void store_block_key(const store_blocks_args &args, float *head, int row) {
    const block_cache &cache = args.cache;
    batch_row own = args.batch.rows[row];
    auto mean = [&](int column) {
        float4 sum = {};
#pragma unroll
        for (int back = BLOCK_TOKENS - 1; back >= 0; back--)
            sum = sum + floats4(column + (back <= own.back
                                              ? raw_key(args, row - back)
                                              : open_key_at(&cache, own.slot,
                                                            own.position - back + cache.shift)));
        return 1.0f / BLOCK_TOKENS * sum;
    };
    int line = block_line(&args.batch, &cache, row, own, own.position / BLOCK_TOKENS);
    turn_head(args, head, cache.index_dim, args.index_key_gain, own.position + 1 - BLOCK_TOKENS,
              mean, block_at(&cache, line), 0, 0);
}

__device__ void keep_open_key(const store_blocks_args &args, int row, int slot, int place) {
    each_column(args.cache.index_dim, [&](int column) {
        floats4(open_key_at(&args.cache, slot, place) + column) =
            floats4(raw_key(args, row) + column);
    });
}

// A run's first row does all that reads or writes its ring, so that the reading comes first.
__device__ void store_index_keys(const store_blocks_args &args, float *head, batch_row own) {
    int row = blockIdx.x, to_end = BLOCK_TOKENS - 1 - own.position % BLOCK_TOKENS;
    bool is_first = rows_before(own) == 0;
    if (is_first ? to_end < BLOCK_TOKENS - 1 && to_end <= own.ahead
                 : !to_end && rows_before(own) >= BLOCK_TOKENS - 1)
        store_block_key(args, head, row + to_end);
    for (int i = max(own.ahead + 1 - OPEN_BLOCK_SLOTS, 0); is_first && i <= own.ahead; i++)
        keep_open_key(args, row + i, own.slot, own.position + i + args.cache.shift);
    if (args.taps && args.taps[row].position >= 0 && args.taps[row].ahead < OPEN_BLOCK_SLOTS)
        keep_open_key(args, row, args.taps[row].slot, args.taps[row].position);
}

// By a warp.
__device__ void prefetch_constants(const store_blocks_args &args) {
    auto prefetch = [](const float *values, int count) {
        prefetch_l2(values + min((int)threadIdx.x * 8, count - 1));
    };
    prefetch(args.query_gain, args.cache.head_dim);
    prefetch(args.key_gain, args.cache.head_dim);
    prefetch(args.index_query_gain, args.cache.index_dim);
    prefetch(args.index_key_gain, args.cache.index_dim);
    prefetch(args.frequencies, args.rotary_pairs);
}

// Grid: rows, then their tasks.
__global__ void __launch_bounds__(WARPS *WARP)
    store_blocks(const __grid_constant__ store_blocks_args args, int heads, int index_heads) {
    __shared__ float4 room[WARPS][BLOCK_MOST_DIM / 4];
    start_next();
    const block_cache &cache = args.cache;
    float *head = &room[threadIdx.x / WARP][0].x;
    batch_row own = load_row(args.batch, blockIdx.x);
    int task = blockIdx.y * WARPS + threadIdx.x / WARP;
    if (blockIdx.x == 0 && task == 0)
        prefetch_constants(args);
    wait_for_inputs();
    if (own.position < 0)
        return;
    if (task == 0)
        store_index_keys(args, head, own);
    else if ((task -= 1) < cache.kv_heads)
        store_token(args, head, own, task);
    else if ((task -= cache.kv_heads) < heads)
        turn_in_place(args, head, cache.head_dim, args.query_gain, own.position, args.queries,
                      task * 2 * cache.head_dim);
    else if ((task -= heads) < index_heads)
        turn_in_place(args, head, cache.index_dim, args.index_query_gain, own.position,
                      args.index_queries, task * cache.index_dim);
}

} // namespace

void cuda_store_blocks(device *dev, const store_blocks_args *args) {
    const block_cache &cache = args->cache;
    int heads = args->queries.data ? args->queries.width / (2 * cache.head_dim) : 0;
    int index_heads = args->index_queries.data ? args->index_queries.width / cache.index_dim : 0;
    dim3 grid(args->batch.count, CEIL_DIV(1 + cache.kv_heads + heads + index_heads, WARPS));
    launch(dev, store_blocks, {grid, WARPS * WARP}, *args, heads, index_heads);
}
