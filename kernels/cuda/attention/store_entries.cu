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

__device__ float4 *ring_inputs(const compressor &source, int ratio, int slot, int position) {
    // Spelt out so that both remainders are by constants.
    int place = ratio == OVERLAP_RATIO ? position % compressor_slots(OVERLAP_RATIO)
                                       : position % compressor_slots(SPARSE_PAGE_TOKENS);
    size_t index = (size_t)slot * compressor_slots(ratio) + place;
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

// One channel's softmax-weighted mean, so far.
struct pooled_channel {
    float peak = NO_LOGIT, total = 0, sum = 0;

    __device__ void add(float gate, float value) {
        float smaller = expf(-fabsf(gate - peak));
        float kept = gate > peak ? smaller : 1.0f, weight = gate > peak ? 1.0f : smaller;
        peak = fmaxf(peak, gate);
        total = total * kept + weight;
        sum = sum * kept + weight * value;
    }
};

// Four channels of the entry that a row completes.
struct pool {
    const compressor &source;
    int ratio, width, row_index;
    batch_row row;
    pooled_channel channels[4];

    // Adds positions first .. end - 1, which are all in the step or all in the ring.
    __device__ void add(int first, int end, bool in_step) {
        constexpr int AT_ONCE = 6;
        int quads = source.values.width / 4;
        for (; first < end; first += AT_ONCE) {
            float4 values[AT_ONCE], gates[AT_ONCE], biases[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                int position = first + i, distance = row.position - position;
                if (position >= end)
                    break;
                bool second_half = ratio == OVERLAP_RATIO && distance < OVERLAP_RATIO;
                int quad = threadIdx.x + (second_half ? width / 4 : 0);
                const float4 *ring = ring_inputs(source, ratio, row.slot, position);
                values[i] = __ldcg(
                    quad + (in_step ? step_inputs(source.values, row_index - distance) : ring));
                gates[i] = __ldcg(quad + (in_step ? step_inputs(source.gates, row_index - distance)
                                                  : ring + quads));
                biases[i] = __ldg(reinterpret_cast<const float4 *>(source.position_bias) +
                                  (position & (ratio - 1)) * quads + quad);
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                if (first + i >= end)
                    break;
                float4 gate = gates[i] + biases[i];
                channels[0].add(gate.x, values[i].x);
                channels[1].add(gate.y, values[i].y);
                channels[2].add(gate.z, values[i].z);
                channels[3].add(gate.w, values[i].w);
            }
        }
    }

    __device__ float4 mean() const {
        return {channels[0].sum / channels[0].total, channels[1].sum / channels[1].total,
                channels[2].sum / channels[2].total, channels[3].sum / channels[3].total};
    }
};

// The whole block writes the entry to `first` and, unless it is null, to `second`.
__device__ void write_entry(bool packed, float4 v, char *first, char *second) {
    int quad = threadIdx.x;
    float scale = e4m3_group_scale(warp_max<KV8_GROUP / 4>(
        fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)))));
    float4 scaled = e8m0_decode(254 - e8m0_encode(scale)) * v;
    auto write = [&](char *to) {
        auto *entry = reinterpret_cast<packed_entry *>(to);
        if (!packed) {
            reinterpret_cast<float4 *>(to)[quad] = v;
        } else if (quad < CODED_DIM / 4) {
            reinterpret_cast<uint32_t *>(entry->codes)[quad] =
                pack_e4m3(scaled.x, scaled.y) | (uint32_t)pack_e4m3(scaled.z, scaled.w) << 16;
            if (quad % (KV8_GROUP / 4) == 0)
                entry->scales[quad / (KV8_GROUP / 4)] = e8m0_encode(scale);
        } else {
            int index = quad - CODED_DIM / 4;
            reinterpret_cast<uint2 *>(entry->rotated)[index] = {pack_bf16(v.x, v.y),
                                                                pack_bf16(v.z, v.w)};
            if (CODED_GROUPS + index < (int)sizeof entry->scales)
                entry->scales[CODED_GROUPS + index] = 0;
        }
    };
    write(first);
    if (second)
        write(second);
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
    wait_for_inputs();
    float4 v = step_inputs(args.latent, blockIdx.x)[threadIdx.x];
    v = inverse_rms(block_sum(dot(v, v)), ENTRY_DIM, cache.epsilon) * v * gain;
    write_entry(cache.packed, turn.forwards(v), entry_at(cache, cache.fresh, blockIdx.x),
                commit ? window_entry(cache, row.slot, row.position) : nullptr);
}

// For a row that completes an entry. An index key needs only the first warp.
__device__ void compress(const store_entries_args &args, const compressor &source, batch_row row,
                         bool is_index) {
    const sparse_cache &cache = args.cache;
    int ratio = cache.ratio, width = is_index ? INDEX_DIM : ENTRY_DIM;
    int index = complete_entries(cache, row.position) - 1;
    char *to = is_index
                   ? index_page(cache, load_page(args.batch, row.slot, index / INDEX_PAGE_KEYS))
                   : compressed_entry(args.batch, cache, row.slot, index);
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
        write_entry(cache.packed, v, to, nullptr);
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
    } else {
        wait_for_inputs();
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
