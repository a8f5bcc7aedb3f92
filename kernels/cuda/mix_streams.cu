// Hyper-connections in two kernels, both spread over the columns.
//
// The first updates 128 columns of the streams a block, and leaves its share of the projection and
// of the streams' products with each other. Those products give the norm of any weighted sum of
// the streams, so the second kernel needs no reduction over the row.
#include "cuda/primitives.cuh"

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int COLUMNS = 4 * WARP; // of a block in the first kernel
constexpr int LOGITS_PER_WARP = MIX_LOGITS / WARPS;
constexpr int CROSS_TERMS = STREAMS * (STREAMS + 1) / 2; // X[i] . X[j] for j <= i
constexpr int SUMS = MIX_LOGITS + CROSS_TERMS;

struct write_back {
    float post[STREAMS];
    float carry[STREAMS][STREAMS]; // [source][target]
};

// C is kept as row_factors[i] * start[i][j] * column_factors[j], so a step changes four numbers.
template <bool Rows>
static __device__ __forceinline__ void normalise(const float (&start)[STREAMS][STREAMS],
                                                 float (&own)[STREAMS],
                                                 const float (&other)[STREAMS], float epsilon) {
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        float sum = 0, inverse;
#pragma unroll
        for (int j = 0; j < STREAMS; j++)
            sum += (Rows ? start[i][j] : start[j][i]) * other[j];
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(own[i] * sum + epsilon));
        own[i] *= inverse;
    }
}

static __device__ write_back coefficients(const float *logits, float epsilon, int steps) {
    float4 loaded[MIX_LOGITS / 4];
#pragma unroll
    for (int i = 1; i < MIX_LOGITS / 4; i++)
        loaded[i] = __ldcg(reinterpret_cast<const float4 *>(logits) + i);
    const float post[] = {loaded[1].x, loaded[1].y, loaded[1].z, loaded[1].w};
    write_back result;
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        result.post[i] = __fdividef(2, 1 + __expf(-post[i]));
        float4 z = loaded[2 + i];
        float peak = fmaxf(fmaxf(z.x, z.y), fmaxf(z.z, z.w));
        float shares[] = {expf(z.x - peak), expf(z.y - peak), expf(z.z - peak), expf(z.w - peak)};
        float sum = shares[0] + shares[1] + shares[2] + shares[3];
#pragma unroll
        for (int j = 0; j < STREAMS; j++)
            result.carry[i][j] = __fdividef(shares[j], sum) + epsilon;
    }
    float row_factors[] = {1, 1, 1, 1}, column_factors[] = {1, 1, 1, 1};
    normalise<false>(result.carry, column_factors, row_factors, epsilon);
#pragma unroll 1
    for (int step = 1; step < steps; step++) {
        normalise<true>(result.carry, row_factors, column_factors, epsilon);
        normalise<false>(result.carry, column_factors, row_factors, epsilon);
    }
#pragma unroll
    for (int i = 0; i < STREAMS; i++)
#pragma unroll
        for (int j = 0; j < STREAMS; j++)
            result.carry[i][j] *= row_factors[i] * column_factors[j];
    return result;
}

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

// sums is [rows][gridDim.x][SUMS]. A block takes `block_rows` rows, at most WARP, WARPS at a time.
static __global__ void __launch_bounds__(THREADS, 2)
    update_kernel(mix_streams_args args, int block_rows, float *sums) {
    start_next();
    __shared__ write_back mixes[WARP];
    extern __shared__ float4 staged[][STREAMS][WARP];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, width = args.branch.width;
    int column = blockIdx.x * COLUMNS + 4 * lane, first_row = blockIdx.y * block_rows;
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
        return sums + ((size_t)(first_row + row) * gridDim.x + blockIdx.x) * SUMS;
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

// Grid: rows, then runs of 4 * THREADS columns.
static __global__ void __launch_bounds__(THREADS)
    collapse_kernel(mix_streams_args args, const float *sums) {
    constexpr int SHARERS = 4; // threads that add up one of the sums
    start_next();
    __shared__ float totals[SUMS], bases[MIX_LOGITS], scales[MIX_LOGITS];
    int row = blockIdx.x, width = args.branch.width, parts = width / COLUMNS;
    int column = min(4 * (int)(blockIdx.y * THREADS + threadIdx.x), width);
    const mix_weights &weights = args.weights;
    float4 gain =
        column < width ? *reinterpret_cast<const float4 *>(weights.gain + column) : float4{};
    if (threadIdx.x < weights.logit_count) {
        bases[threadIdx.x] = weights.base[threadIdx.x];
        scales[threadIdx.x] = weights.scale[min(threadIdx.x / STREAMS, 2)];
    }
    wait_for_inputs();

    float4 x[STREAMS];
#pragma unroll
    for (int i = 0; i < STREAMS; i++)
        x[i] = column < width ? load4(args.streams, row, i * width + column) : float4{};
    int which = threadIdx.x / SHARERS;
    float total = 0;
    if (which < SUMS) {
#pragma unroll 8
        for (int part = threadIdx.x % SHARERS; part < parts; part += SHARERS)
            total += sums[((size_t)row * parts + part) * SUMS + which];
    }
    total = warp_sum<SHARERS>(total);
    if (which < SUMS && threadIdx.x % SHARERS == 0)
        totals[which] = total;
    __syncthreads();

    const float *cross = totals + MIX_LOGITS;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < STREAMS; i++)
        squares += cross[i * (i + 3) / 2];
    float inverse_rms = rsqrtf(squares / (STREAMS * width) + args.norm_epsilon);
    auto logit = [&](int index) {
        return scales[index] * (totals[index] * inverse_rms) + bases[index];
    };
    if (blockIdx.y == 0 && threadIdx.x < weights.logit_count)
        args.logits[(size_t)row * MIX_LOGITS + threadIdx.x] = logit(threadIdx.x);

    float pre[STREAMS], collapsed_squares = 0;
    float4 collapsed = {};
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        pre[i] = sigmoid(logit(i)) + args.mix_epsilon;
        collapsed = collapsed + pre[i] * x[i];
#pragma unroll
        for (int j = 0; j <= i; j++)
            collapsed_squares += (i == j ? 1 : 2) * pre[i] * pre[j] * cross[i * (i + 1) / 2 + j];
    }
    float scale = rsqrtf(fabsf(collapsed_squares) / width + args.norm_epsilon);
    if (column < width)
        store4(args.output, row, column, gain * (scale * collapsed));
}

void cuda_mix_streams(device *dev, const mix_streams_args *args) {
    int width = args->branch.width, parts = width / COLUMNS;
    float *sums;
    if (!SCRATCH(dev, {&sums, sizeof(float) * args->count * parts * SUMS}))
        return;
    // Few rows are spread thin, for latency; many share a block's weights.
    int block_rows = MIN(MAX(args->count * parts / (2 * multiprocessors(dev)), 2), WARP);
    size_t staged = sizeof(float) * MIN(block_rows, WARPS) * STREAMS * COLUMNS;
    launch(dev, update_kernel, {dim3(parts, CEIL_DIV(args->count, block_rows)), THREADS, staged},
           *args, block_rows, sums);
    launch(dev, collapse_kernel, {dim3(args->count, CEIL_DIV(width, 4 * THREADS)), THREADS}, *args,
           sums);
}
