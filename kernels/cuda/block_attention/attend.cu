// Attention over picked blocks. No two rows need see the same tokens, so here a block of threads
// has one row's heads of one KV head, and the time goes to reading keys and values.
#include "together.cuh"

#include "cuda/attention/instructions.cuh"

namespace {

constexpr int NO_LINE = INT_MIN;

__device__ int seen_line(const block_attention_args &args, int row, batch_row own, int kv_head,
                         int seen) {
    if (seen >= seen_tokens(own.position, args.pick_count))
        return NO_LINE;
    int position = seen_position(own.position, args.picks + (size_t)row * args.pick_count,
                                 args.pick_count, seen);
    return position < 0 ? NO_LINE
                        : token_line(&args.batch, &args.cache, row, own, kv_head, position);
}

__device__ void store_gated(const block_attention_args &args, int row, int head, int column,
                            float4 values) {
    int dim = args.cache.head_dim;
    store4(args.output, row, head * dim + column,
           sigmoid4(load4(args.queries, row, (2 * head + 1) * dim + column)) * values);
}

// A warp for each row and head, in float32.
__global__ void __launch_bounds__(WARP)
    attend_plainly(const __grid_constant__ block_attention_args args, int group) {
    constexpr int QUADS = BLOCK_MOST_DIM / (4 * WARP);
    start_next();
    wait_for_inputs();
    int row = blockIdx.x, head = blockIdx.y, dim = args.cache.head_dim;
    batch_row own = args.batch.rows[row];
    auto load = [&](tensor rows, int index, int first, int quad) {
        int column = 4 * (quad * WARP + threadIdx.x);
        return column < dim ? load4(rows, index, first + column) : float4{};
    };
    float4 sums[QUADS] = {};
    float peak = NO_LOGIT, total = 0;
    for (int seen = 0; seen < seen_tokens(own.position, args.pick_count); seen++) {
        int line = seen_line(args, row, own, head / group, seen);
        if (line == NO_LINE)
            continue;
        tensor token = token_at(&args.cache, line);
        float logit = 0;
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            logit += dot(load(args.queries, row, 2 * head * dim, i), load(token, 0, 0, i));
        logit = args.scale * warp_sum(logit);
        float highest = fmaxf(peak, logit), kept = expf(peak - highest);
        float weight = expf(logit - highest);
        peak = highest;
        total = kept * total + weight;
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            sums[i] = kept * sums[i] + weight * load(token, 0, dim, i);
    }
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        if (int column = 4 * (i * WARP + threadIdx.x); column < dim)
            store_gated(args, row, head, column, (total == 0 ? 0 : 1 / total) * sums[i]);
}

// The tuned form. Heads are on mma's 16-row side, and keys and values go straight to registers. For
// the logits a warp takes 16 tokens of a tile; for the values, a quarter of every token. With
// (g, t) = (lane / 4, lane % 4), a thread has
//   the t-th eight of every 32 elements of queries g and g + 8, and of the warp's keys g and g + 8;
//   the g-th eight of the warp's quarter, of the t-th four values in every 16;
//   the t-th sixteen of that quarter, of the results of heads g and g + 8.
constexpr int DIM = TOGETHER_DIM, HEADS = 16, WARPS = 4, THREADS = WARPS * WARP, TILE = 16 * WARPS;
constexpr int MOST_TILES = 33, BLOCKS_PER_SM = 2;

// A row's tiles are dealt out in runs, to `count` blocks.
struct token_splits {
    int count, tiles_each;
    float *outputs; // [rows][heads][count][DIM], each over its own tokens alone
    float *weights; // [rows][heads][count]: log2 of the softmax's denominator
};

struct workspace {
    uint4 queries[DIM / 32][2][WARP];
    alignas(16) int lines[MOST_TILES * TILE];
    alignas(16) float logits[2][HEADS][TILE + 16];
};

struct running_attention {
    uint4 keys[2][DIM / 32], values[TILE / 16][4];
    float sums[8][4] = {};
    float peaks[2] = {NO_LOGIT, NO_LOGIT}, totals[2] = {}; // totals are the thread's own

    __device__ static const uint4 *pieces_of(const block_cache &cache, int line) {
        return static_cast<const uint4 *>(line < 0 ? cache.draft_tokens : cache.tokens) +
               (size_t)(line < 0 ? ~line : line) * (2 * DIM / 8);
    }

