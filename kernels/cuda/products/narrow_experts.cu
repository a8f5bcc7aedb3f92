// experts for a few rows: gate and up, then down, then a sum over each row's picks.
//
// A pair is a row's pick: row * pick_count + k. Pairs that name the same expert share a job, so its
// weights are read once. Every block works the jobs out for itself, from the picks.
#include "cuda/products/narrow.cuh"

using namespace narrow;

constexpr int MAX_PAIRS = NARROW_ROWS * MAX_PICKS;

struct expert_buffers {
    tensor routed_hidden, shared_hidden; // BF16, by pair and by row
    tensor routed_output, shared_output; // F32, likewise
};

// The expert of a pair, if it is on this rank.
static __device__ __forceinline__ const expert *expert_of(const experts_args &args, int id) {
    return id >= 0 && id < args.expert_count && args.table[id].gate.data ? args.table + id
                                                                         : nullptr;
}

// Pairs with equal keys share a job. A key is the expert's id, raised by MAX_EXPERTS for each time
// that the row has already named it.
struct pair_table {
    int keys[MAX_PAIRS];
    float weights[MAX_PAIRS];
    int leaders[MAX_PAIRS]; // the first pair of each key whose expert is on this rank

    // One warp. Gives the number of leaders.
    __device__ int read(const experts_args &args) {
        int lane = threadIdx.x % WARP, picks = max(args.pick_count, 1),
            pairs = args.count * args.pick_count, found = 0;
        int pass = WARP / picks * picks; // whole rows
        for (int base = 0; base < pairs; base += pass) {
            int pair = base + lane;
            bool present = lane < pass && pair < pairs;
            int id = present ? __ldcg(args.picks + pair) : -1;
            float weight = present ? __ldcg(args.weights + pair) : 0;
            bool leads = expert_of(args, id);
            int key = id + MAX_EXPERTS * lanes_below(__match_any_sync(
                                             ALL_LANES, id + lane / picks * 2 * MAX_EXPERTS));
            key = id < 0 ? -1 : key;
            if (present) {
                keys[pair] = key;
                weights[pair] = weight;
            }
            leads &= !lanes_below(__match_any_sync(ALL_LANES, key));
#pragma unroll 4
            for (int earlier = 0; earlier < base; earlier++)
                leads &= keys[earlier] != key;
            unsigned leading = __ballot_sync(ALL_LANES, leads);
            if (leads)
                leaders[found + lanes_below(leading)] = pair;
            found += __popc(leading);
            __syncwarp();
        }
        return found;
    }
};

// Gate and up if the settings are gated, or else down.
struct experts_work {
    static constexpr bool MAY_GATE = true, MAY_NORM = false;
    tiling shared, routed;
    int shared_chunks;                                   // what one of its tiles counts as
    float per_block, per_shared_chunk, per_routed_chunk; // reciprocals
    tensor shared_input, shared_output, routed_input, routed_output;
    experts_args args;

    __device__ void prefetch(const settings &common) const {
        for (int id = blockIdx.x * THREADS + threadIdx.x;
             common.gated && args.pick_count && id < args.expert_count; id += gridDim.x * THREADS) {
            prefetch_l2(&args.table[id]);
            prefetch_l2(&args.table[id].down.cols);
        }
    }

    // Gate and up: every block starts on a share of the shared expert, which needs no picks. Down:
    // the picks are older than the last product, and a block with fewer jobs stages fewer inputs.
    __device__ span plan(planner &jobs, const settings &common) const {
        __shared__ pair_table table;
        int lane = threadIdx.x % WARP, experts = 0;
        int shared_cost = shared.tiles * shared_chunks, cost = routed.tiles * routed.chunks;
        int before = common.gated ? 0 : shared_cost;
#pragma unroll 1
        for (int step = 0; step < 2; step++) {
            if (step == common.gated) {
                if (common.gated)
                    jobs.await_inputs();
                experts = table.read(args);
                continue;
            }
            int2 share = placing::of(shared.tiles, per_shared_chunk, 0,
                                     (shared_cost + experts * cost) * per_block)
                             .share();
            jobs.add(lane == 0 && share.x < share.y, [&](job &target) {
                fill(target, common, args.shared, shared, share, shared_input, shared_output);
            });
        }
#pragma unroll 1
        for (int own = lane; own - lane < experts; own += WARP) {
            int2 share = placing::of(routed.tiles, per_routed_chunk, before + own * cost,
                                     (before + experts * cost) * per_block)
                             .share();
            jobs.add(own < experts && share.x < share.y, [&](job &target) {
                fill_routed(target, common, table, table.leaders[own], share);
            });
        }
        // The shared expert's down counts as two, being FP8 beside MXFP4.
        int sharers = experts + (shared.tiles ? 2 : 0);
        if (!common.gated || !sharers)
            return {};
        int own = blockIdx.x % sharers, part = blockIdx.x / sharers,
            parts = CEIL_DIV(gridDim.x, sharers);
        return own < experts
                   ? part_of(args.table[table.keys[table.leaders[own]] % MAX_EXPERTS].down, part,
                             parts)
                   : part_of(args.shared.down, 2 * part + own - experts, 2 * parts);
    }

