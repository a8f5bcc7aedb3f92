// The ordinary decoder's forward pass.
#include "decoder.h"

static add_norm_args norm_with(const decoder *self, const forward_args *step, const float *gain) {
    return (add_norm_args){
        .count = step->batch.count,
        .branch = self->buffers.branch,
        .branch_scale = self->branch_scale,
        .residual = self->buffers.residual,
        .gain = gain,
        .epsilon = self->epsilon,
        .output_scale = 1,
        .output = self->buffers.normed,
    };
}

static void attend(const decoder *self, const forward_args *step, int index) {
    const decoder_layer *layer = &self->layers[index];
    const decoder_buffers *buffers = &self->buffers;
    add_norm_args norm = norm_with(self, step, layer->attention_gain);
    // The first stage starts from the embedding, and the others from the residual as it came.
    if (index == self->base.first_layer) {
        norm.first = true;
        norm.branch = index ? buffers->residual : buffers->branch;
        norm.branch_scale = index ? 1 : self->embedding_scale;
    }
    op_add_norm(step->dev, &norm);
    op_linear(step->dev, &(linear_args){
                             .count = step->batch.count,
                             .input = buffers->normed,
                             .product_count = 3,
                             .products = {{layer->query, buffers->queries},
                                          {layer->key, buffers->keys},
                                          {layer->value, buffers->values}},
                         });
    op_store_kv(step->dev, &(store_kv_args){
                               .batch = step->batch,
                               .queries = buffers->queries,
                               .keys = buffers->keys,
                               .values = buffers->values,
                               .query_gain = layer->query_gain,
                               .key_gain = layer->key_gain,
                               .epsilon = self->epsilon,
                               .frequencies = self->rotation.frequencies,
                               .cache = layer->cache,
                           });
    // YaRN's magnitude is on both the query and the key.
    float magnitude = self->rotation.magnitude;
    op_paged_attention(step->dev, &(paged_attention_args){
                                      .batch = step->batch,
                                      .queries = buffers->queries,
                                      .scale = self->attention_scale * magnitude * magnitude,
                                      .cache = layer->cache,
                                      .output = buffers->attended,
                                  });
    op_linear(step->dev, &(linear_args){
                             .count = step->batch.count,
                             .input = buffers->attended,
                             .product_count = 1,
                             .products = {{layer->output, buffers->branch}},
                         });
    comm_all_reduce(step->team, buffers->branch.data, (size_t)step->batch.count * self->width);
}

static void begin_feed_forward(const decoder *self, const forward_args *step, int index) {
    const decoder_layer *layer = &self->layers[index];
    const decoder_buffers *buffers = &self->buffers;
    add_norm_args norm = norm_with(self, step, layer->ffn_gain);
    op_add_norm(step->dev, &norm);
    int32_t *picks = picks_of_layer(buffers->picks, &self->base, step, index);
    if (layer->sparse)
        route_layer(&self->base, step, index,
                    (route_args){.input = buffers->normed,
                                 .gate = layer->router,
                                 .scoring = SCORE_SOFTMAX,
                                 .normalise = self->normalise_picks,
                                 .scale = 1,
                                 .picks = picks,
                                 .weights = buffers->pick_weights});
    experts_begin(&layer->routed, step->dev, step->dispatch,
                  (experts_args){
                      .count = step->batch.count,
                      .input = buffers->normed,
                      .limit = INFINITY,
                      .pick_count = self->base.expert_picks,
                      .picks = picks,
                      .weights = buffers->pick_weights,
                      .shared = layer->dense,
                      .output = buffers->branch,
                  });
}

static void begin_layer(const model *base, const forward_args *step, int index) {
    attend((const decoder *)base, step, index);
    begin_feed_forward((const decoder *)base, step, index);
}

static void end_layer(const model *base, const forward_args *step, int index) {
    const decoder *self = (const decoder *)base;
    experts_finish(&self->layers[index].routed, step->dispatch);
    comm_all_reduce(step->team, self->buffers.branch.data, (size_t)step->batch.count * self->width);
}

void decoder_forward(model *base, const forward_args *step) {
    const decoder *self = (decoder *)base;
    if (is_first_stage(base))
        vocabulary_embed(&self->words, step, self->buffers.branch);
    run_layers(base, step, begin_layer, end_layer);
    // Before a cut only the sum is wanted, so any gain will do.
    const float *gain =
        is_last_stage(base) ? self->final_gain : self->layers[base->first_layer].ffn_gain;
    add_norm_args norm = norm_with(self, step, gain);
    norm.output_scale = self->logit_scale;
    op_add_norm(step->dev, &norm);
}

void decoder_head(model *base, const forward_args *step) {
    const decoder *self = (decoder *)base;
    vocabulary_logits(&self->words, step, self->buffers.normed);
}
