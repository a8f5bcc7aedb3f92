// Finding a token in the ordinary decoder's cache.
#pragma once

#include "kernels/attention.h"

enum {
    MAX_HEAD_DIM = 256
};

// Keys or values, as rows of one head of one token.
static inline tensor kv_rows(const kv_cache *cache, void *pages) {
    return (tensor){pages, cache->type, cache->head_dim};
}

static inline size_t kv_row(const batch *rows, const kv_cache *cache, int slot, int head,
                            int position) {
    return (batch_page(rows, slot, position) * cache->kv_heads + head) * rows->page_tokens +
           position % rows->page_tokens;
}
