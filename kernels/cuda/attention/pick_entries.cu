// The indexer's picks: an exact radix selection of each row's best scores.
//
// Histograms of the keys' digits, from the top, narrow down the worst key that is picked. Each warp
// owns a run of the row, so the picks come out in rising order, and ties go to the lower index,
// whatever the timing. A long row is shared by a cluster.
#include "entries.cuh"

namespace {

constexpr int THREADS = 512, WARPS = THREADS / WARP;
constexpr int BINS = 4 * THREADS, DIGIT_BITS = 11;
constexpr int WARP_KEYS = 4 * WARP; // read at once
constexpr int CLUSTER = 8;
constexpr int LONG_ROW = 8192; // below this, a cluster's barriers cost more than it saves
static_assert(BINS == 1 << DIGIT_BITS);

struct workspace {
    // Alternate digits use alternate histograms, as other blocks may still be reading the last.
    alignas(16) int histograms[2][BINS];
    int warp_totals[WARPS];
    int2 warp_counts[WARPS]; // keys above the threshold, and at it
    int digit, above, within;
};

// Keys with (key >> shift) above `prefix` are picked, and the first `wanted` that equal it.
struct threshold {
    uint32_t prefix;
    int shift, wanted;
};

// The keys of one warp, and the blocks that have the rest of the row.
struct share {
    const uint32_t *keys;
    int first, end;
    int block, blocks;

    // visit(index of the first, four keys, how many of them are in the row), by all lanes alike.
    template <typename Visit>
    __device__ void for_each(Visit visit) const {
        constexpr int AT_ONCE = 4;
        for (int start = first; start < end; start += AT_ONCE * WARP_KEYS) {
            int index = start + 4 * (threadIdx.x % WARP);
            uint4 quads[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                quads[i] = index + i * WARP_KEYS < end
                               ? *reinterpret_cast<const uint4 *>(keys + index + i * WARP_KEYS)
                               : uint4{};
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++, index += WARP_KEYS) {
                if (start + i * WARP_KEYS >= end)
                    break;
                uint32_t four[] = {quads[i].x, quads[i].y, quads[i].z, quads[i].w};
                visit(index, four, end - index);
            }
        }
    }

    __device__ void sync() const {
        if (blocks > 1)
            sync_cluster();
        else
            __syncthreads();
    }

    template <typename T>
    __device__ T read_from(int other, const T *own) const {
        return *in_block(own, other);
    }
};

// The sum over this lane and those below.
__device__ int running_sum(int value) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) {
        int below = __shfl_up_sync(ALL_LANES, value, step);
        if (threadIdx.x % WARP >= step)
            value += below;
    }
    return value;
}

// Sets space.digit to the bin of the wanted-th largest key, with the counts above and within it.
__device__ void find_digit(const share &own, workspace &space, const int *histogram, int wanted) {
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int lowest = BINS - 4 - 4 * threadIdx.x;
    auto *four_bins = reinterpret_cast<const int4 *>(histogram + lowest);
    int4 sum = {};
    if (own.blocks == 1)
        sum = *four_bins;
    else
#pragma unroll
        for (int block = 0; block < CLUSTER; block++) {
            int4 more = own.read_from(block, four_bins);
            sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
        }
    int counts[] = {sum.x, sum.y, sum.z, sum.w}, total = sum.x + sum.y + sum.z + sum.w;
    int above = running_sum(total);
    if (lane == WARP - 1)
        space.warp_totals[warp] = above;
    __syncthreads();
    above += __reduce_add_sync(ALL_LANES, lane < warp ? space.warp_totals[lane] : 0) - total;
#pragma unroll
    for (int i = 3; i >= 0; i--) {
        if (above < wanted && wanted <= above + counts[i]) {
            space.digit = lowest + i;
            space.above = above;
            space.within = counts[i];
        }
        above += counts[i];
    }
}

__device__ threshold find_threshold(const share &own, workspace &space, int pick_count) {
    threshold limit = {0, 32, pick_count};
#pragma unroll 1
    for (int pass = 0; limit.shift > 0; pass++) {
        int bits = min(DIGIT_BITS, limit.shift), *histogram = space.histograms[pass % 2];
        limit.shift -= bits;
        own.for_each([&](int, const uint32_t(&keys)[4], int present) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                uint32_t digit = (keys[i] >> limit.shift) - (limit.prefix << bits);
                if (i < present && digit < 1u << bits)
                    atomicAdd(&histogram[digit], 1);
            }
        });
        own.sync();
        reinterpret_cast<int4 *>(space.histograms[(pass + 1) % 2])[threadIdx.x] = {};
        find_digit(own, space, histogram, limit.wanted);
        __syncthreads();
        limit.prefix = limit.prefix << bits | space.digit;
        limit.wanted -= space.above;
        if (limit.wanted == space.within)
            break;
    }
    return limit;
}

