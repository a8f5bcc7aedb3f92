// DeepSeek-V4's forward pass.
#include "deepseek_v4.h"

void v4_mix(const deepseek_v4 *self, const forward_args *step, const mix_weights *weights,
            branch_kind kind, tensor output) {
    const v4_buffers *buffers = &self->buffers;
    comm_reduce_and_mix(kind == BRANCH_SPLIT ? step->team : NULL, step->dev,
                        (mix_streams_args){
                            .count = step->batch.count,
                            .first = kind == BRANCH_FIRST,
                            .branch = buffers->branch,
                            .streams = buffers->streams,
                            .logits = buffers->mix_logits,
                            .weights = *weights,
                            .norm_epsilon = self->norm_epsilon,
                            .mix_epsilon = self->mix_epsilon,
                            .sinkhorn_steps = self->sinkhorn_steps,
                            .output = output,
                        });
}

static matrix projection_of(const deepseek_v4 *self, const mix_weights *weights) {
    return (matrix){weights->projection, NULL, MATRIX_F32, weights->logit_count,
                    STREAMS * self->width};
}

static const mix_weights *mix_after(const deepseek_v4 *self, int index) {
    return index + 1 < self->base.layer_count ? &self->layers[index + 1].attention_mix
                                              : &self->head_mix;
}

linear_args v4_products_of(const deepseek_v4 *self, const forward_args *step, tensor input) {
    return (linear_args){
        .count = step->batch.count, .input = input, .quantise = !self->base.shard.exact};
}

// Adds a compressor's two projections to `inputs`.
static compressor project_compressor(linear_args *inputs, const v4_compressor *weights,
                                     tensor values, tensor gates) {
    values.width = gates.width = weights->values.rows;
    add_product(inputs, weights->values, values);
    add_product(inputs, weights->gates, gates);
    return (compressor){values,        gates,         weights->position_bias,
                        weights->gain, weights->ring, weights->pages};
}

static sparse_cache window_of(const deepseek_v4 *self, const v4_layer *layer) {
    return (sparse_cache){
        .packed = !self->base.shard.exact,
        .ratio = layer->ratio,
        .frequencies = (layer->ratio ? self->compressed_rotary : self->window_rotary).frequencies,
        .epsilon = self->norm_epsilon,
        .window = layer->window,
        .fresh = self->buffers.fresh_entries,
    };
}

static void commit_rings(const forward_args *step, sparse_cache cache) {
    commit_rings_args commit = {step->batch, cache};
    op_commit_rings(step->dev, &commit);
    if (step->taps) {
        commit.batch.rows = step->taps;
        op_commit_rings(step->dev, &commit);
    }
}

void v4_store_window(const deepseek_v4 *self, const forward_args *step, const v4_layer *layer,
                     tensor latent) {
    sparse_cache cache = window_of(self, layer);
    op_store_entries(step->dev,
                     &(store_entries_args){step->batch, cache, latent, layer->latent_gain});
    commit_rings(step, cache);
}

// Everything that reads the layer's input, in one operation, and the cache entries that follow.
static sparse_cache project_inputs(const deepseek_v4 *self, const forward_args *step,
                                   const v4_layer *layer) {
    const v4_buffers *buffers = &self->buffers;
    sparse_cache cache = window_of(self, layer);
    linear_args inputs = v4_products_of(self, step, buffers->normed);
    add_product(&inputs, layer->query_down, buffers->query_latent);
    add_product(&inputs, layer->latent, buffers->latent);
    if (layer->ratio)
        cache.attention = project_compressor(&inputs, &layer->compressor,
                                             buffers->compressor_values, buffers->compressor_gates);
    if (layer->ratio == OVERLAP_RATIO) {
        cache.index = project_compressor(&inputs, &layer->index_compressor, buffers->index_values,
                                         buffers->index_gates);
        add_product(&inputs, layer->index_weights, buffers->index_weights);
    }
    inputs.upcoming = layer->query_up;
    op_linear(step->dev, &inputs);
    op_store_entries(
        step->dev, &(store_entries_args){step->batch, cache, buffers->latent, layer->latent_gain});
    return cache;
}

static void attend(const deepseek_v4 *self, const forward_args *step, int index) {
    const v4_layer *layer = &self->layers[index];
    const v4_buffers *buffers = &self->buffers;
    bool indexed = layer->ratio == OVERLAP_RATIO;
    sparse_cache cache = project_inputs(self, step, layer);

    linear_args queries = v4_products_of(self, step, buffers->query_latent);
    queries.norm_gain = layer->query_gain;
    queries.norm_epsilon = self->norm_epsilon;
    add_product(&queries, layer->query_up, buffers->queries);
    if (indexed)
        add_product(&queries, layer->index_query, buffers->index_queries);
    op_linear(step->dev, &queries);

    if (indexed)
        op_select_entries(step->dev,
                          &(select_entries_args){
                              .batch = step->batch,
                              .cache = cache,
                              .queries = buffers->index_queries,
                              .head_weights = buffers->index_weights,
                              .pick_count = self->base.entry_picks,
                              .picks = buffers->entry_picks,
                              .imposed = step->imposed ? step->imposed[index].entries : NULL,
                              .imposed_rows = step->imposed ? step->imposed[index].positions : 0,
                          });
    op_sparse_attention(step->dev, &(sparse_attention_args){
                                       .batch = step->batch,
                                       .cache = cache,
                                       .queries = buffers->queries,
                                       .sinks = layer->sinks,
                                       .pick_count = indexed ? self->base.entry_picks : 0,
                                       .picks = indexed ? buffers->entry_picks : NULL,
                                       .output = buffers->attended,
                                       .open_runs = layer->has_open_runs,
                                   });
    commit_rings(step, cache);

    // The one FP8 matrix whose input the model does not quantise.
    linear_args by_group = v4_products_of(self, step, buffers->attended);
    by_group.quantise = false;
    by_group.groups = self->local_groups;
    add_product(&by_group, layer->output_down, buffers->grouped);
    by_group.upcoming = layer->output_up;
    op_linear(step->dev, &by_group);

    linear_args output = v4_products_of(self, step, buffers->grouped);
    add_product(&output, layer->output_up, buffers->branch);
    output.upcoming = projection_of(self, &layer->ffn_mix);
    op_linear(step->dev, &output);
}

