// Routing: the gate's logits, then a block a row to score and pick.
#include "cuda/mail.cuh"

constexpr int THREADS = 128;
constexpr int GATE_ROWS = 8;
constexpr int GATE_PIECES = 4; // of eight weights, a thread

// For a few rows the gate is too small to stream: a block holds one expert's row in registers
// before the input is ready, and leaves the SM's shared memory to the experts' weights.
static __device__ __forceinline__ void post_logits(const route_args &args, float *logits) {
    int pieces = args.gate.cols / 8;
    bool is_shared = blockIdx.x == args.gate.rows;
    const uint4 *gate =
        is_shared ? static_cast<const uint4 *>(args.shared_gate.data)
                  : static_cast<const uint4 *>(args.gate.data) + (size_t)blockIdx.x * pieces;
    uint4 weights[GATE_PIECES];
#pragma unroll
    for (int i = 0; i < GATE_PIECES; i++) {
        int piece = i * THREADS + threadIdx.x;
        weights[i] = piece < pieces ? gate[piece] : uint4{};
    }
    wait_for_inputs();

    __shared__ float of_warp[GATE_ROWS][THREADS / WARP];
    for (int row = 0; row < args.count; row++) {
        const uint4 *input = static_cast<const uint4 *>(args.input.data) + row * pieces;
        float sum = 0;
#pragma unroll
        for (int i = 0; i < GATE_PIECES; i++) {
            int piece = i * THREADS + threadIdx.x;
            uint4 x = piece < pieces ? input[piece] : uint4{}, w = weights[i];
            sum += dot(unpack_bf16(uint2{w.x, w.y}), unpack_bf16(uint2{x.x, x.y})) +
                   dot(unpack_bf16(uint2{w.z, w.w}), unpack_bf16(uint2{x.z, x.w}));
        }
        sum = warp_sum(sum);
        if (threadIdx.x % WARP == 0)
            of_warp[row][threadIdx.x / WARP] = sum;
    }
    __syncthreads();
    if (threadIdx.x < args.count) {
        const float *parts = of_warp[threadIdx.x];
        float logit = (parts[0] + parts[1]) + (parts[2] + parts[3]);
        if (is_shared)
            args.shared_weights[threadIdx.x] = sigmoid(logit);
        else
            mail::post(logits + threadIdx.x * args.gate.rows + blockIdx.x, logit);
    }
}

// Leaves the ids of the `count` largest keys in `best`, in order. A thread's i-th key is that of id
// i * THREADS + its number, and 0 if there is no such expert. Only those are compared that reach
// the count-th largest of MAX_PICKS groups' peaks.
template <int PerThread>
static __device__ __forceinline__ void rank_keys(const uint32_t (&keys)[PerThread], int count,
                                                 int *best) {
    constexpr int GROUP = THREADS / MAX_PICKS;
    __shared__ __align__(16) uint32_t peaks[MAX_PICKS];
    __shared__ uint64_t contenders[PerThread * THREADS];
    __shared__ int listed;
    uint32_t peak = 0;
#pragma unroll
    for (uint32_t key : keys)
        peak = max(peak, key);
#pragma unroll
    for (int step = GROUP / 2; step > 0; step /= 2)
        peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, step));
    if (threadIdx.x % GROUP == 0)
        peaks[threadIdx.x / GROUP] = peak;
    if (threadIdx.x == 0)
        listed = 0;
    __syncthreads();
    uint32_t own = peaks[threadIdx.x % MAX_PICKS];
    int reaching = 0;
#pragma unroll
    for (uint32_t other : peaks)
        reaching += other >= own;
    uint32_t least = __reduce_max_sync(ALL_LANES, reaching >= count ? max(own, 1u) : 1);
    int contending = 0;
#pragma unroll
    for (uint32_t key : keys)
        contending += key >= least;
    int place = contending ? atomicAdd(&listed, contending) : 0;
#pragma unroll
    for (int i = 0; i < PerThread; i++)
        if (keys[i] >= least)
            contenders[place++] = (uint64_t)keys[i] << 32 | ~(i * THREADS + threadIdx.x);
    __syncthreads();
    for (int i = threadIdx.x, all = listed; i < all; i += THREADS) {
        uint64_t contender = contenders[i];
        int rank = 0;
#pragma unroll 8
        for (int other = 0; other < all; other++)
            rank += contenders[other] > contender;
        if (rank < count)
            best[rank] = ~(uint32_t)contender;
    }
}

