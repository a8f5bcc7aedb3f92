// Finding and unpacking the entries of a sparse cache.
#pragma once

#include "attention.cuh"
#include "cuda/cluster.cuh"
#include "instructions.cuh"

constexpr int CODED_DIM = ENTRY_DIM - ROTARY_DIM;
constexpr int CODED_GROUPS = CODED_DIM / KV8_GROUP;
constexpr int ROTARY_PAIRS = ROTARY_DIM / 2;
constexpr float ENTRY_LOGIT_SCALE = 0.044194173824159216f * LOG2_E; // 1 / sqrt(ENTRY_DIM)
static_assert(ROTARY_PAIRS == WARP && ROTARY_DIM == KV8_GROUP);

__device__ __forceinline__ char *entry_at(const sparse_cache &cache, void *entries, size_t index) {
    return static_cast<char *>(entries) + index * entry_bytes(cache.packed);
}

__device__ __forceinline__ char *window_entry(const sparse_cache &cache, int slot, int position) {
    return entry_at(cache, cache.window, (size_t)slot * WINDOW_SLOTS + position % WINDOW_SLOTS);
}

__device__ __forceinline__ char *compressed_entry(const batch &rows, const sparse_cache &cache,
                                                  int slot, int index) {
    int shift = __ffs(SPARSE_PAGE_TOKENS) - __ffs(cache.ratio); // log2 of the entries in a page
    size_t page = load_page(rows, slot, index >> shift);
    return entry_at(cache, cache.attention.pages, (page << shift) + (index & ((1 << shift) - 1)));
}

__device__ __forceinline__ char *index_page(const sparse_cache &cache, int page) {
    return static_cast<char *>(cache.index.pages) + (size_t)page * index_page_bytes(cache.packed);
}

// How many compressed entries a row can see; none for padding.
__device__ __forceinline__ int complete_entries(const sparse_cache &cache, int position) {
    return cache.ratio ? (position + 1) >> (__ffs(cache.ratio) - 1) : 0;
}

// What a row attends to: WINDOW places from its own position backwards, then the compressed ones.
struct entry_list {
    const sparse_attention_args &args;
    int row_index;
    batch_row row;
    int complete, length;

    __device__ entry_list(const sparse_attention_args &args, int row_index)
        : args(args), row_index(row_index), row(load_row(args.batch, row_index)),
          complete(complete_entries(args.cache, row.position)),
          length(WINDOW + (args.picks ? args.pick_count : complete)) {}

    // Null where the place is empty. Picks are read only for places past the window.
    __device__ const char *operator[](int place) const {
        if (place < WINDOW) {
            if (place <= row.back)
                return entry_at(args.cache, args.cache.fresh, row_index - place);
            return place <= row.position ? window_entry(args.cache, row.slot, row.position - place)
                                         : nullptr;
        }
        if (place >= length)
            return nullptr;
        int index = args.picks ? pick(place - WINDOW) : place - WINDOW;
        return index >= 0 && index < complete
                   ? compressed_entry(args.batch, args.cache, row.slot, index)
                   : nullptr;
    }

    __device__ int pick(int number) const {
        return __ldcg(args.picks + (size_t)row_index * args.pick_count + number);
    }
};

// A pair of BF16 that are both 2^(code - 127 + shift), or infinite if that is too large.
__device__ __forceinline__ uint32_t scale_pair(uint32_t code, uint32_t shift) {
    return min(code + shift, 255u) * 0x00800080u;
}

