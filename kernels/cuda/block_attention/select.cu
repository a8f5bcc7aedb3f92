// The blocks' scores. Picking the best of them is as for DeepSeek-V4's entries.
#include "cuda/attention/attention.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int TILE = 16; // keys that a warp has at a time
constexpr int TUNED_DIM = 128, TUNED_HEADS = 4;
static_assert((int)BLOCK_TOKENS == (int)OVERLAP_RATIO);

// Adjacent rows of one sequence.
struct scored_rows {
    int index, count;
    batch_row first;
    int blocks; // of the last

    __device__ tensor key(const select_blocks_args &args, int block) const {
        return block_at(&args.cache,
                        block_line(&args.batch, &args.cache, index, first, min(block, blocks - 1)));
    }

    __device__ void store(const score_slab &slab, int row, int block, float score) const {
        slab.keys[(size_t)(index + row - slab.first_row) * slab.stride + block] =
            score_key(score, block < complete_blocks(first.position + row));
    }
};

__device__ void score_plainly(const select_blocks_args &args, const score_slab &slab,
                              const scored_rows &rows, int first) {
    int dim = args.cache.index_dim, lane = threadIdx.x % WARP;
    for (int i = 0; i < TILE * rows.count; i++) {
        tensor key = rows.key(args, first + i % TILE);
        float score = 0;
        for (int head = 0; head < args.queries.width; head += dim) {
            float sum = 0;
            for (int column = 4 * lane; column < dim; column += 4 * WARP)
                sum += dot(load4(key, 0, column),
                           load4(args.queries, rows.index + i / TILE, head + column));
            score += twice_relu(warp_sum(sum));
        }
        if (lane == 0)
            rows.store(slab, i / TILE, first + i % TILE, score);
    }
}

// Keys are on mma's 16-row side, and the heads of two rows on its 8-column side. Thread (g, t) =
// (lane / 4, lane % 4) has the t-th eight of every 32 elements of keys g and g + 8, and of query g.
__device__ void score_tuned(const select_blocks_args &args, const score_slab &slab,
                            const scored_rows &rows, int first) {
    int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    uint4 keys[2][TUNED_DIM / 32];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        auto *key = static_cast<const uint4 *>(rows.key(args, first + g + 8 * half).data);
#pragma unroll
        for (int i = 0; i < TUNED_DIM / 32; i++)
            keys[half][i] = key[4 * i + t];
    }
#pragma unroll 2
    for (int row = 0; row < rows.count; row += 2) {
        size_t own = rows.index + min(row + g / TUNED_HEADS, rows.count - 1);
        auto *query = static_cast<const uint4 *>(args.queries.data) +
                      (own * TUNED_HEADS + g % TUNED_HEADS) * (TUNED_DIM / 8) + t;
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < TUNED_DIM / 32; i++) {
            uint4 q = query[4 * i], upper = keys[0][i], lower = keys[1][i];
            mma_bf16(sums, {upper.x, lower.x, upper.y, lower.y}, q.x, q.y);
            mma_bf16(sums, {upper.z, lower.z, upper.w, lower.w}, q.z, q.w);
        }
        float upper = warp_sum<2>(twice_relu(sums[0]) + twice_relu(sums[1]));
        float lower = warp_sum<2>(twice_relu(sums[2]) + twice_relu(sums[3]));
        if (row + t / 2 < rows.count)
            rows.store(slab, row + t / 2, first + g + t % 2 * 8, t % 2 ? lower : upper);
    }
}

// The first that each warp will score. Those of this step's blocks may have no page yet.
__device__ void prefetch_keys(const select_blocks_args &args, int index) {
    batch_row row = load_row(args.batch, index);
    int block = (blockIdx.x * WARPS + threadIdx.x / WARP) * TILE + threadIdx.x % TILE;
    if (block + RING_SLACK >= complete_blocks(row.position))
        return;
    int place = (block + 1) * BLOCK_TOKENS - 1 + args.cache.shift,
        page_tokens = args.batch.page_tokens;
    int line =
        (load_page(args.batch, row.slot, place / page_tokens) * page_tokens + place % page_tokens) /
        BLOCK_TOKENS;
    tensor key = block_at(&args.cache, line);
    prefetch_l2(static_cast<char *>(key.data) +
                threadIdx.x % WARP / TILE * key.width * element_bytes(key.type) / 2);
}

// Grid: blocks that share the keys, then spans of rows.
template <bool Tuned>
__global__ void __launch_bounds__(THREADS)
    score_blocks(const __grid_constant__ select_blocks_args args, score_slab slab, int span) {
    start_next();
    int begin = blockIdx.y * span, end = min(begin + span, slab.rows);
    if (args.batch.max_run <= RING_SLACK)
        prefetch_keys(args, slab.first_row + begin);
    wait_for_inputs();
    int chunks = slab.stride / PICK_CHUNK;
    for (int i = begin * chunks + threadIdx.x; blockIdx.x == 0 && i < end * chunks; i += THREADS)
        slab.arrivals[i] = 0;
    scored_rows rows;
    for (int at = begin; at < end; at += rows.count) {
        rows.index = slab.first_row + at;
        rows.first = args.batch.rows[rows.index];
        rows.count = min(rows.first.ahead + 1, end - at);
        rows.blocks = complete_blocks(rows.first.position + rows.count - 1);
        for (int first = (blockIdx.x * WARPS + threadIdx.x / WARP) * TILE;
             rows.blocks > args.pick_count && first < rows.blocks;
             first += gridDim.x * WARPS * TILE)
            (Tuned ? score_tuned : score_plainly)(args, slab, rows, first);
    }
}

} // namespace

void cuda_select_blocks(device *dev, const select_blocks_args *args) {
    constexpr int PROMPT_SPAN = 32, BLOCKS_PER_SM = 4;
    bool tuned = args->cache.type == ELEMENT_BF16 && args->queries.type == ELEMENT_BF16 &&
                 args->cache.index_dim == TUNED_DIM &&
                 args->queries.width == TUNED_HEADS * TUNED_DIM;
    int span = args->batch.max_run > RING_SLACK ? PROMPT_SPAN : MIN(args->batch.max_run, 2);
    select_entries_args picking = {};
    picking.batch = args->batch;
    picking.pick_count = args->pick_count;
    picking.picks = args->picks;
    picking.imposed = args->imposed;
    picking.imposed_rows = args->imposed_rows;
    select_in_slabs(dev, picking, [&](const score_slab &slab) {
        int spans = CEIL_DIV(slab.rows, span);
        int sharers = MIN(CEIL_DIV(BLOCKS_PER_SM * multiprocessors(dev), spans),
                          CEIL_DIV(args->batch.max_length / BLOCK_TOKENS, WARPS * TILE));
        launch(dev, tuned ? score_blocks<true> : score_blocks<false>,
               {dim3(MIN(sharers, multiprocessors(dev)), spans), THREADS}, *args, slab, span);
    });
}
