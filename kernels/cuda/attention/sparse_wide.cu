// Sparse attention for many rows, built for throughput. A block stays on its SM and takes
// WIDE_HEADS heads of one row after another, in tiles of 64 entries. Its three warpgroups are
//   the leader:   logits, softmax, and the first half of the output;
//   the follower: the second half, from the leader's probabilities;
//   the loader:   gathers and unpacks the tiles, into two buffers in turn.
#include "entries.cuh"
#include "panel.cuh"

namespace {

constexpr int THREADS = 3 * WARPGROUP;
constexpr int TILE = 64, STEPS = TILE / 16;
constexpr int PANELS = ENTRY_DIM / 64, HALF = PANELS / 2;

// Named barriers; those of the buffers take two numbers each.
enum barrier {
    QUERIES_READY = 1,
    WEIGHTS_READY,
    WEIGHTS_TAKEN,
    BUFFER_FULL,
    BUFFER_FREE = BUFFER_FULL + 2
};

struct workspace {
    panel queries[PANELS], entries[2][PANELS];
    // From each thread of the leader to the same one of the follower.
    uint4 probabilities[STEPS][WARPGROUP];
    float4
        factors[WARPGROUP]; // for its two heads: the share of the sums kept, and 1 / total weight
    float2 masks[2][TILE / 2]; // added to the logits
    float logit_scales[WIDE_HEADS];
    float2 turns[2 * WARPGROUP / WARP][ROTARY_PAIRS]; // a copy for each warp
};

// The places that a row needs, leaving out a tail of empty picks. A whole warp calls this.
__device__ int used_places(const entry_list &list) {
    if (list.row.position < 0)
        return 0;
    if (!list.args.picks || list.complete >= list.args.pick_count)
        return list.length;
    int used = 0;
#pragma unroll 8
    for (int i = threadIdx.x % WARP; i < list.args.pick_count; i += WARP)
        used = list.pick(i) >= 0 ? i + 1 : used;
    return WINDOW + __reduce_max_sync(ALL_LANES, used);
}

// Where the block's heads start in a row, in bytes.
__device__ char *heads_of(tensor rows, int row_index) {
    return static_cast<char *>(rows.data) +
           2 * ((size_t)row_index * rows.width + blockIdx.y * WIDE_HEADS * ENTRY_DIM);
}

__device__ int head_count(const sparse_attention_args &args) {
    return min(args.queries.width / ENTRY_DIM - (int)blockIdx.y * WIDE_HEADS, WIDE_HEADS);
}

// A quarter of an entry: 16 elements of each panel.
struct entry_quarter {
    uint4 codes[CODED_GROUPS] = {}, rotated[2] = {};
    uint2 scales = {};
    bool present;

    __device__ explicit entry_quarter(const char *from) : present(from) {
        auto *entry = reinterpret_cast<const packed_entry *>(from);
        int quarter = threadIdx.x % 4;
        if (!present)
            return;
        scales = __ldcg(reinterpret_cast<const uint2 *>(entry->scales));
#pragma unroll
        for (int i = 0; i < CODED_GROUPS; i++)
            codes[i] = __ldcg(reinterpret_cast<const uint4 *>(entry->codes) + 4 * i + quarter);
#pragma unroll
        for (int i = 0; i < 2; i++)
            rotated[i] = __ldcg(reinterpret_cast<const uint4 *>(entry->rotated) + 2 * quarter + i);
    }

