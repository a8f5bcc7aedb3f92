// experts for a few rows: gate and up, then down, then a sum over each row's picks.
//
// A pair is a row's pick: row * pick_count + k. Pairs that name the same expert share a job, so its
// weights are read once. Every block works the jobs out for itself, a lane for each pair; more
// pairs than lanes are taken as two sets of whole rows.
#include "cuda/products/narrow.cuh"
#include "cuda/products/terms.cuh"

using namespace narrow;

struct expert_buffers {
    tensor routed_hidden, shared_hidden; // BF16, by pair and by row
    tensor routed_output, shared_output; // F32, likewise, and mailed to the sum
};

static __device__ __forceinline__ matrix placed(const matrix &entry, matrix_format format,
                                                int cols) {
    return {address_in(entry.data), address_in(entry.scales), format, 0, cols};
}

// The pairs of a set.
static int pairs_in_set(const experts_args &args) {
    return WARP / args.pick_count * args.pick_count;
}

// Gate and up, or down twice.
struct expert_matrices {
    matrix low, high;
};

static __device__ __forceinline__ expert_matrices matrices_of(const experts_args &args, int id,
                                                              bool gated) {
    const expert &weights = args.table[id];
    int cols = gated ? args.input.width : args.routed_hidden;
    return {placed(gated ? weights.gate : weights.down, args.routed_format, cols),
            placed(gated ? weights.up : weights.down, args.routed_format, cols)};
}

// A lane's pair in one set. Memory stands idle until the routed jobs are known, so this makes only
// two trips to L2 for one row: for the picks, and for their experts.
struct own_pair {
    expert_matrices used = {};
    const void *down = nullptr; // null if the expert is elsewhere
    int id = -1, repeats = 0;   // earlier picks of it by the same row, which need jobs of their own
    uint64_t sharers;           // the pairs that share its job: at most one for each row
    unsigned leaders; // of the warp: the first lane of each job whose expert is on this rank

    __device__ __forceinline__ void load(const experts_args &args, int first, int end,
                                         float *weights) {
        if (int pair = first + threadIdx.x % WARP; pair < end) {
            id = __ldcg(args.picks + pair);
            weights[pair] = __ldcg(args.weights + pair);
        }
    }

    __device__ __forceinline__ void look_up(const experts_args &args, bool gated, bool whole) {
        if (is_valid(args, id)) {
            const expert &weights = args.table[id];
            if (whole)
                used = matrices_of(args, id, gated);
            const void *data = address_in(weights.down.data);
            down = address_in(weights.gate.data) ? data : nullptr;
        }
    }

    __device__ __forceinline__ void match(const experts_args &args, bool has_others, int first,
                                          float per_pick) {
        int lane = threadIdx.x % WARP;
        unsigned lanes = 1u << lane;
        if (has_others) {
            int row = (int)((lane + 0.5f) * per_pick);
            unsigned same = __match_any_sync(ALL_LANES, id);
            repeats = lanes_below(
                same & __funnelshift_lc(0, (1u << args.pick_count) - 1, row * args.pick_count));
            lanes = same & __match_any_sync(ALL_LANES, repeats);
        }
        sharers = (uint64_t)lanes << first;
        leaders = __ballot_sync(ALL_LANES, down && !lanes_below(lanes));
    }

    // The jobs of this set take in the second set's pairs, from `first` to `end`, that can share
    // them.
    __device__ __forceinline__ void absorb(own_pair &second, int first, int end) {
        int own = id * MAX_PICKS + repeats, theirs = second.id * MAX_PICKS + second.repeats;
#pragma unroll 2
        for (int lane = 0; lane < end - first; lane++) {
            bool same = __shfl_sync(ALL_LANES, theirs, lane) == own;
            sharers |= (uint64_t)same << (first + lane);
            second.leaders &= ~((unsigned)__any_sync(ALL_LANES, same) << lane);
        }
    }
};

