// Qwen3.8-Flash-Next's tensors and their split, its state per sequence, and its working buffers.
#include "qwen4.h"

#include "worker/weights/host_weights.h"

#include <stdio.h>

enum {
    NAME_BYTES = 128
};

static const slice WHOLE = {SLICE_WHOLE, 0, 0};

// The checkpoint has a gain's difference from 1.
tensor_spec qwen4_gain_spec(int width) {
    return (tensor_spec){.rows = width, .random = {0, 0.1f}, .added = 1};
}

// Of a convolution: [channels][1][terms].
static tensor_spec kernel_spec(int channels, int terms, slice part) {
    tensor_spec spec = projection_spec(channels, terms, part);
    spec.stack = channels;
    return spec;
}

// The rows of some heads, in a tensor that has `before` other rows first.
static slice rows_of_heads(slice heads, int each, int before) {
    return (slice){SLICE_ROWS, before + heads.first * each, heads.count * each};
}

static slice columns_of_heads(slice heads, int each) {
    return (slice){SLICE_COLUMNS, heads.first * each, heads.count * each};
}

static void add_state(qwen4 *self, int layer, slice heads, state_piece piece) {
    piece.layer = layer;
    piece.first_head = heads.first;
    piece.heads = heads.count;
    ARRAY_PUSH(&self->base.state.pieces, piece);
}

// It needs all that it holds beside the slack.
static state_piece ring_piece(const char *name, void *pointer, size_t bytes, int slots) {
    return (state_piece){.kind = STATE_RING,
                         .name = name,
                         .pointer = pointer,
                         .bytes = bytes,
                         .ring_slots = slots,
                         .resume_positions = slots - RING_SLACK};
}

void qwen4_declare_gates(const qwen4 *self, weight_plan *weights, stream_gates *gates, bool injects,
                         const char *stem, const char *name) {
    int all = STREAMS * self->width;
    weights_floats(weights, &gates->gain, ELEMENT_BF16, qwen4_gain_spec(all),
                   "%s.%s.hc_norm.weight", stem, name);
    // Their results are divided by STREAMS.
    tensor_spec down = projection_spec(self->gate_rank, all, WHOLE);
    tensor_spec up = projection_spec(all, self->gate_rank, WHOLE);
    down.random.deviation *= STREAMS;
    down.wants_bf16 = up.wants_bf16 = true;
    weights_matrix(weights, &gates->down, MATRIX_BF16, down, "%s.%s.input_mix_weight_down", stem,
                   name);
    weights_matrix(weights, &gates->up, MATRIX_BF16, up, "%s.%s.input_mix_weight_up", stem, name);
    down.rows = STREAMS;
    if (injects)
        weights_matrix(weights, &gates->inject, MATRIX_BF16, down, "%s.%s.block_inject_weight",
                       stem, name);
}

// GGUF has each row as one short row for each value head of a key head. This rank's columns of
// those, end to end, are a row over its own heads, tiled.
static void declare_delta_output(qwen4 *self, weight_plan *weights, matrix *output, slice heads,
                                 const char *name) {
    delta_shape whole = self->whole_delta;
    self->tiles_value_heads = weights_present(weights, "%s.out_proj_tiled.weight", name);
    int folds = self->tiles_value_heads ? whole.group : 1;
    int each = whole.group / folds * whole.value_dim;
    weights_matrix(
        weights, output, MATRIX_BF16,
        projection_spec(self->width * folds, whole.key_heads * each, columns_of_heads(heads, each)),
        "%s.out_proj%s", name, self->tiles_value_heads ? "_tiled" : "");
    output->rows /= folds;
    output->cols *= folds;
}