    __device__ __forceinline__ static void fill(job &target, const settings &common,
                                                const expert &weights, const tiling &shape,
                                                int2 tiles, tensor input, tensor output) {
        describe(target, common.gated ? weights.gate : weights.down,
                 common.gated ? weights.up : weights.down, shape, tiles, input, output,
                 common.count);
    }

    __device__ void fill_routed(job &target, const settings &common, const pair_table &table,
                                int leader, int2 tiles) const {
        int key = table.keys[leader];
        fill(target, common, args.table[key % MAX_EXPERTS], routed, tiles, routed_input,
             routed_output);
        target.input_by_slot = !common.gated;
#pragma unroll 1
        for (int row = 0; row < args.count; row++) {
            int found = args.count == 1 ? leader : -1;
#pragma unroll 2
            for (int k = 0; args.count > 1 && k < args.pick_count; k++)
                if (table.keys[row * args.pick_count + k] == key)
                    found = row * args.pick_count + k;
            target.slots[row] = found;
            target.weights[row] = table.weights[max(found, 0)];
        }
    }
};

constexpr int SUM_THREADS = 128;

// Grid: rows, then runs of 4 * SUM_THREADS columns.
static __global__ void __launch_bounds__(SUM_THREADS)
    sum_picks_kernel(experts_args args, expert_buffers buffers) {
    start_next();
    int row = blockIdx.x, column = 4 * (blockIdx.y * SUM_THREADS + threadIdx.x);
    int lane = threadIdx.x % WARP, first = row * args.pick_count;
    unsigned present = __ballot_sync(
        ALL_LANES, lane < args.pick_count && expert_of(args, __ldcg(args.picks + first + lane)));
    wait_for_inputs();
    if (column >= args.output.width)
        return;
    auto term = [&](bool wanted, tensor source, int index) {
        return wanted
                   ? static_cast<const float4 *>(source.data)[(index * source.width + column) / 4]
                   : float4{};
    };
    float4 sum = term(args.shared.gate.rows, buffers.shared_output, row);
    for (int base = 0; base < args.pick_count; base += 8) {
        float4 terms[8];
#pragma unroll
        for (int k = 0; k < 8; k++)
            terms[k] = term(present >> (base + k) & 1, buffers.routed_output, first + base + k);
#pragma unroll
        for (float4 value : terms)
            sum = sum + value;
    }
    store4(args.output, row, column, sum);
}

static int widest_hidden(const experts_args &args) {
    return MAX(args.pick_count ? args.routed_hidden : 0, args.shared.gate.rows);
}

// A block's run of tiles touches at most two experts more than its even share.
bool narrow_takes(const device *dev, const experts_args &args) {
    int routed_jobs = CEIL_DIV(args.count * args.pick_count, multiprocessors(dev)) + 2;
    return routed_jobs + 2 <= MAX_JOBS &&
           input_fits(args.count, MAX(args.input.width, widest_hidden(args)));
}

static void launch_half(device *dev, const experts_args &args, const expert_buffers &buffers,
                        bool gated) {
    int width = args.input.width;
    auto shape = [&](matrix_format format, int hidden) {
        return gated ? tiling_of(format, hidden, width, true)
                     : tiling_of(format, hidden ? width : 0, hidden, false);
    };
    tiling shared = shape(args.shared.gate.format, args.shared.gate.rows),
           routed = shape(args.routed_format, args.routed_hidden);
    settings common = plan_memory(args.count, gated ? width : widest_hidden(args));
    common.gated = gated;
    common.quantise = args.quantise;
    common.limit = args.limit;
    // A block of routed experts has more to do for its bytes: they are slower to widen, and it may
    // stage two inputs.
    int shared_chunks = gated ? shared.chunks : CEIL_DIV(3 * shared.chunks, 4);
    launch_work(dev, common,
                experts_work{shared, routed, shared_chunks, 1.0f / multiprocessors(dev),
                             1.0f / MAX(shared_chunks, 1), 1.0f / MAX(routed.chunks, 1),
                             gated ? args.input : buffers.shared_hidden,
                             gated ? buffers.shared_hidden : buffers.shared_output,
                             gated ? args.input : buffers.routed_hidden,
                             gated ? buffers.routed_hidden : buffers.routed_output, args});
}

void narrow_experts(device *dev, const experts_args &args) {
    int width = args.input.width, pairs = args.count * args.pick_count;
    expert_buffers buffers = {
        {nullptr, ELEMENT_BF16, args.routed_hidden},
        {nullptr, ELEMENT_BF16, args.shared.gate.rows},
        {nullptr, ELEMENT_F32, width},
        {nullptr, ELEMENT_F32, width},
    };
    if (!SCRATCH(
            dev, {&buffers.routed_hidden.data, sizeof(uint16_t) * pairs * args.routed_hidden},
            {&buffers.shared_hidden.data, sizeof(uint16_t) * args.count * args.shared.gate.rows},
            {&buffers.routed_output.data, sizeof(float) * pairs * width},
            {&buffers.shared_output.data, sizeof(float) * args.count * width}) ||
        !args.count)
        return;
    bool dense = !pairs && args.shared.gate.rows;
    if (dense)
        buffers.shared_output = args.output;

    launch_half(dev, args, buffers, true);
    launch_half(dev, args, buffers, false);
    if (!dense)
        launch(dev, sum_picks_kernel,
               {dim3(args.count, CEIL_DIV(width, 4 * SUM_THREADS)), SUM_THREADS}, args, buffers);
}