// Gate and up if the settings are gated, or else down.
template <bool Several>
struct experts_work {
    static constexpr int SETS = Several ? 2 : 1, LEAST_WHOLE_BLOCKS = 8;
    static constexpr bool MAY_GATE = true, MAY_NORM = false, SEVERAL = Several;
    tiling shared, routed;
    float per_block, per_shared_chunk, per_routed_chunk, per_pick; // reciprocals
    int first_set;                                                 // its pairs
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
    // The shared expert, the quickest to multiply, then goes to the blocks that start last.
    __device__ span plan(planner &jobs, const settings &common) const {
        int shared_cost = shared.tiles * shared.chunks, cost = routed.tiles * routed.chunks;
        own_pair pairs[SETS];
        // A block's run of the shared expert, and the runs before its start, in chunks.
        float shared_run = shared_cost * per_block, before_shared = 0;
#pragma unroll 1
        for (int step = 0; step < 2; step++) {
            if (step != common.gated) {
                add_shared(jobs, common,
                           placing::of(shared.tiles, per_shared_chunk, before_shared, shared_run));
                continue;
            }
            if (common.gated)
                jobs.await_inputs();
            read(pairs, jobs, common.gated);
            int experts = expert_count(pairs), before = 0;
            float run = (experts * cost + (common.gated ? 0 : shared_cost)) * per_block;
            shared_run = run;
            before_shared = experts * cost;
            // A block that goes on to another expert's `down` waits microseconds for its input. So
            // each expert has whole blocks if that costs little, and the shared one has the rest.
            float blocks = floorf(__fdividef(cost, run) + 0.01f);
            if (!common.gated && experts && blocks >= LEAST_WHOLE_BLOCKS) {
                run = __fdividef(cost, blocks);
                shared_run = __fdividef(shared_cost, fmaxf(gridDim.x - experts * blocks, 1));
                before_shared = experts * blocks * shared_run;
            }
#pragma unroll
            for (const own_pair &pair : pairs) {
                add_routed(jobs, common, pair,
                           placing::of(routed.tiles, per_routed_chunk,
                                       (before + lanes_below(pair.leaders)) * cost, run));
                before += __popc(pair.leaders);
            }
        }
        return common.gated ? part_of_down(pairs) : part_of(args.upcoming, blockIdx.x, gridDim.x);
    }

    __device__ __forceinline__ void read(own_pair (&pairs)[SETS], planner &jobs, bool gated) const {
        int end = args.count * args.pick_count;
#pragma unroll
        for (int set = 0; set < SETS; set++)
            pairs[set].load(args, set * first_set, set + 1 < SETS ? first_set : end,
                            jobs.weights());
#pragma unroll
        for (own_pair &pair : pairs)
            pair.look_up(args, gated, !Several);
#pragma unroll
        for (int set = 0; set < SETS; set++)
            pairs[set].match(args, Several, set * first_set, per_pick);
        if constexpr (Several)
            pairs[0].absorb(pairs[1], first_set, end);
    }

    __device__ __forceinline__ static int expert_count(const own_pair (&pairs)[SETS]) {
        return __popc(pairs[0].leaders) + (Several ? __popc(pairs[SETS - 1].leaders) : 0);
    }

    __device__ __forceinline__ void add_shared(planner &jobs, const settings &common,
                                               placing place) const {
        const expert &weights = args.shared;
        int2 share = place.share();
        jobs.add(threadIdx.x % WARP == 0 && share.x < share.y, [&](job &target) {
            describe(target, common.gated ? weights.gate : weights.down,
                     common.gated ? weights.up : weights.down, shared, share, shared_input,
                     shared_output, Several ? common.count : 1);
        });
    }

    __device__ __forceinline__ void add_routed(planner &jobs, const settings &common,
                                               const own_pair &pair, placing place) const {
        int2 share = place.share();
        bool have = pair.leaders >> threadIdx.x % WARP & 1 && share.x < share.y;
        // Two sets have no registers for every lane's matrices.
        expert_matrices used =
            Several && have ? matrices_of(args, pair.id, common.gated) : pair.used;
        // The fetchers will need another half microsecond to begin.
        if (have && common.gated) {
            int bytes = min(HALF_ROWS * routed.chunks * CHUNK_BYTES, STAGE_BYTES / 2 & -128);
            size_t start = (size_t)share.x * HALF_ROWS * routed.chunks * CHUNK_BYTES;
            prefetch_bulk(static_cast<const uint8_t *>(used.low.data) + start, bytes);
            prefetch_bulk(static_cast<const uint8_t *>(used.high.data) + start, bytes);
        }
        jobs.add(have, [&](job &target) {
            int count = Several ? __popcll(pair.sharers) : 1;
            describe(target, used.low, used.high, routed, share, routed_input, routed_output,
                     count);
            target.weighted = true;
            target.input_by_slot = !common.gated;
            if (!Several) {
                target.slots[0] = threadIdx.x % WARP;
                return;
            }
            unsigned rows = 0;
            uint64_t left = pair.sharers;
#pragma unroll 1
            for (int n = 0; n < count; n++, left &= left - 1) {
                int slot = target.slots[n] = __ffsll(left) - 1;
                rows |= 1u << (int)((slot + 0.5f) * per_pick);
            }
            if (common.gated)
                target.columns = rows;
        });
    }