// Sixteen E4M3 codes times their E8M0 scale, as BF16 pairs. A code's bits, moved into a BF16's
// fields, are its value times 2^-120, subnormals included; so this is exact for groups whose peak
// is at most 57,344, and entries are normed.
__device__ __forceinline__ void unpack_codes(uint4 codes, uint32_t scale, uint4 &low, uint4 &high) {
    uint32_t factors = scale_pair(scale, 120);
    auto pair = [&](uint32_t word, uint32_t selectors) {
        return multiply_bf16(permute_bytes(word, selectors) << 4 & 0x87f087f0u, factors);
    };
    constexpr uint32_t FIRST = 0x9180, SECOND = 0xb3a2; // two bytes, each extended by its sign
    low = {pair(codes.x, FIRST), pair(codes.x, SECOND), pair(codes.y, FIRST),
           pair(codes.y, SECOND)};
    high = {pair(codes.z, FIRST), pair(codes.z, SECOND), pair(codes.w, FIRST),
            pair(codes.w, SECOND)};
}

__device__ __forceinline__ float add_squares(float sum, uint4 pairs) {
    float4 low = unpack_bf16(uint2{pairs.x, pairs.y}), high = unpack_bf16(uint2{pairs.z, pairs.w});
    return sum + dot(low, low) + dot(high, high);
}

// Four pairs; `turns` begins at the first one's.
__device__ __forceinline__ uint4 rotate_bf16(uint4 pairs, const float2 *turns) {
    return {rotate_bf16(pairs.x, turns[0]), rotate_bf16(pairs.y, turns[1]),
            rotate_bf16(pairs.z, turns[2]), rotate_bf16(pairs.w, turns[3])};
}

// The turns of elements column .. column + 3 of a vector of `width`: none before its rotary part.
struct quad_turn {
    float2 low = {1, 0}, high = {1, 0};

    __device__ quad_turn(const sparse_cache &cache, int position, int column, int width) {
        int pair = (column - (width - ROTARY_DIM)) / 2;
        if (pair >= 0) {
            low = turn_by(position, cache.frequencies[pair]);
            high = turn_by(position, cache.frequencies[pair + 1]);
        }
    }

    __device__ float4 forwards(float4 v) const {
        float2 a = rotate({v.x, v.y}, low), b = rotate({v.z, v.w}, high);
        return {a.x, a.y, b.x, b.y};
    }

    __device__ float4 backwards(float4 v) const {
        float2 a = rotate_back({v.x, v.y}, low), b = rotate_back({v.z, v.w}, high);
        return {a.x, a.y, b.x, b.y};
    }
};

// The Hadamard transform of INDEX_DIM elements, of which adjacent lanes hold `Count` each.
template <int Count>
__device__ __forceinline__ void hadamard(float (&values)[Count]) {
#pragma unroll
    for (int step = 1; step < Count; step *= 2)
#pragma unroll
        for (int i = 0; i < Count; i++)
            if (!(i & step)) {
                float first = values[i], second = values[i + step];
                values[i] = first + second;
                values[i + step] = first - second;
            }
#pragma unroll
    for (int step = 1; step < INDEX_DIM / Count; step *= 2) {
        float sign = threadIdx.x & step ? -1.0f : 1.0f;
#pragma unroll
        for (int i = 0; i < Count; i++)
            values[i] = fmaf(sign, values[i], __shfl_xor_sync(ALL_LANES, values[i], step));
    }
#pragma unroll
    for (int i = 0; i < Count; i++)
        values[i] *= 0.08838834764831845f; // 1 / sqrt(INDEX_DIM)
}

// The same for a warp that holds four elements a lane, and then the scale of the lane's Q4 group.
__device__ __forceinline__ float hadamard_and_scale(float4 &v) {
    float values[] = {v.x, v.y, v.z, v.w};
    hadamard(values);
    v = {values[0], values[1], values[2], values[3]};
    return e2m1_group_scale(warp_max<Q4_GROUP / 4>(
        fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)))));
}

// `value` as Q4 holds it in a group of this scale. E2M1's step is half the power of two below the
// value, or half the scale; adding a number whose last bit has that weight does the rounding.
__device__ __forceinline__ float round_to_q4(float value, float scale) {
    float power = fmaxf(__uint_as_float(__float_as_uint(value) & 0x7f800000u), scale);
    return fmaf(power, -0x1.8p22f, fmaf(power, 0x1.8p22f, value));
}
