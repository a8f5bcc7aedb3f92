// Qwen3.8-Flash-Next's forward pass.
#include "qwen4.h"

// A buffer that both kinds of layer use, as wide as this matrix's results.
static tensor results_of(matrix weight, tensor buffer) {
    return (tensor){buffer.data, buffer.type, weight.rows};
}

void qwen4_mix(const qwen4 *self, const forward_args *step, stream_entry entry,
               const stream_gates *gates, tensor output) {
    const qwen4_buffers *buffers = &self->buffers;
    op_gate_streams(step->dev, &(gate_streams_args){
                                   .count = step->batch.count,
                                   .entry = entry,
                                   .branch = buffers->branch,
                                   .streams = buffers->streams,
                                   .shares = buffers->shares,
                                   .weights = gates ? *gates : (stream_gates){0},
                                   .epsilon = self->epsilon,
                                   .output = output,
                               });
}

static void add_ngrams(const qwen4 *self, const forward_args *step, const qwen4_ngrams *own) {
    const qwen4_buffers *buffers = &self->buffers;
    op_look_up_ngrams(step->dev,
                      &(look_up_ngrams_args){step->batch, step->taps, &own->hashes, &own->table,
                                             own->token_ring, buffers->embedded});
    op_linear(step->dev,
              &(linear_args){
                  .count = step->batch.count,
                  .input = buffers->embedded,
                  .product_count = 2,
                  .products = {{own->keys, buffers->spare_streams}, {own->values, buffers->mixed}},
              });
    op_add_ngrams(step->dev, &(add_ngrams_args){
                                 .batch = step->batch,
                                 .taps = step->taps,
                                 .keys = buffers->spare_streams,
                                 .values = buffers->mixed,
                                 .key_gain = own->key_gain,
                                 .query_gain = own->query_gain,
                                 .value_gain = own->value_gain,
                                 .kernel = own->kernel,
                                 .epsilon = self->epsilon,
                                 .ring = own->ring,
                                 .streams = buffers->streams,
                             });
}

static void project_output(const qwen4 *self, const forward_args *step, int index, tensor attended,
                           matrix weight) {
    op_linear(step->dev, &(linear_args){
                             .count = step->batch.count,
                             .input = attended,
                             .product_count = 1,
                             .products = {{weight, self->buffers.branch}},
                             .upcoming = self->layers[index].expert_gates.down,
                         });
    comm_all_reduce(step->team, self->buffers.branch.data, (size_t)step->batch.count * self->width);
}

static void run_delta_net(const qwen4 *self, const forward_args *step, int index) {
    const qwen4_delta *own = &self->layers[index].delta;
    const qwen4_buffers *buffers = &self->buffers;
    delta_net_args net = {
        .batch = step->batch,
        .taps = step->taps,
        .shape = self->delta,
        .queries = results_of(own->queries, buffers->queries),
        .keys = results_of(own->keys, buffers->keys),
        .values = results_of(own->values, buffers->values),
        .gates = buffers->gates,
        .decays = buffers->decays,
        .rates = buffers->rates,
        .query_kernel = own->query_kernel,
        .key_kernel = own->key_kernel,
        .value_kernel = own->value_kernel,
        .decay_logs = own->decay_logs,
        .decay_bias = own->decay_bias,
        .gain = own->gain,
        .epsilon = self->epsilon,
        .silu_gates = self->silu_gates,
        .tiled = self->tiles_value_heads,
        .inputs = own->inputs,
        .states = own->states,
        .output = results_of(own->values, buffers->attended),
    };
    op_linear(step->dev, &(linear_args){
                             .count = step->batch.count,
                             .input = buffers->mixed,
                             .product_count = 6,
                             .products = {{own->queries, net.queries},
                                          {own->keys, net.keys},
                                          {own->values, net.values},
                                          {own->gates, net.gates},
                                          {own->decays, net.decays},
                                          {own->rates, net.rates}},
                             .upcoming = own->output,
                         });
    op_delta_net(step->dev, &net);
    project_output(self, step, index, net.output, own->output);
}

void qwen4_store_blocks(const qwen4 *self, const forward_args *step, const qwen4_attention *own,
                        block_cache cache, bool has_queries) {
    const qwen4_buffers *buffers = &self->buffers;
    store_blocks_args store = {
        .batch = step->batch,
        .taps = step->taps,
        .cache = cache,
        .queries = has_queries ? results_of(own->queries, buffers->queries) : (tensor){0},
        .keys = results_of(own->keys, buffers->keys),
        .values = results_of(own->values, buffers->values),
        .index_queries = has_queries ? buffers->index_queries : (tensor){0},
        .index_keys = buffers->index_keys,
        .query_gain = own->query_gain,
        .key_gain = own->key_gain,
        .index_query_gain = own->index_query_gain,
        .index_key_gain = own->index_key_gain,
        .epsilon = self->epsilon,
        .frequencies = self->rotation.frequencies,
        .rotary_pairs = self->rotation.dim / 2,
        .rotary_magnitude = self->rotation.magnitude,
    };
    op_linear(step->dev, &(linear_args){
                             .count = step->batch.count,
                             .input = buffers->mixed,
                             .product_count = has_queries ? 5 : 3,
                             .products = {{own->keys, store.keys},
                                          {own->values, store.values},
                                          {own->index_keys, store.index_keys},
                                          {own->queries, store.queries},
                                          {own->index_queries, store.index_queries}},
                             .upcoming = has_queries ? own->output : (matrix){0},
                         });
    op_store_blocks(step->dev, &store);
}

