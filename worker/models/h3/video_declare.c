// The video decoder's config, its tensors in either layout, and a job's tiles and buffers.
#include "worker/models/h3/video_decoder.h"
#include "worker/models/parts.h"
#include "worker/weights/dense_layers.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    MOST_BATCH = 4,   // 7,188 rows, which fill a GPU
    ROUND_TILES = 32, // with many ranks, batches shrink to keep the ring small
    NAME_BYTES = 96,
};

static element_type row_type(const video_decoder *self) {
    return self->base.shard.exact ? ELEMENT_F32 : ELEMENT_BF16;
}

static layer_spec layer_of(int rows, int cols, element_type placed) {
    return (layer_spec){
        .rows = rows, .cols = cols, .stored = ELEMENT_F32, .placed = placed, .has_bias = true};
}

static void declare_vector(const video_decoder *self, weight_plan *weights, float **target,
                           spread random, const char *stem, const char *name) {
    weights_array(weights, target, ELEMENT_F32, (const int[]){self->width, 0}, random, "%s.%s",
                  stem, name);
}

static void declare_qkv(const video_decoder *self, weight_plan *weights, dense_layer *target,
                        const char *stem) {
    layer_spec spec = layer_of(3 * self->width, self->width, row_type(self));
    if (self->official) {
        weights_layer(weights, target, spec, "%s.attn.to_qkv", stem);
        return;
    }
    char names[3][2 * NAME_BYTES];
    row_run runs[3];
    for (int i = 0; i < 3; i++) {
        snprintf(names[i], sizeof names[i], "%s.attn.to_%c", stem, "qkv"[i]);
        runs[i] = (row_run){names[i], self->width, 0, self->width};
    }
    weights_joined_layer(weights, target, spec, runs, 3);
}

static void declare_block(const video_decoder *self, weight_plan *weights, int index) {
    video_block *block = &self->blocks[index];
    element_type type = row_type(self);
    bool official = self->official;
    spread gain = {1, 0.1f}, gate = {0.5f, 0.2f};
    char stem[NAME_BYTES];
    snprintf(stem, sizeof stem, "decoder.transformer_blocks.%d", index);
    declare_vector(self, weights, &block->attention_gain, gain, stem, "norm1.weight");
    declare_qkv(self, weights, &block->qkv, stem);
    weights_layer(weights, &block->output, layer_of(self->width, self->width, type),
                  "%s.attn.to_out%s", stem, official ? "" : ".0");
    declare_vector(self, weights, &block->attention_gate, gate, stem, "scale1");
    declare_vector(self, weights, &block->ffn_gain, gain, stem, "norm2.weight");
    weights_layer(weights, &block->rise, layer_of(2 * self->hidden, self->width, type), "%s.ff.%s",
                  stem, official ? "w1" : "net.0.proj");
    weights_layer(weights, &block->fall, layer_of(self->width, self->hidden, type), "%s.ff.%s",
                  stem, official ? "w2" : "net.2");
    declare_vector(self, weights, &block->ffn_gate, gate, stem, "scale2");
}

static void declare_weights(component *base, weight_plan *weights) {
    static const char *const unused[] = {"encoder.", "quant_conv.", "decoder.mask_token",
                                         "latents_", "pixel_"};
    video_decoder *self = (video_decoder *)base;
    for (size_t i = 0; i < COUNT_OF(unused); i++)
        weights_ignore(weights, unused[i]);
    self->official = weights_present(weights, "decoder.x_embedder.weight");

    int channels = self->scaling.channels;
    layer_spec mixing = layer_of(channels, channels, ELEMENT_F32);
    mixing.axes = 5;
    weights_layer(weights, &self->mixing, mixing, "post_quant_conv");
    weights_layer(weights, &self->entry, layer_of(self->width, channels, ELEMENT_F32), "decoder.%s",
                  self->official ? "x_embedder" : "proj_in");
    weights_array(weights, &self->register_rows, ELEMENT_F32,
                  (const int[]){1, self->registers, self->width, 0}, (spread){0, 1},
                  "decoder.register_tokens");
    for (int i = 0; i < self->block_count; i++)
        declare_block(self, weights, i);
    declare_vector(self, weights, &self->final_gain, (spread){1, 0.1f}, "decoder.norm_out",
                   "weight");
    declare_vector(self, weights, &self->final_bias, (spread){0, 0.1f}, "decoder.norm_out", "bias");
    weights_layer(weights, &self->exit, layer_of(LATENT_VALUES, self->width, row_type(self)),
                  "decoder.proj_out");
}