__device__ void write_picks(const share &own, workspace &space, threshold limit, int32_t *picks) {
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    // Of four keys: those above the threshold, and in the upper half those at it.
    auto tally = [&](const uint32_t(&keys)[4], int present) {
        int counts = 0;
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (uint32_t prefix = keys[i] >> limit.shift; i < present)
                counts += prefix > limit.prefix ? 1 : prefix == limit.prefix ? 1 << 16 : 0;
        return counts;
    };
    int2 counts = {};
    own.for_each([&](int, const uint32_t(&keys)[4], int present) {
        int both = __reduce_add_sync(ALL_LANES, tally(keys, present));
        counts = {counts.x + (both & 0xffff), counts.y + (both >> 16)};
    });
    if (lane == 0)
        space.warp_counts[warp] = counts;
    own.sync();

    counts = lane < warp ? space.warp_counts[lane] : int2{};
    for (int i = lane; i < own.block * WARPS; i += WARP) {
        int2 more = own.read_from(i / WARPS, &space.warp_counts[i % WARPS]);
        counts = {counts.x + more.x, counts.y + more.y};
    }
    int2 before = {__reduce_add_sync(ALL_LANES, counts.x), __reduce_add_sync(ALL_LANES, counts.y)};
    own.for_each([&](int index, const uint32_t(&keys)[4], int present) {
        int both = tally(keys, present), through = running_sum(both);
        int above = before.x + ((through - both) & 0xffff),
            at = before.y + ((through - both) >> 16);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t prefix = keys[i] >> limit.shift;
            if (i < present &&
                (prefix > limit.prefix || (prefix == limit.prefix && at < limit.wanted)))
                picks[above + min(at, limit.wanted)] = index + i;
            above += prefix > limit.prefix;
            at += prefix == limit.prefix;
        }
        both = __shfl_sync(ALL_LANES, through, WARP - 1);
        before = {before.x + (both & 0xffff), before.y + (both >> 16)};
    });
}

// For a row that needs no scores.
__device__ void write_given_picks(const select_entries_args &args, int position, int count,
                                  int32_t *picks) {
    for (int i = threadIdx.x; i < args.pick_count; i += THREADS) {
        int pick = i;
        if (args.imposed && position >= 0)
            pick = args.imposed[(size_t)min(position, args.imposed_rows - 1) * args.pick_count + i];
        picks[i] = pick >= 0 && pick < count ? pick : -1;
    }
}

__global__ void __launch_bounds__(THREADS, 2) pick_best(select_entries_args args, score_slab slab) {
    __shared__ workspace space;
    start_next();
    int row_index = slab.first_row + blockIdx.y;
    int position = load_row(args.batch, row_index).position;
    int count = complete_entries(args.cache, position);
    bool scored = !args.imposed && count > args.pick_count;
    int32_t *picks = args.picks + (size_t)row_index * args.pick_count;

    share own;
    own.keys = slab.keys + (size_t)blockIdx.y * slab.stride;
    own.block = blockIdx.x;
    own.blocks = scored && count > LONG_ROW ? gridDim.x : 1;
    int run = CEIL_DIV(count, own.blocks * WARPS * WARP_KEYS) * WARP_KEYS;
    own.first = (own.block * WARPS + threadIdx.x / WARP) * run;
    own.end = min(own.first + run, count);
    reinterpret_cast<int4 *>(space.histograms[0])[threadIdx.x] = {};
    __syncthreads();
    wait_for_inputs();
    if (own.block >= own.blocks)
        return;
    if (!scored) {
        write_given_picks(args, position, count, picks);
        return;
    }
    write_picks(own, space, find_threshold(own, space, args.pick_count), picks);
    if (own.blocks > 1)
        sync_cluster(); // a block's shared memory goes with it
}

} // namespace

void pick_entries(device *dev, const select_entries_args &args, const score_slab &slab) {
    bool clustered = slab.stride > LONG_ROW && slab.rows * CLUSTER <= multiprocessors(dev);
    unsigned blocks = clustered ? CLUSTER : 1;
    launch(dev, pick_best, {dim3(blocks, slab.rows), THREADS, 0, blocks}, args, slab);
}
