// Everything about a chunk that needs no state: convolutions, decays, T and M.
#include "chunks.cuh"

namespace {

constexpr int DIM = DELTA_MOST_DIM, WARPS = 8, THREADS = WARPS * WARP;
constexpr int WARP_ROWS = CHUNK / WARPS;
constexpr int MOST_GROUP = THREADS / CHUNK; // a thread solves for a column of each head's T

// BF16 in shared memory. The padding puts eight rows in different banks.
struct alignas(16) chunk_tile {
    uint16_t at[CHUNK][DIM + 8];

    // Of the 16 x 16 elements from (row, column) on, four matrices: with `Down`, the second is
    // below the first, and otherwise beside it.
    template <bool Down>
    __device__ void load(uint32_t (&to)[4], int row, int column) const {
        int lane = threadIdx.x % WARP, second = lane / 8 % 2 * 8, third = lane / 16 * 8;
        load_fragments<false>(
            to,
            shared_address(
                &at[row + lane % 8 + (Down ? second : third)][column + (Down ? third : second)]));
    }
};

// 16 x CHUNK sums, as mma's fragments of eight columns each.
using chunk_sums = float[CHUNK / 8][4];

// sums += a times the transpose of the tile's columns 16 * step to 16 * step + 15.
__device__ __forceinline__ void add_products(chunk_sums &sums, const uint32_t (&a)[4],
                                             const chunk_tile &tile, int step) {
#pragma unroll
    for (int n = 0; n < CHUNK / 16; n++) {
        uint32_t b[4];
        tile.load<false>(b, 16 * n, 16 * step);
        mma_bf16(sums[2 * n], a, b[0], b[1]);
        mma_bf16(sums[2 * n + 1], a, b[2], b[3]);
    }
}

struct head_space {
    alignas(16) float lower[CHUNK][CHUNK + 8];
    float logs[CHUNK], rates[CHUNK];
};

struct preparing_space {
    chunk_tile queries, keys;
    head_space heads[MOST_GROUP]; // as many as the group has
};

// The warp's rows of one head's queries, keys or values. `length` is 0 for the last.
__device__ __forceinline__ void convolve_rows(const delta_net_args &args, delta_part part, int head,
                                              int index, batch_row first, float length,
                                              const prepared_rows &out, uint16_t *lines,
                                              chunk_tile *tile) {
    int own = threadIdx.x / WARP * WARP_ROWS, count = chunk_rows(first) - own;
    convolver<true> filter(args, part, head);
    float4 inputs[DELTA_KERNEL - 1 + WARP_ROWS];
    int loaded = count > 0 ? own : 0;
    filter.load(index + loaded, later_row(first, loaded), max(count, 1), inputs);
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++) {
        float4 x = filter.result(inputs + i);
        if (length != 0)
            x = with_length(x, length);
        uint2 pairs = i < count ? uint2{pack_bf16(x.x, x.y), pack_bf16(x.z, x.w)} : uint2{};
        if (i < count)
            *reinterpret_cast<uint2 *>(out.at(lines, own + i, filter.column)) = pairs;
        if (tile)
            *reinterpret_cast<uint2 *>(&tile->at[own + i][filter.column]) = pairs;
    }
}

// By a warp, whose lanes have two rows each.
__device__ void sum_decays(const delta_net_args &args, const prepared_rows &out, head_space &space,
                           int head, int index, int count) {
    int lane = threadIdx.x % WARP;
    float own[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int row = 2 * lane + i;
        own[i] = row < count ? delta_log_decay(&args, index + row, head) : 0;
        space.rates[row] = row < count ? sigmoid(delta_scalar(args.rates, index + row, head)) : 0;
    }
    float through = own[0] + own[1];
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) {
        float below = __shfl_up_sync(ALL_LANES, through, step);
        through += lane >= step ? below : 0;
    }
    float before = __shfl_up_sync(ALL_LANES, through, 1);
    const float logs[] = {(lane ? before : 0) + own[0], through};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        space.logs[2 * lane + i] = logs[i];
        if (2 * lane + i < count)
            out.logs[(size_t)head * out.rows + index + 2 * lane + i] = logs[i];
    }
}

// Half the warps have 16 rows of K K^T each, and the others of Q K^T.
__device__ void weigh_products(const chunk_sums &sums, head_space &space, const prepared_rows &out,
                               uint16_t *mixers, int count) {
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
#pragma unroll
    for (int n = 0; n < CHUNK / 8; n++) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int i = warp % 4 * 16 + lane / 4 + 8 * half, j = 8 * n + lane % 4 * 2;
            auto decayed = [&](int own) {
                float factor = __expf(fminf(space.logs[i] - space.logs[j + own], 0));
                return j + own <= i ? factor * sums[n][2 * half + own] : 0;
            };
            if (warp < 4)
                *reinterpret_cast<float2 *>(&space.lower[i][j]) = {space.rates[i] * decayed(0),
                                                                   space.rates[i] * decayed(1)};
            else if (i < count)
                *reinterpret_cast<uint32_t *>(out.at(mixers, i, j)) =
                    pack_bf16(decayed(0), decayed(1));
        }
    }
}

