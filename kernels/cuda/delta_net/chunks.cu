// The delta net's leading rows, a chunk at a time on tensor cores. With a chunk's rows in Q, K and
// V, g the running products of its decays, G_ij = g_i / g_j for j <= i, and b its rates:
//   T = (I + the strictly lower part of diag(b) (K K^T * G))^-1 diag(b);   M = Q K^T * G
//   U = T (V - diag(g) K S);   O = diag(g) Q S + M U;   S <- g_last S + K^T diag(g_last / g) U
// The first line needs no state, so one kernel does it for all chunks at once. The second kernel
// takes each head through its chunks. Chunks end at multiples of CHUNK positions, and so at taps.
#include "delta_net.cuh"

#include "cuda/attention/instructions.cuh"

namespace {

constexpr int DIM = DELTA_MOST_DIM, CHUNK = 64, WARPS = 8, THREADS = WARPS * WARP;
constexpr int WARP_ROWS = CHUNK / WARPS;
constexpr int MOST_GROUP = THREADS / CHUNK; // a thread solves for a column of each head's T

// From the first kernel to the second, by row and then head.
struct prepared_rows {
    uint16_t *queries, *keys, *values; // [DIM]
    uint16_t *solvers, *mixers;        // [CHUNK]: the row of T, and of M
    float *logs;                       // log g
};

// BF16 in shared memory. The padding puts eight rows in different banks.
template <int Width>
struct alignas(16) chunk_tile {
    uint16_t at[CHUNK][Width + 8];

    // Of the 16 x 16 elements from (row, column) on, four matrices: with `Down`, the second is
    // below the first, and otherwise beside it.
    template <bool Down, bool Transposed>
    __device__ void load(uint32_t (&to)[4], int row, int column) const {
        int lane = threadIdx.x % WARP, second = lane / 8 % 2 * 8, third = lane / 16 * 8;
        load_fragments<Transposed>(
            to,
            shared_address(
                &at[row + lane % 8 + (Down ? second : third)][column + (Down ? third : second)]));
    }

    // Rows from `count` on are zeros.
    __device__ void fetch(const uint16_t *from, size_t stride, int count) {
#pragma unroll
        for (int i = 0; i < CHUNK * Width / 8 / THREADS; i++) {
            int piece = i * THREADS + threadIdx.x, row = piece / (Width / 8);
            int column = piece % (Width / 8) * 8;
            copy_async_or_zero(shared_address(&at[row][column]),
                               from + min(row, count - 1) * stride + column, row < count);
        }
    }
};

// 16 x CHUNK sums, as mma's fragments of eight columns each.
using chunk_sums = float[CHUNK / 8][4];

// sums += a times the transpose of the tile's columns 16 * step to 16 * step + 15. Its rows before
// 16 * first are left out.
template <int Width>
__device__ __forceinline__ void add_products(chunk_sums &sums, const uint32_t (&a)[4],
                                             const chunk_tile<Width> &tile, int step,
                                             int first = 0) {
#pragma unroll
    for (int n = 0; n < CHUNK / 16; n++) {
        if (n < first)
            continue;
        uint32_t b[4];
        tile.template load<false, false>(b, 16 * n, 16 * step);
        mma_bf16(sums[2 * n], a, b[0], b[1]);
        mma_bf16(sums[2 * n + 1], a, b[2], b[3]);
    }
}

// Sixteen columns of sums, as the left operand of the next product.
__device__ __forceinline__ void as_operand(uint32_t (&a)[4], const float (&low)[4],
                                           const float (&high)[4]) {
    a[0] = pack_bf16(low[0], low[1]);
    a[1] = pack_bf16(low[2], low[3]);
    a[2] = pack_bf16(high[0], high[1]);
    a[3] = pack_bf16(high[2], high[3]);
}

__device__ int chunk_rows(batch_row first) {
    return min(CHUNK - first.position % CHUNK, first.ahead + 1 - RING_SLACK);
}

struct head_space {
    alignas(16) float lower[CHUNK][CHUNK + 8];
    float logs[CHUNK], rates[CHUNK];
};

struct preparing_space {
    chunk_tile<DIM> queries, keys;
    head_space heads[MOST_GROUP]; // as many as the group has
};

// The warp's rows of one head's queries, keys or values. `length` is 0 for the last.
__device__ __forceinline__ void convolve_rows(const delta_net_args &args, delta_part part, int head,
                                              int index, batch_row first, float length,
                                              uint16_t *to, size_t stride, chunk_tile<DIM> *tile) {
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
            *reinterpret_cast<uint2 *>(to + (index + own + i) * stride + filter.column) = pairs;
        if (tile)
            *reinterpret_cast<uint2 *>(&tile->at[own + i][filter.column]) = pairs;
    }
}