    __device__ void load_keys(const block_cache &cache, const int *lines) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int line = lines[threadIdx.x / WARP * 16 + 8 * half + threadIdx.x % WARP / 4];
            const uint4 *from = pieces_of(cache, line) + threadIdx.x % 4;
#pragma unroll
            for (int i = 0; i < DIM / 32; i++)
                keys[half][i] = line == NO_LINE ? uint4{} : from[4 * i];
        }
    }

    __device__ void load_values(const block_cache &cache, const int *lines) {
#pragma unroll
        for (int i = 0; i < TILE / 4; i++) {
            int line = lines[i / 4 * 16 + threadIdx.x % 4 * 4 + i % 4];
            values[i / 4][i % 4] =
                line == NO_LINE ? uint4{} : pieces_of(cache, line)[DIM / 8 + threadIdx.x / 4];
        }
    }

    __device__ void find_logits(workspace &space, const int *lines, float scale, int turn) const {
        int lane = threadIdx.x % WARP;
        float found[2][4] = {};
#pragma unroll
        for (int i = 0; i < DIM / 32; i++) {
            uint4 upper = space.queries[i][0][lane], lower = space.queries[i][1][lane];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint4 &key = keys[half][i];
                mma_bf16(found[half], {upper.x, lower.x, upper.y, lower.y}, key.x, key.y);
                mma_bf16(found[half], {upper.z, lower.z, upper.w, lower.w}, key.z, key.w);
            }
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int token = threadIdx.x / WARP * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2;
            space.logits[turn][lane / 4 + i / 2 % 2 * 8][token] =
                lines[token] == NO_LINE ? -INFINITY : scale * found[i / 4][i % 4];
        }
    }

    // Every warp does this for the whole tile, which is quicker than passing results around.
    __device__ void weigh(const workspace &space, int turn, uint32_t (&weights)[TILE / 16][4]) {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float4 logits[TILE / 16];
            float highest = peaks[half];
#pragma unroll
            for (int i = 0; i < TILE / 16; i++) {
                float4 x = logits[i] =
                    floats4(&space.logits[turn][lane / 4 + 8 * half][16 * i + lane % 4 * 4]);
                highest = fmaxf(highest, fmaxf(fmaxf(x.x, x.y), fmaxf(x.z, x.w)));
            }
            highest = warp_max<4>(highest);
            float kept = fast_exp2(peaks[half] - highest);
            peaks[half] = highest;
            totals[half] *= kept;
#pragma unroll
            for (int i = 0; i < 16; i++)
                sums[i / 2][2 * half + i % 2] *= kept;
#pragma unroll
            for (int i = 0; i < TILE / 16; i++) {
                float4 x = {fast_exp2(logits[i].x - highest), fast_exp2(logits[i].y - highest),
                            fast_exp2(logits[i].z - highest), fast_exp2(logits[i].w - highest)};
                totals[half] += (x.x + x.y) + (x.z + x.w);
                weights[i][half] = pack_bf16(x.x, x.y);
                weights[i][2 + half] = pack_bf16(x.z, x.w);
            }
        }
    }

    // sums[e] is for element e of each thread's eight, which it pairs from two tokens.
    __device__ void add_values(const uint32_t (&weights)[TILE / 16][4]) {
#pragma unroll
        for (int i = 0; i < TILE / 16; i++) {
#pragma unroll
            for (int e = 0; e < 8; e++) {
                auto word = [&](int token) {
                    const uint4 &v = values[i][token];
                    return e < 2 ? v.x : e < 4 ? v.y : e < 6 ? v.z : v.w;
                };
                unsigned halves = e % 2 ? 0x7632 : 0x5410;
                mma_bf16(sums[e], weights[i], __byte_perm(word(0), word(1), halves),
                         __byte_perm(word(2), word(3), halves));
            }
        }
    }

    __device__ void hand_in(const block_attention_args &args, const token_splits &splits,
                            int group) const {
        int row = blockIdx.x, lane = threadIdx.x % WARP;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float total = warp_sum<4>(totals[half]), scale = total == 0 ? 0 : 1 / total;
            int own = lane / 4 + 8 * half, head = blockIdx.y * group + own;
            size_t part = ((size_t)row * gridDim.y * group + head) * splits.count + blockIdx.z;
            if (own >= group)
                continue;
            if (splits.count > 1 && threadIdx.x < WARP && lane % 4 == 0)
                splits.weights[part] = peaks[half] + fast_log2(total);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int column = threadIdx.x / WARP * (DIM / WARPS) + lane % 4 * 16 + 4 * i;
                int e = i % 2 * 4, at = 2 * half + i / 2;
                float4 result =
                    scale * float4{sums[e][at], sums[e + 1][at], sums[e + 2][at], sums[e + 3][at]};
                if (splits.count > 1)
                    floats4(splits.outputs + part * DIM + column) = result;
                else
                    store_gated(args, row, head, column, result);
            }
        }
    }
};

__device__ int tiles_of(const block_attention_args &args, int position) {
    return CEIL_DIV(seen_tokens(position, args.pick_count), TILE);
}