// One column of T, by forward substitution.
__device__ void solve_column(const head_space &space, int column, const prepared_rows &out,
                             uint16_t *solvers, int count) {
    float solved[CHUNK] = {};
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        float4 sum = {};
#pragma unroll
        for (int j = 0; j < CHUNK; j += 4)
            if (j < i) // solved[i] and those after it are still 0
                sum = sum + floats4(&space.lower[i][j]) *
                                float4{solved[j], solved[j + 1], solved[j + 2], solved[j + 3]};
        solved[i] = (i == column ? space.rates[i] : 0) - ((sum.x + sum.y) + (sum.z + sum.w));
        if (i < count)
            *out.at(solvers, i, column) = (uint16_t)pack_bf16(solved[i], 0);
    }
}

// Few rows have a tap.
__device__ void keep_tapped_inputs(const delta_net_args &args, int index, int count) {
    int first = index + threadIdx.x / WARP, own = first + threadIdx.x % WARP * WARPS;
    bool is_tapped = own < index + count && args.taps[own].position >= 0 &&
                     args.taps[own].ahead < DELTA_INPUT_SLOTS;
#pragma unroll 1
    for (unsigned found = __ballot_sync(ALL_LANES, is_tapped); found; found &= found - 1) {
        int row = first + (__ffs(found) - 1) * WARPS;
#pragma unroll 1
        for (int i = 0; i < args.shape.group; i++)
            keep_inputs(args, blockIdx.x * args.shape.group + i, row, args.taps[row]);
    }
}

__device__ void prepare_chunk(const delta_net_args &args, const prepared_rows &out,
                              preparing_space &space, int index, batch_row first) {
    int group = args.shape.group, first_head = blockIdx.x * group;
    int warp = threadIdx.x / WARP, count = chunk_rows(first);
    auto lines_of = [&](int own, int kind) {
        return out.lines(out.of_value_heads, first_head + own, kind, index);
    };
    __syncthreads();
    if (warp < group)
        sum_decays(args, out, space.heads[warp], first_head + warp, index, count);
    convolve_rows(args, DELTA_QUERIES, first_head, index, first, rsqrtf(DIM), out,
                  out.lines(out.of_key_heads, blockIdx.x, out.QUERIES, index), &space.queries);
    convolve_rows(args, DELTA_KEYS, first_head, index, first, 1, out,
                  out.lines(out.of_key_heads, blockIdx.x, out.KEYS, index), &space.keys);
#pragma unroll 1
    for (int i = 0; i < group; i++)
        convolve_rows(args, DELTA_VALUES, first_head + i, index, first, 0, out,
                      lines_of(i, out.VALUES), nullptr);
    if (args.taps)
        keep_tapped_inputs(args, index, count);
    __syncthreads();

    chunk_sums sums = {};
#pragma unroll
    for (int step = 0; step < DIM / 16; step++) {
        uint32_t a[4];
        (warp < 4 ? space.keys : space.queries).load<true>(a, warp % 4 * 16, 16 * step);
        add_products(sums, a, space.keys, step);
    }
#pragma unroll 1
    for (int i = 0; i < group; i++)
        weigh_products(sums, space.heads[i], out, lines_of(i, out.MIXERS), count);
    __syncthreads();
    if (int own = threadIdx.x / CHUNK; own < group)
        solve_column(space.heads[own], threadIdx.x % CHUNK, out, lines_of(own, out.SOLVERS), count);
}

// Grid: key heads, then spans of CHUNK rows.
__global__ void __launch_bounds__(THREADS, 2)
    prepare_chunks(const __grid_constant__ delta_net_args args, prepared_rows out) {
    extern __shared__ uint4 room[];
    start_next();
    wait_for_inputs();
    int first = blockIdx.y * CHUNK;
    for_each_row(
        args.batch, {first, min(first + CHUNK, args.batch.count), 1},
        [](batch_row row) {
            return row.ahead >= RING_SLACK && (!row.back || row.position % CHUNK == 0);
        },
        [&](int index, batch_row row) {
            prepare_chunk(args, out, *reinterpret_cast<preparing_space *>(room), index, row);
        });
}

} // namespace

bool can_chunk(const delta_net_args &args) {
    return is_tuned(args) && args.shape.group <= MOST_GROUP;
}

void run_chunks(device *dev, const delta_net_args &args) {
    int rows = args.batch.count, group = args.shape.group;
    size_t key_rows = (size_t)rows * args.shape.key_heads;
    size_t key_bytes = key_rows * prepared_rows::KINDS * CHUNK * sizeof(uint16_t);
    prepared_rows prepared = {nullptr, nullptr, nullptr, rows};
    if (!SCRATCH(dev, {&prepared.of_key_heads, key_bytes},
                 {&prepared.of_value_heads, group * key_bytes},
                 {&prepared.logs, group * key_rows * sizeof(float)}))
        return;
    launch(dev, prepare_chunks,
           {dim3(args.shape.key_heads, CEIL_DIV(rows, CHUNK)), THREADS,
            sizeof(preparing_space) - (MOST_GROUP - group) * sizeof(head_space)},
           args, prepared);
    scan_chunks(dev, args, prepared);
}
