// Writing a sparse cache: window entries, the compressors, and their rings.
#include "entries.cuh"

namespace {

constexpr int THREADS = ENTRY_DIM / 4; // each has four channels

// A block's part of a row, by blockIdx.y.
enum part {
    WINDOW_PART,
    ATTENTION_PART,
    INDEX_PART
};

unsigned part_count(const sparse_cache &cache) {
    return cache.ratio == 0 ? 1 : cache.ratio == OVERLAP_RATIO ? 3 : 2;
}

// Spelt out so that both remainders are by constants.
__device__ unsigned ring_place(int ratio, unsigned position) {
    return ratio == OVERLAP_RATIO ? position % compressor_slots(OVERLAP_RATIO)
                                  : position % compressor_slots(SPARSE_PAGE_TOKENS);
}

__device__ float4 *ring_inputs(const compressor &source, int ratio, int slot, int position) {
    size_t index = (size_t)slot * compressor_slots(ratio) + ring_place(ratio, position);
    return reinterpret_cast<float4 *>(source.ring + index * 2 * source.values.width);
}

__device__ const float4 *step_inputs(tensor inputs, int row_index) {
    return static_cast<const float4 *>(inputs.data) + (size_t)row_index * (inputs.width / 4);
}

// The block copies its row's inputs to the ring.
__device__ void commit_inputs(const compressor &source, int ratio, batch_row row) {
    constexpr int MOST = 2 * ENTRY_DIM / 4 / THREADS;
    int quads = source.values.width / 4;
    float4 *ring = ring_inputs(source, ratio, row.slot, row.position);
    float4 values[MOST], gates[MOST];
#pragma unroll
    for (int i = 0; i < MOST; i++)
        if (int quad = i * THREADS + threadIdx.x; quad < quads) {
            values[i] = step_inputs(source.values, blockIdx.x)[quad];
            gates[i] = step_inputs(source.gates, blockIdx.x)[quad];
        }
#pragma unroll
    for (int i = 0; i < MOST; i++)
        if (int quad = i * THREADS + threadIdx.x; quad < quads) {
            ring[quad] = values[i];
            ring[quads + quad] = gates[i];
        }
}

constexpr int AT_ONCE = 6; // candidates

// One channel's softmax-weighted mean, so far.
struct pooled_channel {
    float peak = NO_LOGIT, total = 0, sum = 0;

    __device__ void add(const float (&gates)[AT_ONCE], const float (&values)[AT_ONCE]) {
        float highest = peak;
#pragma unroll
        for (float gate : gates)
            highest = fmaxf(highest, gate);
        float kept = fast_exp2(LOG2_E * (peak - highest));
        peak = highest;
        total *= kept;
        sum *= kept;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            float weight = fast_exp2(LOG2_E * (gates[i] - peak));
            total += weight;
            sum += weight * values[i];
        }
    }
};

__device__ void prefetch_quads(const float4 *from, unsigned count) {
    constexpr unsigned PIECE = 1024;
#pragma unroll 1
    for (unsigned done = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0) * PIECE; done < count;
         done += THREADS / WARP * PIECE)
        if (is_elected())
            prefetch_bulk(from + done, min(count - done, PIECE) * sizeof(float4));
}

// Four channels of the entry that a row completes.
struct pool {
    const compressor &source;
    int ratio, width, row_index;
    batch_row row;
    pooled_channel channels[4];

    // Adds positions first .. end - 1, which are all in the step or all in the ring.
    __device__ void add(int first, int end, bool in_step) {
        unsigned quads = source.values.width / 4, stride = in_step ? quads : 2 * quads;
        const float4 *ring = ring_inputs(source, ratio, row.slot, 0);
        const float4 *all_values = in_step ? step_inputs(source.values, 0) : ring;
        const float4 *all_gates = in_step ? step_inputs(source.gates, 0) : ring + quads;
        // One block would wait for memory too often, so a long block of positions goes to L2 first.
        if (end - first > 2 * AT_ONCE) {
            unsigned lines = in_step ? end - first : compressor_slots(ratio) * 2;
            unsigned start = in_step ? (row_index - (row.position - first)) * quads : 0;
            prefetch_quads(all_values + start, lines * quads);
            prefetch_quads(all_gates + start, in_step ? lines * quads : 0);
            prefetch_quads(reinterpret_cast<const float4 *>(source.position_bias), ratio * quads);
        }
        for (; first < end; first += AT_ONCE) {
            // Places past the end read the last again, so that no branch parts the loads.
            float4 values[AT_ONCE], gates[AT_ONCE], biases[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                int position = min(first + i, end - 1), distance = row.position - position;
                unsigned line = in_step ? row_index - distance : ring_place(ratio, position);
                unsigned quad =
                    threadIdx.x +
                    (ratio == OVERLAP_RATIO && distance < OVERLAP_RATIO ? width / 4 : 0);
                values[i] = __ldcg(all_values + (line * stride + quad));
                gates[i] = __ldcg(all_gates + (line * stride + quad));
                biases[i] = __ldg(reinterpret_cast<const float4 *>(source.position_bias) +
                                  ((position & (ratio - 1)) * quads + quad));
            }
#pragma unroll
            for (int j = 0; j < 4; j++) {
                float own_gates[AT_ONCE], own_values[AT_ONCE];
#pragma unroll
                for (int i = 0; i < AT_ONCE; i++) {
                    own_gates[i] =
                        (&gates[i].x)[j] + (&biases[i].x)[j] + (first + i < end ? 0 : -INFINITY);
                    own_values[i] = (&values[i].x)[j];
                }
                channels[j].add(own_gates, own_values);
            }
        }
    }

