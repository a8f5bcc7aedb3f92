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

static __device__ __forceinline__ int lanes_below(unsigned ballot) {
    return __popc(ballot & ((1u << threadIdx.x % WARP) - 1));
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

template <bool Down>
struct experts_work {
    experts_args args;
    expert_buffers buffers;

    __device__ void prefetch() const {
        for (int id = blockIdx.x * WARP + threadIdx.x % WARP;
             !Down && args.pick_count && id < args.expert_count; id += gridDim.x * WARP) {
            prefetch_l2(&args.table[id]);
            prefetch_l2(&args.table[id].down.cols);
        }
    }

    // Gate and up: every block starts on a share of the shared expert, which needs no picks. Down:
    // the picks are older than the last product, and a block with fewer jobs stages fewer inputs.
    __device__ void fetch(fetcher &source) const {
        __shared__ pair_table table;
        const matrix &shared = args.shared.gate;
        int shared_tiles = shared.rows ? tiles_of(shared.rows) : 0,
            shared_chunks = max(row_chunks(shared.format, shared.rows), 1);
        int tiles = tiles_of(args.routed_hidden),
            chunks = max(row_chunks(args.routed_format, args.routed_hidden), 1);
        int shared_cost = shared_tiles * shared_chunks, before = Down ? shared_cost : 0;
        int experts = Down ? table.read(args) : 0, jobs = 0;
        if (threadIdx.x % WARP == 0) {
            int2 share = share_of_tiles(shared_tiles, shared_chunks, 0,
                                        shared_cost + experts * tiles * chunks);
            fill(source.job_at(0), args.shared, share, buffers.shared_hidden,
                 buffers.shared_output);
            use_every_row(source.job_at(0), args.count);
        }
        source.fetch(jobs++);
        if (!Down) {
            source.await_inputs();
            experts = table.read(args);
        }

        int total = before + experts * tiles * chunks;
        for (int base = 0; base < experts; base += WARP) {
            int own = base + threadIdx.x % WARP;
            int2 share = share_of_tiles(own < experts ? tiles : 0, chunks,
                                        before + own * tiles * chunks, total);
            unsigned taken = __ballot_sync(ALL_LANES, share.x < share.y);
            if (share.x < share.y)
                fill_routed(source.job_at(jobs + lanes_below(taken)), table, table.leaders[own],
                            share);
            for (int end = jobs + __popc(taken); jobs < end; jobs++)
                source.fetch(jobs);
        }
    }

    __device__ int tiles_of(int hidden) const {
        return Down ? CEIL_DIV(args.input.width, TILE_ROWS) : hidden / HALF_ROWS;
    }

    __device__ int row_chunks(matrix_format format, int hidden) const {
        return chunks_of(format, Down ? hidden : args.input.width);
    }

    __device__ __forceinline__ void fill(job &target, const expert &weights, int2 tiles,
                                         tensor hidden, tensor output) const {
        describe(target, Down ? weights.down : weights.gate, Down ? weights.down : weights.up,
                 !Down, args.quantise);
        target.first_tile = tiles.x;
        target.end_tile = tiles.y;
        tensor input = Down ? hidden : args.input;
        target.input = static_cast<const uint16_t *>(input.data);
        target.input_width = input.width;
        target.output = Down ? output : hidden;
    }

    __device__ void fill_routed(job &target, const pair_table &table, int leader,
                                int2 tiles) const {
        int key = table.keys[leader];
        fill(target, args.table[key % MAX_EXPERTS], tiles, buffers.routed_hidden,
             buffers.routed_output);
        use_every_row(target, 0);
        target.input_by_slot = Down;
        for (int row = leader / args.pick_count; row < args.count; row++)
#pragma unroll 4
            for (int pair = row * args.pick_count; pair < (row + 1) * args.pick_count; pair++)
                if (table.keys[pair] == key) {
                    target.slots[row] = pair;
                    target.weights[row] = table.weights[pair];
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

bool narrow_takes(const experts_args &args) {
    return args.count <= NARROW_ROWS &&
           shared_bytes(args.count, MAX(args.input.width, widest_hidden(args))) <= MAX_SHARED_BYTES;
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

    // A block's run of tiles touches at most two experts more than its even share.
    unsigned blocks = MAX(multiprocessors(dev), CEIL_DIV(MAX_PAIRS, MAX_JOBS - 4));
    settings common = {args.count, nullptr, 0, args.limit};
    launch(dev, kernel<experts_work<false>>,
           {blocks, BLOCK_THREADS, shared_bytes(args.count, width)}, {args, buffers}, common,
           narrow_knob);
    launch(dev, kernel<experts_work<true>>,
           {blocks, BLOCK_THREADS, shared_bytes(args.count, widest_hidden(args))}, {args, buffers},
           common, narrow_knob);
    if (!dense)
        launch(dev, sum_picks_kernel,
               {dim3(args.count, CEIL_DIV(width, 4 * SUM_THREADS)), SUM_THREADS}, args, buffers);
}
