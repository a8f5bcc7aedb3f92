// A few rows take two kernels, which hold their weights in registers before their inputs are ready.
#include "gated_streams.cuh"

#include "cuda/cluster.cuh"

namespace {

// Weights are on mma's 16-row side and the step's rows on its 8-column side. Thread
// (g, t) = (lane / 4, lane % 4) has the t-th eight of every PIECE columns of weights g and g + 8,
// and of row g.
constexpr int TILE = 16, FUSED_ROWS = 8, PIECE = 32;
constexpr int WARP_PIECES = 8, MOST_WARPS = 10; // of `down`, across one stream
constexpr int MOST_RANK_PIECES = 10;
constexpr int ROW_PADDING = 4; // uint4s, which put two rows' pieces in different banks

// From the first kernel to the second.
struct lowered_rows {
    uint2 *activated; // [count][rank] BF16: the input of `up`
    float4 *shares;   // [count]: the next branch's
    float2 *scales;   // [count][STREAMS]: the inverse rms, and the share that `shares` had
};

template <int Pieces>
struct held_weights {
    uint4 pieces[Pieces][2];

    __device__ void load(const matrix &weight, int first_row, int first_column, int count) {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < 2 * Pieces; i++) {
            int row = first_row + lane / 4 + i % 2 * 8;
            size_t at = ((size_t)row * weight.cols + first_column + i / 2 * PIECE) / 8 + lane % 4;
            pieces[i / 2][i % 2] = row < weight.rows && i / 2 < count
                                       ? __ldcs(static_cast<const uint4 *>(weight.data) + at)
                                       : uint4{};
        }
    }

