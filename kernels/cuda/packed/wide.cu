// Packed products of many rows, on wgmma. A block multiplies 128 weight rows by a party of up to
// 128 inputs, a panel of columns at a time. Each of its two warpgroups decodes 64 of those rows
// straight into fragments; in a gated product one has the gate, and the other `up`. Two blocks
// share an SM, so that one multiplies while the other decodes.
//
// A lane decodes one run of a panel, and wgmma wants a pair of columns from each lane in turn. So
// the inputs are interleaved: a panel's 16-byte piece c has pair c of each of its four runs.
#include "cuda/packed/work.cuh"

#include "cuda/products/wide_instructions.cuh"

namespace packed {
namespace {

constexpr int THREADS = 2 * WARPGROUP, WARPS = THREADS / WARP, HALF_ROWS = WIDE_ROWS / 2;
constexpr int PANEL_PIECES = PANEL_COLUMNS / 8, PANEL_SLOTS = 3, AHEAD = PANEL_SLOTS - 1;
constexpr int INPUT_UNIT = THREADS / PANEL_PIECES; // copied at once; a product has whole units
constexpr int UNITS = WIDE_INPUTS / INPUT_UNIT;
constexpr int ROW_BYTES = 480; // for a weight row's stages: two of Q6_K
constexpr int SUMS_STRIDE = WIDE_ROWS + 4;
constexpr int PANEL_BARRIER = 1; // named, as the warpgroups may be in different formats' code
static_assert(HALF_ROWS == PANEL_COLUMNS && UNITS == 4);

union block_memory {
    struct {
        uint4 panels[PANEL_SLOTS][WIDE_INPUTS][PANEL_PIECES]; // swizzled
        uint8_t weights[WIDE_ROWS * ROW_BYTES];
    } stages;
    float sums[WIDE_INPUTS][SUMS_STRIDE];
};

using wide_job = job<WIDE_INPUTS>;
using lane_sums = float[WIDE_INPUTS / 2]; // as in multiply_step

__device__ __forceinline__ int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

// Grid: rows, then runs of THREADS pieces.
__global__ void __launch_bounds__(THREADS) interleave_kernel(tensor input, tensor interleaved) {
    start_next();
    wait_for_inputs();
    size_t row = blockIdx.x;
    int piece = blockIdx.y * THREADS + threadIdx.x;
    auto pair = [&](int run) {
        int column =
            piece / PANEL_PIECES * PANEL_COLUMNS + run * RUN_COLUMNS + piece % PANEL_PIECES * 2;
        return column < input.width
                   ? static_cast<const uint32_t *>(input.data)[(row * input.width + column) / 2]
                   : 0;
    };
    if (8 * piece < interleaved.width)
        static_cast<uint4 *>(interleaved.data)[row * interleaved.width / 8 + piece] = {
            pair(0), pair(1), pair(2), pair(3)};
}

// A thread copies one piece of an input in each unit. Inputs past the party's end are left as they
// are: no stored sum has a part in them.
struct panel_copier {
    const uint4 *input;
    unsigned pieces[UNITS];
    uint32_t place;
    int units, left; // of the inputs, from the thread's first on

    __device__ __forceinline__ panel_copier(const wide_job &own, const block_memory &memory) {
        int first = threadIdx.x / PANEL_PIECES, piece = threadIdx.x % PANEL_PIECES;
        input = static_cast<const uint4 *>(own.input.data);
        place = shared_address(&memory.stages.panels[0][first][piece ^ first % PANEL_PIECES]);
        units = uniform(CEIL_DIV(own.count, INPUT_UNIT));
        left = own.count - first;
#pragma unroll
        for (int i = 0; i < UNITS; i++)
            pieces[i] = own.input_row(min(first + i * INPUT_UNIT, own.count - 1)) + piece;
    }

