// The indexer's scores.
#include "entries.cuh"
#include "panel.cuh"

namespace {

constexpr int THREADS = 2 * WARPGROUP;

// A warp's lanes hold four elements each.
__device__ float4 load_index_key(const sparse_cache &cache, int page, int key) {
    int quad = threadIdx.x % WARP;
    const char *keys = index_page(cache, page);
    if (!cache.packed)
        return reinterpret_cast<const float4 *>(keys)[key * (INDEX_DIM / 4) + quad];
    auto *packed = reinterpret_cast<const packed_index_page *>(keys);
    uint32_t codes = reinterpret_cast<const uint16_t *>(packed->codes[key])[quad];
    return e8m0_decode(packed->scales[key][quad / (Q4_GROUP / 4)]) *
           float4{e2m1_decode(codes & 15), e2m1_decode(codes >> 4 & 15),
                  e2m1_decode(codes >> 8 & 15), e2m1_decode(codes >> 12)};
}

// A warp scores a few keys at a time against one head after another.
__global__ void __launch_bounds__(THREADS)
    score_plainly(select_entries_args args, score_slab slab) {
    constexpr int KEYS = SCORE_TILE / (THREADS / WARP);
    start_next();
    wait_for_inputs();
    const sparse_cache &cache = args.cache;
    int row_index = slab.first_row + blockIdx.y, lane = threadIdx.x % WARP;
    batch_row row = load_row(args.batch, row_index);
    int count = complete_entries(cache, row.position);
    if (count <= args.pick_count)
        return;
    quad_turn turn(cache, row.position, 4 * lane, INDEX_DIM);
    for (int first = blockIdx.x * SCORE_TILE + threadIdx.x / WARP * KEYS; first < count;
         first += gridDim.x * SCORE_TILE) {
        int page = load_page(args.batch, row.slot, first / INDEX_PAGE_KEYS);
        float4 keys[KEYS];
        float scores[KEYS] = {};
#pragma unroll
        for (int i = 0; i < KEYS; i++)
            keys[i] = load_index_key(cache, page, min(first + i, count - 1) % INDEX_PAGE_KEYS);
        for (int head = 0; head < args.queries.width / INDEX_DIM; head++) {
            float4 q = turn.forwards(load4(args.queries, row_index, head * INDEX_DIM + 4 * lane));
            if (cache.packed) {
                float scale = hadamard_and_scale(q);
                q = {round_to_q4(q.x, scale), round_to_q4(q.y, scale), round_to_q4(q.z, scale),
                     round_to_q4(q.w, scale)};
            }
            float weight = tensor_load(args.head_weights, row_index, head);
#pragma unroll
            for (int i = 0; i < KEYS; i++)
                scores[i] += weight * relu(warp_sum(dot(q, keys[i])));
        }
#pragma unroll
        for (int i = 0; i < KEYS; i++)
            if (lane == i)
                slab.keys[(size_t)blockIdx.y * slab.stride + first + i] = ordered_key(scores[i]);
    }
}

// The tuned kernel multiplies SCORE_TILE keys, unpacked in a warpgroup's registers, by all heads'
// queries in shared memory. Thread (g, t) = (lane / 4, lane % 4) holds Q4 group t of keys g and
// g + 8, so the sum runs in an order of its own: the thread's pair i, elements 8 * (i / 4) + i % 4
// and four later, is at columns 8 * i + 2 * t.
constexpr int MOST_HEADS = 64;
constexpr int GROUP_PAIRS = Q4_GROUP / 2;

struct key_group {
    uint4 codes;
    uint32_t scale;
};

__device__ key_group load_key_group(const sparse_cache &cache, int page, int key) {
    auto *keys = static_cast<const packed_index_page *>(cache.index.pages) + page;
    int group = threadIdx.x % 4;
    return {__ldcg(reinterpret_cast<const uint4 *>(keys->codes[key]) + group),
            __ldcg(&keys->scales[key][group])};
}

// An E2M1 code's bits, moved into a BF16's fields, are its value times 2^-126. Scaling back by only
// 2^96 leaves room for scales up to 2^31, and shrinks all scores alike.
__device__ void unpack_key_group(key_group group, uint32_t (&pairs)[GROUP_PAIRS]) {
    uint32_t factors = scale_pair(group.scale, 96);
    uint32_t words[] = {group.codes.x, group.codes.y, group.codes.z, group.codes.w};
#pragma unroll
    for (int i = 0; i < GROUP_PAIRS; i++) {
        uint32_t codes = words[i / 4] >> (i & 2) * 4 & 0x000f000fu << (i & 1) * 4;
        // Two copies, one with the magnitude in place and one with the sign.
        pairs[i] = multiply_bf16(codes * (0x1040u >> (i & 1) * 4) & 0x81c081c0u, factors);
    }
}

// Four threads take a head.
__device__ void prepare_queries(const select_entries_args &args, int row_index, const float2 *turns,
                                panel (&queries)[2], float *weights) {
    int head = threadIdx.x / 4, group = threadIdx.x % 4;
    bool present = head < args.queries.width / INDEX_DIM;
    auto *source = static_cast<const uint4 *>(args.queries.data) +
                   (size_t)row_index * (args.queries.width / 8) + 4 * threadIdx.x;
    float values[Q4_GROUP];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint4 pairs = present ? source[i] : uint4{};
        uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
        for (int j = 0; j < 4; j++) {
            values[8 * i + 2 * j] = unpack_bf16(words[j]).x;
            values[8 * i + 2 * j + 1] = unpack_bf16(words[j]).y;
        }
    }
    auto *head_weights = static_cast<const float *>(args.head_weights.data);
    float weight = present ? head_weights[(size_t)row_index * args.head_weights.width + head] : 0;
    if (group >= 2)
#pragma unroll
        for (int i = 0; i < GROUP_PAIRS; i++) {
            float2 pair =
                rotate({values[2 * i], values[2 * i + 1]}, turns[(group - 2) * GROUP_PAIRS + i]);
            values[2 * i] = pair.x;
            values[2 * i + 1] = pair.y;
        }
    hadamard(values);
    float peaks[4] = {};
#pragma unroll
    for (int i = 0; i < Q4_GROUP; i++)
        peaks[i % 4] = fmaxf(peaks[i % 4], fabsf(values[i]));
    float scale = e2m1_group_scale(fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])));
