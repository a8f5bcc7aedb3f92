// pack_rows, unpack_rows and combine_rows. A thread has four columns, and so a warp has one group
// of the quantiser. Grids are rows (or runs of rows), then runs of BLOCK_COLUMNS.
#include "cuda/primitives.cuh"

constexpr int THREADS = 256, BLOCK_COLUMNS = 4 * THREADS;
// Every block counts the records before its own, so more runs than this would cost more than the
// copying does.
constexpr int MOST_RUNS = 128;

static_assert(4 * WARP == A8_GROUP && MAX_PARTIES == 2 * WARP && MAX_PICKS <= WARP);

// The bit of the team to which this pick sends its row, or none.
static __device__ __forceinline__ uint64_t team_bit(const pack_rows_args &args, int id) {
    int holder = rank_of_expert(id, args.teams * args.team_ranks, args.expert_count);
    bool sent = id >= 0 && holder % args.team_ranks == args.member;
    return sent ? 1ull << holder / args.team_ranks : 0;
}

// Adds to `records`, for each team, the rows before `end` that go to it.
static __device__ void count_records(const pack_rows_args &args, int end, int *records) {
    int lane = threadIdx.x % WARP;
    for (int base = threadIdx.x - lane; base < end; base += THREADS) {
        int row = base + lane, picks = row < end ? args.format.pick_count : 0;
        uint64_t teams = 0;
#pragma unroll 8
        for (int k = 0; k < picks; k++)
            teams |= team_bit(args, args.picks[row * picks + k]);
        for (int team = 0; team < args.teams; team++) {
            int count = __popc(__ballot_sync(ALL_LANES, teams >> team & 1));
            if (lane == 0)
                atomicAdd(&records[team], count);
        }
    }
}

// One thread's part of a record.
struct record_piece {
    float4 values;
    uint32_t codes;
    uint8_t scale_code;
    int id; // lane k has pick k
    float weight;

    __device__ void read(const pack_rows_args &args, int row, int column) {
        const record_format &format = args.format;
        int lane = threadIdx.x % WARP, pair = row * format.pick_count + lane;
        tensor input = {const_cast<void *>(args.input), format.type, format.width};
        values = column < format.width ? load4(input, row, column) : float4{};
        id = lane < format.pick_count ? args.picks[pair] : -1;
        weight = lane < format.pick_count ? args.weights[pair] : 0;
    }

    __device__ void quantise() {
        float peak =
            fmaxf(fmaxf(fabsf(values.x), fabsf(values.y)), fmaxf(fabsf(values.z), fabsf(values.w)));
        float scale = e4m3_group_scale(warp_max(peak));
        float4 scaled = (1.0f / scale) * values;
        codes = pack_e4m3(scaled.x, scaled.y) | uint32_t{pack_e4m3(scaled.z, scaled.w)} << 16;
        scale_code = e8m0_encode(scale);
    }

    __device__ void write(const record_format &format, char *record, int column) const {
        if (column < 4 * format.pick_count) {
            auto *picks = reinterpret_cast<int32_t *>(record + record_picks_offset(format));
            picks[column / 4] = id;
            picks[format.pick_count + column / 4] = __float_as_int(weight);
        }
        if (column >= format.width)
            return;
        if (!format.quantised) {
            store4({record, format.type, format.width}, 0, column, values);
            return;
        }
        *reinterpret_cast<uint32_t *>(record + column) = codes;
        if (column % A8_GROUP == 0)
            record[format.width + column / A8_GROUP] = scale_code;
    }
};

static __global__ void __launch_bounds__(THREADS) pack_kernel(pack_rows_args args, int run_rows) {
    __shared__ int before[MAX_PARTIES];
    start_next();
    int first = blockIdx.x * run_rows, end = min(first + run_rows, args.count);
    int lane = threadIdx.x % WARP, column = blockIdx.y * BLOCK_COLUMNS + 4 * threadIdx.x;
    if (threadIdx.x < MAX_PARTIES)
        before[threadIdx.x] = 0;
    __syncthreads();
    wait_for_inputs();
    record_piece next;
    if (first < end)
        next.read(args, first, column);
    count_records(args, first, before);
    __syncthreads();

    // Lane l counts for teams l and l + WARP.
    int records[2] = {before[lane], before[lane + WARP]};
    bool keeps_accounts = blockIdx.y == 0 && threadIdx.x < WARP;
    for (int row = first; row < end; row++) {
        record_piece piece = next;
        if (row + 1 < end)
            next.read(args, row + 1, column);
        if (args.format.quantised)
            piece.quantise();
        uint64_t bit = team_bit(args, piece.id);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            unsigned teams = __reduce_or_sync(ALL_LANES, static_cast<unsigned>(bit >> half * WARP));
            for (unsigned left = teams; left; left &= left - 1) {
                int team = __ffs(left) - 1, place = __shfl_sync(ALL_LANES, records[half], team);
                char *message = args.messages + (half * WARP + team) * args.message_stride;
                piece.write(args.format, message + message_bytes(args.format, place), column);
            }
            bool sent = teams >> lane & 1;
            if (int team = half * WARP + lane; keeps_accounts && team < args.teams)
                args.places[row * args.teams + team] = sent ? records[half] : -1;
            records[half] += sent;
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++)
        if (int team = half * WARP + lane; keeps_accounts && end == args.count && team < args.teams)
            *reinterpret_cast<int32_t *>(args.messages + team * args.message_stride) =
                args.counts[team] = records[half];
}

