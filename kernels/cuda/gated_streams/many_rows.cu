// The streams are entered and normed, and `linear` lowers them. At Qwen3.8's rank one kernel on
// wgmma then raises, gates and collapses them; otherwise that is `linear` and a small kernel.
#include "gated_streams.cuh"

#include "cuda/attention/panel.cuh"

namespace {

constexpr int THREADS = 256, MOST_THREADS = 512, ACTIVATE_THREADS = 96;

// Four elements of a stream, once the branch has entered it.
__device__ float4 entered_quad(const gate_streams_args &args, int row, int stream, int column,
                               float share) {
    float4 values = {};
    if (args.entry != ENTRY_FIRST)
        values = load4(args.streams, row, stream * args.branch.width + column);
    if (args.entry != ENTRY_NONE)
        values = values + share * load4(args.branch, row, column);
    return round_to(args.streams.type, values);
}

// A block for each stream of each row. Each thread reads back only what it wrote itself.
__global__ void __launch_bounds__(THREADS)
    enter_and_norm(const __grid_constant__ gate_streams_args args, tensor normed) {
    start_next();
    wait_for_inputs();
    int row = blockIdx.x / STREAMS, stream = blockIdx.x % STREAMS;
    int width = args.branch.width, first = stream * width;
    float share = share_of(args, row, stream), squares = 0;
    for (int column = 4 * threadIdx.x; column < width; column += 4 * THREADS) {
        float4 values = entered_quad(args, row, stream, column, share);
        if (args.entry != ENTRY_NONE)
            store4(args.streams, row, first + column, values);
        squares += dot(values, values);
    }
    if (!normed.data)
        return;
    float scale = rsqrtf(block_sum(squares) / width + args.epsilon);
    for (int column = first + 4 * threadIdx.x; column < first + width; column += 4 * THREADS)
        store4(normed, row, column,
               floats4(args.weights.gain + column) * (scale * load4(args.streams, row, column)));
}

// Of 32 places, the sixteen pairs as a square, transposed.
__device__ int transposed_pairs(int place) {
    return place % 8 / 2 * 8 + place / 8 * 2 + place % 2;
}

// A block a row. It `transposes` for raise_and_collapse.
__global__ void __launch_bounds__(ACTIVATE_THREADS)
    activate(tensor lowered, tensor activated, tensor injected, float *shares, bool transposes) {
    start_next();
    wait_for_inputs();
    int row = blockIdx.x;
    auto pair_at = [&](int column) {
        column = transposes ? column / 32 * 32 + transposed_pairs(column % 32) : column;
        return static_cast<const float2 *>(
            lowered.data)[((size_t)row * lowered.width + column) / 2];
    };
    for (int column = 4 * threadIdx.x; column < lowered.width; column += 4 * ACTIVATE_THREADS) {
        float2 low = pair_at(column), high = pair_at(column + 2);
        store4(activated, row, column,
               silu4(1.0f / STREAMS * float4{low.x, low.y, high.x, high.y}));
    }
    if (shares && threadIdx.x < STREAMS)
        shares[row * STREAMS + threadIdx.x] =
            2 * sigmoid(tensor_load(injected, row, threadIdx.x) / STREAMS);
}

// Grid: rows, then runs of 4 * THREADS columns.
__global__ void __launch_bounds__(THREADS) collapse(tensor normed, tensor gates, tensor output) {
    start_next();
    wait_for_inputs();
    int row = blockIdx.x, column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    if (column >= output.width)
        return;
    float4 sum = {};
#pragma unroll
    for (int stream = 0; stream < STREAMS; stream++) {
        int at = stream * output.width + column;
        sum = sum + sigmoid4(load4(gates, row, at)) * load4(normed, row, at);
    }
    store4(output, row, column, 1.0f / STREAMS * sum);
}

// enter_and_norm for BF16. A block has a row, and a thread eight columns of every stream.
__global__ void __launch_bounds__(MOST_THREADS, 2)
    enter_and_norm_bf16(const __grid_constant__ gate_streams_args args, uint4 *normed) {
    __shared__ float of_warp[STREAMS][WARP];
    start_next();
    wait_for_inputs();
    int row = blockIdx.x, lane = threadIdx.x % WARP;
    size_t first = (size_t)row * STREAMS * blockDim.x + threadIdx.x;
    entering<uint4, eight_floats> parts[STREAMS];
    float shares[STREAMS];
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        parts[i].load(args, row, i, 8 * threadIdx.x);
        shares[i] = share_of(args, row, i);
    }
    uint4 values[STREAMS];
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        auto [low, high] = entered(parts[i], shares[i]);
        values[i] = pack_bf16(low, high);
        if (args.entry != ENTRY_NONE)
            static_cast<uint4 *>(args.streams.data)[first + i * blockDim.x] = values[i];
        float squares = warp_sum(dot(low, low) + dot(high, high));
        if (lane == 0)
            of_warp[i][threadIdx.x / WARP] = squares;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        float squares = warp_sum(lane < blockDim.x / WARP ? of_warp[i][lane] : 0);
        float scale = rsqrtf(__fdividef(squares, args.branch.width) + args.epsilon);
        const float4 *gain = &floats4(args.weights.gain) + 2 * (i * blockDim.x + threadIdx.x);
        normed[first + i * blockDim.x] =
            pack_bf16(__ldg(gain) * (scale * unpack_bf16(uint2{values[i].x, values[i].y})),
                      __ldg(gain + 1) * (scale * unpack_bf16(uint2{values[i].z, values[i].w})));
    }
}