    __device__ void store(workspace &space, int buffer, int place) const {
        int chunk = 2 * (threadIdx.x % 4);
#pragma unroll
        for (int i = 0; i < PANELS; i++) {
            uint4 low = rotated[0], high = rotated[1];
            if (i < CODED_GROUPS)
                unpack_codes(codes[i], (i < 4 ? scales.x : scales.y) >> 8 * (i % 4) & 0xff, low,
                             high);
            space.entries[buffer][i].chunk(place, chunk) = low;
            space.entries[buffer][i].chunk(place, chunk + 1) = high;
        }
        if (chunk == 0)
            (&space.masks[buffer][0].x)[place] = present ? 0 : -INFINITY;
    }
};

__device__ void run_loader(const sparse_attention_args &args, workspace &space) {
    int thread = threadIdx.x % WARPGROUP, place = thread / WARP * 16 + thread % WARP / 4;
    int tiles = 0;
    for (int row_index = blockIdx.x; row_index < args.batch.count; row_index += gridDim.x) {
        if (thread < head_count(args))
            prefetch_to_l2(heads_of(args.queries, row_index) + 2 * ENTRY_DIM * thread,
                           2 * ENTRY_DIM);
        entry_list list(args, row_index);
        int length = used_places(list);
        // Lanes look up one entry each, so that the two of a thread are found side by side.
        int sought = place + 8 * (thread % 2);
        auto found = reinterpret_cast<uintptr_t>(length ? list[sought] : nullptr);
        for (int first = 0; first < length; first += TILE, tiles++) {
            entry_quarter upper(
                reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, found, 0, 2)));
            entry_quarter lower(
                reinterpret_cast<const char *>(__shfl_sync(ALL_LANES, found, 1, 2)));
            found = reinterpret_cast<uintptr_t>(list[first + TILE + sought]);
            if (tiles >= 2)
                wait_at(BUFFER_FREE + tiles % 2, THREADS);
            upper.store(space, tiles % 2, place);
            lower.store(space, tiles % 2, place + 8);
            publish_shared();
            arrive_at(BUFFER_FULL + tiles % 2, 2 * WARPGROUP);
        }
    }
    for (int tile = max(tiles - 2, 0); tile < tiles; tile++)
        wait_at(BUFFER_FREE + tile % 2, THREADS);
}

// By the leader and the follower, eight heads to a warp. The queries keep their length, and the
// logits are divided by it.
__device__ void load_queries(const sparse_attention_args &args, workspace &space, int row_index,
                             int position) {
    constexpr int HEADS = WIDE_HEADS / (2 * WARPGROUP / WARP), CHUNKS = ENTRY_DIM / 8;
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    auto *source = reinterpret_cast<const uint4 *>(heads_of(args.queries, row_index));
    uint4 chunks[HEADS][2];
#pragma unroll
    for (int i = 0; i < 2 * HEADS; i++)
        chunks[i / 2][i % 2] = HEADS * warp + i / 2 < head_count(args)
                                   ? __ldcg(source + HEADS * warp * CHUNKS + i * WARP + lane)
                                   : uint4{};
    __syncwarp();
    space.turns[warp][lane] = turn_by(position, args.cache.frequencies[lane]);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < HEADS; i++) {
        int head = HEADS * warp + i;
        float squares = warp_sum(add_squares(add_squares(0, chunks[i][0]), chunks[i][1]));
        if (lane == 0)
            space.logit_scales[head] =
                ENTRY_LOGIT_SCALE * rsqrtf(squares / ENTRY_DIM + args.cache.epsilon);
        if (lane >= WARP - 8)
            chunks[i][1] = rotate_bf16(chunks[i][1], space.turns[warp] + 4 * (lane % 8));
        space.queries[lane / 8].chunk(head, lane % 8) = chunks[i][0];
        space.queries[HALF + lane / 8].chunk(head, lane % 8) = chunks[i][1];
    }
    publish_shared();
    wait_at(QUERIES_READY, 2 * WARPGROUP);
}

// The first of a thread's two heads; the other is eight later.
__device__ int own_head() {
    return threadIdx.x % WARPGROUP / WARP * 16 + threadIdx.x % WARP / 4;
}

// A tile's weights, as the leader hands them over.
struct tile_weights {
    uint4 probabilities[STEPS];
    float4 factors;
};