void cuda_pack_rows(device *dev, const pack_rows_args *args) {
    int run_rows = MAX(CEIL_DIV(args->count, MOST_RUNS), 1);
    dim3 grid(MAX(CEIL_DIV(args->count, run_rows), 1), CEIL_DIV(args->format.width, BLOCK_COLUMNS));
    launch(dev, pack_kernel, {grid, THREADS}, *args, run_rows);
}

// Grid: rows.
static __global__ void __launch_bounds__(THREADS)
    unpack_kernel(const __grid_constant__ unpack_rows_args args) {
    start_next();
    const record_format &format = args.format;
    int row = blockIdx.x, from = 0;
    while (row >= args.firsts[from + 1])
        from++;
    int place = row - args.firsts[from], pair = row * format.pick_count + threadIdx.x;
    const char *record = args.messages[from] + message_bytes(format, place);
    wait_for_inputs();
    bool present = place < *reinterpret_cast<const int32_t *>(args.messages[from]);
    if ((int)threadIdx.x < format.pick_count) {
        auto *picks = reinterpret_cast<const int32_t *>(record + record_picks_offset(format));
        args.picks[pair] = present ? picks[threadIdx.x] : -1;
        if (present)
            args.weights[pair] = __int_as_float(picks[format.pick_count + threadIdx.x]);
    }
    if (!present)
        return;
    size_t row_bytes = format.width * element_bytes(format.type);
    if (!format.quantised) {
        auto *to = reinterpret_cast<uint4 *>(static_cast<char *>(args.output) + row * row_bytes);
        for (size_t i = threadIdx.x; i < row_bytes / sizeof(uint4); i += THREADS)
            to[i] = reinterpret_cast<const uint4 *>(record)[i];
        return;
    }
    for (int column = 16 * threadIdx.x; column < format.width; column += 16 * THREADS) {
        uint4 loaded = *reinterpret_cast<const uint4 *>(record + column);
        float scale = e8m0_decode(record[format.width + column / A8_GROUP]);
        uint32_t codes[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float2 low = unpack_e4m3(codes[i] & 0xffff), high = unpack_e4m3(codes[i] >> 16);
            store4({args.output, format.type, format.width}, row, column + 4 * i,
                   scale * float4{low.x, low.y, high.x, high.y});
        }
    }
}

void cuda_unpack_rows(device *dev, const unpack_rows_args *args) {
    launch(dev, unpack_kernel, {args->firsts[args->message_count], THREADS}, *args);
}

static __global__ void __launch_bounds__(THREADS)
    combine_kernel(const __grid_constant__ combine_rows_args args) {
    constexpr int AT_ONCE = 8;
    start_next();
    wait_for_inputs();
    int row = blockIdx.x, column = blockIdx.y * BLOCK_COLUMNS + 4 * threadIdx.x;
    if (column >= args.output.width)
        return;
    float4 sum = args.accumulate ? load4(args.output, row, column) : float4{};
    for (int base = 0; base < args.term_count; base += AT_ONCE) {
        int places[AT_ONCE];
        float4 terms[AT_ONCE];
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++)
            places[k] = base + k >= args.term_count ? -1
                        : args.places               ? args.places[row * args.term_count + base + k]
                                                    : row;
#pragma unroll
        for (int k = 0; k < AT_ONCE; k++) {
            tensor term = {const_cast<void *>(args.terms[base + k]), args.term_type,
                           args.output.width};
            terms[k] = places[k] >= 0 ? load4(term, places[k], column) : float4{};
        }
#pragma unroll
        for (float4 term : terms)
            sum = sum + term;
    }
    store4(args.output, row, column, sum);
}

void cuda_combine_rows(device *dev, const combine_rows_args *args) {
    dim3 grid(args->count, CEIL_DIV(args->output.width, BLOCK_COLUMNS));
    launch(dev, combine_kernel, {grid, THREADS}, *args);
}
