// DeepSeek-V4's cache: where entries and index keys are, and how they are packed.
#pragma once

#include "cpu/rows.h"
#include "cpu/vector/forms.h"
#include "kernels/sparse_attention.h"

enum {
    ROTARY_PAIRS = ROTARY_DIM / 2
};

static inline void *fresh_entry(const sparse_cache *cache, int row) {
    return (char *)cache->fresh + (size_t)row * entry_bytes(cache->packed);
}

static inline void *window_entry(const sparse_cache *cache, int slot, int position) {
    size_t index = (size_t)slot * WINDOW_SLOTS + position % WINDOW_SLOTS;
    return (char *)cache->window + index * entry_bytes(cache->packed);
}

static inline void *compressed_entry(const sparse_cache *cache, const batch *rows, int slot,
                                     int entry) {
    int per_page = SPARSE_PAGE_TOKENS / cache->ratio;
    size_t index = batch_page(rows, slot, entry * cache->ratio) * per_page + entry % per_page;
    return (char *)cache->attention.pages + index * entry_bytes(cache->packed);
}

static inline void *index_page(const sparse_cache *cache, const batch *rows, int slot, int entry) {
    size_t page = batch_page(rows, slot, entry * OVERLAP_RATIO);
    return (char *)cache->index.pages + page * index_page_bytes(cache->packed);
}

// A position's values, followed by its gates.
static inline float *ring_inputs(const compressor *source, int ratio, int slot, int position) {
    size_t slots = (size_t)compressor_slots(ratio);
    return source->ring + (slot * slots + position % slots) * 2 * source->values.width;
}

// Turns the last ROTARY_DIM of `width` values.
void rotate_tail(const rotation *rotations, float *values, int width);

void entry_store(bool packed, const float *values, void *entry);
void entry_load(const vector_forms *forms, bool packed, const void *entry, float *values);

// It spoils `values`.
void index_key_store(bool packed, float *values, void *page, int key);
void index_key_load(const vector_forms *forms, bool packed, const void *page, int key,
                    float *values);
// Gives a query what packing gives a key: the Hadamard transform, rounded to Q4.
void index_query_round(float *values);