// The softmax of a thread's two heads. The sink is its first logit.
struct head_softmax {
    float scales[2], peaks[2], totals[2]; // totals are the thread's own

    __device__ head_softmax(const sparse_attention_args &args, const workspace &space) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int head = own_head() + 8 * i;
            float sink = head < head_count(args) ? args.sinks[blockIdx.y * WIDE_HEADS + head] : 0;
            scales[i] = space.logit_scales[head];
            peaks[i] = fmaxf(LOG2_E * sink, NO_LOGIT);
            totals[i] = threadIdx.x % 4 == 0;
        }
    }

    __device__ tile_weights weigh(const workspace &space, int buffer, bool last) {
        panel_sums logits = {};
        pin(logits);
        begin_multiplying();
#pragma unroll
        for (int i = 0; i < 4 * PANELS; i++)
            multiply_panels(logits, space.queries[i / 4].columns(i % 4),
                            space.entries[buffer][i / 4].columns(i % 4));
        finish_multiplying();
        pin(logits);

        float highest[] = {peaks[0], peaks[1]}, kept[2], inverses[2] = {};
#pragma unroll
        for (int i = 0; i < 32; i++) {
            float2 mask = space.masks[buffer][i / 4 * 4 + threadIdx.x % 4];
            logits[i] = fmaf(logits[i], scales[i / 2 % 2], i % 2 ? mask.y : mask.x);
            highest[i / 2 % 2] = fmaxf(highest[i / 2 % 2], logits[i]);
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            highest[i] = warp_max<4>(highest[i]);
            kept[i] = fast_exp2(peaks[i] - highest[i]);
            peaks[i] = highest[i];
            totals[i] *= kept[i];
        }
        uint32_t pairs[16];
#pragma unroll
        for (int i = 0; i < 16; i++) {
            float even = fast_exp2(logits[2 * i] - peaks[i % 2]);
            float odd = fast_exp2(logits[2 * i + 1] - peaks[i % 2]);
            totals[i % 2] += even + odd;
            pairs[i] = pack_bf16(even, odd);
        }
        if (last)
#pragma unroll
            for (int i = 0; i < 2; i++)
                inverses[i] = __fdividef(1, warp_sum<4>(totals[i]));
        tile_weights weights;
#pragma unroll
        for (int i = 0; i < STEPS; i++)
            weights.probabilities[i] = {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2],
                                        pairs[4 * i + 3]};
        weights.factors = {kept[0], kept[1], inverses[0], inverses[1]};
        return weights;
    }
};

__device__ void add_values(panel_sums (&sums)[HALF], tile_weights &weights, const panel *values) {
    // The largest logit seldom changes after the first tiles.
    if (__any_sync(ALL_LANES, weights.factors.x != 1 || weights.factors.y != 1))
#pragma unroll
        for (int i = 0; i < 32 * HALF; i++)
            sums[i / 32][i % 32] *= i / 2 % 2 ? weights.factors.y : weights.factors.x;
#pragma unroll
    for (int i = 0; i < HALF; i++) {
        pin(sums[i]);
        pin(weights.probabilities[i]);
    }
    begin_multiplying();
#pragma unroll
    for (int step = 0; step < STEPS; step++)
#pragma unroll
        for (int i = 0; i < HALF; i++)
            multiply_panel<true>(sums[i], weights.probabilities[step], values[i].rows(step));
    finish_multiplying();
#pragma unroll
    for (int i = 0; i < HALF; i++)
        pin(sums[i]);
}