    __device__ __forceinline__ void fetch(int panel, int slot) const {
#pragma unroll
        for (int i = 0; i < UNITS; i++)
            if (i * INPUT_UNIT < left)
                copy_async<PIECE>(place + (slot * UNITS + i) * THREADS * PIECE,
                                  input + (pieces[i] + panel * PANEL_PIECES));
    }
};

// A warp's rows of codes or of scales, on their way through shared memory a chunk at a time. Each
// line that a copy touches holds one of L1's few lines until it lands, so neighbouring lanes copy
// all of a row's chunk at once: the whole pieces that hold it.
template <int ChunkBytes, bool Aligned>
struct chunked_rows {
    static constexpr int PIECES = CEIL_DIV(ChunkBytes + (Aligned ? 0 : PIECE - 2), PIECE);
    const uint8_t *pieces;
    unsigned skew, row_bytes, last_row; // later rows repeat the last

    __device__ __forceinline__ chunked_rows(const uint8_t *first, unsigned row_bytes, int last_row)
        : pieces(first - skew_of(first)), skew(Aligned ? 0 : skew_of(first)), row_bytes(row_bytes),
          last_row(last_row) {}

    // A chunk is too short for memory to read it well, so L2 is asked for its surroundings.
    __device__ __forceinline__ void fetch(unsigned chunk, uint32_t to, int stride) const {
        constexpr int LANES = PIECES > 8 ? 16 : PIECES > 2 ? 8 : 2;
        unsigned lane = threadIdx.x % WARP, own = PIECE * (lane % LANES);
#pragma unroll
        for (unsigned first = 0; first < TILE_ROWS; first += WARP / LANES) {
            unsigned row = first + lane / LANES, start = skew + row * row_bytes;
            unsigned at = (start + chunk * ChunkBytes) / PIECE * PIECE + own;
            if (own < PIECE * PIECES && at < start + row_bytes && row <= last_row)
                asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(
                                 to + row * stride + own),
                             "l"(pieces + at)
                             : "memory");
        }
    }

