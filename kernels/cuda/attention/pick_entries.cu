// The indexer's picks: an exact radix selection of each row's best scores.
//
// A block holds PICK_CHUNK keys in its registers. Histograms of their digits, from the top, narrow
// down the worst key that is picked. Threads hold the keys in order, so the picks come out rising
// and ties go to the lower index, whatever the timing.
//
// A longer row is a tournament. A chunk's winners take the place of its scores, and the last block
// to finish among a few neighbours chooses again from all their winners.
#include "entries.cuh"

namespace {

constexpr int THREADS = 512, WARPS = THREADS / WARP, EACH = PICK_CHUNK / THREADS;
constexpr int BINS = 4 * THREADS, DIGIT_BITS = 11;
static_assert(BINS == 1 << DIGIT_BITS && EACH == 8);

struct workspace {
    alignas(16) int histogram[BINS + 1]; // zero between uses; the last bin is never read
    int4 found;                          // a digit, and the counts above and within it
    int warp_totals[WARPS], warp_counts[WARPS];
    bool last;
};

using eight = uint32_t[EACH];

__device__ void load_eight(eight &to, const uint32_t *from, bool present) {
    uint4 quads[2] = {};
    if (present) {
        quads[0] = __ldcg(reinterpret_cast<const uint4 *>(from));
        quads[1] = __ldcg(reinterpret_cast<const uint4 *>(from) + 1);
    }
    memcpy(to, quads, sizeof to);
}

// The sum over this lane and those below.
__device__ int running_sum(int value) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2)
        asm volatile("{ .reg .pred p; .reg .b32 below; shfl.sync.up.b32 below|p, %0, %1, 0, -1; "
                     "@p add.s32 %0, %0, below; }"
                     : "+r"(value)
                     : "r"(step));
    return value;
}

// The sum of `value` over the threads before this one.
__device__ int sum_before(int value, int (&of_warp)[WARPS]) {
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, through = running_sum(value);
    if (lane == WARP - 1)
        of_warp[warp] = through;
    __syncthreads();
    return through - value + __reduce_add_sync(ALL_LANES, lane < warp ? of_warp[lane] : 0);
}

// The bin of the wanted-th largest key.
__device__ int4 find_digit(workspace &space, int wanted) {
    int lowest = BINS - 4 - 4 * threadIdx.x;
    int4 &bins = *reinterpret_cast<int4 *>(space.histogram + lowest), own = bins;
    bins = {};
    int counts[] = {own.x, own.y, own.z, own.w}, total = own.x + own.y + own.z + own.w;
    int above = sum_before(total, space.warp_totals);
    if (above < wanted && wanted <= above + total) {
        int4 found = {lowest + 3, above, counts[3], 0};
#pragma unroll
        for (int i = 2; i >= 0; i--) {
            above += counts[i + 1];
            found = above < wanted ? int4{lowest + i, above, counts[i], 0} : found;
        }
        space.found = found;
    }
    __syncthreads();
    return space.found;
}

// The thread's keys that are among the block's best, a bit each, and the place of the first.
struct choice {
    uint32_t kept;
    int place;

    __device__ void store(const eight &values, uint32_t *to) const {
#pragma unroll
        for (int i = 0; i < EACH; i++)
            asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(
                             to + place + __popc(kept & (1u << i) - 1)),
                         "r"(values[i]), "r"(kept & 1u << i)
                         : "memory");
    }
};

// At least `wanted` of the block's keys are not 0, which stands for no key. A thread's keys meet
// no branch of their own, as each would cost the warp more than all the arithmetic.
__device__ choice choose(workspace &space, const eight &keys, int wanted) {
    // The worst pick is in low .. low + span, and `wanted` of those keys are picked.
    uint32_t low = 0, span = ~0u;
    bool busy = __any_sync(ALL_LANES, keys[0]);
#pragma unroll 1
    for (int shift = 32 - DIGIT_BITS;; shift = max(shift - DIGIT_BITS, 0)) {
        if (busy)
#pragma unroll
            for (uint32_t key : keys)
                atomicAdd(&space.histogram[key - low <= span ? (key - low) >> shift : BINS], 1);
        __syncthreads();
        int4 found = find_digit(space, wanted);
        low += (uint32_t)found.x << shift;
        span = (1u << shift) - 1;
        wanted -= found.y;
        if (wanted == found.z || shift == 0)
            break;
    }
    uint32_t reaching = 0, within = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        reaching |= (keys[i] >= low) << i;
        within |= (keys[i] - low <= span) << i;
    }
    uint32_t before =
        sum_before(__popc(reaching ^ within) | __popc(within) << 16, space.warp_counts);
    int left = wanted - (int)(before >> 16);
    if (left <= 0)
        reaching ^= within;
    else