#pragma unroll
    for (int i = 0; i < GROUP_PAIRS; i++) {
        int element = 8 * (i / 4) + i % 4;
        reinterpret_cast<uint32_t *>(&queries[i / 8].chunk(head, i % 8))[group] =
            pack_bf16(round_to_q4(values[element], scale), round_to_q4(values[element + 4], scale));
    }
    if (group == 0)
        weights[head] = weight;
    publish_shared();
}

__global__ void __launch_bounds__(THREADS, 2)
    score_on_tensor_cores(select_entries_args args, score_slab slab) {
    __shared__ panel queries[2];
    __shared__ float2 turns[ROTARY_PAIRS], weights[MOST_HEADS / 2];
    start_next();
    const sparse_cache &cache = args.cache;
    int row_index = slab.first_row + blockIdx.y, lane = threadIdx.x % WARP;
    batch_row row = load_row(args.batch, row_index);
    int count = complete_entries(cache, row.position);
    if (count <= args.pick_count || blockIdx.x * SCORE_TILE >= count) {
        wait_for_inputs();
        return;
    }

    // A tile's keys past the count come from the last page in use, and their scores are not read.
    int warpgroup = warpgroup_index();
    int tile = (blockIdx.x + warpgroup * gridDim.x) * SCORE_TILE;
    int step = THREADS / WARPGROUP * gridDim.x * SCORE_TILE;
    int key = threadIdx.x % WARPGROUP / WARP * 16 + lane / 4;
    auto page_of = [&](int first) {
        return load_page(args.batch, row.slot, min(first + key, count - 1) / INDEX_PAGE_KEYS);
    };
    key_group groups[2];
    auto load_keys = [&](int page) {
        groups[0] = load_key_group(cache, page, key % INDEX_PAGE_KEYS);
        groups[1] = load_key_group(cache, page, key % INDEX_PAGE_KEYS + 8);
    };
    int next_page = page_of(tile + step);
    load_keys(page_of(tile));
    if (threadIdx.x < ROTARY_PAIRS)
        turns[lane] = turn_by(row.position, cache.frequencies[lane]);
    __syncthreads();
    wait_for_inputs();
    prepare_queries(args, row_index, turns, queries, &weights[0].x);
    __syncthreads();

    for (; tile < count; tile += step) {
        uint32_t upper[GROUP_PAIRS], lower[GROUP_PAIRS];
        unpack_key_group(groups[0], upper);
        unpack_key_group(groups[1], lower);
        uint4 fragments[INDEX_DIM / 16];
#pragma unroll
        for (int i = 0; i < INDEX_DIM / 16; i++) {
            fragments[i] = {upper[2 * i], lower[2 * i], upper[2 * i + 1], lower[2 * i + 1]};
            pin(fragments[i]);
        }
        panel_sums products = {};
        pin(products);
        begin_multiplying();
#pragma unroll
        for (int i = 0; i < INDEX_DIM / 16; i++)
            multiply_panel<false>(products, fragments[i], queries[i / 4].columns(i % 4));
        finish_multiplying();
        pin(products);
        if (tile + step < count) {
            load_keys(next_page);
            next_page = page_of(tile + 2 * step);
        }

        float scores[2] = {};
#pragma unroll
        for (int j = 0; j < MOST_HEADS / 8; j++) {
            float2 weight = weights[4 * j + lane % 4];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                scores[i] += weight.x * relu(products[4 * j + 2 * i]);
                scores[i] += weight.y * relu(products[4 * j + 2 * i + 1]);
            }
        }
        scores[0] = warp_sum<4>(scores[0]);
        scores[1] = warp_sum<4>(scores[1]);
        if (lane % 4 < 2)
            slab.keys[(size_t)blockIdx.y * slab.stride + tile + key + 8 * (lane % 4)] =
                ordered_key(lane % 4 ? scores[1] : scores[0]);
    }
}

} // namespace

void score_entries(device *dev, const select_entries_args &args, const score_slab &slab) {
    bool tuned = args.cache.packed && args.queries.type == ELEMENT_BF16 &&
                 args.queries.width <= MOST_HEADS * INDEX_DIM;
    // Every block prepares its row's queries again, so rows are split only to fill the GPU.
    int most = MIN(multiprocessors(dev), slab.stride / SCORE_TILE);
    int splits = MIN(MAX(2 * multiprocessors(dev) / slab.rows, 1), most);
    launch(dev, tuned ? score_on_tensor_cores : score_plainly, {dim3(splits, slab.rows), THREADS},
           args, slab);
}