static void declare_delta_net(qwen4 *self, weight_plan *weights, int index, const char *stem) {
    qwen4_delta *own = &self->layers[index].delta;
    delta_shape whole = self->whole_delta;
    slice heads = shard_slice(&self->base.shard, SLICE_ROWS, whole.key_heads, 1);
    int keys = whole.key_heads * whole.key_dim, group_values = whole.group * whole.value_dim;
    int values = whole.key_heads * group_values, value_heads = whole.key_heads * whole.group;
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%s.linear_attn", stem);

    const struct {
        matrix *projection;
        float **kernel;
        slice rows;
    } parts[] = {
        {&own->queries, &own->query_kernel, rows_of_heads(heads, whole.key_dim, 0)},
        {&own->keys, &own->key_kernel, rows_of_heads(heads, whole.key_dim, keys)},
        {&own->values, &own->value_kernel, rows_of_heads(heads, group_values, 2 * keys)},
    };
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        weights_matrix(weights, parts[i].projection, MATRIX_BF16,
                       projection_spec(2 * keys + values, self->width, parts[i].rows),
                       "%s.in_proj_qkv", name);
        weights_floats(weights, parts[i].kernel, ELEMENT_BF16,
                       kernel_spec(2 * keys + values, DELTA_KERNEL, parts[i].rows),
                       "%s.conv1d.weight", name);
    }
    weights_matrix(weights, &own->gates, MATRIX_BF16,
                   projection_spec(values, self->width, rows_of_heads(heads, group_values, 0)),
                   "%s.in_proj_z", name);
    slice each_head = rows_of_heads(heads, whole.group, 0);
    tensor_spec scalars = projection_spec(value_heads, self->width, each_head);
    weights_matrix(weights, &own->decays, MATRIX_BF16, scalars, "%s.in_proj_a", name);
    weights_matrix(weights, &own->rates, MATRIX_BF16, scalars, "%s.in_proj_b", name);
    // Some random heads forget at once, and some remember hundreds of positions.
    tensor_spec decay = {.rows = value_heads, .slice = each_head, .random = {-1.5f, 1.5f}};
    weights_floats(weights, &own->decay_logs, ELEMENT_BF16, decay, "%s.A_log", name);
    weights_floats(weights, &own->decay_bias, ELEMENT_BF16, decay, "%s.dt_bias", name);
    weights_floats(weights, &own->gain, ELEMENT_BF16, gain_spec(whole.value_dim), "%s.norm.weight",
                   name);
    declare_delta_output(self, weights, &own->output, heads, name);

    size_t input_bytes =
        element_bytes(activation_type(&self->base.shard)) * heads.count * delta_head_inputs(whole);
    add_state(self, index, heads,
              ring_piece("delta inputs", &own->inputs, input_bytes, DELTA_INPUT_SLOTS));
    add_state(self, index, each_head,
              (state_piece){.kind = STATE_RECURRENT,
                            .name = "delta states",
                            .pointer = &own->states,
                            .bytes = sizeof(float) * each_head.count * delta_state_floats(whole)});
}

// With more ranks than KV heads, a KV head is on several ranks, which deal out its query heads.
static void deal_heads(const qwen4 *self, slice *kv_heads, slice *heads) {
    const model_shard *shard = &self->base.shard;
    int group = self->heads / self->kv_heads;
    if (shard->ranks <= self->kv_heads) {
        *kv_heads = shard_slice(shard, SLICE_ROWS, self->kv_heads, 1);
        *heads = rows_of_heads(*kv_heads, group, 0);
        return;
    }
    int own = shard->rank * self->kv_heads / shard->ranks;
    int first_rank = CEIL_DIV(own * shard->ranks, self->kv_heads);
    model_shard sharers = {.rank = shard->rank - first_rank,
                           .ranks =
                               CEIL_DIV((own + 1) * shard->ranks, self->kv_heads) - first_rank};
    *kv_heads = (slice){SLICE_ROWS, own, 1};
    *heads = rows_of_heads(shard_slice(&sharers, SLICE_ROWS, group, 1), 1, own * group);
}

// Every rank runs the whole indexer: splitting it would cost a collective that grows with the
// context.
static void declare_indexer(qwen4 *self, weight_plan *weights, int index, const char *name) {
    qwen4_attention *own = &self->layers[index].attention;
    int dim = self->index_dim, queries = self->index_heads * dim;
    bool is_parted = weights_present(weights, "%s.indexer.index_k_proj.weight", name); // in GGUF
    slice key_rows = {SLICE_ROWS, is_parted ? 0 : queries, dim};
    weights_matrix(weights, &own->index_queries, MATRIX_BF16,
                   projection_spec(queries + (is_parted ? 0 : dim), self->width,
                                   (slice){SLICE_ROWS, 0, queries}),
                   "%s.indexer.index_%s_proj", name, is_parted ? "q" : "qk");
    weights_matrix(weights, &own->index_keys, MATRIX_BF16,
                   projection_spec(key_rows.first + dim, self->width, key_rows),
                   "%s.indexer.index_%s_proj", name, is_parted ? "k" : "qk");
    weights_floats(weights, &own->index_query_gain, ELEMENT_BF16, qwen4_gain_spec(dim),
                   "%s.indexer.q_layernorm.weight", name);
    weights_floats(weights, &own->index_key_gain, ELEMENT_BF16, qwen4_gain_spec(dim),
                   "%s.indexer.k_layernorm.weight", name);
    size_t page_bytes = element_bytes(own->cache.type) * QWEN4_PAGE_TOKENS / BLOCK_TOKENS * dim;
    add_state(self, index, WHOLE,
              (state_piece){.kind = STATE_PAGED,
                            .name = "block keys",
                            .pointer = &own->cache.blocks,
                            .bytes = page_bytes});
    add_state(self, index, WHOLE,
              ring_piece("open block", &own->cache.open, dim * sizeof(float), OPEN_BLOCK_SLOTS));
}