// Grid: rows, KV heads, splits.
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    attend_tuned(const __grid_constant__ block_attention_args args, token_splits splits,
                 int group) {
    __shared__ workspace space;
    start_next();
    int row = blockIdx.x, first_tile = blockIdx.z * splits.tiles_each;
    batch_row own = load_row(args.batch, row);
    int tiles = min(tiles_of(args, own.position) - first_tile, splits.tiles_each);
    wait_for_inputs();
    if (tiles <= 0)
        return;
#pragma unroll
    for (int first = 0; first < HEADS * DIM / 8; first += THREADS) {
        int piece = first + threadIdx.x, head = piece / (DIM / 8), at = piece % (DIM / 8);
        size_t start = (size_t)row * args.queries.width +
                       (blockIdx.y * group + min(head, group - 1)) * 2 * DIM;
        copy_async_or_zero(shared_address(&space.queries[at / 4][head / 8][head % 8 * 4 + at % 4]),
                           static_cast<const uint4 *>(args.queries.data) + start / 8 + at,
                           head < group);
    }
    commit_copies();
#pragma unroll 4
    for (int i = threadIdx.x; i < tiles * TILE; i += THREADS)
        space.lines[i] = seen_line(args, row, own, blockIdx.y, first_tile * TILE + i);
    wait_for_copies<0>();
    __syncthreads();

    running_attention running;
    running.load_keys(args.cache, space.lines);
#pragma unroll 1
    for (int tile = 0; tile < tiles; tile++) {
        const int *lines = space.lines + tile * TILE;
        running.load_values(args.cache, lines);
        running.find_logits(space, lines, LOG2_E * args.scale, tile % 2);
        if (tile + 1 < tiles)
            running.load_keys(args.cache, lines + TILE);
        __syncthreads();
        uint32_t weights[TILE / 16][4];
        running.weigh(space, tile % 2, weights);
        running.add_values(weights);
    }
    running.hand_in(args, splits, group);
}

// Grid: rows, then heads. Four lanes, eight apart, share the splits of four elements.
__global__ void __launch_bounds__(DIM, 4)
    merge_tuned(const __grid_constant__ block_attention_args args, token_splits splits) {
    constexpr int EACH = CEIL_DIV(MOST_TILES, 4);
    start_next();
    int row = blockIdx.x, lane = threadIdx.x % WARP;
    int column = threadIdx.x / WARP * WARP + lane % 8 * 4;
    int used = CEIL_DIV(tiles_of(args, load_row(args.batch, row).position), splits.tiles_each);
    settle(used);
    wait_for_inputs();
    uint2 gates = static_cast<const uint2 *>(
        args.queries
            .data)[((size_t)row * args.queries.width + (2 * blockIdx.y + 1) * DIM + column) / 4];
    size_t first = ((size_t)row * gridDim.y + blockIdx.y) * splits.count;
    float weights[EACH], peak = NO_LOGIT, total = 0;
    float4 parts[EACH], sum = {};
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        int split = 4 * i + lane / 8;
        weights[i] = split < used ? splits.weights[first + split] : -INFINITY;
        parts[i] =
            split < used ? floats4(splits.outputs + (first + split) * DIM + column) : float4{};
    }
#pragma unroll
    for (float weight : weights)
        peak = fmaxf(peak, weight);
    peak = warp_max(peak);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        float share = fast_exp2(weights[i] - peak);
        total += share;
        sum = sum + share * parts[i];
    }
    total = warp_sum(total) / 8;
    sum = sum_across<8>(sum);
    if (lane < 8)
        store4(args.output, row, blockIdx.y * DIM + column,
               sigmoid4(unpack_bf16(gates)) * ((total == 0 ? 0 : 1 / total) * sum));
}

void run_tuned(device *dev, const block_attention_args &args, int group, int tiles) {
    int rows = args.batch.count, kv_heads = args.cache.kv_heads;
    int blocks = BLOCKS_PER_SM * multiprocessors(dev);
    // The scratch is what the most blocks would need, so that it never falls as the batch grows.
    token_splits splits;
    if (!SCRATCH(dev, {&splits.outputs, sizeof(float) * blocks * HEADS * DIM},
                 {&splits.weights, sizeof(float) * blocks * HEADS}))
        return;
    splits.tiles_each = CEIL_DIV(tiles, MAX(blocks / (rows * kv_heads), 1));
    splits.count = CEIL_DIV(tiles, splits.tiles_each);
    launch(dev, attend_tuned, {dim3(rows, kv_heads, splits.count), THREADS}, args, splits, group);
    if (splits.count > 1)
        launch(dev, merge_tuned, {dim3(rows, kv_heads * group), DIM}, args, splits);
}

} // namespace

void cuda_block_attention(device *dev, const block_attention_args *args) {
    const block_cache &cache = args->cache;
    int heads = args->output.width / cache.head_dim, group = heads / cache.kv_heads;
    int tiles =
        CEIL_DIV(MIN(args->batch.max_length, (args->pick_count + 1) * BLOCK_TOKENS - 1), TILE);
    bool tuned = cache.type == ELEMENT_BF16 && args->queries.type == ELEMENT_BF16 &&
                 cache.head_dim == DIM && group <= HEADS && args->batch.count;
    if (tuned && pays_together(dev, *args, group))
        attend_together(dev, *args, group);
    else if (tuned && tiles <= MOST_TILES)
        run_tuned(dev, *args, group, tiles);
    else
        launch(dev, attend_plainly, {dim3(args->batch.count, heads), WARP}, *args, group);
}