// Equal tiles that overlap by `least_overlap` or more, and start at whole latents. The count is 0
// if there would be more than SIDE_MOST_TILES.
// What the fewest tiles have to spare is dealt to their overlaps a latent at a time, from the
// first.
static tiled_side tile_side(int length, int tile_pixels, int least_overlap) {
    tiled_side side = {.length = length, .tile = MIN(length, tile_pixels), .count = 1};
    if (length <= tile_pixels)
        return side;
    int stride = tile_pixels - least_overlap, seams = CEIL_DIV(length - tile_pixels, stride);
    int spare = (tile_pixels + seams * stride - length) / LATENT_PIXELS;
    side.count = seams < SIDE_MOST_TILES ? seams + 1 : 0;
    for (int i = 1; i < side.count; i++)
        side.starts[i] =
            side.starts[i - 1] + stride - LATENT_PIXELS * (spare / seams + (i <= spare % seams));
    return side;
}

static void plan_tiles(video_decoder *self, const clip_shape *clip) {
    int ranks = self->base.shard.ranks;
    self->clip = *clip;
    self->down = tile_side(clip->height, self->tile_pixels, self->least_overlap);
    self->across = tile_side(clip->width, self->tile_pixels, self->least_overlap);
    self->tile_latents =
        CLIP_LATENTS * (self->down.tile / LATENT_PIXELS) * (self->across.tile / LATENT_PIXELS);
    self->tile_rows = self->tile_latents + self->registers + 1;
    int each = CEIL_DIV(clip_tiles(self) * h3_clips(clip), ranks);
    self->batch = MAX(MIN(MIN(MOST_BATCH, ROUND_TILES / ranks), each), 1);
    // A round starts while a clip lacks a tile or more, and never wraps around the ring.
    int round = ranks * self->batch;
    self->slots = ROUND_UP(clip_tiles(self) - 1 + round, round);
}

static void declare_buffers(component *base, const clip_shape *clip, device_arena *arena) {
    video_decoder *self = (video_decoder *)base;
    video_buffers *buffers = &self->buffers;
    plan_tiles(self, clip);
    element_type type = row_type(self);
    int rows = self->batch * self->tile_rows;
    declare_rows(arena, &buffers->latents, ELEMENT_F32, rows, self->scaling.channels);
    declare_rows(arena, &buffers->mixed, ELEMENT_F32, rows, self->scaling.channels);
    declare_rows(arena, &buffers->residual, ELEMENT_F32, rows, self->width);
    declare_rows(arena, &buffers->qkv, type, rows, 3 * self->width);
    declare_rows(arena, &buffers->attended, type, rows, self->width);
    arena_add(arena, &buffers->fed.data, element_bytes(type) * rows * self->hidden);
    arena_add(arena, &buffers->fed.scales, sizeof(float) * rows);
    arena_add(arena, &buffers->rotations,
              sizeof(float) * self->tile_rows * self->rotated_pairs * 2);
    declare_rows(arena, &buffers->tiles, type,
                 base->shard.rank ? rows : self->slots * self->tile_rows, LATENT_VALUES);
    if (base->shard.rank > 0)
        return;
    size_t frame_values = (size_t)3 * clip->width * clip->height;
    arena_add(arena, &buffers->tail, sizeof(float) * TAIL_FRAMES * frame_values);
    arena_add(arena, &buffers->frames, (BODY_FRAMES + TAIL_FRAMES) * frame_values);
}