#pragma unroll 1
        for (; __popc(within) > left; within &= reaching)
            reaching ^= 1u << 31 - __clz(within);
    return {reaching, (int)(before & 0xffff) + min((int)(before >> 16), wanted)};
}

// What the block stored is seen by the one for which this is true.
__device__ bool is_last_to_arrive(workspace &space, int *arrivals, int expected) {
    __syncthreads();
    if (threadIdx.x == 0) {
        int arrived;
        asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
                     : "=r"(arrived)
                     : "l"(arrivals)
                     : "memory");
        space.last = arrived == expected - 1;
    }
    __syncthreads();
    return space.last;
}

struct scored_row {
    uint32_t *keys;
    int *arrivals;
    int32_t *picks;
    int count, pick_count;
};

// Takes a chunk through the tournament. Winners are padded with zeros to a multiple of EACH, and
// their indices are MAX_ENTRY_PICKS after their keys.
__device__ void compete(workspace &space, const scored_row &row, int first) {
    int chunks = CEIL_DIV(row.count, PICK_CHUNK),
        span = 1; // it stands for chunks first .. first + span - 1
    int start = first * PICK_CHUNK + EACH * threadIdx.x;
    eight keys, indices;
    load_eight(keys, row.keys + start, start < row.count);
#pragma unroll
    for (int i = 0; i < EACH; i++)
        indices[i] = start + i;
    for (;;) {
        bool final = span >= chunks;
        int wanted = min(row.pick_count, row.count - first * PICK_CHUNK);
        uint32_t *winners = row.keys + first * PICK_CHUNK;
        choice best = choose(space, keys, wanted);
        best.store(indices,
                   final ? reinterpret_cast<uint32_t *>(row.picks) : winners + MAX_ENTRY_PICKS);
        if (final)
            return;
        best.store(keys, winners);

        int part_threads = CEIL_DIV(row.pick_count, EACH), part_span, parts;
#pragma unroll 1
        for (int i = wanted + threadIdx.x; i < part_threads * EACH; i += THREADS)
            winners[i] = 0;
        do {
            part_span = span;
            span *= THREADS / part_threads;
            first -= first % span;
            parts = CEIL_DIV(min(chunks - first, span), part_span);
        } while (parts == 1);
        // No other group, at any level, has a second part that starts at the same chunk.
        if (!is_last_to_arrive(space, row.arrivals + first + part_span, parts))
            return;
        int part = threadIdx.x / part_threads;
        const uint32_t *from = row.keys + (size_t)(first + part * part_span) * PICK_CHUNK +
                               threadIdx.x % part_threads * EACH;
        load_eight(keys, from, part < parts);
        load_eight(indices, from + MAX_ENTRY_PICKS, part < parts);
    }
}

// For a row that needs no scores.
__device__ void write_given_picks(const select_entries_args &args, int position, int count,
                                  int32_t *picks) {
#pragma unroll 1
    for (int i = threadIdx.x; i < args.pick_count; i += THREADS) {
        int pick = i;
        if (args.imposed && position >= 0)
            pick = args.imposed[(size_t)min(position, args.imposed_rows - 1) * args.pick_count + i];
        picks[i] = pick >= 0 && pick < count ? pick : -1;
    }
}

__global__ void __launch_bounds__(THREADS, 2)
    pick_best(const __grid_constant__ select_entries_args args, score_slab slab) {
    __shared__ workspace space;
    start_next();
    int row_index = slab.first_row + blockIdx.y;
    int position = load_row(args.batch, row_index).position;
    scored_row row = {slab.keys + (size_t)blockIdx.y * slab.stride,
                      slab.arrivals + blockIdx.y * (slab.stride / PICK_CHUNK),
                      args.picks + (size_t)row_index * args.pick_count,
                      (position + 1) / OVERLAP_RATIO, args.pick_count};
    bool scored = !args.imposed && row.count > args.pick_count;
    if (blockIdx.x && (!scored || blockIdx.x * PICK_CHUNK >= row.count))
        return;
    reinterpret_cast<int4 *>(space.histogram)[threadIdx.x] = {};
    __syncthreads();
    settle(row.keys), settle(row.picks), settle(row.pick_count);
    wait_for_inputs();
    if (!scored)
        write_given_picks(args, position, row.count, row.picks);
    for (int chunk = blockIdx.x; scored && chunk * PICK_CHUNK < row.count; chunk += gridDim.x)
        compete(space, row, chunk);
}

} // namespace

void pick_entries(device *dev, const select_entries_args &args, const score_slab &slab) {
    int blocks = MIN(MAX(2 * multiprocessors(dev) / slab.rows, 1), slab.stride / PICK_CHUNK);
    launch(dev, pick_best, {dim3(blocks, slab.rows), THREADS}, args, slab);
}
