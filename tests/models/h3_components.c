// Runs MiniMax-H3's text encoder and decoders by themselves, for test_h3_components.py:
//
//   mpirun -np RANKS h3_components FOLDER cpu|cuda
//
// FOLDER/tasks.json has an object for each task, by name. A task reads FOLDER/NAME.in, and each
// rank that gets a result writes it to FOLDER/NAME.RANK.out.
#include "common/json_file.h"
#include "common/log.h"
#include "must.h"
#include "worker/models/h3/components.h"
#include "worker/weights/loader.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    WAIT_SECONDS = 300
};

typedef enum component_kind {
    TEXT,
    VIDEO,
    AUDIO
} component_kind;

typedef struct task {
    component_kind kind;
    component *part;
    clip_shape clip;
    size_t input_bytes, output_bytes;
    void *input, *output;
} task;

static size_t frame_bytes(const clip_shape *clip) {
    return (size_t)3 * clip->width * clip->height;
}

static void open_component(task *self, config_reader *reader, component_shard shard) {
    const clip_shape *clip = &self->clip;
    int channels;
    if (self->kind == TEXT) {
        h3_text_sizes sizes;
        self->part = h3_text_encoder_open(reader, shard, &sizes);
        self->input_bytes = sizeof(int32_t) * clip->tokens;
        self->output_bytes = sizeof(float) * clip->tokens * sizes.width;
    } else if (self->kind == VIDEO) {
        self->part = h3_video_decoder_open(reader, shard, &channels);
        self->input_bytes = sizeof(float) * channels * h3_video_latents(clip) *
                            (clip->width / H3_LATENT_PIXELS) * (clip->height / H3_LATENT_PIXELS);
        self->output_bytes = frame_bytes(clip) * clip->frames;
    } else {
        self->part = h3_audio_decoder_open(reader, shard, &channels);
        self->input_bytes = sizeof(float) * 2 * h3_audio_latents(clip) * channels;
        self->output_bytes = sizeof(float) * 2 * h3_audio_latents(clip) * H3_LATENT_SAMPLES;
    }
    must(reader->status);
}

static void work(const task *self, const workplace *at) {
    if (self->kind == TEXT)
        must(h3_encode_text(self->part, at, self->input, self->output));
    if (self->kind == AUDIO)
        must(h3_decode_sound(self->part, at, self->input, self->output));
    for (int clip = 0; self->kind == VIDEO && clip < h3_clips(&self->clip); clip++)
        must(h3_decode_clip(self->part, at, self->input, clip,
                            (uint8_t *)self->output +
                                frame_bytes(&self->clip) * H3_CLIP_FRAMES * clip));
}

// Takes the path.
static void transfer(char *path, bool writing, void *data, size_t bytes) {
    FILE *file = fopen(path, writing ? "wbe" : "rbe");
    size_t done = !file ? 0 : writing ? fwrite(data, 1, bytes, file) : fread(data, 1, bytes, file);
    if (!file || fclose(file) != 0 || done != bytes)
        must(FAIL(SHOAL_DATA_LOSS, "cannot move %zu bytes to or from %s", bytes, path));
    free(path);
}

// Buffers start as NaN, so that reading what was never written shows.
static void place_and_work(const task *self, const workplace *at, const char *checkpoint) {
    const component_methods *methods = self->part->methods;
    weight_plan *weights;
    device_arena buffers = {0};
    must(weights_from_checkpoint(checkpoint, &weights));
    methods->declare_weights(self->part, weights);
    must(weights_load(weights, at->dev, NULL, NULL));
    methods->declare_buffers(self->part, &self->clip, &buffers);
    must(arena_commit(&buffers, at->dev));
    device_set_bytes(at->dev, buffers.base, 0xff, buffers.bytes);
    at->dev->measuring = true;
    work(self, at);
    must(device_reserve_scratch(at->dev));
    if (methods->bind)
        must(methods->bind(self->part, at));
    work(self, at);
    arena_release(&buffers, at->dev);
    weights_close(weights);
}

static void run_task(const world *job, const workplace *at, const char *folder, const char *name,
                     json_t *given) {
    task self = {0};
    const char *kind, *checkpoint;
    json_t *config;
    int exact;
    if (json_unpack(given, "{ss ss so sb si si si si}", "component", &kind, "checkpoint",
                    &checkpoint, "config", &config, "exact", &exact, "width", &self.clip.width,
                    "height", &self.clip.height, "frames", &self.clip.frames, "tokens",
                    &self.clip.tokens) != 0)
        must(FAIL(SHOAL_INVALID_ARGUMENT, "task %s lacks a field", name));
    self.kind = strcmp(kind, "text_encoder") == 0 ? TEXT : strcmp(kind, "vae") == 0 ? VIDEO : AUDIO;
    open_component(&self, &(config_reader){.object = config},
                   (component_shard){.rank = job->rank, .ranks = job->size, .exact = exact});
    self.input = NEW(char, self.input_bytes);
    self.output = NEW(char, self.output_bytes);
    transfer(memory_format("%s/%s.in", folder, name), false, self.input, self.input_bytes);
    place_and_work(&self, at, checkpoint);
    if (job->rank == 0 || self.kind == TEXT)
        transfer(memory_format("%s/%s.%d.out", folder, name, job->rank), true, self.output,
                 self.output_bytes);
    self.part->methods->close(self.part);
    free(self.input);
    free(self.output);
}

int main(int argc, char **argv) {
    world job = {0};
    world_join(&job, WAIT_SECONDS);
    log_start("h3_components", LOG_WARNING, LOG_TEXT);
    must(world_meet(&job, WAIT_SECONDS));
    if (argc != 3)
        must(FAIL(SHOAL_INVALID_ARGUMENT, "usage: h3_components FOLDER cpu|cuda"));
    workplace at = {.timeout = WAIT_SECONDS};
    must(strcmp(argv[2], "cuda") == 0 ? device_open_gpu(0, &at.dev) : device_open_cpu(1, &at.dev));
    if (job.size > 1)
        must(comm_open(&job, (rank_set){0, 1, job.size}, TRANSPORT_MPI, at.dev, WAIT_SECONDS,
                       &at.team));

    json_t *tasks, *given;
    const char *name;
    must(json_file_read(argv[1], "tasks.json", &tasks));
    json_object_foreach(tasks, name, given) {
        run_task(&job, &at, argv[1], name, given);
    }
    json_decref(tasks);
    comm_close(at.team);
    device_close(at.dev);
    world_leave(&job);
    return EXIT_SUCCESS;
}