// By a warp, whose lanes have two rows each.
__device__ void sum_decays(const delta_net_args &args, const prepared_rows &out, head_space &space,
                           int head, int index, int count) {
    int lane = threadIdx.x % WARP, heads = args.shape.key_heads * args.shape.group;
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
            out.logs[(size_t)(index + 2 * lane + i) * heads + head] = logs[i];
    }
}

// Half the warps have 16 rows of K K^T each, and the others of Q K^T.
__device__ void weigh_products(const chunk_sums &sums, head_space &space, uint16_t *mixers,
                               size_t stride, int count) {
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
                *reinterpret_cast<uint32_t *>(mixers + i * stride + j) =
                    pack_bf16(decayed(0), decayed(1));
        }
    }
}

// One column of T, by forward substitution.
__device__ void solve_column(const head_space &space, int column, uint16_t *solvers, size_t stride,
                             int count) {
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
            solvers[i * stride + column] = (uint16_t)pack_bf16(solved[i], 0);
    }
}

__device__ void prepare_chunk(const delta_net_args &args, const prepared_rows &out,
                              preparing_space &space, int index, batch_row first) {
    int group = args.shape.group, key_heads = args.shape.key_heads, first_head = blockIdx.x * group;
    int warp = threadIdx.x / WARP, count = chunk_rows(first);
    size_t heads = key_heads * group;
    __syncthreads();
    convolve_rows(args, DELTA_QUERIES, first_head, index, first, rsqrtf(DIM),
                  out.queries + blockIdx.x * DIM, key_heads * DIM, &space.queries);
    convolve_rows(args, DELTA_KEYS, first_head, index, first, 1, out.keys + blockIdx.x * DIM,
                  key_heads * DIM, &space.keys);
#pragma unroll 1
    for (int head = first_head; head < first_head + group; head++) {
        convolve_rows(args, DELTA_VALUES, head, index, first, 0, out.values + head * DIM,
                      heads * DIM, nullptr);
#pragma unroll 1
        for (int row = index + warp; args.taps && row < index + count; row += WARPS)
            keep_inputs(args, head, row, args.taps[row]);
    }
    if (warp < group)
        sum_decays(args, out, space.heads[warp], first_head + warp, index, count);
    __syncthreads();

    chunk_sums sums = {};
#pragma unroll
    for (int step = 0; step < DIM / 16; step++) {
        uint32_t a[4];
        (warp < 4 ? space.keys : space.queries).load<true, false>(a, warp % 4 * 16, 16 * step);
        add_products(sums, a, space.keys, step);
    }
    size_t first_line = (index * heads + first_head) * CHUNK;
#pragma unroll 1
    for (int i = 0; i < group; i++)
        weigh_products(sums, space.heads[i], out.mixers + first_line + i * CHUNK, heads * CHUNK,
                       count);
    __syncthreads();
    if (int own = threadIdx.x / CHUNK; own < group)
        solve_column(space.heads[own], threadIdx.x % CHUNK, out.solvers + first_line + own * CHUNK,
                     heads * CHUNK, count);
}

// Grid: key heads, then spans of CHUNK rows.
__global__ void __launch_bounds__(THREADS, 2)
    prepare_chunks(const __grid_constant__ delta_net_args args, prepared_rows out) {
    extern __shared__ uint4 room[];
    start_next();
    wait_for_inputs();
    for_each_row(
        args.batch, CHUNK,
        [](batch_row row) {
            return row.ahead >= RING_SLACK && (!row.back || row.position % CHUNK == 0);
        },
        [&](int index, batch_row row) {
            prepare_chunk(args, out, *reinterpret_cast<preparing_space *>(room), index, row);
        });
}