static void close_decoder(component *base) {
    free(((video_decoder *)base)->blocks);
    free(base);
}

static void read_transformer(video_decoder *self, config_reader *reader) {
    self->block_count = config_integer(
        reader, either(reader, "vit_decoder_kwargs.num_layers", "decoder_num_layers"), 1,
        CONFIG_MAX_LAYERS);
    self->heads = config_integer(
        reader, either(reader, "vit_decoder_kwargs.heads", "decoder_num_attention_heads"), 1, 256);
    const char *key = either(reader, "vit_decoder_kwargs.dim_head", "decoder_attention_head_dim");
    self->head_dim = config_integer(reader, key, 16, 256);
    config_require(reader, self->head_dim % 16 == 0, "%s must be a multiple of 16", key);
    self->width = self->heads * self->head_dim;
    self->hidden = self->width * config_integer_or(reader, "decoder_ffn_mult", 1, 16, 4);
    self->registers = config_integer_or(reader, "decoder_num_register_tokens", 1, 64, 4);
    self->epsilon = config_real_or(reader, "decoder_norm_eps", 1e-5f);
    self->theta = config_real_or(
        reader, either(reader, "vit_decoder_kwargs.rope_theta", "decoder_rope_theta"), 100);
    key = either(reader, "vit_decoder_kwargs.rope_dim_ratio", "decoder_rope_dim_ratio");
    float ratio = config_real_or(reader, key, 0.75f);
    int rotated = (int)(fminf(ratio, 1) * (float)self->head_dim);
    config_require(reader, ratio <= 1 && rotated % 6 == 0,
                   "%s must give a head a multiple of 6 channels to rotate", key);
    self->rotated_pairs = rotated / 2;
}

static void read_geometry(video_decoder *self, config_reader *reader) {
    config_expect(reader, either(reader, "space_down", "spatial_downsample_factors"),
                  "[2, 2, 2, 2, 1, 1]");
    config_expect(reader, either(reader, "time_down", "temporal_downsample_factors"),
                  "[1, 2, 2, 1, 1, 1]");
    config_expect(reader, either(reader, "vae_clip_length", "clip_length"), "17");
    config_expect(reader, either(reader, "vae_token_drop", "token_drop"), "3");
    config_expect(reader, either(reader, "out_ch", "out_channels"), "3");
    self->tile_pixels = config_integer_or(reader, "vae_tile_size", 2 * LATENT_PIXELS, 1024, 256);
    self->least_overlap =
        config_integer_or(reader, "vae_tile_overlap_min", LATENT_PIXELS, self->tile_pixels, 64);
    config_require(reader,
                   self->tile_pixels % LATENT_PIXELS == 0 &&
                       self->least_overlap % LATENT_PIXELS == 0 &&
                       self->least_overlap < self->tile_pixels,
                   "vae_tile_size and the smaller vae_tile_overlap_min must be multiples of %d",
                   LATENT_PIXELS);
}

component *h3_video_decoder_open(config_reader *reader, component_shard shard, int *channels) {
    static const component_methods methods = {.declare_weights = declare_weights,
                                              .declare_buffers = declare_buffers,
                                              .bind = video_decoder_bind,
                                              .close = close_decoder};
    video_decoder *self = NEW(video_decoder, 1);
    self->base = (component){.methods = &methods, .shard = shard};
    self->scaling = latent_scaling_read(reader);
    config_require(reader, self->scaling.channels % 8 == 0,
                   "latent_channels must be a multiple of 8");
    read_transformer(self, reader);
    read_geometry(self, reader);
    self->blocks = NEW(video_block, self->block_count);
    *channels = self->scaling.channels;
    return &self->base;
}
