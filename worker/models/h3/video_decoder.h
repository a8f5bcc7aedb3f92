// MiniMax-H3's video decoder: a transformer that sees one tile of one clip at a time.
//
// The tiles of all the clips are numbered in order, and decoded in rounds, in which each rank takes
// a batch. They gather in a ring on the first rank, which stitches a clip once it has all its
// tiles. A round may reach into the next clip, so that no rank idles before the last.
#pragma once

#include "worker/models/h3/components.h"
#include "worker/models/h3/latent_scaling.h"

typedef struct video_block {
    float *attention_gain, *ffn_gain; // of the norms
    float *attention_gate, *ffn_gate; // on the branches
    dense_layer qkv, output, rise, fall;
} video_block;

typedef struct video_buffers {
    tensor latents, mixed; // F32 [batch rows][channels]
    tensor residual;       // F32
    tensor qkv, attended;
    operand fed;      // room for any layer's input
    float *rotations; // as full_attention takes them
    tensor tiles;     // the ring; on other ranks, one batch
    float *tail;
    uint8_t *frames;
} video_buffers;

typedef struct video_decoder {
    component base;
    latent_scaling scaling;
    int block_count, heads, head_dim, width, hidden, registers;
    int rotated_pairs; // of a head, a third for each axis
    int tile_pixels, least_overlap;
    float theta, epsilon;

    bool official; // q, k and v by head, and the gate before the rest; else diffusers' order
    dense_layer mixing, entry, exit;
    float *register_rows, *final_gain, *final_bias;
    video_block *blocks;

    // Of the job:
    clip_shape clip;
    tiled_side down, across;
    int tile_latents, tile_rows; // the rows end with the registers and one of zeros
    int batch, slots;            // tiles: of a rank in a round, and in the ring
    int decoded;                 // tiles so far, by all ranks
    video_buffers buffers;
} video_decoder;

static inline int clip_tiles(const video_decoder *self) {
    return self->down.count * self->across.count;
}

shoal_status video_decoder_bind(component *base, const workplace *at);
