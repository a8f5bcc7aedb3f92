// Packed products of a few rows. Small matrices leave no time to fill a pipeline, so there are many
// blocks, each of which asks for all its weights at once: whole rows, and so one bulk copy. Rows
// that are too long for that come in segments. Its warps share out the columns, and meet only to
// add up their sums.
#include "cuda/packed/work.cuh"

#include "cuda/products/terms.cuh"
#include "cuda/warpgroup.cuh"

namespace packed {
namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP, BLOCKS_PER_SM = 4;
constexpr int SEGMENT_PADDING = 4 * PIECE; // at most, for a row
// Of a tile of gate or of `up`: 2,560 columns of NVFP4 or Q4_K. Other products have twice that.
constexpr int HALF_BYTES = TILE_ROWS * (1440 + SEGMENT_PADDING);
constexpr int MOST_ADDING_PARTIES = 4;
// What a launch may ask L2 for ahead of its use, and expect to find there.
constexpr size_t EARLY_BYTES = 24 << 20, LATER_BYTES = 8 << 20; // the second is of one matrix

// For the dense blocks or the routed ones.
struct dealing {
    int tile_bits;        // a block has 2^tile_bits tiles of weight rows
    int row_room;         // bytes of shared memory
    int blocks;           // of a party
    bool asks_early;      // L2, for all the block's segments
    unsigned later_bytes; // of the job's `later`, for each block to ask L2 for

    __host__ __device__ int block_rows() const {
        return TILE_ROWS << tile_bits;
    }
};

struct span {
    const uint8_t *start;
    unsigned bytes;
};

using narrow_job = job<NARROW_INPUTS>;

// The warps that have the gate, or `up`, or all of them.
struct crew {
    int half, threads;
    int tile, share, shares; // this warp's
    int rows, row_room;      // `rows` are those that the matrix has
    uint8_t *buffer;
    mbarrier &landed;
};

// A block's codes or its scales, in shared memory.
struct staged_rows {
    const uint8_t *from; // of the segment's first row
    unsigned row_bytes, stride;
    uint8_t *to;

    __device__ __forceinline__ unsigned fetch_whole(const crew &own) const {
        unsigned bytes = ROUND_UP(own.rows * row_bytes, PIECE);
        if (bytes && is_elected())
            copy_bulk(shared_address(to), from, bytes, own.landed, evict_first_policy());
        return bytes;
    }

    // The whole pieces that hold these bytes of each row.
    __device__ __forceinline__ unsigned fetch_segment(const crew &own, unsigned bytes) const {
        unsigned total = 0;
#pragma unroll 1
        for (int row = threadIdx.x % WARP; bytes && row < own.rows; row += WARP) {
            const uint8_t *start = from + row * row_bytes;
            unsigned copied = ROUND_UP(skew_of(start) + bytes, PIECE);
            copy_bulk(shared_address(to + row * stride), start - skew_of(start), copied, own.landed,
                      evict_first_policy());
            total += copied;
        }
        return __reduce_add_sync(ALL_LANES, total);
    }

