// The first kernel of mix_streams, in float32.
#include "cuda/mix/mix.cuh"

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int LOGITS_PER_WARP = MIX_LOGITS / WARPS;

// One warp: this lane's four columns of a row's streams, updated in memory and in `updated`.
static __device__ __forceinline__ void update_row(const mix_streams_args &args, int row, int column,
                                                  const write_back &mix,
                                                  float4 (&updated)[STREAMS]) {
    int width = args.branch.width;
    float4 branch = load4(args.branch, row, column), old[STREAMS];
#pragma unroll
    for (int i = 0; i < STREAMS; i++)
        old[i] = args.first ? float4{} : load4(args.streams, row, i * width + column);
#pragma unroll
    for (int j = 0; j < STREAMS; j++) {
        float4 value = branch;
        if (!args.first) {
            value = mix.post[j] * branch;
#pragma unroll
            for (int i = 0; i < STREAMS; i++)
                value = value + mix.carry[i][j] * old[i];
        }
        updated[j] = round_to(args.streams.type, value);
        store4(args.streams, row, j * width + column, updated[j]);
    }
}

// A block takes `block_rows` rows, at most WARP, WARPS at a time.
static __global__ void __launch_bounds__(THREADS, 2)
    update_kernel(mix_streams_args args, int block_rows, float *sums) {
    start_next();
    __shared__ write_back mixes[WARP];
    extern __shared__ float4 staged[][STREAMS][WARP];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, width = args.branch.width;
    int column = blockIdx.x * MIX_COLUMNS + 4 * lane, first_row = blockIdx.y * block_rows;
    int rows = min(block_rows, args.count - first_row);

    const float4 *projection = reinterpret_cast<const float4 *>(args.weights.projection + column);
    float4 weights[LOGITS_PER_WARP][STREAMS];
#pragma unroll
    for (int k = 0; k < LOGITS_PER_WARP; k++) {
        int logit = k * WARPS + warp;
#pragma unroll
        for (int i = 0; i < STREAMS; i++)
            weights[k][i] = logit < args.weights.logit_count
                                ? projection[(logit * STREAMS + i) * width / 4]
                                : float4{};
    }
    if (!args.first && threadIdx.x < rows)
        mixes[lane] = coefficients(args.logits + (size_t)(first_row + lane) * MIX_LOGITS,
                                   args.mix_epsilon, args.sinkhorn_steps);
    __syncthreads();
    wait_for_inputs();

    auto sums_of = [&](int row) {
        return sums + ((size_t)(first_row + row) * gridDim.x + blockIdx.x) * SUMS_STRIDE;
    };
    for (int base = 0; base < rows; base += WARPS) {
        int group = min(WARPS, rows - base);
        float4 x[STREAMS];
        if (warp < group) {
            update_row(args, first_row + base + warp, column, mixes[base + warp], x);
#pragma unroll
            for (int i = 0; i < STREAMS; i++)
                staged[warp][i][lane] = x[i];
        }
        __syncthreads();
        if (warp < group) {
            float own = 0;
#pragma unroll
            for (int i = 0; i < STREAMS; i++)
#pragma unroll
                for (int j = 0; j <= i; j++) {
                    float sum = warp_sum(dot(x[i], x[j]));
                    own = lane == i * (i + 1) / 2 + j ? sum : own;
                }
            if (lane < CROSS_TERMS)
                sums_of(base + warp)[MIX_LOGITS + lane] = own;
        }
        for (int row = 0; row < group; row++) {
            float own = 0;
#pragma unroll
            for (int k = 0; k < LOGITS_PER_WARP; k++) {
                float sum = 0;
#pragma unroll
                for (int i = 0; i < STREAMS; i++)
                    sum += dot(weights[k][i], staged[row][i][lane]);
                sum = warp_sum(sum);
                own = lane == k ? sum : own;
            }
            if (lane < LOGITS_PER_WARP)
                sums_of(base + row)[lane * WARPS + warp] = own;
        }
        __syncthreads();
    }
}

void update_streams_plainly(device *dev, const mix_streams_args &args, float *sums) {
    int parts = args.branch.width / MIX_COLUMNS;
    // Few rows are spread thin, for latency; many share a block's weights.
    int block_rows = MIN(MAX(args.count * parts / (2 * multiprocessors(dev)), 2), WARP);
    size_t staged = sizeof(float) * MIN(block_rows, WARPS) * STREAMS * MIX_COLUMNS;
    launch(dev, update_kernel, {dim3(parts, CEIL_DIV(args.count, block_rows)), THREADS, staged},
           args, block_rows, sums);
}
