// Packed products of a few rows. Small matrices leave no time to fill a long pipeline, so there are
// many warps, each of which streams a share of the columns of 16 weight rows through a ring of its
// own, with most of that share in flight at once. They meet only to add up their sums.
#include "cuda/packed/work.cuh"

#include "cuda/products/terms.cuh"

namespace packed {
namespace {

// An SM holds 20 warps. A launch aims at MOST_WARPS, and leaves the rest to the next kernel.
constexpr int LEAST_WARPS = 4, MOST_WARPS = 16, REGISTERS = 96;
constexpr int RING_BYTES = 8704, MOST_STAGES = 4; // two stages of BF16
// Of each step a lane decodes a group, so that it works a group's scales out once.
constexpr int GROUP_COLUMNS = 32, STEP_COLUMNS = 4 * GROUP_COLUMNS;
constexpr int SHARE_COLUMNS = 256; // whole chunks in any format
constexpr int TILE_INPUTS = 8, INPUT_TILES = NARROW_INPUTS / TILE_INPUTS;
static_assert(INPUT_TILES == 2);
constexpr int MOST_ADDING_PARTIES = 4;
// What a launch may ask L2 for ahead of its use, and expect to find there.
constexpr size_t EARLY_BYTES = 24 << 20;
constexpr int LATER_BYTES = 8 << 20; // of one matrix

struct dealing {
    int shares, block_rows;
    bool asks_early; // for all of a dense block's weights
    bool asks_later; // for the routed experts' `down`
};

struct narrow_job : job<NARROW_INPUTS> {
    int later_bytes; // for each warp
};

using tile_sums = float[INPUT_TILES][4];

// sums += 16 weight rows, of which this lane has `low` and `high`, by 8 inputs, over four runs.
__device__ __forceinline__ void multiply_run(float (&sums)[4], const run_pairs &low,
                                             const run_pairs &high, uint4 first, uint4 second) {
    mma_bf16(sums, {low[0], high[0], low[1], high[1]}, first.x, first.y);
    mma_bf16(sums, {low[2], high[2], low[3], high[3]}, first.z, first.w);
    mma_bf16(sums, {low[4], high[4], low[5], high[5]}, second.x, second.y);
    mma_bf16(sums, {low[6], high[6], low[7], high[7]}, second.z, second.w);
}

// Inputs past the party's end repeat its last.
__device__ __forceinline__ const uint4 *input_of_lane(const narrow_job &own, int tile) {
    return static_cast<const uint4 *>(own.input.data) +
           own.input_row(min(tile * TILE_INPUTS + row_in_tile(), own.count - 1));
}

// Memory is to stay busy once the warp has asked for the last of its own weights.
__device__ __forceinline__ void ask_for_later(const narrow_job &own) {
    if (own.later_bytes && threadIdx.x % WARP == 0)
        prefetch_bulk(static_cast<const uint8_t *>(own.later.data) +
                          (blockIdx.x * blockDim.x + threadIdx.x) / WARP * own.later_bytes,
                      own.later_bytes);
}

// Columns [first, end), of which the first is a multiple of SHARE_COLUMNS.
template <matrix_format Format>
__device__ __forceinline__ void multiply(const narrow_job &own, const matrix &weight, int first_row,
                                         int first, int end, uint8_t *ring, tile_sums &sums) {
    using row = weight_row<Format, STEP_COLUMNS, true>;
    constexpr int STAGE_BYTES = TILE_ROWS * row::STRIDE, HALF_BYTES = STAGE_BYTES / 2;
    constexpr int STAGES = MIN(RING_BYTES / STAGE_BYTES, MOST_STAGES);
    static_assert(STAGES >= 2);
    row low, high;
    low.point(weight, first_row + row_in_tile());
    high.point(weight, first_row + row_in_tile() + TILE_ROWS / 2);
    int cols = weight.cols, count = own.count;
    int first_chunk = first / row::CHUNK, end_chunk = CEIL_DIV(end, row::CHUNK);
    const uint4 *input = input_of_lane(own, 0);
    ring += row_in_tile() * row::STRIDE;
    auto fetch = [&](int chunk, int stage) {
        if (chunk < end_chunk) {
            low.fetch(cols, chunk, ring + stage * STAGE_BYTES);
            high.fetch(cols, chunk, ring + stage * STAGE_BYTES + HALF_BYTES);
        } else if (chunk == end_chunk) {
            ask_for_later(own);
        }
        commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++)
        fetch(first_chunk + stage, stage);
    wait_for_inputs();
    start_next();
#pragma unroll 1
    for (unsigned step = first, stage = 0; step < end; step += STEP_COLUMNS) {
        // In place of a group past the row's end, the step's first meets inputs of zero.
        unsigned column = step + lane_in_row() * GROUP_COLUMNS, chunk = step / row::CHUNK;
        bool is_inside = column < cols;
        unsigned within = (is_inside ? column : step) % row::CHUNK / GROUP_COLUMNS * GROUP_COLUMNS;
        auto piece_of = [&](const uint4 *from, int i) {
            return is_inside ? from[column / 8 + i] : uint4{};
        };
        const uint4 inputs[] = {piece_of(input, 0), piece_of(input, 1), piece_of(input, 2),
                                piece_of(input, 3)};
        const uint8_t *staged = ring + stage * STAGE_BYTES;
        wait_for_copies<STAGES - 1>();
        __syncwarp();
        run_pairs lows[2], highs[2];
#pragma unroll
        for (int run = 0; run < 2; run++) {
            low.decode(staged, chunk, within | run * RUN_COLUMNS, lows[run]);
            high.decode(staged + HALF_BYTES, chunk, within | run * RUN_COLUMNS, highs[run]);
            multiply_run(sums[0], lows[run], highs[run], inputs[2 * run], inputs[2 * run + 1]);
        }
        if (count > TILE_INPUTS) {
            const uint4 *more = input_of_lane(own, 1);
            multiply_run(sums[1], lows[0], highs[0], piece_of(more, 0), piece_of(more, 1));
            multiply_run(sums[1], lows[1], highs[1], piece_of(more, 2), piece_of(more, 3));
        }
        __syncwarp();
        if ((step + STEP_COLUMNS) % row::CHUNK == 0) {
            fetch(chunk + STAGES, stage);
            stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
    }
}

// There is a party for each pair. Of the pairs that name one expert, every 16th leads a job, so
// that its weights are read once; the others' blocks leave.
__device__ __forceinline__ void take_pair(const work &all, int block_rows, narrow_job &own) {
    const experts_args &args = all.experts;
    int lane = threadIdx.x, leader = blockIdx.y - all.dense_parties;
    int pairs = all.count * args.pick_count, id = __ldcg(args.picks + leader);
    int earlier = 0, rows = 0;
    for (int first = 0; first < pairs; first += WARP) {
        int pair = first + lane;
        bool same = pair < pairs && __ldcg(args.picks + pair) == id;
        earlier += __popc(__ballot_sync(ALL_LANES, same && pair < leader));
        unsigned later = __ballot_sync(ALL_LANES, same && pair >= leader);
        int index = rows + __popc(later & ((1u << lane) - 1));
        if (later >> lane & 1 && index < NARROW_INPUTS)
            own.add_pair(all, index, pair, pair);
        rows += __popc(later);
    }
    bool leads = is_valid(args, id) && earlier % NARROW_INPUTS == 0;
    own.take_routed(all, block_rows, id, leads ? min(rows, NARROW_INPUTS) : 0);
}

// Every line of it, by the first routed party's blocks.
__device__ __forceinline__ void prefetch_table(const work &all) {
    constexpr int LINE_BYTES = 128;
    size_t at = (blockIdx.x * blockDim.x + threadIdx.x) * LINE_BYTES;
    if ((int)blockIdx.y == all.dense_parties && at < all.experts.expert_count * sizeof(expert))
        prefetch_l2(reinterpret_cast<const uint8_t *>(all.experts.table) + at);
}

// By the thread that wrote the rest of the job.
__device__ __forceinline__ void plan_requests(const work &all, dealing deal, narrow_job &own) {
    bool is_dense = (int)blockIdx.y < all.dense_parties;
    own.later_bytes = 0;
    if (!own.count)
        return;
    if (own.later.rows && (is_dense ? blockIdx.y == 0 : deal.asks_later))
        own.later_bytes = (unsigned)min(matrix_data_bytes(&own.later), (size_t)LATER_BYTES) /
                          (gridDim.x * blockDim.x / WARP) / PIECE * PIECE;
    for (int half = 0; deal.asks_early && blockIdx.y == 0 && is_dense && half <= all.gated;
         half++) {
        const matrix &weight = own.matrices[half];
        size_t row_bytes = format_bytes(weight.format, weight.cols);
        if (int bytes =
                min(deal.block_rows, weight.rows - own.first_row) * row_bytes / PIECE * PIECE)
            prefetch_bulk(static_cast<const uint8_t *>(weight.data) + own.first_row * row_bytes,
                          bytes);
    }
}

// By the grid's last blocks, which start once all the others have.
__device__ __forceinline__ void add_up(const work &all, int first_party) {
    int runs = term_runs(all.experts), block_warps = blockDim.x / WARP;
    int own = ((blockIdx.y - first_party) * gridDim.x + blockIdx.x) * block_warps;
    wait_for_inputs();
    start_next();
    for (int task = own + threadIdx.x / WARP; task < runs * all.count;
         task += (gridDim.y - first_party) * gridDim.x * block_warps)
        add_terms(all.experts, all.letters, task / runs, task % runs);
}

// A block's warps are [tile of weight rows][gate or up][share of the columns].
__global__ void __maxnreg__(REGISTERS)
    narrow_kernel(const __grid_constant__ work all, dealing deal) {
    extern __shared__ __align__(PIECE) uint8_t rings[];
    __shared__ narrow_job own;
    int warp = threadIdx.x / WARP, halves = 1 + all.gated;
    int shares = deal.shares, block_rows = deal.block_rows;
    if (int parties = all.dense_parties + all.count * all.experts.pick_count;
        blockIdx.y >= parties) {
        add_up(all, parties);
        return;
    }
    if ((int)blockIdx.y >= all.dense_parties) {
        // For `down`, the picks and their experts are older than the last product.
        if (all.gated) {
            prefetch_table(all);
            wait_for_inputs();
        }
        if (warp == 0)
            take_pair(all, block_rows, own);
    } else if (warp == 0) {
        own.take_dense(all, block_rows);
    }
    if (threadIdx.x == 0)
        plan_requests(all, deal, own);
    __syncthreads();
    if (!own.count)
        return;

    const matrix weight = own.matrices[warp / shares % halves];
    int units = CEIL_DIV(weight.cols, SHARE_COLUMNS), share = warp % shares;
    int first = units * share / shares * SHARE_COLUMNS;
    int end = min(units * (share + 1) / shares * SHARE_COLUMNS, weight.cols);
    int first_row = own.first_row + warp / (shares * halves) * TILE_ROWS;
    uint8_t *ring = rings + warp * RING_BYTES;
    float factor = factor_of(weight);
    tile_sums sums = {};
    with_format(weight.format, [&](auto tag) {
        multiply<decltype(tag)::VALUE>(own, weight, first_row, first,
                                       first_row < weight.rows ? end : first, ring, sums);
    });

    // A ring has no copy under way by now, and takes its warp's sums as [input][weight row].
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * INPUT_TILES; i++) {
        int input = i / 4 * TILE_INPUTS + 2 * lane_in_row() + i % 2;
        reinterpret_cast<float *>(ring)[input * TILE_ROWS + row_in_tile() + i / 2 % 2 * 8] =
            factor * sums[i / 4][i % 4];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < own.count * block_rows; i += blockDim.x) {
        int input = i / block_rows, row = i % block_rows;
        if (own.first_row + row >= weight.rows)
            continue;
        auto total = [&](int half) {
            const uint8_t *from = rings + (row / TILE_ROWS * halves + half) * shares * RING_BYTES;
            float sum = 0;
            for (int part = 0; part < shares; part++, from += RING_BYTES)
                sum += reinterpret_cast<const float *>(from)[input * TILE_ROWS + row % TILE_ROWS];
            return sum;
        };
        float result =
            all.gated ? own.activate(input, total(0), total(1), all.experts.limit) : total(0);
        size_t at = (size_t)own.targets[input] * own.output.width + own.first_row + row;
        if (all.letters)
            mail::post(static_cast<float *>(own.output.data) + at, result);
        else
            element_store(own.output.data, own.output.type, at, result);
    }
}

} // namespace

// Columns are shared out until the launch has its warps.
void launch_narrow(device *dev, const work &all, work_size size) {
    const experts_args &args = all.experts;
    int halves = 1 + all.gated, shares = 1, units = CEIL_DIV(size.cols, SHARE_COLUMNS);
    int most_experts = MIN(size.routed_parties, args.expert_count);
    int64_t tiles = (int64_t)dense_blocks(all, TILE_ROWS) * all.dense_parties +
                    (int64_t)CEIL_DIV(size.routed_rows, TILE_ROWS) * most_experts;
    while (2 * shares <= MIN(units, MOST_WARPS / halves) &&
           2 * shares * halves * tiles <= MOST_WARPS * multiprocessors(dev))
        shares *= 2;
    int warps = MAX(shares * halves, LEAST_WARPS);

    size_t dense_bytes = 0;
    for (int i = 0; i < all.product_count; i++)
        dense_bytes += halves * matrix_data_bytes(&all.products[i].weight);
    size_t routed_bytes =
        most_experts * format_bytes(args.routed_format, (size_t)size.routed_rows * size.cols);
    dealing deal = {shares, warps / (shares * halves) * TILE_ROWS, dense_bytes <= EARLY_BYTES,
                    routed_bytes <= EARLY_BYTES};
    dim3 grid = grid_of(all, size, deal.block_rows);
    grid.y += all.letters ? MIN(all.count, MOST_ADDING_PARTIES) : 0;
    launch(dev, narrow_kernel, {grid, dim3(warps * WARP), (size_t)warps * RING_BYTES}, all, deal);
}

} // namespace packed