// A block keeps `up` for PARTS parts of PART_COLUMNS columns of every stream, and its warpgroups
// take tiles of rows in turn. Both orders are such that thread (g, t) = (lane / 4, lane % 4) loads
// the t-th eight of every 32 elements of rows g and g + 8.
constexpr int RANK = 320, PARTS = 2, PART_COLUMNS = 32, TILE_ROWS = 64;
constexpr int RAISING_GROUPS = THREADS / WARPGROUP;

struct held_up {
    panel panels[PARTS][RANK / 64][STREAMS * PART_COLUMNS / 64];

    __device__ void load(const gate_streams_args &args) {
        constexpr int PIECES = RANK / 8, PART_ROWS = STREAMS * PART_COLUMNS;
#pragma unroll 4
        for (int i = threadIdx.x; i < PARTS * PART_ROWS * PIECES; i += THREADS) {
            int piece = i % PIECES, place = i / PIECES % PART_ROWS, part = i / PIECES / PART_ROWS;
            int column =
                (blockIdx.x * PARTS + part) * PART_COLUMNS + transposed_pairs(place % PART_COLUMNS);
            size_t row = place / PART_COLUMNS * args.branch.width + column;
            copy_async<16>(
                shared_address(&panels[part][piece / 8][place / 64].chunk(place % 64, piece % 8)),
                static_cast<const uint4 *>(args.weights.up.data) + row * PIECES + piece);
        }
        commit_copies();
    }
};

// For row g + 8 i: the mean over the streams of the thread's eight columns, gated.
__device__ __forceinline__ uint4 collapsed(const float (&logits)[64], int i,
                                           const uint4 (&normed)[STREAMS]) {
    float4 sums[2] = {};
#pragma unroll
    for (int k = 0; k < 2 * STREAMS; k++) {
        const uint4 &x = normed[k / 2];
        const float *own = &logits[8 * k + 2 * i];
        sums[k % 2] = sums[k % 2] + sigmoid4({own[0], own[1], own[4], own[5]}) *
                                        unpack_bf16(k % 2 ? uint2{x.z, x.w} : uint2{x.x, x.y});
    }
    return pack_bf16(1.0f / STREAMS * sums[0], 1.0f / STREAMS * sums[1]);
}

// Grid: runs of columns, then blocks that share the rows.
__global__ void __launch_bounds__(THREADS, 1)
    raise_and_collapse(const __grid_constant__ gate_streams_args args, const uint4 *activated,
                       const uint4 *normed) {
    extern __shared__ panel panels[];
    held_up &up = *reinterpret_cast<held_up *>(panels);
    start_next();
    up.load(args);
    wait_for_copies<0>();
    publish_shared();
    __syncthreads();
    wait_for_inputs();
    int t = threadIdx.x % 4, pieces = args.branch.width / 8;
#pragma unroll 1
    for (int tile = blockIdx.y * RAISING_GROUPS + warpgroup_index(); tile * TILE_ROWS < args.count;
         tile += gridDim.y * RAISING_GROUPS) {
        int first = tile * TILE_ROWS + threadIdx.x % WARPGROUP / WARP * 16 + threadIdx.x % WARP / 4;
        const size_t rows[] = {(size_t)min(first, args.count - 1),
                               (size_t)min(first + 8, args.count - 1)};
        uint4 steps[RANK / 16];
#pragma unroll
        for (int i = 0; i < RANK / 32; i++) {
            uint4 upper = activated[rows[0] * (RANK / 8) + 4 * i + t];
            uint4 lower = activated[rows[1] * (RANK / 8) + 4 * i + t];
            steps[2 * i] = {upper.x, lower.x, upper.y, lower.y};
            steps[2 * i + 1] = {upper.z, lower.z, upper.w, lower.w};
        }
#pragma unroll
        for (uint4 &step : steps)
            pin(step);
#pragma unroll 1
        for (int part = 0; part < PARTS; part++) {
            int piece = (blockIdx.x * PARTS + part) * (PART_COLUMNS / 8) + t;
            uint4 x[2][STREAMS];
#pragma unroll
            for (int i = 0; i < 2 * STREAMS; i++)
                x[i % 2][i / 2] = normed[(rows[i % 2] * STREAMS + i / 2) * pieces + piece];
            float logits[64] = {};
            uint64_t weights = up.panels[part][0][0].columns();
            pin(logits);
            begin_multiplying();
#pragma unroll
            for (int i = 0; i < RANK / 16; i++)
                multiply_fragments(logits, steps[i], advance(weights, i / 4 * 2, i % 4), true);
            finish_multiplying();
            pin(logits);
#pragma unroll
            for (int i = 0; i < 2; i++)
                if (uint4 result = collapsed(logits, i, x[i]); first + 8 * i < args.count)
                    static_cast<uint4 *>(args.output.data)[rows[i] * pieces + piece] = result;
        }
    }
}

