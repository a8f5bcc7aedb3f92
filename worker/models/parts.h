// What every family is built from: slices, buffers, and the vocabulary's two ends.
#pragma once

#include "worker/experts/shard.h"
#include "worker/models/config.h"
#include "worker/models/halves.h"
#include "worker/models/stages.h"

// This rank's share of `total` rows or columns, dealt in whole units; the last unit may be short.
slice shard_slice(const model_shard *shard, slice_axis axis, int total, int unit);

// Specs whose random values keep activations near unit size.
tensor_spec projection_spec(int rows, int cols, slice part);
tensor_spec gain_spec(int width);

// For what the model's own arithmetic keeps in BF16.
element_type activation_type(const model_shard *shard);
void declare_rows(device_arena *buffers, tensor *target, element_type type, int rows, int width);

// Each layer's picks of experts have a place of their own, side by side, so that the profiler can
// read them all in one copy after the step.
void declare_picks(device_arena *buffers, int32_t **picks, const model *owner);
int32_t *picks_of_layer(int32_t *picks, const model *owner, const forward_args *step, int layer);
// A drafter's layers run first, and `run` counts them within a step.
int32_t *picks_of_drafter(int32_t *picks, const model *owner, int run);

// An expert is three matrices, named PREFIX.gate and so on; `share` is of its hidden width.
typedef struct expert_spec {
    matrix_format format;
    int width, hidden;
    const char *gate, *up, *down;
    bool bare; // of stacked experts, as in tensor_spec
} expert_spec;

void declare_expert(weight_plan *weights, expert *target, const expert_spec *spec, slice share,
                    const char *prefix);
// Shares of that expert's hidden width are best a multiple of this.
int hidden_unit(const weight_plan *weights, const expert_spec *spec, const char *prefix);
// Several teams are dealt whole experts. A team alone cuts each along its hidden width, if that
// gives every rank the same multiple of `unit`; 0 keeps them whole.
void deal_experts(expert_shard *routed, model *owner, int layer, int hidden, int unit,
                  device_arena *buffers);
// For every id; those of other ranks are only checked. An expert is PREFIX.ID, unless the spec
// has no `up`: then PREFIX.GATE stacks every expert's gate and up, and PREFIX.DOWN their downs.
void declare_routed_experts(weight_plan *weights, expert_shard *routed, const expert_spec *spec,
                            const char *prefix);

// op_gather_rows from a matrix of any format, which stands for the arguments' table.
void gather_matrix_rows(device *dev, const matrix *table, gather_rows_args args);

// The embedding and the head, both split by token id.
typedef struct vocabulary {
    int first;
    matrix embedding, head;
    const char *embedding_name;
    tensor_spec embedding_spec;
    tensor selected; // the rows that need logits
} vocabulary;

// With no head_name, the embedding serves as the head. Each goes to its own stage, and what is
// declared next belongs to the first. The names outlive the model.
void vocabulary_declare(vocabulary *words, model *owner, int width, const char *embedding_name,
                        const char *head_name, weight_plan *weights, device_arena *buffers);
// For a drafter that embeds tokens: the stage that is being declared has the embedding too.
void vocabulary_keep_embedding(vocabulary *words, weight_plan *weights);
// `output` is F32.
void vocabulary_embed(const vocabulary *words, const forward_args *step, tensor output);
void vocabulary_logits(const vocabulary *words, const forward_args *step, tensor normed);

// op_route for the step's rows and the model's number of picks, which count as load unless the
// layer is a drafter's. Where a reference's picks are imposed on it, they replace the router's.
void route_layer(const model *owner, const forward_args *step, int layer, route_args route);

// The families. Each reads its config and gives a model; the caller looks at the reader's status,
// and reads on from the object that the family has left it at.
model *deepseek_v4_open(config_reader *reader);
model *llama_open(config_reader *reader);
model *qwen3_open(config_reader *reader);
model *qwen3_moe_open(config_reader *reader);
model *granite_moe_open(config_reader *reader);
model *qwen4_open(config_reader *reader);