static void declare_attention(qwen4 *self, weight_plan *weights, int index, const char *stem) {
    qwen4_attention *own = &self->layers[index].attention;
    int dim = self->head_dim, width = self->width;
    slice kv_heads, heads;
    deal_heads(self, &kv_heads, &heads);
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%s.self_attn", stem);
    tensor_spec kv = projection_spec(self->kv_heads * dim, width, rows_of_heads(kv_heads, dim, 0));
    weights_matrix(weights, &own->queries, MATRIX_BF16,
                   projection_spec(2 * self->heads * dim, width, rows_of_heads(heads, 2 * dim, 0)),
                   "%s.q_proj", name);
    weights_matrix(weights, &own->keys, MATRIX_BF16, kv, "%s.k_proj", name);
    weights_matrix(weights, &own->values, MATRIX_BF16, kv, "%s.v_proj", name);
    // Averaging random values shrinks them; this keeps attention's share of the result visible.
    tensor_spec output = projection_spec(width, self->heads * dim, columns_of_heads(heads, dim));
    output.random.deviation *= 4;
    weights_matrix(weights, &own->output, MATRIX_BF16, output, "%s.o_proj", name);
    weights_floats(weights, &own->query_gain, ELEMENT_BF16, qwen4_gain_spec(dim),
                   "%s.q_norm.weight", name);
    weights_floats(weights, &own->key_gain, ELEMENT_BF16, qwen4_gain_spec(dim), "%s.k_norm.weight",
                   name);

    own->cache = (block_cache){.type = activation_type(&self->base.shard),
                               .kv_heads = kv_heads.count,
                               .head_dim = dim,
                               .index_dim = self->index_dim,
                               .shift = index == self->base.layer_count};
    size_t page_bytes = element_bytes(own->cache.type) * QWEN4_PAGE_TOKENS * 2 * kv.slice.count;
    add_state(self, index, kv_heads,
              (state_piece){.kind = STATE_PAGED,
                            .name = "keys and values",
                            .pointer = &own->cache.tokens,
                            .bytes = page_bytes});
    declare_indexer(self, weights, index, name);
}

static void declare_table(const qwen4 *self, weight_plan *weights, qwen4_ngrams *own,
                          const char *stem) {
    ngram_hashes *hashes = &own->hashes;
    weights_integers(weights, hashes->multipliers, NGRAM_TOKENS,
                     (integer_range){.most = INT64_MAX / self->base.vocab_size},
                     "%s.ple.ple_embedding.layer_multipliers", stem);
    weights_integers(weights, hashes->offsets, hashes->heads,
                     (integer_range){.most = own->table_rows - 1},
                     "%s.ple.ple_embedding.ngram_heads_offsets", stem);
    weights_integers(weights, hashes->sizes, hashes->heads,
                     (integer_range){1, own->table_rows, hashes->offsets},
                     "%s.ple.ple_embedding.ngram_heads_vocab_sizes", stem);
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%s.ple.ple_embedding.ngram_embedding", stem);
    table_spec spec = {.rows = own->table_rows,
                       .cols = self->ngram_width / hashes->heads,
                       .parts = self->table_parts,
                       .random = {0, 1},
                       .most_rows = self->base.shard.max_rows * hashes->heads};
    weights_host_table(weights, &own->table, spec, name);
}