template <bool Leader>
__device__ void write_output(const sparse_attention_args &args, const workspace &space,
                             int row_index, const panel_sums (&sums)[HALF], float4 factors) {
    int t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int head = own_head() + 8 * i;
        float scale = i ? factors.w : factors.z;
        auto pair = [&](int chunk) {
            const float *two = &sums[chunk / 8][4 * (chunk % 8) + 2 * i];
            float2 value = {scale * two[0], scale * two[1]};
            if (!Leader && chunk / 8 == HALF - 1)
                value = rotate_back(value, space.turns[threadIdx.x / WARP][4 * (chunk % 8) + t]);
            return pack_bf16(value.x, value.y);
        };
        auto *output = reinterpret_cast<uint2 *>(heads_of(args.output, row_index)) +
                       (head * ENTRY_DIM + (Leader ? 0 : ENTRY_DIM / 2)) / 4;
        // Neighbours swap pairs, so that four lanes write a whole sector.
#pragma unroll
        for (int chunk = 0; chunk < 8 * HALF; chunk += 2) {
            uint32_t first = pair(chunk), second = pair(chunk + 1);
            uint32_t other = __shfl_xor_sync(ALL_LANES, t % 2 ? first : second, 1);
            if (head < head_count(args))
                output[2 * (chunk + t % 2) + t / 2] =
                    t % 2 ? uint2{other, second} : uint2{first, other};
        }
    }
}

template <bool Leader>
__device__ void run_multiplier(const sparse_attention_args &args, workspace &space) {
    int thread = threadIdx.x % WARPGROUP, buffer = 0;
    if (!Leader)
        arrive_at(WEIGHTS_TAKEN, 2 * WARPGROUP);
    for (int row_index = blockIdx.x; row_index < args.batch.count; row_index += gridDim.x) {
        entry_list list(args, row_index);
        int length = used_places(list);
        if (length == 0)
            continue;
        load_queries(args, space, row_index, list.row.position);
        head_softmax softmax(args, space);
        panel_sums sums[HALF] = {};
        tile_weights weights;
        for (; length > 0; length -= TILE, buffer ^= 1) {
            if (Leader) {
                wait_at(BUFFER_FULL + buffer, 2 * WARPGROUP);
                weights = softmax.weigh(space, buffer, length <= TILE);
                wait_at(WEIGHTS_TAKEN, 2 * WARPGROUP);
#pragma unroll
                for (int i = 0; i < STEPS; i++)
                    space.probabilities[i][thread] = weights.probabilities[i];
                space.factors[thread] = weights.factors;
                arrive_at(WEIGHTS_READY, 2 * WARPGROUP);
            } else {
                wait_at(WEIGHTS_READY, 2 * WARPGROUP);
#pragma unroll
                for (int i = 0; i < STEPS; i++)
                    weights.probabilities[i] = space.probabilities[i][thread];
                weights.factors = space.factors[thread];
                arrive_at(WEIGHTS_TAKEN, 2 * WARPGROUP);
            }
            add_values(sums, weights, space.entries[buffer] + (Leader ? 0 : HALF));
            arrive_at(BUFFER_FREE + buffer, THREADS);
        }
        write_output<Leader>(args, space, row_index, sums, weights.factors);
    }
    if (Leader)
        wait_at(WEIGHTS_TAKEN, 2 * WARPGROUP);
}

__global__ void __launch_bounds__(THREADS, 1)
    attend_sparse_wide(const __grid_constant__ sparse_attention_args args) {
    extern __shared__ workspace spaces[];
    start_next();
    wait_for_inputs();
    // The three share the 3 * 168 registers a thread that the block starts with.
    int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
        raise_registers<208>();
        run_multiplier<true>(args, spaces[0]);
    } else if (warpgroup == 1) {
        raise_registers<176>();
        run_multiplier<false>(args, spaces[0]);
    } else {
        lower_registers<120>();
        run_loader(args, spaces[0]);
    }
}

} // namespace

void wide_sparse_attention(device *dev, const sparse_attention_args &args) {
    int groups = CEIL_DIV(args.queries.width / ENTRY_DIM, WIDE_HEADS);
    int blocks = MIN(args.batch.count, MAX(multiprocessors(dev) / groups, 1));
    launch(dev, attend_sparse_wide, {dim3(blocks, groups), THREADS, sizeof(workspace)}, args);
}
