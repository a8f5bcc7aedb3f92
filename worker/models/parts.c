#include "worker/models/parts.h"

#include <stdio.h>

slice shard_slice(const model_shard *shard, slice_axis axis, int total, int unit) {
    int units = CEIL_DIV(total, unit);
    int first = units * shard->rank / shard->ranks * unit;
    int end = units * (shard->rank + 1) / shard->ranks * unit;
    return (slice){axis, first, MIN(end, total) - first};
}

tensor_spec projection_spec(int rows, int cols, slice part) {
    return (tensor_spec){
        .rows = rows, .cols = cols, .slice = part, .random = {0, 1 / sqrtf((float)cols)}};
}

tensor_spec gain_spec(int width) {
    return (tensor_spec){.rows = width, .random = {1, 0.1f}};
}

element_type activation_type(const model_shard *shard) {
    return shard->exact ? ELEMENT_F32 : ELEMENT_BF16;
}

void declare_rows(device_arena *buffers, tensor *target, element_type type, int rows, int width) {
    *target = (tensor){.type = type, .width = width};
    arena_add(buffers, &target->data, (size_t)rows * width * element_bytes(type));
}

static size_t picks_stride(const model *owner, int rows) {
    return ROUND_UP((size_t)rows * owner->expert_picks, DEVICE_ALIGNMENT / sizeof(int32_t));
}

static size_t drafter_picks(const model *owner, int runs) {
    return runs * picks_stride(owner, owner->shard.max_outputs);
}

void declare_picks(device_arena *buffers, int32_t **picks, const model *owner) {
    size_t count = drafter_picks(owner, owner->drafter.layer_runs) +
                   owner->layer_count * picks_stride(owner, owner->shard.max_rows);
    arena_add(buffers, picks, count * sizeof **picks);
}

int32_t *picks_of_layer(int32_t *picks, const model *owner, const forward_args *step, int layer) {
    return picks + drafter_picks(owner, owner->drafter.layer_runs) +
           layer * picks_stride(owner, step->batch.count);
}

int32_t *picks_of_drafter(int32_t *picks, const model *owner, int run) {
    return picks + drafter_picks(owner, run);
}

void declare_expert(weight_plan *weights, expert *target, const expert_spec *spec, slice share,
                    const char *prefix) {
    tensor_spec rising =
        projection_spec(spec->hidden, spec->width, (slice){SLICE_ROWS, share.first, share.count});
    slice columns = {SLICE_COLUMNS, share.first, share.count};
    weights_matrix(weights, &target->gate, spec->format, rising, "%s.%s", prefix, spec->gate);
    weights_matrix(weights, &target->up, spec->format, rising, "%s.%s", prefix, spec->up);
    weights_matrix(weights, &target->down, spec->format,
                   projection_spec(spec->width, spec->hidden, columns), "%s.%s", prefix,
                   spec->down);
}

int hidden_unit(const weight_plan *weights, const expert_spec *spec, const char *prefix) {
    const int least = 64; // that the tuned products take
    int unit = weights_slice_unit(weights, spec->format, spec->hidden, "%s.%s", prefix, spec->down);
    return MAX(unit, least);
}

void deal_experts(expert_shard *routed, model *owner, int layer, int hidden, int unit,
                  device_arena *buffers) {
    const model_shard *shard = &owner->shard;
    bool cut =
        shard->teams == 1 && !shard->whole_experts && unit && hidden % (unit * shard->ranks) == 0;
    int rank = shard->team * shard->ranks + shard->rank, ranks = shard->teams * shard->ranks;
    // A drafter's layers have no counts.
    bool is_counted = layer >= owner->first_layer && layer < owner->end_layer;
    if (shard->balance.usage && is_counted && !cut && ranks > 1)
        expert_shard_declare_balanced(routed, owner->expert_count, hidden, shard->balance, layer,
                                      rank, ranks, buffers);
    else
        expert_shard_declare(routed, owner->expert_count, hidden,
                             cut ? SPLIT_BY_HIDDEN : SPLIT_BY_EXPERT, rank, ranks, buffers);
    routed->layer = layer;
    ARRAY_PUSH(&owner->routed, routed);
}

// The index-th of the `count` matrices in a tensor of `stack` equal parts, if it is `here`.
static tensor_spec stacked_spec(const expert_spec *names, int stack, int count, int rows, int cols,
                                int index, bool here) {
    tensor_spec spec =
        projection_spec(count * rows, cols, (slice){SLICE_ROWS, index * rows, here ? rows : 0});
    spec.stack = stack;
    spec.bare = names->bare;
    return spec;
}

