// MiniMax-H3's text encoder and its two decoders. Each *_open reads its own config, and the caller
// looks at the reader's status. Every rank makes every call, and results are in host memory when it
// returns.
#pragma once

#include "worker/models/component.h"
#include "worker/models/config.h"

enum {
    H3_LATENT_PIXELS = 16, // along a side
    H3_CLIP_FRAMES = 17,   // a video has 17 n + 5 frames,
    H3_CLIP_LATENTS = 5,   // and 5 n + 2 latents
    H3_LAST_FRAMES = 5,
    H3_LAST_LATENTS = 2,
    H3_FRAME_RATE = 24,
    H3_SAMPLE_RATE = 32000,
    H3_LATENT_SAMPLES = 800,
};

static inline int h3_clips(const clip_shape *clip) {
    return (clip->frames - H3_LAST_FRAMES) / H3_CLIP_FRAMES;
}

static inline int h3_video_latents(const clip_shape *clip) {
    return H3_CLIP_LATENTS * h3_clips(clip) + H3_LAST_LATENTS;
}

// Of one channel: 40 a second, to the nearest.
static inline int h3_audio_latents(const clip_shape *clip) {
    return (5 * clip->frames + 1) / 3;
}

// Of a setting's keys in the two releases, the one to read.
static inline const char *either(const config_reader *reader, const char *official,
                                 const char *diffusers) {
    return config_find(reader, official) ? official : diffusers;
}

// What the other components must agree with.
typedef struct h3_text_sizes {
    int width, vocab_size;
} h3_text_sizes;

component *h3_text_encoder_open(config_reader *reader, component_shard shard, h3_text_sizes *sizes);
// `condition` is [clip.tokens][width], the same on every rank.
shoal_status h3_encode_text(component *base, const workplace *at, const int32_t *tokens,
                            float *condition);

component *h3_video_decoder_open(config_reader *reader, component_shard shard, int *channels);
// Clips come in order, from 0. `latent` is [channels][latents][height / 16][width / 16], as
// sampled. The first rank gets RGB bytes: H3_CLIP_FRAMES frames, and from the last clip
// H3_LAST_FRAMES more.
shoal_status h3_decode_clip(component *base, const workplace *at, const float *latent, int clip,
                            uint8_t *frames);

component *h3_audio_decoder_open(config_reader *reader, component_shard shard, int *channels);
// `rows` is [left, right][latents][channels], as sampled. The first rank gets [samples][left,
// right].
shoal_status h3_decode_sound(component *base, const workplace *at, const float *rows, float *sound);