struct chunk_stage {
    chunk_tile<DIM> queries, keys, values;
    chunk_tile<CHUNK> solvers, mixers;
    float logs[CHUNK]; // past the chunk's rows, the last one's

    __device__ void fetch(const delta_net_args &args, const prepared_rows &from, int index,
                          int count) {
        size_t key_heads = args.shape.key_heads, heads = key_heads * args.shape.group;
        size_t key_line = index * key_heads + blockIdx.x / args.shape.group;
        size_t line = index * heads + blockIdx.x;
        queries.fetch(from.queries + key_line * DIM, key_heads * DIM, count);
        keys.fetch(from.keys + key_line * DIM, key_heads * DIM, count);
        values.fetch(from.values + line * DIM, heads * DIM, count);
        solvers.fetch(from.solvers + line * CHUNK, heads * CHUNK, count);
        mixers.fetch(from.mixers + line * CHUNK, heads * CHUNK, count);
        if (threadIdx.x < CHUNK)
            copy_async<4>(shared_address(logs + threadIdx.x),
                          from.logs + line + min((int)threadIdx.x, count - 1) * heads);
    }
};

struct scanning_space {
    chunk_stage stages[2];
    alignas(16) float outputs[CHUNK][DIM + 4];
};

// Every product is transposed, so that S^T is a left operand and stays in registers. A warp has 16
// of its rows, which are columns of the values, and needs no other warp.
struct transposed_state {
    float sums[DIM / 8][4];

    __device__ static int key(int n, int i) {
        return 8 * n + threadIdx.x % 4 * 2 + i % 2;
    }

    __device__ static int value(int i) {
        return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + i / 2 * 8;
    }

    template <typename Visit>
    __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < DIM / 2; i++)
            visit(sums[i / 4][i % 4], key(i / 4, i % 4), value(i % 4));
    }

    __device__ void load(delta_shape shape, delta_state state, int start) {
        int settled = delta_settled_before(*state.settled, start);
        each([&](float &own, int k, int v) { own = settled ? state.matrix[k * DIM + v] : 0; });
#pragma unroll 1
        for (int position = settled; position < start; position++) {
            const float *update = state.log + position % DELTA_LOG * delta_update_floats(shape);
            each([&](float &own, int k, int v) {
                own = update[2 * DIM] * own + update[k] * update[DIM + v];
            });
        }
    }

    __device__ void store(delta_state state, int position) {
        each([&](float &own, int k, int v) { state.matrix[k * DIM + v] = own; });
        if (threadIdx.x == 0)
            *state.settled = position;
    }

    __device__ void advance(const chunk_stage &stage, float (&outputs)[CHUNK][DIM + 4]) {
        chunk_sums recalled = {}, results = {}, changes = {};
        uint32_t a[4];
#pragma unroll
        for (int step = 0; step < DIM / 16; step++) {
            as_operand(a, sums[2 * step], sums[2 * step + 1]);
            add_products(recalled, a, stage.keys, step);
            add_products(results, a, stage.queries, step);
        }
#pragma unroll
        for (int step = 0; step < CHUNK / 16; step++) {
            uint32_t values[4];
            stage.values.load<false, true>(values, 16 * step, threadIdx.x / WARP * 16);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int n = 2 * step + i / 2, at = i % 2 * 2;
                float2 kept = {__expf(stage.logs[key(n, 0)]), __expf(stage.logs[key(n, 1)])};
                float2 v = unpack_bf16(values[i]);
                a[i] =
                    pack_bf16(v.x - kept.x * recalled[n][at], v.y - kept.y * recalled[n][at + 1]);
                results[n][at] *= kept.x;
                results[n][at + 1] *= kept.y;
            }
            add_products(changes, a, stage.solvers, step, step);
        }
        float last = stage.logs[CHUNK - 1], decay = __expf(last);
        each([&](float &own, int, int) { own *= decay; });