static void declare_ngrams(qwen4 *self, weight_plan *weights, int index, const char *stem) {
    qwen4_ngrams *own = &self->layers[index].ngrams;
    int all = STREAMS * self->width;
    declare_table(self, weights, own, stem);
    weights_matrix(weights, &own->keys, MATRIX_BF16, projection_spec(all, self->ngram_width, WHOLE),
                   "%s.ple.key_proj", stem);
    weights_matrix(weights, &own->values, MATRIX_BF16,
                   projection_spec(self->width, self->ngram_width, WHOLE), "%s.ple.value_proj",
                   stem);
    weights_floats(weights, &own->key_gain, ELEMENT_BF16, qwen4_gain_spec(all),
                   "%s.ple.norm_key.weight", stem);
    weights_floats(weights, &own->query_gain, ELEMENT_BF16, qwen4_gain_spec(all),
                   "%s.ple.norm_query.weight", stem);
    weights_floats(weights, &own->value_gain, ELEMENT_BF16, qwen4_gain_spec(all),
                   "%s.ple.norm_conv.weight", stem);
    weights_floats(weights, &own->kernel, ELEMENT_BF16, kernel_spec(all, NGRAM_KERNEL, WHOLE),
                   "%s.ple.conv1d.weight", stem);
    add_state(self, index, WHOLE,
              ring_piece("latest tokens", &own->token_ring, sizeof(kept_token), NGRAM_TOKEN_SLOTS));
    size_t row_bytes = all * element_bytes(activation_type(&self->base.shard));
    add_state(self, index, WHOLE, ring_piece("n-gram values", &own->ring, row_bytes, NGRAM_SLOTS));
}

static void declare_experts(qwen4 *self, weight_plan *weights, device_arena *buffers, int index,
                            const char *stem) {
    const model *base = &self->base;
    qwen4_layer *layer = &self->layers[index];
    tensor_spec gate = projection_spec(base->expert_count, self->width, WHOLE);
    gate.wants_bf16 = true;
    weights_matrix(weights, &layer->router, MATRIX_BF16, gate, "%s.mlp.gate", stem);
    gate.rows = 1;
    weights_matrix(weights, &layer->shared_gate, MATRIX_BF16, gate, "%s.mlp.shared_expert_gate",
                   stem);
    char name[NAME_BYTES];
    expert_spec spec = {MATRIX_BF16, self->width, self->shared_hidden, "gate_proj", "up_proj",
                        "down_proj", false};
    snprintf(name, sizeof name, "%s.mlp.shared_expert", stem);
    int unit = hidden_unit(weights, &spec, name);
    declare_expert(weights, &layer->shared, &spec,
                   shard_slice(&base->shard, SLICE_ROWS, spec.hidden, unit), name);

    // The releases stack their experts of BF16, which in that of NVFP4 are the drafter's.
    snprintf(name, sizeof name, "%s.mlp.experts", stem);
    spec.hidden = self->expert_hidden;
    if (index < base->layer_count || self->expert_format != MATRIX_NVFP4)
        spec.format = self->expert_format;
    if (weights_present(weights, "%s.gate_up_proj", name) ||
        (spec.format == MATRIX_BF16 && !weights_present(weights, "%s.0.up_proj.weight", name))) {
        spec.gate = "gate_up_proj";
        spec.up = NULL;
        spec.bare = true;
    }
    deal_experts(&layer->routed, &self->base, index, spec.hidden, 0, buffers);
    declare_routed_experts(weights, &layer->routed, &spec, name);
}

void qwen4_declare_layer(qwen4 *self, weight_plan *weights, device_arena *buffers, int index) {
    qwen4_layer *layer = &self->layers[index];
    char stem[48] = "mtp.layers.0";
    if (index < self->base.layer_count)
        snprintf(stem, sizeof stem, "%s.layers.%d", self->prefix, index);
    if (layer->ngrams.hashes.heads)
        declare_ngrams(self, weights, index, stem);
    qwen4_declare_gates(self, weights, &layer->attention_gates, true, stem,
                        "attn_hyper_connection");
    (layer->attends ? declare_attention : declare_delta_net)(self, weights, index, stem);
    qwen4_declare_gates(self, weights, &layer->expert_gates, true, stem, "mlp_hyper_connection");
    declare_experts(self, weights, buffers, index, stem);
}