    __device__ __forceinline__ const uint8_t *row_in(const uint8_t *copy, int stride, unsigned row,
                                                     unsigned chunk) const {
        row = min(row, last_row);
        return copy + row * stride +
               (Aligned ? 0 : (skew + row * row_bytes + chunk * ChunkBytes) % PIECE);
    }
};

template <int Units>
__device__ __forceinline__ void start_panel(lane_sums &sums, uint4 (&weights)[4], uint64_t inputs) {
    begin_multiplying();
#pragma unroll
    for (int step = 0; step < 4; step++)
        wide::multiply_step<false, Units * INPUT_UNIT>(sums, weights[step],
                                                       wide::moved(inputs, 0, step), true);
    commit_products();
}

template <matrix_format Format>
__device__ __forceinline__ void multiply(const panel_copier &inputs, const matrix &weight,
                                         int first_row, block_memory &memory, lane_sums &sums) {
    using layout = row_layout<Format>;
    constexpr unsigned CHUNK = layout::BYTES_OF_256 < 256   ? 256
                               : layout::BYTES_OF_256 < 512 ? 128
                                                            : 64;
    constexpr unsigned CHUNK_PANELS = CHUNK / PANEL_COLUMNS;
    constexpr unsigned STAGES = CHUNK_PANELS >= AHEAD ? 2 : PANEL_SLOTS;
    constexpr bool SCALED = layout::scale_bytes(CHUNK) > 0;
    int cols = uniform(weight.cols), panels = CEIL_DIV(cols, PANEL_COLUMNS);
    first_row = min(first_row, (weight.rows - 1) / TILE_ROWS * TILE_ROWS);
    int last_row = weight.rows - 1 - first_row;
    chunked_rows<layout::code_bytes(CHUNK), layout::ALIGNED> codes(
        layout::codes_of(weight, first_row), layout::code_bytes(cols), last_row);
    // A warp's rows of FP8 have the same scales.
    chunked_rows<layout::scale_bytes(CHUNK), false> scales(layout::scales_of(weight, first_row),
                                                           layout::scale_bytes(cols),
                                                           Format == MATRIX_NVFP4 ? last_row : 0);
    // An odd number of pieces puts a tile's rows in different banks.
    constexpr int SCALES_AT = PIECE * decltype(codes)::PIECES;
    constexpr int STRIDE = (SCALES_AT + SCALED * PIECE * decltype(scales)::PIECES) | PIECE;
    static_assert(STAGES * STRIDE <= ROW_BYTES && (Format != MATRIX_FP8_ANY || CHUNK == FP8_TILE));
    const uint8_t *ring = memory.stages.weights + threadIdx.x / WARP * TILE_ROWS * ROW_BYTES;
    auto staged = [&](unsigned chunk) { return ring + chunk % STAGES * TILE_ROWS * STRIDE; };
    // Two groups of copies: the inputs, and then the weights, which have longer to come.
    auto fetch = [&](unsigned panel) {
        if (panel < panels)
            inputs.fetch(panel, panel % PANEL_SLOTS);
        commit_copies();
        if (unsigned chunk = panel / CHUNK_PANELS; panel < panels && panel % CHUNK_PANELS == 0) {
            codes.fetch(chunk, shared_address(staged(chunk)), STRIDE);
            if constexpr (SCALED)
                scales.fetch(chunk, shared_address(staged(chunk)) + SCALES_AT, STRIDE);
        }
        commit_copies();
    };
    static_assert(AHEAD == 2);
#pragma unroll 1
    for (int panel = 0; panel < AHEAD; panel++)
        fetch(panel);
    wait_for_copies<2>();
    publish_shared();
#pragma unroll 1
    for (unsigned panel = 0; panel < panels; panel++) {
        wait_for_copies<2>();
        __syncwarp();
        // In place of a run past the row's end, the panel's first meets inputs of zero.
        unsigned column = panel * PANEL_COLUMNS + lane_in_row() * RUN_COLUMNS;
        unsigned chunk = panel / CHUNK_PANELS;
        column = column < cols ? column : panel * PANEL_COLUMNS;
        run_pairs lows, highs;
        auto decode = [&](int row, run_pairs &pairs) {
            layout::decode(codes.row_in(staged(chunk), STRIDE, row, chunk),
                           scales.row_in(staged(chunk) + SCALES_AT, STRIDE, row, chunk),
                           column % CHUNK, pairs);
        };
        decode(row_in_tile(), lows);
        decode(row_in_tile() + TILE_ROWS / 2, highs);
        uint4 weights[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            weights[i] = {lows[2 * i], highs[2 * i], lows[2 * i + 1], highs[2 * i + 1]};
            pin(weights[i]);
        }
        // This panel has arrived, and nobody still reads the one before, whose slot is next.
        wait_at(PANEL_BARRIER, THREADS);
        uint64_t described =
            describe_swizzled(shared_address(memory.stages.panels[panel % PANEL_SLOTS]));
        if (inputs.units > 3)
            start_panel<4>(sums, weights, described);
        else if (inputs.units == 3)
            start_panel<3>(sums, weights, described);
        else if (inputs.units == 2)
            start_panel<2>(sums, weights, described);
        else
            start_panel<1>(sums, weights, described);
        wait_for_copies<1>();
        publish_shared();
        fetch(panel + AHEAD);
        wait_for_products<0>();
        pin(sums);
#pragma unroll
        for (uint4 &step : weights)
            pin(step);
    }
}

__device__ __forceinline__ void take_party(const work &all, int block_rows, wide_job &own) {
    int index = blockIdx.y - all.dense_parties;
    party rows = all.plan.parties[index];
    if (index >= all.plan.totals->parties)
        rows.count = 0;
#pragma unroll
    for (int i = threadIdx.x; i < WIDE_INPUTS; i += WARP)
        if (i < rows.count)
            own.add_pair(all, i, all.plan.pair_of_slot[rows.first_slot + i], rows.first_slot + i);
    own.take_routed(all, block_rows, rows.expert, rows.count);
}

// A warp an input, a lane four weight rows.
__device__ __forceinline__ void store_sums(const wide_job &own, const block_memory &memory) {
    int within = 4 * (threadIdx.x % WARP), column = own.first_row + within;
    int rows = own.matrices[0].rows;
    tensor output = own.output;
    bool is_aligned = output.width % 4 == 0 && !skew_of(static_cast<uint8_t *>(output.data));
    for (int input = threadIdx.x / WARP; input < own.count; input += WARPS) {
        const float *sums = &memory.sums[input][within];
        if (is_aligned && column + 4 <= rows) {
            store4(output, own.targets[input], column, floats4(sums));
            continue;
        }
        for (int i = 0; i < min(4, rows - column); i++)
            tensor_store(output, own.targets[input], column + i, sums[i]);
    }
}

// They are one panel of `down`. A warp an input, a lane a pair.
__device__ __forceinline__ void store_activations(const wide_job &own, const block_memory &memory,
                                                  float limit) {
    int lane = threadIdx.x % WARP, within = lane % 4 * RUN_COLUMNS + lane / 4 * 2;
    bool is_inside = own.first_row + within < own.matrices[0].rows;
    tensor output = own.output;
    for (int input = threadIdx.x / WARP; input < own.count; input += WARPS) {
        const float *sums = &memory.sums[input][within];
        auto of = [&](int i) { return own.activate(input, sums[i], sums[HALF_ROWS + i], limit); };
        size_t first = (size_t)own.targets[input] * output.width + own.first_row;
        static_cast<uint32_t *>(output.data)[first / 2 + lane] =
            is_inside ? pack_bf16(of(0), of(1)) : 0;
    }
}

__global__ void __launch_bounds__(THREADS, 2)
    wide_kernel(const __grid_constant__ work all, int block_rows) {
    extern __shared__ __align__(1024) uint8_t bytes[];
    __shared__ wide_job own;
    block_memory &memory = *reinterpret_cast<block_memory *>(bytes);
    wait_for_inputs();
    start_next();
    if (threadIdx.x < WARP && (int)blockIdx.y < all.dense_parties)
        own.take_dense(all, block_rows);
    else if (threadIdx.x < WARP)
        take_party(all, block_rows, own);
    __syncthreads();
    if (!uniform(own.count))
        return;

    int warp_row = threadIdx.x / WARP * TILE_ROWS;
    const matrix &weight = own.matrices[all.gated ? warpgroup_index() : 0];
    float factor = factor_of(weight);
    panel_copier inputs(own, memory);
    lane_sums sums = {};
    with_format(
        (matrix_format)uniform(weight.format), [&](auto tag) __attribute__((always_inline)) {
            multiply<decltype(tag)::VALUE>(inputs, weight, own.first_row + warp_row % block_rows,
                                           memory, sums);
        });
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WIDE_INPUTS / 2; i++)
        if (i / 4 * 8 < inputs.units * INPUT_UNIT)
            memory.sums[i / 4 * 8 + 2 * lane_in_row() + i % 2]
                       [warp_row + row_in_tile() + i / 2 % 2 * 8] = factor * sums[i];
    __syncthreads();
    if (all.gated)
        store_activations(own, memory, all.experts.limit);
    else
        store_sums(own, memory);
}

} // namespace

void interleave(device *dev, int count, tensor input, tensor interleaved) {
    launch(dev, interleave_kernel, {dim3(count, CEIL_DIV(interleaved.width, 8 * THREADS)), THREADS},
           input, interleaved);
}

void launch_wide(device *dev, const work &all, work_size size) {
    int block_rows = all.gated ? HALF_ROWS : WIDE_ROWS;
    launch(dev, wide_kernel,
           {grid_of(all, size, block_rows, block_rows), THREADS, sizeof(block_memory)}, all,
           block_rows);
}

} // namespace packed