static void declare_stacked_expert(weight_plan *weights, expert_shard *routed,
                                   const expert_spec *spec, int slot, bool here,
                                   const char *prefix) {
    expert *target = &routed->experts[slot];
    int all = routed->id_count, id = expert_shard_id(routed, slot);
    for (int half = 0; half < 2; half++)
        weights_matrix(
            weights, half ? &target->up : &target->gate, spec->format,
            stacked_spec(spec, all, 2 * all, spec->hidden, spec->width, 2 * id + half, here),
            "%s.%s", prefix, spec->gate);
    weights_matrix(weights, &target->down, spec->format,
                   stacked_spec(spec, all, all, spec->width, spec->hidden, id, here), "%s.%s",
                   prefix, spec->down);
}

void declare_routed_experts(weight_plan *weights, expert_shard *routed, const expert_spec *spec,
                            const char *prefix) {
    routed->offset = weights_listed_bytes(weights);
    for (int id = 0; id < routed->expert_count; id++) {
        char name[96];
        snprintf(name, sizeof name, "%s.%d", prefix, expert_shard_id(routed, id));
        bool here = id >= routed->first && id < routed->first + routed->count;
        slice share = {SLICE_ROWS, routed->first_hidden, here ? routed->hidden_count : 0};
        if (spec->up)
            declare_expert(weights, &routed->experts[id], spec, share, name);
        else
            declare_stacked_expert(weights, routed, spec, id, here, prefix);
    }
    routed->record_bytes = (weights_listed_bytes(weights) - routed->offset) / MAX(routed->count, 1);
}

void gather_matrix_rows(device *dev, const matrix *table, gather_rows_args args) {
    args.table = (tensor){table->data, table->format == MATRIX_F32 ? ELEMENT_F32 : ELEMENT_BF16,
                          table->cols};
    args.table_rows = table->rows;
    if (format_is_packed(table->format))
        args.weights = *table;
    op_gather_rows(dev, &args);
}

void vocabulary_keep_embedding(vocabulary *words, weight_plan *weights) {
    weights_matrix(weights, &words->embedding, MATRIX_BF16, words->embedding_spec, "%s",
                   words->embedding_name);
}

void vocabulary_declare(vocabulary *words, model *owner, int width, const char *embedding_name,
                        const char *head_name, weight_plan *weights, device_arena *buffers) {
    words->first = MIN(owner->shard.rank * owner->vocab_shard, owner->vocab_size);
    slice tokens = {SLICE_ROWS, words->first,
                    MIN(owner->vocab_shard, owner->vocab_size - words->first)};
    tensor_spec spec = projection_spec(owner->vocab_size, width, tokens);
    spec.random.deviation *= 2; // logits spread about as a trained model's
    declare_for_head(owner, weights);
    weights_matrix(weights, &words->head, MATRIX_BF16, spec, "%s",
                   head_name ? head_name : embedding_name);
    if (head_name)
        spec.random.deviation = 1;
    words->embedding_name = embedding_name;
    words->embedding_spec = spec;
    declare_for_layer(owner, weights, 0);
    vocabulary_keep_embedding(words, weights);
    declare_rows(buffers, &words->selected, activation_type(&owner->shard),
                 owner->shard.max_outputs, width);
}

void vocabulary_embed(const vocabulary *words, const forward_args *step, tensor output) {
    gather_matrix_rows(step->dev, &words->embedding,
                       (gather_rows_args){.count = step->batch.count,
                                          .indices = step->batch.tokens,
                                          .first = words->first,
                                          .output = output});
    comm_all_reduce(step->team, output.data, (size_t)step->batch.count * output.width);
}

void vocabulary_logits(const vocabulary *words, const forward_args *step, tensor normed) {
    if (!step->output_count)
        return;
    if (step->output_rows)
        op_gather_rows(step->dev, &(gather_rows_args){
                                      .count = step->output_count,
                                      .indices = step->output_rows,
                                      .table = normed,
                                      .table_rows = step->batch.count,
                                      .output = words->selected,
                                  });
    op_linear(step->dev, &(linear_args){
                             .count = step->output_count,
                             .input = step->output_rows ? words->selected : normed,
                             .product_count = 1,
                             .products = {{words->head, step->logits}},
                         });
}

void route_layer(const model *owner, const forward_args *step, int layer, route_args route) {
    route.count = step->batch.count;
    route.positions = step->batch.positions;
    route.pick_count = owner->expert_picks;
    if (layer < owner->layer_count)
        route.load = owner->expert_load + (size_t)layer * owner->expert_count;
    if (step->imposed && step->imposed[layer].experts) {
        route.table = step->imposed[layer].experts;
        route.table_rows = step->imposed[layer].positions;
        route.keys = step->batch.positions;
    }
    op_route(step->dev, &route);
}