#pragma unroll
        for (int step = 0; step < CHUNK / 16; step++) {
            as_operand(a, changes[2 * step], changes[2 * step + 1]);
            add_products(results, a, stage.mixers, step, step);
#pragma unroll
            for (int i = 0; i < 8; i++)
                changes[2 * step + i / 4][i % 4] *=
                    __expf(fminf(last - stage.logs[key(2 * step + i / 4, i % 4)], 0));
            as_operand(a, changes[2 * step], changes[2 * step + 1]);
#pragma unroll
            for (int n = 0; n < DIM / 16; n++) {
                uint32_t b[4];
                stage.keys.load<true, true>(b, 16 * step, 16 * n);
                mma_bf16(sums[2 * n], a, b[0], b[1]);
                mma_bf16(sums[2 * n + 1], a, b[2], b[3]);
            }
        }
#pragma unroll
        for (int i = 0; i < CHUNK / 2; i++)
            outputs[key(i / 4, i % 4)][value(i % 4)] = results[i / 4][i % 4];
    }
};

// The next chunk is on its way while this one is multiplied.
__device__ void scan_run(const delta_net_args &args, const prepared_rows &from,
                         scanning_space &space, int index, batch_row row) {
    int head = blockIdx.x, own = threadIdx.x / WARP * WARP_ROWS;
    space.stages[0].fetch(args, from, index, chunk_rows(row));
    commit_copies();
    head_output<true> output(args, head);
    float4 gain = output.gain(args);
    transposed_state state;
    state.load(args.shape, delta_state_of(&args, row.slot, head), row.position);
#pragma unroll 1
    for (int turn = 0; row.ahead >= RING_SLACK; turn ^= 1) {
        int count = chunk_rows(row), tap = tapping_slot(args, index + count - 1);
        row = later_row(row, count);
        if (row.ahead >= RING_SLACK)
            space.stages[turn ^ 1].fetch(args, from, index + count, chunk_rows(row));
        commit_copies();
        uint2 gates[WARP_ROWS];
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            gates[i] = static_cast<const uint2 *>(args.gates.data)
                [((size_t)(index + min(own + i, count - 1)) * args.gates.width + head * DIM) / 4 +
                 threadIdx.x % WARP];
        wait_for_copies<1>();
        __syncthreads();
        state.advance(space.stages[turn], space.outputs);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            output.store(args, index + own + i, floats4(&space.outputs[own + i][output.column]),
                         output.factors(args, gain, unpack_bf16(gates[i])), own + i < count);
        if (tap >= 0)
            state.store(delta_state_of(&args, tap, head), row.position);
        index += count;
    }
    state.store(delta_state_of(&args, row.slot, head), row.position);
}

// Grid: value heads, then spans of rows.
__global__ void __launch_bounds__(THREADS)
    scan_chunks(const __grid_constant__ delta_net_args args, prepared_rows from, int span) {
    extern __shared__ uint4 room[];
    start_next();
    wait_for_inputs();
    for_each_row(
        args.batch, span, [](batch_row row) { return !row.back && row.ahead >= RING_SLACK; },
        [&](int index, batch_row row) {
            scan_run(args, from, *reinterpret_cast<scanning_space *>(room), index, row);
        });
}

} // namespace

bool can_chunk(const delta_net_args &args) {
    return is_tuned(args) && args.shape.group <= MOST_GROUP;
}

void run_chunks(device *dev, const delta_net_args &args) {
    constexpr int SCAN_SPAN = 4 * CHUNK;
    int rows = args.batch.count, group = args.shape.group, heads = args.shape.key_heads * group;
    size_t lines = (size_t)rows * heads, line_bytes = DIM * sizeof(uint16_t);
    prepared_rows prepared;
    if (!SCRATCH(dev, {&prepared.queries, lines / group * line_bytes},
                 {&prepared.keys, lines / group * line_bytes},
                 {&prepared.values, lines * line_bytes},
                 {&prepared.solvers, lines * CHUNK * sizeof(uint16_t)},
                 {&prepared.mixers, lines * CHUNK * sizeof(uint16_t)},
                 {&prepared.logs, lines * sizeof(float)}))
        return;
    launch(dev, prepare_chunks,
           {dim3(args.shape.key_heads, CEIL_DIV(rows, CHUNK)), THREADS,
            sizeof(preparing_space) - (MOST_GROUP - group) * sizeof(head_space)},
           args, prepared);
    launch(dev, scan_chunks,
           {dim3(heads, CEIL_DIV(rows, SCAN_SPAN)), THREADS, sizeof(scanning_space)}, args,
           prepared, SCAN_SPAN);
}