    // The shared expert counts as two, being FP8 beside MXFP4.
    __device__ __forceinline__ span part_of_down(const own_pair (&pairs)[SETS]) const {
        int experts = expert_count(pairs), sharers = max(experts + (shared.tiles ? 2 : 0), 1);
        int own = blockIdx.x % sharers, part = blockIdx.x / sharers,
            parts = CEIL_DIV(gridDim.x, sharers);
        int skipped = Several && own >= __popc(pairs[0].leaders) ? __popc(pairs[0].leaders) : -1;
        unsigned leaders = skipped < 0 ? pairs[0].leaders : pairs[SETS - 1].leaders;
        const void *data = skipped < 0 ? pairs[0].down : pairs[SETS - 1].down;
        unsigned leader =
            __ballot_sync(ALL_LANES, max(skipped, 0) + lanes_below(leaders) == own) & leaders;
        matrix down = {reinterpret_cast<void *>(__shfl_sync(
                           ALL_LANES, reinterpret_cast<uintptr_t>(data), __ffs(leader) - 1)),
                       nullptr, args.routed_format, args.input.width, args.routed_hidden};
        return leader ? part_of(down, part, parts)
                      : part_of(args.shared.down, 2 * part + own - experts, 2 * parts);
    }
};

// Grid: runs of columns, then rows.
static __global__ void __launch_bounds__(WARP) sum_picks_kernel(experts_args args, float *letters) {
    start_next();
    // Before the wait: the product passed its own before this kernel began, and leaves the output
    // be.
    add_terms(args, letters, blockIdx.y, blockIdx.x);
    wait_for_inputs();
}

static int widest_hidden(const experts_args &args) {
    return MAX(args.pick_count ? args.routed_hidden : 0, args.shared.gate.rows);
}

// A block's run of tiles touches at most two experts more than its even share.
bool narrow_takes(const device *dev, const experts_args &args) {
    int routed_jobs = CEIL_DIV(args.count * args.pick_count, multiprocessors(dev)) + 2;
    return terms_fit(args) &&
           (!args.pick_count || args.count * args.pick_count <= 2 * pairs_in_set(args)) &&
           routed_jobs + 2 <= MAX_JOBS &&
           input_fits(args.count, MAX(args.input.width, widest_hidden(args)));
}

template <bool Several>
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
    launch_work(dev, common,
                experts_work<Several>{
                    shared, routed, 1.0f / multiprocessors(dev), 1.0f / MAX(shared.chunks, 1),
                    1.0f / MAX(routed.chunks, 1), 1.0f / MAX(args.pick_count, 1),
                    args.pick_count ? MIN(pairs_in_set(args), args.count * args.pick_count) : 0,
                    gated ? args.input : buffers.shared_hidden,
                    gated ? buffers.shared_hidden : buffers.shared_output,
                    gated ? args.input : buffers.routed_hidden,
                    gated ? buffers.routed_hidden : buffers.routed_output, args});
}

void narrow_experts(device *dev, const experts_args &args) {
    int pairs = args.count * args.pick_count;
    expert_buffers buffers = {
        {nullptr, ELEMENT_BF16, args.routed_hidden},
        {nullptr, ELEMENT_BF16, args.shared.gate.rows},
        routed_terms(args, letterbox(dev)),
        has_terms(args) ? shared_terms(args, letterbox(dev)) : args.output,
    };
    if (!SCRATCH(
            dev, {&buffers.routed_hidden.data, sizeof(uint16_t) * pairs * args.routed_hidden},
            {&buffers.shared_hidden.data, sizeof(uint16_t) * args.count * args.shared.gate.rows}) ||
        !args.count)
        return;
    for (bool gated : {true, false})
        (args.count > 1 ? launch_half<true> : launch_half<false>)(dev, args, buffers, gated);
    if (has_terms(args))
        launch(dev, sum_picks_kernel, {dim3(term_runs(args), args.count), WARP}, args,
               letterbox(dev));
}