    // `inputs` are `rows` rows of BF16 in shared memory, `stride` apart.
    __device__ void multiply(const uint4 *inputs, int stride, int rows, int count,
                             float (&sums)[4]) const {
        int lane = threadIdx.x % WARP;
        float others[4] = {};
#pragma unroll
        for (int i = 0; i < Pieces; i++) {
            uint4 x = lane / 4 < rows && i < count ? inputs[lane / 4 * stride + 4 * i + lane % 4]
                                                   : uint4{};
            const uint4 &upper = pieces[i][0], &lower = pieces[i][1];
            mma_bf16(sums, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
            mma_bf16(others, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] += others[i];
    }
};

// Which of the step's rows, and of the tile's, a thread's i-th sum is for.
__device__ int row_of_sum(int i) {
    return threadIdx.x % 4 * 2 + i % 2;
}

__device__ int weight_of_sum(int i) {
    return threadIdx.x % WARP / 4 + i / 2 * 8;
}

// Leaves the thread's columns of each row, times their gains, and the warp's sum of their squares.
__device__ __forceinline__ void enter_rows(const gate_streams_args &args, int stream,
                                           eight_floats gains, uint4 *gained, int stride,
                                           float *squares) {
    constexpr int AT_ONCE = 2; // more would not fit L1
#pragma unroll 1
    for (int first = 0; first < args.count; first += AT_ONCE) {
        entering<uint4, eight_floats> parts[AT_ONCE];
        float shares[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int row = min(first + i, args.count - 1);
            parts[i].load(args, row, stream, 8 * threadIdx.x);
            shares[i] = share_of(args, row, stream);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int row = min(first + i, args.count - 1);
            auto [low, high] = entered(parts[i], shares[i]);
            float sum = warp_sum(dot(low, low) + dot(high, high));
            gained[row * stride + threadIdx.x] = pack_bf16(low * gains.low, high * gains.high);
            if (threadIdx.x % WARP == 0)
                squares[row] = sum;
        }
    }
}

// Grid: streams, which are a cluster; tiles of `down` and then that of `inject`. A thread has eight
// columns of the stream, which it leaves as it is: other blocks read it too. The norm's factor
// follows the product. The rest of the registers are for the second kernel.
__global__ void __maxnreg__(128)
    lower_streams(const __grid_constant__ gate_streams_args args, lowered_rows results) {
    constexpr int QUADS = TILE / 4;
    extern __shared__ uint4 gained[]; // [count][stride]
    __shared__ __align__(16) float of_warp[MOST_WARPS][FUSED_ROWS][TILE + 4];
    __shared__ float squares_of_warp[MOST_WARPS][FUSED_ROWS];
    __shared__ float4 of_stream[STREAMS][FUSED_ROWS * QUADS]; // in the cluster's first block
    __shared__ mailbox arrivals;
    start_next();
    int width = args.branch.width, rank = args.weights.down.rows, stream = blockIdx.x;
    int warp = threadIdx.x / WARP, stride = width / 8 + ROW_PADDING, first = blockIdx.y * TILE;
    bool injects = first >= rank;
    if (threadIdx.x == 0) {
        arrivals.init();
        publish_barriers();
    }
    arrive_in_cluster();
    held_weights<WARP_PIECES> weights;
    weights.load(injects ? args.weights.inject : args.weights.down, injects ? 0 : first,
                 stream * width + warp * WARP_PIECES * PIECE, WARP_PIECES);
    const float *gain = args.weights.gain + stream * width + 8 * threadIdx.x;
    eight_floats gains = {floats4(gain), floats4(gain + 4)};
    wait_for_cluster();
    wait_for_inputs();

    int row = threadIdx.x / QUADS, quad = threadIdx.x % QUADS;
    float share = share_of(args, min(row, args.count - 1), stream);
    enter_rows(args, stream, gains, gained, stride, squares_of_warp[warp]);
    __syncwarp();
    float sums[4] = {};
    weights.multiply(gained + warp * WARP, stride, args.count, WARP_PIECES, sums);
#pragma unroll
    for (int i = 0; i < 4; i++)
        of_warp[warp][row_of_sum(i)][weight_of_sum(i)] = sums[i];
    __syncthreads();
    if (row >= args.count)
        return;

    float4 sum = {};
    float squares = 0;
#pragma unroll
    for (int other = 0; other < MOST_WARPS; other++) {
        if (other < blockDim.x / WARP) {
            sum = sum + floats4(&of_warp[other][row][4 * quad]);
            squares += squares_of_warp[other][row];
        }
    }
    float scale = rsqrtf(__fdividef(squares, width) + args.epsilon);
    arrivals.send(0, &of_stream[stream][threadIdx.x], scale / STREAMS * sum);
    if (first == 0 && quad == 0)
        results.scales[row * STREAMS + stream] = {scale, share};
    if (stream)
        return;

    if (threadIdx.x == 0)
        arrivals.open(STREAMS * args.count * TILE * sizeof(float));
    arrivals.wait();
    sum = (of_stream[0][threadIdx.x] + of_stream[1][threadIdx.x]) +
          (of_stream[2][threadIdx.x] + of_stream[3][threadIdx.x]);
    float4 gates = sigmoid4(sum), x = sum * gates;
    if (!injects)
        results.activated[(row * rank + first) / 4 + quad] = {pack_bf16(x.x, x.y),
                                                              pack_bf16(x.z, x.w)};
    else if (quad == 0)
        results.shares[row] = 2 * gates;
}

// A block has TILE columns, and a warp one stream of them.
__global__ void __launch_bounds__(STREAMS *WARP, 4)
    raise_streams(const __grid_constant__ gate_streams_args args, lowered_rows lowered) {
    constexpr int STRIDE = MOST_RANK_PIECES * PIECE / 8 + ROW_PADDING;
    __shared__ uint4 activated[FUSED_ROWS * STRIDE];
    __shared__ float of_stream[STREAMS][FUSED_ROWS][TILE];
    start_next();
    int rank = args.weights.up.cols, stream = threadIdx.x / WARP, first = blockIdx.x * TILE;
    int first_in_streams = stream * args.branch.width + first;
    held_weights<MOST_RANK_PIECES> weights;
    weights.load(args.weights.up, first_in_streams, 0, rank / PIECE);
    float gains[] = {args.weights.gain[first_in_streams + weight_of_sum(0)],
                     args.weights.gain[first_in_streams + weight_of_sum(2)]};
    wait_for_inputs();

    int row = threadIdx.x / TILE, column = threadIdx.x % TILE;
#pragma unroll 1
    for (int piece = column; row < args.count && piece < rank / 8; piece += TILE)
        copy_async<16>(shared_address(activated + row * STRIDE + piece),
                       lowered.activated + row * (rank / 4) + 2 * piece);
    commit_copies();
    entering<uint16_t, float> parts[4];
    float2 scales[2];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int own = min(row_of_sum(i), args.count - 1);
        parts[i].load(args, own, stream, first + weight_of_sum(i));
        if (i < 2)
            scales[i] = lowered.scales[own * STREAMS + stream];
    }
    if (blockIdx.x == 0 && args.weights.inject.rows && threadIdx.x < args.count)
        reinterpret_cast<float4 *>(args.shares)[threadIdx.x] = lowered.shares[threadIdx.x];
    wait_for_copies<0>();
    __syncthreads();
    float sums[4] = {};
    weights.multiply(activated, STRIDE, args.count, rank / PIECE, sums);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        auto [scale, share] = scales[i % 2];
        uint16_t value = pack_bf16(bf16_decode(parts[i].streams) + share * parts[i].branch, 0);
        if (args.entry != ENTRY_NONE && row_of_sum(i) < args.count)
            static_cast<uint16_t *>(args.streams.data)[row_of_sum(i) * args.streams.width +
                                                       first_in_streams + weight_of_sum(i)] = value;
        of_stream[stream][row_of_sum(i)][weight_of_sum(i)] =
            __fdividef(bf16_decode(value) * scale * gains[i / 2], 1 + __expf(-sums[i]));
    }
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (int i = 0; i < STREAMS; i++)
        sum += of_stream[i][row][column];
    if (row < args.count)
        tensor_store(args.output, row, first + column, sum / STREAMS);
}

static_assert(STREAMS * WARP == FUSED_ROWS * TILE && STREAMS == 4);

} // namespace

bool can_fuse(const gate_streams_args &args) {
    const stream_gates &weights = args.weights;
    int width = args.branch.width, rank = weights.down.rows;
    return args.count <= FUSED_ROWS && args.streams.type == ELEMENT_BF16 &&
           weights.down.format == MATRIX_BF16 && weights.up.format == MATRIX_BF16 &&
           (!weights.inject.rows || weights.inject.format == MATRIX_BF16) &&
           width % (WARP_PIECES * PIECE) == 0 && width <= MOST_WARPS * WARP_PIECES * PIECE &&
           rank % PIECE == 0 && rank <= MOST_RANK_PIECES * PIECE;
}

void gate_fused(device *dev, const gate_streams_args &args) {
    int width = args.branch.width, rank = args.weights.down.rows;
    size_t rows = args.count;
    lowered_rows lowered;
    if (!SCRATCH(dev, {&lowered.activated, rows * rank * sizeof(uint16_t)},
                 {&lowered.shares, rows * sizeof(float4)},
                 {&lowered.scales, rows * STREAMS * sizeof(float2)}))
        return;
    launch(dev, lower_streams,
           {dim3(STREAMS, rank / TILE + (args.weights.inject.rows > 0)), width / 8,
            rows * (width / 8 + ROW_PADDING) * sizeof(uint4), STREAMS},
           args, lowered);
    launch(dev, raise_streams, {width / TILE, STREAMS * WARP}, args, lowered);
}
