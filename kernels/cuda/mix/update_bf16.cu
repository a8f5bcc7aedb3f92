// The first kernel of mix_streams, on tensor cores.
//
// A warp has 32 columns and takes eight rows at a time, each lane eight columns of one row. Once
// rounded, its values are mma's B operand as they stand. A holds the projection, each weight as two
// BF16 terms in rows r and r + 8, which keeps 16 of its bits.
#include "cuda/mix/mix.cuh"
#include "cuda/peer.cuh"

namespace {

constexpr int THREADS = MIX_COLUMNS, WARPS = THREADS / WARP;
constexpr int GROUP = 8, EACH = 8; // rows at a time, and columns a lane
constexpr int TILES = MIX_LOGITS / 8;
constexpr int MOST_ROWS = 256; // of a block
constexpr int AHEAD = 3;       // groups between a prefetch and its load

// It is loaded in batches. The product that is running on this SM leaves L1 few lines, and a load
// that waits for one holds up all of that product's loads from shared memory.
struct projection_share {
    static constexpr int RUNS = TILES * STREAMS, BATCH = 4; // a run is a lane's eight columns

    uint32_t fragments[TILES][STREAMS][2][4];
    float4 loaded[BATCH][2];

    __device__ __forceinline__ void begin(const mix_weights &weights, int width, int column,
                                          int first_run = 0) {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int run = first_run + i, row = threadIdx.x % WARP / 4;
            int logit = min(run / STREAMS * 8 + row, weights.logit_count - 1);
            const auto *from = reinterpret_cast<const float4 *>(
                weights.projection + (logit * STREAMS + run % STREAMS) * width + column);
            loaded[i][0] = from[0];
            loaded[i][1] = from[1];
        }
    }

    __device__ __forceinline__ void finish(const mix_weights &weights, int width, int column) {
#pragma unroll
        for (int first_run = 0; first_run < RUNS; first_run += BATCH) {
            uint32_t landed = 0;
#pragma unroll
            for (int i = 0; i < 2 * BATCH; i++) {
                int run = first_run + i / 2;
                float4 w = loaded[i / 2][i % 2];
                uint32_t *to = fragments[run / STREAMS][run % STREAMS][i % 2];
                split(w.x, w.y, to[0], to[1]);
                split(w.z, w.w, to[2], to[3]);
                landed |= to[0];
            }
            // The grid is flat, so this adds nothing, but the compiler cannot move the loads up.
            if (first_run + BATCH < RUNS)
                begin(weights, width, column + (landed & blockIdx.z), first_run + BATCH);
        }
    }

    __device__ __forceinline__ static void split(float x, float y, uint32_t &high, uint32_t &low) {
        float2 rounded = unpack_bf16(high = pack_bf16(x, y));
        low = pack_bf16(x - rounded.x, y - rounded.y);
    }
};

// Leaves the warp's sums for its eight rows.
__device__ __forceinline__ void project(const projection_share &weights,
                                        const uint32_t (&x)[STREAMS][EACH / 2],
                                        float (&sums)[GROUP][SUMS_STRIDE]) {
    int row = threadIdx.x % WARP / 4, quad = threadIdx.x % 4;
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
        float c[2][4] = {};
#pragma unroll
        for (int i = 0; i < STREAMS; i++)
#pragma unroll
            for (int step = 0; step < 2; step++)
                mma_bf16(c[step], weights.fragments[tile][i][step], x[i][2 * step],
                         x[i][2 * step + 1]);
#pragma unroll
        for (int k = 0; k < 2; k++)
            sums[2 * quad + k][8 * tile + row] = (c[0][k] + c[1][k]) + (c[0][k + 2] + c[1][k + 2]);
    }
    // With streams i and i + 1 as A, a row's products with stream j are on the diagonals.
#pragma unroll
    for (int i = 0; i < STREAMS; i += 2)
#pragma unroll
        for (int j = 0; j <= i + 1; j++) {
            float c[4] = {};
#pragma unroll
            for (int k = 0; k < EACH / 2; k += 2)
                mma_bf16(c, {x[i][k], x[i + 1][k], x[i][k + 1], x[i + 1][k + 1]}, x[j][k],
                         x[j][k + 1]);
#pragma unroll
            for (int own = max(i, j); own <= i + 1; own++)
                if (quad == row / 2)
                    sums[row][MIX_LOGITS + own * (own + 1) / 2 + j] =
                        row % 2 ? c[2 * (own - i) + 1] : c[2 * (own - i)];
        }
}

__device__ __forceinline__ void carry_over(const write_back &mix, const uint4 (&old)[STREAMS],
                                           float4 (&values)[STREAMS][2]) {
#pragma unroll
    for (int i = 0; i < STREAMS; i++) {
        const float4 x[] = {unpack_bf16(uint2{old[i].x, old[i].y}),
                            unpack_bf16(uint2{old[i].z, old[i].w})};
#pragma unroll
        for (int j = 0; j < STREAMS; j++)
#pragma unroll
            for (int side = 0; side < 2; side++)
                values[j][side] =
                    i ? values[j][side] + mix.carry[i][j] * x[side] : mix.carry[i][j] * x[side];
    }
}