template <int PerThread, bool Mailed>
static __device__ __forceinline__ void pick_experts(const route_args &args, int row,
                                                    float *logits) {
    __shared__ float scores[PerThread * THREADS], peaks[THREADS / WARP];
    __shared__ int best[MAX_PICKS];
    int experts = args.gate.rows, lane = threadIdx.x % WARP;
    float bias[PerThread], score[PerThread];
#pragma unroll
    for (int i = 0; i < PerThread; i++) {
        int id = i * THREADS + threadIdx.x;
        bias[i] = args.bias && id < experts ? args.bias[id] : 0;
    }
    wait_for_inputs();

    bool padding = args.positions[row] < 0;
    int pick = 0;
    if (args.table && threadIdx.x < args.pick_count) // a padding row's key may be negative
        pick =
            args.table[(size_t)umin(args.keys[row], args.table_rows - 1) * args.pick_count + lane];
    auto place = [&](int i) {
        int id = i * THREADS + threadIdx.x;
        return id < experts ? logits + (size_t)row * experts + id : nullptr;
    };
#pragma unroll
    for (int i = 0; i < PerThread; i++)
        score[i] = !Mailed && place(i) ? *place(i) : -INFINITY;
    if (Mailed)
        mail::collect(score, place);
    float peak = -INFINITY;
#pragma unroll
    for (float value : score)
        peak = fmaxf(peak, value);
    float divisor = 1;
    if (args.scoring == SCORE_SOFTMAX) {
        peak = warp_max(peak);
        if (lane == 0)
            peaks[threadIdx.x / WARP] = peak;
        __syncthreads();
        peak = warp_max<THREADS / WARP>(peaks[lane % (THREADS / WARP)]);
        float sum = 0;
#pragma unroll
        for (float &value : score)
            sum += value = expf(value - peak);
        divisor = block_sum(sum);
    } else {
#pragma unroll
        for (float &value : score)
            value = sqrtf(value > 20 ? value : log1pf(expf(value)));
    }
    uint32_t keys[PerThread];
#pragma unroll
    for (int i = 0; i < PerThread; i++) {
        int id = i * THREADS + threadIdx.x;
        scores[id] = score[i] / divisor;
        keys[i] = id < experts ? max(ordered_key(scores[id] + bias[i]), 1u) : 0;
    }
    if (!args.table)
        rank_keys(keys, args.pick_count, best);
    __syncthreads();
    if (threadIdx.x >= WARP)
        return;

    bool picking = lane < args.pick_count && !padding;
    if (!args.table && lane < args.pick_count)
        pick = best[lane];
    float weight = picking ? scores[pick] : 0;
    if (args.normalise)
        weight /= warp_sum<MAX_PICKS>(weight) + 1e-20f;
    if (lane < args.pick_count) {
        args.picks[row * args.pick_count + lane] = padding ? -1 : pick;
        args.weights[row * args.pick_count + lane] = args.scale * weight;
    }
    if (picking && args.load) // nothing waits for the result
        atomicAdd(args.load + pick, 1);
}

template <int PerThread>
static __global__ void __launch_bounds__(THREADS)
    pick_kernel(route_args args, float *logits, tensor shared_logits) {
    start_next();
    pick_experts<PerThread, false>(args, blockIdx.x, logits);
    if (args.shared_gate.rows && threadIdx.x == 0)
        args.shared_weights[blockIdx.x] = sigmoid(tensor_load(shared_logits, blockIdx.x, 0));
}

// Grid: experts, the shared one if it has a gate, then rows.
template <int PerThread>
static __global__ void __launch_bounds__(THREADS) route_kernel(route_args args, float *letterbox) {
    start_next();
    int gates = args.gate.rows + args.shared_gate.rows;
    if (blockIdx.x < gates)
        post_logits(args, letterbox);
    else
        pick_experts<PerThread, true>(args, blockIdx.x - gates, letterbox);
}

template <int PerThread>
static void route(device *dev, const route_args &args) {
    const matrix &gate = args.gate;
    float *logits = nullptr;
    size_t bytes = ROUND_UP(sizeof(float) * args.count * gate.rows, DEVICE_ALIGNMENT);
    tensor shared_logits = {nullptr, ELEMENT_F32, 4}; // the least width of aligned rows
    size_t shared_bytes = ROUND_UP(sizeof(float4) * args.count, DEVICE_ALIGNMENT);
    if (!SCRATCH(dev, {&logits, bytes}, {&shared_logits.data, shared_bytes}) && !dev->measuring)
        return;
    if (args.count <= GATE_ROWS && args.input.type == ELEMENT_BF16 && gate.format == MATRIX_BF16 &&
        (!args.shared_gate.rows || args.shared_gate.format == MATRIX_BF16) &&
        gate.cols <= 8 * GATE_PIECES * THREADS) {
        launch(dev, route_kernel<PerThread>,
               {gate.rows + args.shared_gate.rows + args.count, THREADS}, args, letterbox(dev));
        return;
    }
    linear_args product = {};
    product.count = args.count;
    product.input = args.input;
    product.product_count = 1 + args.shared_gate.rows;
    product.products[0] = {gate, {logits, ELEMENT_F32, gate.rows}};
    product.products[1] = {args.shared_gate, shared_logits};
    dev->scratch_held = bytes + shared_bytes;
    cuda_linear(dev, &product);
    dev->scratch_held = 0;
    launch(dev, pick_kernel<PerThread>, {args.count, THREADS}, args, logits, shared_logits);
}

void cuda_route(device *dev, const route_args *args) {
    if (args->gate.rows <= THREADS)
        route<1>(dev, *args);
    else if (args->gate.rows <= 2 * THREADS)
        route<2>(dev, *args);
    else if (args->gate.rows <= 4 * THREADS)
        route<4>(dev, *args);
    else
        route<MAX_EXPERTS / THREADS>(dev, *args);
}