static void declare_buffers(qwen4 *self, device_arena *arena) {
    const model *base = &self->base;
    qwen4_buffers *buffers = &self->buffers;
    element_type type = activation_type(&base->shard);
    int rows = base->shard.max_rows;
    slice kv_heads, heads;
    deal_heads(self, &kv_heads, &heads);
    int attended = heads.count * self->head_dim, kv = kv_heads.count * self->head_dim;
    int value_heads = self->delta.key_heads * self->delta.group;
    int keys = self->delta.key_heads * self->delta.key_dim;
    int values = value_heads * self->delta.value_dim;
    declare_rows(arena, &buffers->streams, type, rows, STREAMS * self->width);
    declare_rows(arena, &buffers->spare_streams, type, rows, STREAMS * self->width);
    declare_rows(arena, &buffers->mixed, type, rows, self->width);
    declare_rows(arena, &buffers->final, type, rows, self->width);
    declare_rows(arena, &buffers->branch, ELEMENT_F32, rows, self->width);
    declare_rows(arena, &buffers->queries, type, rows, MAX(2 * attended, keys));
    declare_rows(arena, &buffers->keys, type, rows, MAX(kv, keys));
    declare_rows(arena, &buffers->values, type, rows, MAX(kv, values));
    declare_rows(arena, &buffers->gates, type, rows, values);
    declare_rows(arena, &buffers->attended, type, rows, MAX(attended, values));
    declare_rows(arena, &buffers->decays, ELEMENT_F32, rows, ROUND_UP(value_heads, 4));
    declare_rows(arena, &buffers->rates, ELEMENT_F32, rows, ROUND_UP(value_heads, 4));
    declare_rows(arena, &buffers->index_queries, type, rows, self->index_heads * self->index_dim);
    declare_rows(arena, &buffers->index_keys, ELEMENT_F32, rows, self->index_dim);
    declare_rows(arena, &buffers->embedded, type, rows, self->ngram_width);
    arena_add(arena, &buffers->shares, sizeof(float) * rows * STREAMS);
    arena_add(arena, &buffers->block_picks, sizeof(int32_t) * rows * base->entry_picks);
    declare_picks(arena, &buffers->expert_picks, base);
    arena_add(arena, &buffers->expert_weights, sizeof(float) * rows * base->expert_picks);
    arena_add(arena, &buffers->shared_weights, sizeof(float) * rows);
    rotary_declare(&self->rotation, arena);
}

// transformers writes the text model alone under `model`, whatever the config.
static const char *find_prefix(const qwen4 *self, const weight_plan *weights) {
    bool is_nested = weights_present(weights, "model.language_model.embed_tokens.weight") ||
                     (self->is_nested && !weights_present(weights, "model.embed_tokens.weight"));
    return is_nested ? "model.language_model" : "model";
}

shoal_status qwen4_declare(model *base, weight_plan *weights, device_arena *buffers) {
    qwen4 *self = (qwen4 *)base;
    self->delta = self->whole_delta;
    self->delta.key_heads = shard_slice(&base->shard, SLICE_ROWS, self->delta.key_heads, 1).count;
    base->state.page_tokens = QWEN4_PAGE_TOKENS;
    base->routed_rows =
        (record_format){self->width, activation_type(&base->shard), false, base->expert_picks};
    self->prefix = find_prefix(self, weights);
    snprintf(self->embedding_name, sizeof self->embedding_name, "%s.embed_tokens", self->prefix);
    weights_ignore(weights, "model.visual.");
    if (self->tied)
        weights_ignore(weights, "lm_head.");
    vocabulary_declare(&self->words, base, self->width, self->embedding_name,
                       self->tied ? NULL : "lm_head", weights, buffers);
    for (int i = 0; i < base->layer_count; i++) {
        declare_for_layer(base, weights, i);
        qwen4_declare_layer(self, weights, buffers, i);
    }
    declare_for_head(base, weights);
    qwen4_declare_gates(self, weights, &self->head_gates, false, self->prefix,
                        "hyper_connection_mixer");
    drafter_wish wish = base->shard.drafter;
    if (self->mtp.exists &&
        (wish == DRAFTER_REQUIRED ||
         (wish == DRAFTER_IF_STORED && weights_present(weights, "mtp.fc_hidden.weight"))))
        qwen4_mtp_declare(self, weights, buffers);
    else
        weights_ignore(weights, "mtp.");
    declare_buffers(self, buffers);
    stage_carries_tensor(base, &self->buffers.streams, 0);
    halves_keep_tensor(base, &self->buffers.streams);
    halves_keep_tensor(base, &self->buffers.branch);
    halves_keep(base, &self->buffers.shares, STREAMS * sizeof(float));
    return SHOAL_OK;
}