template <bool WithPeers>
__global__ void __launch_bounds__(THREADS, 2)
    update_bf16(mix_streams_args args, int block_rows, float *sums,
                const __grid_constant__ peer_circle peers) {
    start_next();
    extern __shared__ write_back mixes[];
    __shared__ __align__(16) float of_warp[2][WARPS][GROUP][SUMS_STRIDE];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, width = args.branch.width;
    int column = blockIdx.x * MIX_COLUMNS + warp * WARP + lane % 4 * EACH;
    int first_row = blockIdx.y * block_rows, rows = min(block_rows, args.count - first_row);
    // Rows past the block's end repeat its last.
    auto row_at = [&](int base) { return min(base + lane / 4, rows - 1); };
    auto stream_at = [&](int base, int i) {
        return reinterpret_cast<uint4 *>(
            static_cast<uint16_t *>(args.streams.data) +
            ((size_t)(first_row + row_at(base)) * STREAMS + i) * width + column);
    };
    auto branch_at = [&](int base) {
        return reinterpret_cast<const float4 *>(static_cast<const float *>(args.branch.data) +
                                                (size_t)(first_row + row_at(base)) * width +
                                                column);
    };
    uint4 old[STREAMS];
    auto load_old = [&](int base) {
#pragma unroll
        for (int i = 0; i < STREAMS; i++)
            old[i] = args.first ? uint4{} : __ldcg(stream_at(base, i));
    };

    load_old(0);
    projection_share weights;
    weights.begin(args.weights, width, column);
#pragma unroll 1
    for (int row = threadIdx.x; row < rows; row += THREADS)
        mixes[row] = args.first ? write_back{{1, 1, 1, 1}, {}}
                                : coefficients(args.logits + (size_t)(first_row + row) * MIX_LOGITS,
                                               args.mix_epsilon, args.sinkhorn_steps);
    weights.finish(args.weights, width, column);
    __syncthreads();

    float4 branch[2];
#pragma unroll 1
    for (int base = 0; base < rows; base += GROUP) {
        const write_back &mix = mixes[row_at(base)];
        float4 values[STREAMS][2];
        carry_over(mix, old, values);
        bool more = base + GROUP < rows;
        if (more)
            load_old(base + GROUP);
        if (!base) {
            wait_for_inputs();
            if constexpr (WithPeers)
                peer::add_up(
                    peers, static_cast<float *>(args.branch.data), rows * WARP, [&](int i) {
                        return (first_row + i / WARP) * (width / 4) + blockIdx.x * WARP + i % WARP;
                    });
            branch[0] = branch_at(0)[0];
            branch[1] = branch_at(0)[1];
        }
        uint32_t x[STREAMS][EACH / 2];
#pragma unroll
        for (int j = 0; j < STREAMS; j++) {
#pragma unroll
            for (int side = 0; side < 2; side++) {
                float4 value = values[j][side] + mix.post[j] * branch[side];
                x[j][2 * side] = pack_bf16(value.x, value.y);
                x[j][2 * side + 1] = pack_bf16(value.z, value.w);
            }
            if (base + lane / 4 < rows)
                *stream_at(base, j) = {x[j][0], x[j][1], x[j][2], x[j][3]};
        }
        if (more) {
            branch[0] = branch_at(base + GROUP)[0];
            branch[1] = branch_at(base + GROUP)[1];
            prefetch_l2(branch_at(base + AHEAD * GROUP));
#pragma unroll
            for (int i = 0; i < STREAMS; i++)
                if (!args.first)
                    prefetch_l2(stream_at(base + AHEAD * GROUP, i));
        }

        auto &shares = of_warp[base / GROUP % 2];
        project(weights, x, shares[warp]);
        __syncthreads();
        int row = threadIdx.x / (SUMS_STRIDE / 4), piece = threadIdx.x % (SUMS_STRIDE / 4);
        if (row < min(GROUP, rows - base)) {
            auto share = [&](int w) {
                return reinterpret_cast<const float4 *>(shares[w][row])[piece];
            };
            size_t index = (size_t)(first_row + base + row) * gridDim.x + blockIdx.x;
            reinterpret_cast<float4 *>(sums + index * SUMS_STRIDE)[piece] =
                (share(0) + share(1)) + (share(2) + share(3));
        }
    }
}

} // namespace

void update_bf16_streams(device *dev, const mix_streams_args &args, float *sums) {
    // Whole waves of blocks, two on an SM.
    int parts = args.branch.width / MIX_COLUMNS, wave = MAX(2 * multiprocessors(dev) / parts, 1);
    int count = MAX(args.count, 1);
    int block_rows = ROUND_UP(CEIL_DIV(count, ROUND_UP(CEIL_DIV(count, MOST_ROWS), wave)), GROUP);
    launch(
        dev, args.peers ? update_bf16<true> : update_bf16<false>,
        {dim3(parts, CEIL_DIV(args.count, block_rows)), THREADS, block_rows * sizeof(write_back)},
        args, block_rows, sums, args.peers ? *args.peers : peer_circle{});
}