    __device__ float4 mean() const {
        return {channels[0].sum / channels[0].total, channels[1].sum / channels[1].total,
                channels[2].sum / channels[2].total, channels[3].sum / channels[3].total};
    }
};

// The whole block writes the entry to both places, which may be the same.
__device__ void write_entry(bool packed, float4 v, char *first, char *second) {
    int quad = threadIdx.x, index = quad - CODED_DIM / 4;
    if (!packed) {
        reinterpret_cast<float4 *>(first)[quad] = reinterpret_cast<float4 *>(second)[quad] = v;
        return;
    }
    packed_entry *one = reinterpret_cast<packed_entry *>(first),
                 *other = reinterpret_cast<packed_entry *>(second);
    if (index >= 0)
        reinterpret_cast<uint2 *>(one->rotated)[index] = reinterpret_cast<uint2 *>(
            other->rotated)[index] = {pack_bf16(v.x, v.y), pack_bf16(v.z, v.w)};
    float peak = warp_max<KV8_GROUP / 4>(
        fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
    // e4m3_group_scale's code without its division: E4M3_MAX is 1.75 * 2^8.
    uint32_t scale = (__float_as_uint(fmaxf(peak, 1e-4f)) + 0x1fffff >> 23) - 8;
    v = e8m0_decode(254 - scale) * v;
    if (index < 0)
        reinterpret_cast<uint32_t *>(one->codes)[quad] =
            reinterpret_cast<uint32_t *>(other->codes)[quad] =
                pack_e4m3(v.x, v.y) | (uint32_t)pack_e4m3(v.z, v.w) << 16;
    int place = index < 0 ? quad / (KV8_GROUP / 4) : CODED_GROUPS + index;
    if (index < 0 ? quad % (KV8_GROUP / 4) == 0 : place < (int)sizeof one->scales)
        one->scales[place] = other->scales[place] = index < 0 ? scale : 0;
}

// By one warp.
__device__ void write_index_key(bool packed, float4 v, char *page, int key) {
    int quad = threadIdx.x;
    if (!packed) {
        reinterpret_cast<float4 *>(page)[key * (INDEX_DIM / 4) + quad] = v;
        return;
    }
    v = hadamard(v);
    float scale = q4_scale(v);
    v = e8m0_decode(254 - e8m0_encode(scale)) * v;
    auto *keys = reinterpret_cast<packed_index_page *>(page);
    reinterpret_cast<uint16_t *>(keys->codes[key])[quad] =
        e2m1_encode(v.x) | e2m1_encode(v.y) << 4 | e2m1_encode(v.z) << 8 | e2m1_encode(v.w) << 12;
    if (quad % (Q4_GROUP / 4) == 0)
        keys->scales[key][quad / (Q4_GROUP / 4)] = e8m0_encode(scale);
}

__device__ void store_window_entry(const store_entries_args &args, batch_row row, bool commit) {
    const sparse_cache &cache = args.cache;
    float4 gain = reinterpret_cast<const float4 *>(args.gain)[threadIdx.x];
    quad_turn turn(cache, row.position, 4 * threadIdx.x, ENTRY_DIM);
    const float4 *latent = step_inputs(args.latent, blockIdx.x);
    char *fresh = entry_at(cache, cache.fresh, blockIdx.x);
    char *in_ring = commit ? window_entry(cache, row.slot, row.position) : fresh;
    settle(latent), settle(fresh), settle(in_ring);
    wait_for_inputs();
    // Every warp reads the whole row, which is quicker than adding up their shares.
    float4 v = latent[threadIdx.x];
    float squares = 0;
#pragma unroll
    for (int first = 0; first < THREADS; first += WARP)
        squares += dot(latent[first + threadIdx.x % WARP], latent[first + threadIdx.x % WARP]);
    v = inverse_rms(warp_sum(squares), ENTRY_DIM, cache.epsilon) * v * gain;
    write_entry(cache.packed, turn.forwards(v), fresh, in_ring);
}

// For a row that completes an entry. An index key needs only the first warp.
__device__ void compress(const store_entries_args &args, const compressor &source, batch_row row,
                         bool is_index) {
    const sparse_cache &cache = args.cache;
    int ratio = cache.ratio, width = is_index ? INDEX_DIM : ENTRY_DIM;
    int index = complete_entries(cache, row.position) - 1;
    size_t page = load_page(args.batch, row.slot, row.position / SPARSE_PAGE_TOKENS);
    int shift = page_shift(cache);
    char *to = is_index
                   ? index_page(cache, page)
                   : entry_at(cache, source.pages, (page << shift) + (index & ((1 << shift) - 1)));
    float4 gain = reinterpret_cast<const float4 *>(source.gain)[threadIdx.x];
    quad_turn turn(cache, index * ratio, 4 * threadIdx.x, width);

    int end = row.position + 1, first = max(end - (ratio == OVERLAP_RATIO ? 2 : 1) * ratio, 0);
    int step_start = max(row.position - row.back, first);
    pool candidates = {source, ratio, width, (int)blockIdx.x, row, {}};
    // One copy of the loop serves both, so that it is in the instruction cache after the wait.
#pragma unroll 1
    for (int in_step = 0; in_step < 2; in_step++) {
        if (in_step)
            wait_for_inputs();
        candidates.add(in_step ? step_start : first, in_step ? end : step_start, in_step);
    }
    float4 v = candidates.mean();
    float squares = is_index ? warp_sum(dot(v, v)) : block_sum(dot(v, v));
    v = turn.forwards(inverse_rms(squares, width, cache.epsilon) * v * gain);
    if (is_index)
        write_index_key(cache.packed, v, to, index % INDEX_PAGE_KEYS);
    else
        write_entry(cache.packed, v, to, to);
}

// With `commit`, blockIdx.y goes on past the parts, to one more block for each compressor's ring.
__global__ void __launch_bounds__(THREADS, 4)
    store_entries(const __grid_constant__ store_entries_args args, int parts, bool commit) {
    start_next();
    const sparse_cache &cache = args.cache;
    batch_row row = load_row(args.batch, blockIdx.x);
    bool for_ring = blockIdx.y >= parts;
    int part = for_ring ? blockIdx.y - parts + ATTENTION_PART : blockIdx.y;
    const compressor &source = part == INDEX_PART ? cache.index : cache.attention;
    if (row.position < 0) {
        wait_for_inputs();
    } else if (part == WINDOW_PART) {
        store_window_entry(args, row, commit);
    } else if (for_ring) {
        wait_for_inputs();
        commit_inputs(source, cache.ratio, row);
    } else if (((row.position + 1) & (cache.ratio - 1)) == 0 &&
               (part == ATTENTION_PART || threadIdx.x < WARP)) {
        compress(args, source, row, part == INDEX_PART);
    }
}

__global__ void __launch_bounds__(THREADS)
    commit_rings(const __grid_constant__ commit_rings_args args) {
    start_next();
    const sparse_cache &cache = args.cache;
    batch_row row = load_row(args.batch, blockIdx.x);
    wait_for_inputs();
    if (row.position < 0)
        return;
    if (row.ahead < WINDOW_SLOTS && threadIdx.x < entry_bytes(cache.packed) / sizeof(uint4))
        reinterpret_cast<uint4 *>(window_entry(cache, row.slot, row.position))[threadIdx.x] =
            reinterpret_cast<const uint4 *>(entry_at(cache, cache.fresh, blockIdx.x))[threadIdx.x];
    if (cache.ratio == 0 || row.ahead >= compressor_slots(cache.ratio))
        return;
    commit_inputs(cache.attention, cache.ratio, row);
    if (cache.ratio == OVERLAP_RATIO)
        commit_inputs(cache.index, cache.ratio, row);
}

} // namespace

void cuda_store_entries(device *dev, const store_entries_args *args) {
    bool commit = args->batch.max_run <= RING_SLACK;
    unsigned parts = part_count(args->cache);
    launch(dev, store_entries, {dim3(args->batch.count, commit ? 2 * parts - 1 : parts), THREADS},
           *args, parts, commit);
}

void cuda_commit_rings(device *dev, const commit_rings_args *args) {
    if (args->batch.max_run > RING_SLACK)
        launch(dev, commit_rings, {dim3(args->batch.count), THREADS}, *args);
}