static void begin_experts(const deepseek_v4 *self, const forward_args *step, int index,
                          int32_t *picks) {
    const v4_layer *layer = &self->layers[index];
    const v4_buffers *buffers = &self->buffers;
    route_args route = {
        .input = buffers->normed,
        .gate = layer->router,
        .bias = layer->router_bias,
        .scoring = SCORE_SQRT_SOFTPLUS,
        .normalise = true,
        .scale = self->route_scale,
        .table = layer->token_picks,
        .keys = step->batch.tokens,
        .table_rows = self->base.vocab_size,
        .picks = picks,
        .weights = buffers->expert_weights,
    };
    route_layer(&self->base, step, index, route);
    experts_begin(&layer->routed, step->dev, step->dispatch,
                  (experts_args){
                      .count = step->batch.count,
                      .input = buffers->normed,
                      .quantise = !self->base.shard.exact,
                      .limit = self->swiglu_limit,
                      .pick_count = self->base.expert_picks,
                      .picks = route.picks,
                      .weights = route.weights,
                      .shared = layer->shared,
                      .output = buffers->branch,
                      .upcoming = projection_of(self, mix_after(self, index)),
                  });
}

static void run_to_experts(const deepseek_v4 *self, const forward_args *step, int index,
                           int32_t *picks) {
    attend(self, step, index);
    v4_mix(self, step, &self->layers[index].ffn_mix, BRANCH_SPLIT, self->buffers.normed);
    begin_experts(self, step, index, picks);
}

void v4_run_layer(const deepseek_v4 *self, const forward_args *step, int index, int32_t *picks) {
    run_to_experts(self, step, index, picks);
    experts_finish(&self->layers[index].routed, step->dispatch);
}

static void begin_layer(const model *base, const forward_args *step, int index) {
    const deepseek_v4 *self = (const deepseek_v4 *)base;
    run_to_experts(self, step, index,
                   picks_of_layer(self->buffers.expert_picks, base, step, index));
}

static void end_layer(const model *base, const forward_args *step, int index) {
    const deepseek_v4 *self = (const deepseek_v4 *)base;
    experts_finish(&self->layers[index].routed, step->dispatch);
    v4_mix(self, step, mix_after(self, index), BRANCH_SPLIT,
           index + 1 < base->layer_count ? self->buffers.normed : self->buffers.final);
    if (v4_serves_dspark(self))
        dspark_note_layer(self, step, index);
}

void deepseek_v4_forward(model *base, const forward_args *step) {
    const deepseek_v4 *self = (deepseek_v4 *)base;
    const v4_buffers *buffers = &self->buffers;
    if (is_first_stage(base)) {
        vocabulary_embed(&self->words, step, buffers->branch);
        v4_mix(self, step, &self->layers[0].attention_mix, BRANCH_FIRST, buffers->normed);
    }
    run_layers(base, step, begin_layer, end_layer);
    if (self->drafter.layer_count && is_last_stage(base))
        (v4_serves_dspark(self) ? dspark_follow : mtp_follow)(self, step);
}

void deepseek_v4_head(model *base, const forward_args *step) {
    const deepseek_v4 *self = (deepseek_v4 *)base;
    vocabulary_logits(&self->words, step, self->buffers.final);
}

forward_args v4_spread_rows(const deepseek_v4 *self, const forward_args *step, int each, int shift,
                            int32_t filler) {
    const v4_drafter *own = &self->drafter;
    op_spread_rows(step->dev, &(spread_rows_args){step->batch.count, step->batch.rows,
                                                  step->batch.tokens, each, shift, filler,
                                                  own->rows, own->tokens, own->positions});
    forward_args wider = *step;
    wider.batch.count *= each;
    wider.batch.max_run *= each;
    wider.batch.max_length += each - 1;
    wider.batch.rows = own->rows;
    wider.batch.tokens = own->tokens;
    wider.batch.positions = own->positions;
    return wider;
}

void deepseek_v4_draft(model *base, const forward_args *step, int depth) {
    const deepseek_v4 *self = (deepseek_v4 *)base;
    (v4_serves_dspark(self) ? dspark_draft : mtp_draft)(self, step, depth);
}
