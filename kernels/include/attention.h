// Causal grouped-query attention over a paged cache, for the ordinary decoder.
#pragma once

#include "batch.h"
#include "tensor.h"

typedef struct kv_cache {
    void *keys, *values; // each [pages][kv_heads][page_tokens][head_dim]
    element_type type;
    int kv_heads;
    int head_dim; // a multiple of 16, up to 256
} kv_cache;

// Norms each head of queries and keys if there are gains, rotates pairs (i, i + head_dim / 2) by
// position * frequencies[i], and writes keys and values to their pages. Queries change in place.
typedef struct store_kv_args {
    batch batch;
    tensor queries, keys, values;
    const float *query_gain, *key_gain; // [head_dim], or NULL
    float epsilon;
    const float *frequencies; // [head_dim / 2]
    kv_cache cache;
} store_kv_args;

// Each row attends to its sequence's positions up to its own, which store_kv has written.
typedef struct paged_attention_args {
    batch batch;
    tensor queries; // heads * head_dim; adjacent heads share a KV head
    float scale;
    kv_cache cache;
    tensor output;
} paged_attention_args;