static_assert(STREAMS * PART_COLUMNS == 128);

bool is_tuned(const gate_streams_args &args) {
    int width = args.branch.width;
    return args.streams.type == ELEMENT_BF16 && args.output.type == ELEMENT_BF16 &&
           args.weights.up.format == MATRIX_BF16 && args.weights.up.cols == RANK &&
           width % (8 * WARP) == 0 && width <= 8 * MOST_THREADS;
}

void gate_with_products(device *dev, const gate_streams_args &args) {
    const stream_gates &weights = args.weights;
    element_type type = args.streams.type;
    bool tuned = is_tuned(args);
    size_t rows = args.count, stream_bytes = rows * args.streams.width * element_bytes(type);
    tensor normed = args.streams, gates = args.streams, injected = {nullptr, ELEMENT_F32, STREAMS};
    tensor lowered = {nullptr, ELEMENT_F32, weights.down.rows};
    tensor activated = {nullptr, type, lowered.width};
    const scratch_part parts[] = {{&normed.data, stream_bytes},
                                  {&gates.data, tuned ? 0 : stream_bytes},
                                  {&lowered.data, rows * lowered.width * sizeof(float)},
                                  {&activated.data, rows * lowered.width * element_bytes(type)},
                                  {&injected.data, rows * STREAMS * sizeof(float)}};
    if (!scratch_of(dev, parts) && !dev->measuring)
        return;
    for (scratch_part part : parts)
        dev->scratch_held += ROUND_UP(part.bytes, DEVICE_ALIGNMENT);

    int width = args.branch.width;
    if (tuned)
        launch(dev, enter_and_norm_bf16, {args.count, width / 8}, args,
               static_cast<uint4 *>(normed.data));
    else
        launch(dev, enter_and_norm, {STREAMS * args.count, THREADS}, args, normed);
    linear_args products = {};
    products.count = args.count;
    products.input = normed;
    products.product_count = weights.inject.rows ? 2 : 1;
    products.products[0] = {weights.down, lowered};
    products.products[1] = {weights.inject, injected};
    cuda_linear(dev, &products);
    launch(dev, activate, {args.count, ACTIVATE_THREADS}, lowered, activated, injected,
           weights.inject.rows ? args.shares : nullptr, tuned);
    if (tuned) {
        int runs = width / (PARTS * PART_COLUMNS);
        int sharers = MIN(CEIL_DIV(args.count, RAISING_GROUPS * TILE_ROWS),
                          MAX(multiprocessors(dev) / runs, 1));
        launch(dev, raise_and_collapse, {dim3(runs, sharers), THREADS, sizeof(held_up)}, args,
               static_cast<uint4 *>(activated.data), static_cast<uint4 *>(normed.data));
    } else {
        products.input = activated;
        products.product_count = 1;
        products.products[0] = {weights.up, gates};
        cuda_linear(dev, &products);
        launch(dev, collapse, {dim3(args.count, CEIL_DIV(width, 4 * THREADS)), THREADS}, normed,
               gates, args.output);
    }
    dev->scratch_held = 0;
}

} // namespace

void cuda_gate_streams(device *dev, const gate_streams_args *args) {
    if (!args->output.data || !args->count)
        launch(dev, enter_and_norm, {STREAMS * args->count, THREADS}, *args, tensor{});
    else if (can_fuse(*args))
        gate_fused(dev, *args);
    else
        gate_with_products(dev, *args);
}
