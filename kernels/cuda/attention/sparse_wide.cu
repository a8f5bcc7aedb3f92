// Sparse attention for many rows, built for throughput. A block stays on its SM and takes
// WIDE_HEADS heads of one row after another, in tiles of 64 entries. A tile passes through one of
// two buffers, from warpgroup to warpgroup:
//   the loader gathers and unpacks the entries;
//   the scorer holds the queries, and makes logits and probabilities;
//   two adders each sum half of the output's elements.
// If there are SMs to spare, the blocks along z take turns at one row's tiles.
#include "sparse_wide_loader.cuh"
#include "sparse_wide_scorer.cuh"

using namespace sparse_wide;

namespace {

using half_sums = float[2][64];

// The output leaves through the panels that the adder has just read, as stores to global memory
// would hold up every warp's use of shared memory.
template <bool Split>
__device__ void write_output(const wide_job &job, int row_index, int half, half_sums &sums,
                             float4 factors, const float2 *turns, panel *panels) {
    int lane = threadIdx.x % WARP, warp = __shfl_sync(ALL_LANES, own_warp(), 0);
    if (half)
#pragma unroll
        for (int i = 32; i < 64; i += 2) {
            float2 pair =
                rotate_back({sums[1][i], sums[1][i + 1]}, turns[(i - 32) / 4 * 4 + lane % 4]);
            sums[1][i] = pair.x;
            sums[1][i + 1] = pair.y;
        }
    wait_at(ADDED + half, WARPGROUP);
#pragma unroll
    for (int i = 0; i < HALF; i++) {
#pragma unroll
        for (int step = 0; step < 4; step++) {
            auto pair = [&](int j) {
                const float *two = &sums[i / 2][i % 2 * 32 + 8 * step + 2 * j];
                float scale = j % 2 ? factors.w : factors.z;
                return (Split ? pack_f16 : pack_bf16)(scale * two[0], scale * two[1]);
            };
            store_fragments(shared_address(&panels[i].chunk(warp * WARP_LINES + lane % 16,
                                                            2 * step + lane / 16)),
                            {pair(0), pair(1), pair(2), pair(3)});
        }
        publish_shared();
        __syncwarp();
        if (has_heads(job, warp) && is_elected())
            store_box(box_of(job.outputs, job.output, row_index, warp,
                             blockIdx.z * PANELS + half * HALF + i),
                      panels[i].chunks[warp * WARP_LINES]);
    }
    finish_storing();
    __syncwarp();
}

template <bool Split>
__device__ void run_adder(const wide_job &job, workspace &space, int half) {
    int thread = threadIdx.x % WARPGROUP, buffer = 0;
    for (int row_index = blockIdx.x, done = 0; row_index < job.args.batch.count;
         row_index += gridDim.x, done++) {
        half_sums sums = {};
        for (bool last = false; !last; buffer ^= 1) {
            panel *values = space.entries[buffer] + half * HALF;
            wait_at(WEIGHED + buffer, 3 * WARPGROUP);
            last = __any_sync(ALL_LANES, space.last[buffer]);
            float4 factors = space.factors[buffer][thread];
            if (__any_sync(ALL_LANES, factors.x != 1 || factors.y != 1))
#pragma unroll
                for (int i = 0; i < 32 * HALF; i++)
                    sums[i / 64][i % 64] *= i / 2 % 2 ? factors.y : factors.x;
                    // There are registers for half of the probabilities; the other adder fills the
                    // pause.
#pragma unroll
            for (int step = 0; step < STEPS; step += 2) {
                uint4 probabilities[] = {space.probabilities[buffer][step][thread],
                                         space.probabilities[buffer][step + 1][thread]};
                pin(probabilities[0]), pin(probabilities[1]), pin(sums[0]), pin(sums[1]);
                begin_multiplying();
#pragma unroll
                for (int i = 0; i < 4; i++)
                    multiply_two_panels(sums[i % 2], probabilities[i / 2],
                                        values[i % 2 * 2].rows(step + i / 2));
                finish_multiplying();
                pin(sums[0]), pin(sums[1]);
            }
            if (last)
                write_output<Split>(job, row_index, half, sums, space.factors[buffer][thread],
                                    space.turns[done % TURNED_ROWS][own_warp()], values);
            arrive_at(EMPTIED + 2 * half + buffer, 2 * WARPGROUP);
        }
    }
}

template <bool Split>
__global__ void __launch_bounds__(THREADS, 1)
    attend_sparse_wide(const __grid_constant__ wide_job job) {
    extern __shared__ workspace spaces[];
    start_next();
    if (Split && blockIdx.z && own_tiles(entry_list(job.args, blockIdx.x)) == 0)
        return;
    if (threadIdx.x == 0) {
        for (auto &of_warp : spaces[0].queries_copied)
            for (mbarrier &copied : of_warp)
                copied.init(1);
        publish_barriers();
    }
    __syncthreads();
    wait_for_inputs();
    // The four share the 4 * 128 registers a thread that the block starts with.
    int warpgroup = warpgroup_index();
    if (warpgroup < 2) {
        raise_registers<168>();
        run_adder<Split>(job, spaces[0], warpgroup);
    } else if (warpgroup == 2) {
        lower_registers<72>();
        run_scorer<Split>(job, spaces[0]);
    } else {
        lower_registers<104>();
        run_loader(job.args, spaces[0]);
    }
}

} // namespace

void wide_sparse_attention(device *dev, const sparse_attention_args &args) {
    int heads = args.queries.width / ENTRY_DIM, groups = CEIL_DIV(heads, WIDE_HEADS);
    split_results results;
    if (!plan_sparse_splits(dev, args, TILE, multiprocessors(dev) * WIDE_HEADS, results))
        return;
    int most = MAX(multiprocessors(dev) / groups, 1), blocks = MIN(args.batch.count, most);
    if (int tiles = results.tiles_at(args.batch.max_length); args.picks && tiles > 4)
        results.splits = CEIL_DIV(tiles, CEIL_DIV(tiles, most / blocks));
    bool split = results.splits > 1;
    size_t head_bytes = ENTRY_DIM * sizeof(uint16_t);
    wide_job job = {map_of_shape(dev, heads, head_bytes, WARP_LINES),
                    map_of_shape(dev, heads, results.splits * head_bytes, WARP_LINES),
                    split
                        ? tensor{results.outputs, ELEMENT_BF16, results.splits * args.output.width}
                        : args.output,
                    results.weights, args};
    launch(dev, split ? attend_sparse_wide<true> : attend_sparse_wide<false>,
           {dim3(blocks, groups, results.splits), THREADS, sizeof(workspace)}, job);
    merge_splits(dev, args.batch, results, args.output);
}
