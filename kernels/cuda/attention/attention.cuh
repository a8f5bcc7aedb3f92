// The forms of the attention operations, and what their kernels share. dispatch.cu chooses.
#pragma once

#include "cuda/primitives.cuh"

// Float32 arithmetic, for every valid shape and type.
void plain_paged_attention(device *dev, const paged_attention_args &args);
void plain_sparse_attention(device *dev, const sparse_attention_args &args);

// On tensor cores, for BF16 activations.
bool tiled_takes(const paged_attention_args &args);
void tiled_paged_attention(device *dev, const paged_attention_args &args);

// On tensor cores, for BF16 activations and a packed cache. The narrow form spreads a few rows
// over many SMs; the wide one gives an SM a whole row.
constexpr int NARROW_HEADS = 8, WIDE_HEADS = 64; // to a block
void narrow_sparse_attention(device *dev, const sparse_attention_args &args);
void wide_sparse_attention(device *dev, const sparse_attention_args &args);

// The indexer's scores for some adjacent rows of a batch, as ordered_key gives them. They are right
// up to a positive factor, and written only for rows that have more entries than picks.
struct score_slab {
    uint32_t *keys; // [rows][stride]
    int first_row, rows;
    int stride; // a multiple of SCORE_TILE
};

constexpr int SCORE_TILE = 64;
void score_entries(device *dev, const select_entries_args &args, const score_slab &slab);
void pick_entries(device *dev, const select_entries_args &args, const score_slab &slab);

// Softmaxes work in base 2. Their running maximum starts finite, so that masked logits, which are
// minus infinity, never meet another infinity.
constexpr float LOG2_E = 1.4426950408889634f;
constexpr float NO_LOGIT = -1e30f;

// These two may be called before wait_for_inputs().
__device__ __forceinline__ batch_row load_row(const batch &rows, int index) {
    int4 row = __ldcg(reinterpret_cast<const int4 *>(rows.rows) + index);
    return {row.x, row.y, row.z, row.w};
}

__device__ __forceinline__ int load_page(const batch &rows, int slot, int page_index) {
    return __ldcg(rows.page_table + (size_t)slot * rows.page_stride + page_index);
}

// Where a position's key or value starts, in elements.
__device__ __forceinline__ size_t kv_offset(const batch &rows, const kv_cache &cache, int slot,
                                            int kv_head, int position) {
    size_t page = load_page(rows, slot, position >> (__ffs(rows.page_tokens) - 1));
    return ((page * cache.kv_heads + kv_head) * rows.page_tokens +
            (position & (rows.page_tokens - 1))) *
           cache.head_dim;
}

// (cos, sin). Angles reach a million radians, which the fast intrinsics cannot reduce.
__device__ __forceinline__ float2 turn_by(int position, float frequency) {
    float2 turn;
    sincosf((float)position * frequency, &turn.y, &turn.x);
    return turn;
}

__device__ __forceinline__ float2 rotate(float2 pair, float2 turn) {
    return {__fmul_rn(pair.x, turn.x) - __fmul_rn(pair.y, turn.y),
            __fmul_rn(pair.x, turn.y) + __fmul_rn(pair.y, turn.x)};
}

__device__ __forceinline__ float2 rotate_back(float2 pair, float2 turn) {
    return rotate(pair, {turn.x, -turn.y});
}

__device__ __forceinline__ uint32_t rotate_bf16(uint32_t pair, float2 turn) {
    float2 turned = rotate(unpack_bf16(pair), turn);
    return pack_bf16(turned.x, turned.y);
}

__device__ __forceinline__ float inverse_rms(float squares, int count, float epsilon) {
    return 1.0f / sqrtf(squares / (float)count + epsilon);
}