void qwen4_attend(const qwen4 *self, const forward_args *step, int index, block_cache cache) {
    const qwen4_attention *own = &self->layers[index].attention;
    const qwen4_buffers *buffers = &self->buffers;
    qwen4_store_blocks(self, step, own, cache, true);
    op_select_blocks(step->dev,
                     &(select_blocks_args){
                         .batch = step->batch,
                         .cache = cache,
                         .queries = buffers->index_queries,
                         .pick_count = self->base.entry_picks,
                         .picks = buffers->block_picks,
                         .imposed = step->imposed ? step->imposed[index].entries : NULL,
                         .imposed_rows = step->imposed ? step->imposed[index].positions : 0,
                     });
    tensor attended = {buffers->attended.data, buffers->attended.type, own->output.cols};
    op_block_attention(step->dev, &(block_attention_args){
                                      .batch = step->batch,
                                      .cache = cache,
                                      .queries = results_of(own->queries, buffers->queries),
                                      .scale = 1 / sqrtf((float)self->head_dim),
                                      .pick_count = self->base.entry_picks,
                                      .picks = buffers->block_picks,
                                      .output = attended,
                                  });
    project_output(self, step, index, attended, own->output);
}

void qwen4_begin_experts(const qwen4 *self, const forward_args *step, int index, int32_t *picks,
                         matrix upcoming) {
    const qwen4_layer *layer = &self->layers[index];
    const qwen4_buffers *buffers = &self->buffers;
    route_args route = {
        .input = buffers->mixed,
        .gate = layer->router,
        .scoring = SCORE_SOFTMAX,
        .normalise = self->normalise_picks,
        .scale = 1,
        .picks = picks,
        .weights = buffers->expert_weights,
        .shared_gate = layer->shared_gate,
        .shared_weights = buffers->shared_weights,
    };
    route_layer(&self->base, step, index, route);
    experts_begin(&layer->routed, step->dev, step->dispatch,
                  (experts_args){
                      .count = step->batch.count,
                      .input = buffers->mixed,
                      .limit = INFINITY,
                      .pick_count = self->base.expert_picks,
                      .picks = route.picks,
                      .weights = route.weights,
                      .shared = layer->shared,
                      .shared_weights = route.shared_weights,
                      .output = buffers->branch,
                      .upcoming = upcoming,
                  });
}

void qwen4_end_layer(const model *base, const forward_args *step, int index) {
    const qwen4 *self = (const qwen4 *)base;
    experts_finish(&self->layers[index].routed, step->dispatch);
    comm_all_reduce(step->team, self->buffers.branch.data, (size_t)step->batch.count * self->width);
}

// As a hint: `down`, and `up` too where it is the next in memory.
static matrix weights_of(const stream_gates *gates) {
    matrix both = gates->down;
    if ((uintptr_t)gates->up.data == (uintptr_t)both.data + matrix_data_bytes(&both) &&
        gates->up.format == both.format)
        both.rows *= 2;
    return both;
}

// Nothing of another stage's.
static matrix first_read_by(const qwen4 *self, int index) {
    return index < self->base.end_layer ? weights_of(&self->layers[index].attention_gates)
           : is_last_stage(&self->base) ? weights_of(&self->head_gates)
                                        : (matrix){0};
}

static void begin_layer(const model *base, const forward_args *step, int index) {
    const qwen4 *self = (const qwen4 *)base;
    const qwen4_layer *layer = &self->layers[index];
    const qwen4_buffers *buffers = &self->buffers;
    // The first stage starts from the embedding, and the others from the streams as they came.
    stream_entry entry = index > base->first_layer ? ENTRY_INJECTED
                         : index                   ? ENTRY_NONE
                                                   : ENTRY_FIRST;
    if (layer->ngrams.hashes.heads) {
        qwen4_mix(self, step, entry, NULL, (tensor){0});
        add_ngrams(self, step, &layer->ngrams);
        entry = ENTRY_NONE;
    }
    qwen4_mix(self, step, entry, &layer->attention_gates, buffers->mixed);
    if (layer->attends)
        qwen4_attend(self, step, index, layer->attention.cache);
    else
        run_delta_net(self, step, index);
    qwen4_mix(self, step, ENTRY_INJECTED, &layer->expert_gates, buffers->mixed);
    qwen4_begin_experts(self, step, index, picks_of_layer(buffers->expert_picks, base, step, index),
                        first_read_by(self, index + 1));
}

void qwen4_forward(model *base, const forward_args *step) {
    const qwen4 *self = (qwen4 *)base;
    if (is_first_stage(base))
        vocabulary_embed(&self->words, step, self->buffers.branch);
    run_layers(base, step, begin_layer, qwen4_end_layer);
    if (!is_last_stage(base)) {
        qwen4_mix(self, step, ENTRY_INJECTED, NULL, (tensor){0});
        return;
    }
    qwen4_mix(self, step, ENTRY_INJECTED, &self->head_gates, self->buffers.final);
    if (base->drafter.name)
        qwen4_mtp_follow(self, step);
}

void qwen4_head(model *base, const forward_args *step) {
    const qwen4 *self = (qwen4 *)base;
    vocabulary_logits(&self->words, step, self->buffers.final);
}
