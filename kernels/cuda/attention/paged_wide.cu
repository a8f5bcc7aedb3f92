// Paged attention in prefill. A block has one KV head and some adjacent rows of one sequence; each
// row with each head of the group is a query, 16 to a warp. Keys and values pass through shared
// memory in tiles of 64 positions.
#include "attention.cuh"
#include "instructions.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP;
constexpr int TILE = 16 * WARPS, STAGES = 2;
static_assert(WIDE_QUERIES == 16 * WARPS);

struct tiling {
    int group; // heads to a KV head
    int rows;  // to a block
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

    // The tile starts at position `first`.
    __device__ void attend(const stage<Dim> &tile, int first, float scale) {
        int lane = threadIdx.x % WARP;
        float logits[TILE / 8][4] = {};
#pragma unroll
        for (int step = 0; step < Dim / 16; step++)
#pragma unroll
            for (int j = 0; j < TILE / 8; j += 2) {
                uint32_t keys[4];
                load_fragments<false>(keys,
                                      shared_address(&tile.keys[8 * j + lane / 16 * 8 + lane % 8]
                                                               [16 * step + lane / 8 % 2 * 8]));
                mma_bf16(logits[j], fragments[step], keys[0], keys[1]);
                mma_bf16(logits[j + 1], fragments[step], keys[2], keys[3]);
            }
        uint32_t weights[TILE / 16][4];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int visible = positions[i] - first - 2 * (lane % 4);
            float highest = peaks[i];
#pragma unroll
            for (int k = 0; k < TILE / 4; k++) {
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
            for (int j = 0; j < TILE / 8; j++) {
                float even = fast_exp2(logits[j][2 * i] - highest);
                float odd = fast_exp2(logits[j][2 * i + 1] - highest);
                totals[i] += even + odd;
                weights[j / 2][2 * (j % 2) + i] = pack_bf16(even, odd);
            }
        }
#pragma unroll
        for (int step = 0; step < TILE / 16; step++)
#pragma unroll
            for (int j = 0; j < Dim / 8; j += 2) {
                uint32_t values[4];
                load_fragments<true>(
                    values,
                    shared_address(&tile.values[16 * step + lane % 16][8 * j + lane / 16 * 8]));
                mma_bf16(sums[j], weights[step], values[0], values[1]);
                mma_bf16(sums[j + 1], weights[step], values[2], values[3]);
            }
    }
};

struct query_place {
    size_t row;
    int head;
};

// There is a block for every row, and those of every plan.rows-th row of a sequence do the work.
template <int Dim>
__global__ void __launch_bounds__(THREADS, 3)
    attend_paged_wide(paged_attention_args args, tiling plan) {
    extern __shared__ uint4 memory[];
    auto *stages = reinterpret_cast<stage<Dim> *>(memory);
    start_next();
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, kv_head = blockIdx.y;
    int row_index = gridDim.x - 1 - blockIdx.x; // the longest first
    batch_row row = load_row(args.batch, row_index);
    int rows = min(plan.rows, row.ahead + 1), queries = rows * plan.group;
    int last = row.position + rows - 1;
    if (row.position < 0 || row.back % plan.rows) {
        if (blockIdx.x == 0)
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
        offsets[i] = offset_in(i * TILE);
#pragma unroll
    for (int i = 0; i < STAGES; i++) {
        if (int tile = i * TILE; tile <= last) {
            if (tile + TILE > row.position - row.back)
                wait_for_inputs();
            copy_tile(args.cache, stages[i], offsets[i], tile, last);
        }
        commit_copies();
    }
    wait_for_inputs();

    warp_queries<Dim> own;
    int own_query = 16 * warp + lane / 4;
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
    for (int first = 0, turn = 0; first <= last; first += TILE, turn = (turn + 1) % STAGES) {
        wait_for_copies<STAGES - 1>();
        __syncthreads();
        own.attend(stages[turn], first, LOG2_E * args.scale);
        __syncthreads();
        if (int tile = first + STAGES * TILE; tile <= last) {
            copy_tile(args.cache, stages[turn], offset, tile, last);
            offset = offset_in(tile + TILE);
        }
        commit_copies();
    }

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

template <int Dim>
void launch_wide(device *dev, const paged_attention_args &args) {
    int group = args.queries.width / Dim / args.cache.kv_heads;
    launch(dev, attend_paged_wide<Dim>,
           {dim3(args.batch.count, args.cache.kv_heads), THREADS, STAGES * sizeof(stage<Dim>)},
           args, {group, WIDE_QUERIES / group});
}

} // namespace

void wide_paged_attention(device *dev, const paged_attention_args &args) {
    if (args.cache.head_dim == 64)
        launch_wide<64>(dev, args);
    else
        launch_wide<128>(dev, args);
}