    // Rows past the matrix's end repeat its last.
    __device__ __forceinline__ const uint8_t *row(const crew &own, bool is_whole,
                                                  int wanted) const {
        unsigned index = min(own.tile * TILE_ROWS + wanted, own.rows - 1);
        return to + index * stride + (is_whole ? 0 : skew_of(from + index * row_bytes));
    }
};

// This warp's steps of a segment. `codes` and `scales` are of this lane's two rows.
template <typename Layout>
__device__ __forceinline__ void multiply_segment(const crew &own, const uint8_t *const (&codes)[2],
                                                 const uint8_t *const (&scales)[2],
                                                 const uint4 *input, unsigned columns,
                                                 float (&sums)[4]) {
#pragma unroll 1
    for (unsigned step = own.share * STEP_COLUMNS; step < columns;
         step += own.shares * STEP_COLUMNS) {
        // In place of a group past the row's end, the first meets inputs of zero.
        unsigned group = step / GROUP_COLUMNS + lane_in_row();
        uint4 inputs[4] = {};
        bool is_inside = group * GROUP_COLUMNS < columns;
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (is_inside)
                inputs[i] = input[4 * group + i];
#pragma unroll
        for (int run = 0; run < 2; run++) {
            unsigned column = (is_inside ? group : 0) * GROUP_COLUMNS | run * RUN_COLUMNS;
            run_pairs low, high;
            Layout::decode(codes[0], scales[0], column, low);
            Layout::decode(codes[1], scales[1], column, high);
            multiply_run(sums, low, high, inputs[2 * run], inputs[2 * run + 1]);
        }
    }
}

__device__ __forceinline__ void prefetch_l1(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Memory is to stay busy once the block has its own weights.
__device__ __forceinline__ void ask_for(const span &later) {
    if (threadIdx.x == 0 && later.bytes)
        prefetch_bulk(later.start, later.bytes);
}

template <matrix_format Format>
__device__ __forceinline__ void multiply(const narrow_job &task, const crew &own, const span &later,
                                         float (&sums)[4]) {
    using layout = row_layout<Format>;
    constexpr bool HAS_SCALES = Format == MATRIX_NVFP4; // to copy: FP8 has too few for that
    constexpr unsigned UNIT = MAX(layout::BLOCK, STEP_COLUMNS);
    auto scale_bytes = [](unsigned columns) {
        return HAS_SCALES ? layout::scale_bytes(columns) : 0;
    };
    const matrix &weight = task.matrices[own.half];
    unsigned cols = weight.cols, segment = cols;
    bool is_whole = layout::code_bytes(cols) + scale_bytes(cols) <= own.row_room;
    if (!is_whole)
        segment = (own.row_room - SEGMENT_PADDING) /
                  (layout::code_bytes(UNIT) + scale_bytes(UNIT)) * UNIT;
    // An odd number of pieces puts a tile's rows in different banks.
    auto stride_for = [&](unsigned bytes, bool is_aligned) {
        return is_whole ? bytes : ROUND_UP(bytes + (is_aligned ? 0 : PIECE - 2), PIECE) | PIECE;
    };
#pragma unroll 1
    for (unsigned first = 0, parity = 0; first < cols; first += segment, parity ^= 1) {
        unsigned columns = min(segment, cols - first);
        staged_rows codes = {layout::codes_of(weight, task.first_row) + layout::code_bytes(first),
                             layout::code_bytes(cols),
                             stride_for(layout::code_bytes(segment), layout::ALIGNED), own.buffer};
        staged_rows scales = {layout::scales_of(weight, task.first_row) +
                                  layout::scale_bytes(first),
                              scale_bytes(cols), stride_for(scale_bytes(segment), false),
                              own.buffer + ROUND_UP(own.rows, TILE_ROWS) * codes.stride};
        if (first) {
            publish_shared(); // or else the copies can overtake this warp's loads
            if (own.half)     // a variable number would claim all of an SM's barriers
                wait_at(2, own.threads);
            else
                wait_at(1, own.threads);
        }
        if (own.tile == 0 && own.share == 0) {
            unsigned bytes = is_whole ? codes.fetch_whole(own) + scales.fetch_whole(own)
                                      : codes.fetch_segment(own, layout::code_bytes(columns)) +
                                            scales.fetch_segment(own, scale_bytes(columns));
            if (is_elected())
                own.landed.arrive_expecting(bytes);
        }
        const uint8_t *own_codes[2], *own_scales[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            own_codes[i] = codes.row(own, is_whole, row_in_tile() + 8 * i);
            own_scales[i] =
                HAS_SCALES ? scales.row(own, is_whole, row_in_tile() + 8 * i) : scales.from;
        }
        // Inputs past the party's end repeat its last.
        const uint4 *input = static_cast<const uint4 *>(task.input.data) +
                             (task.input_row(min(row_in_tile(), task.count - 1)) + first / 8);
        __builtin_assume(__isGlobal(input));
        wait_for_inputs();
        start_next();
#pragma unroll 1
        for (unsigned run = 4 * own.share + lane_in_row();
             row_in_tile() < task.count && run * RUN_COLUMNS < columns; run += 4 * own.shares)
            prefetch_l1(input + 2 * run);
        own.landed.wait(parity);
        if (first + segment >= cols)
            ask_for(later);
        multiply_segment<layout>(own, own_codes, own_scales, input, columns, sums);
    }
}

// There is a party for each pair. Of the pairs that name one expert, every eighth leads a job, so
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

// By the thread that wrote the rest of the job. Gives this block's part of `later`.
__device__ __forceinline__ span plan_requests(const work &all, dealing deal,
                                              const narrow_job &own) {
    bool is_first = blockIdx.y == 0 || (int)blockIdx.y >= all.dense_parties;
    if (!own.count || !is_first)
        return {};
    for (int half = 0; deal.asks_early && half <= all.gated; half++) {
        const matrix &weight = own.matrices[half];
        size_t row_bytes = format_bytes(weight.format, weight.cols);
        if (int bytes =
                min(deal.block_rows(), weight.rows - own.first_row) * row_bytes / PIECE * PIECE)
            prefetch_bulk(static_cast<const uint8_t *>(weight.data) + own.first_row * row_bytes,
                          bytes);
    }
    unsigned bytes = deal.later_bytes;
    return {static_cast<const uint8_t *>(own.later.data) + blockIdx.x * bytes, bytes};
}

// By the grid's last blocks, which start once all the others have.
__device__ __forceinline__ void add_up(const work &all, int first_party) {
    int runs = term_runs(all.experts);
    int own = ((blockIdx.y - first_party) * gridDim.x + blockIdx.x) * WARPS;
    if (own >= runs * all.count)
        return;
    wait_for_inputs();
    start_next();
    for (int task = own + threadIdx.x / WARP; task < runs * all.count;
         task += (gridDim.y - first_party) * gridDim.x * WARPS)
        add_terms(all.experts, all.letters, task / runs, task % runs);
}

using warp_sums = float[NARROW_INPUTS][TILE_ROWS];

__device__ __forceinline__ void store_results(const work &all, const narrow_job &task, dealing deal,
                                              int shares, const warp_sums *sums) {
#pragma unroll 1
    for (int i = threadIdx.x; i < task.count * deal.block_rows(); i += THREADS) {
        int input = i / TILE_ROWS >> deal.tile_bits, row = i & (deal.block_rows() - 1);
        if (task.first_row + row >= task.matrices[0].rows)
            continue;
        float totals[2] = {};
#pragma unroll 1
        for (int warp = row / TILE_ROWS * shares, end = warp + shares; warp < end; warp++) {
            totals[0] += sums[warp][input][row % TILE_ROWS];
            totals[1] += all.gated ? sums[WARPS / 2 + warp][input][row % TILE_ROWS] : 0;
        }
        float result =
            all.gated ? task.activate(input, totals[0], totals[1], all.experts.limit) : totals[0];
        size_t at = (size_t)task.targets[input] * task.output.width + task.first_row + row;
        if (all.letters)
            mail::post(static_cast<float *>(task.output.data) + at, result);
        else
            element_store(task.output.data, task.output.type, at, result);
    }
}

// A block's warps are [gate or up][tile of weight rows][share of the columns].
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    narrow_kernel(const __grid_constant__ work all, dealing dense, dealing routed) {
    extern __shared__ __align__(128) uint8_t buffers[];
    __shared__ narrow_job task;
    __shared__ span later;
    __shared__ mbarrier landed[2];
    __shared__ warp_sums of_warp[WARPS];
    if (int parties = all.dense_parties + all.count * all.experts.pick_count;
        blockIdx.y >= parties) {
        add_up(all, parties);
        return;
    }
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    bool is_dense = (int)blockIdx.y < all.dense_parties;
    dealing deal = is_dense ? dense : routed;
    if (blockIdx.x >= deal.blocks)
        return;
    if (threadIdx.x == WARP) {
        landed[0].init(1);
        landed[1].init(1);
        publish_barriers();
    }
    // For `down`, the picks and their experts are older than the last product.
    if (!is_dense && all.gated) {
        prefetch_table(all);
        wait_for_inputs();
    }
    if (warp == 0 && is_dense)
        task.take_dense(all, deal.block_rows());
    else if (warp == 0)
        take_pair(all, deal.block_rows(), task);
    if (threadIdx.x == 0)
        later = plan_requests(all, deal, task);
    __syncthreads();
    if (!task.count)
        return;

    int crew_warps = WARPS >> all.gated, half = warp >= crew_warps;
    int shares = crew_warps >> deal.tile_bits, place = warp & (crew_warps - 1);
    const matrix &weight = task.matrices[half];
    crew own = {half,
                crew_warps * WARP,
                (place << deal.tile_bits << all.gated) / WARPS,
                place & (shares - 1),
                shares,
                min(deal.block_rows(), weight.rows - task.first_row),
                deal.row_room,
                buffers + half * deal.block_rows() * deal.row_room,
                landed[half]};
    float factor = factor_of(weight), sums[4] = {};
    with_format(
        weight.format, [&](auto tag) __attribute__((always_inline)) {
            multiply<decltype(tag)::VALUE>(task, own, later, sums);
        });
#pragma unroll
    for (int i = 0; i < 4; i++)
        of_warp[warp][2 * lane_in_row() + i % 2][row_in_tile() + i / 2 * 8] = factor * sums[i];
    __syncthreads();
    store_results(all, task, deal, shares, of_warp);
}

// Of a row, with the scales that are copied.
size_t staged_bytes(matrix_format format, int cols) {
    return format_bytes(format, cols) + (format == MATRIX_NVFP4 ? cols / NVFP4_GROUP : 0);
}

int most_experts(const work &all, work_size size) {
    return MIN(size.routed_parties, all.experts.expert_count);
}

// Blocks take as many tiles as fit whole, while the launch has enough to share them out evenly.
dealing deal_rows(const device *dev, const work &all, work_size size, size_t row_bytes) {
    size_t room = 2 * HALF_BYTES >> all.gated;
    int64_t tiles = (int64_t)dense_blocks(all, TILE_ROWS) * all.dense_parties +
                    (int64_t)CEIL_DIV(size.routed_rows, TILE_ROWS) * most_experts(all, size);
    dealing deal = {};
    row_bytes = ROUND_UP(row_bytes, PIECE);
    while (2 << deal.tile_bits <= WARPS >> all.gated && 2 * deal.block_rows() * row_bytes <= room &&
           tiles >> (deal.tile_bits + 1) >= (BLOCKS_PER_SM - 1) * multiprocessors(dev))
        deal.tile_bits++;
    deal.row_room = MIN(row_bytes, room / TILE_ROWS);
    return deal;
}

void share_later(dealing &deal, size_t bytes) {
    deal.later_bytes = deal.blocks ? MIN(bytes, LATER_BYTES) / deal.blocks / PIECE * PIECE : 0;
}

dealing deal_dense(const device *dev, const work &all, work_size size) {
    size_t row_bytes = 0, bytes = 0;
    auto consider = [&](const matrix &weight) {
        row_bytes = MAX(row_bytes, staged_bytes(weight.format, weight.cols));
        bytes += matrix_data_bytes(&weight);
    };
    for (int i = 0; i < all.product_count; i++)
        consider(all.products[i].weight);
    if (all.gated && all.product_count)
        consider(all.experts.shared.up);
    dealing deal = deal_rows(dev, all, size, row_bytes);
    deal.blocks = dense_blocks(all, deal.block_rows());
    deal.asks_early = row_bytes > (size_t)deal.row_room && bytes <= EARLY_BYTES;
    share_later(deal, matrix_data_bytes(&all.upcoming));
    return deal;
}

// The host knows only the gate's format, and which others there are.
dealing deal_routed(const device *dev, const work &all, work_size size) {
    const experts_args &args = all.experts;
    unsigned formats = size.routed_parties ? 1u << args.routed_format | args.other_formats : 0;
    size_t row_bytes = 0, least_down = SIZE_MAX;
    for (int i = 0; i < MATRIX_FORMAT_COUNT; i++) {
        if (formats >> i & 1) {
            row_bytes = MAX(row_bytes, staged_bytes((matrix_format)i, size.routed_cols));
            least_down = MIN(least_down, format_bytes((matrix_format)i,
                                                      (size_t)size.routed_rows * size.routed_cols));
        }
    }
    int experts = most_experts(all, size);
    dealing deal = deal_rows(dev, all, size, row_bytes);
    deal.blocks = CEIL_DIV(size.routed_rows, deal.block_rows());
    if (all.gated && experts && experts * least_down <= EARLY_BYTES)
        share_later(deal, least_down);
    return deal;
}

} // namespace

void launch_narrow(device *dev, const work &all, work_size size) {
    dealing dense = deal_dense(dev, all, size), routed = deal_routed(dev, all, size);
    dim3 grid = grid_of(all, size, dense.block_rows(), routed.block_rows());
    grid.y += all.letters ? MIN(all.count, MOST_ADDING_PARTIES) : 0;
    size_t bytes = MAX(dense.block_rows() * dense.row_room, routed.block_rows() * routed.row_room);
    launch(dev, narrow_kernel, {grid, THREADS, bytes << all.gated}, all, dense, routed);
}

} // namespace packed
