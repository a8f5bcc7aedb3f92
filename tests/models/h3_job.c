// Runs jobs through a video model's stages with no coordinator, for h3_rig.py:
//
//   mpirun -np RANKS h3_job FOLDER cpu|cuda mpi|ucx|nccl
//
// FOLDER/tasks.json has an object for each task, by name. Its arrays are the files FOLDER/NAME.PART
// going in, and FOLDER/NAME.RANK.PART coming out. A task with a condition runs the denoiser alone.
#include "common/json_file.h"
#include "common/log.h"
#include "must.h"
#include "worker/diffusion/residency.h"
#include "worker/diffusion/source.h"
#include "worker/models/h3/blocks.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    WAIT_SECONDS = 600,
    MOST_FLAGS = 32
};

typedef struct task {
    const char *folder, *name;
    int rank;
    residency memory;
    byte_array tokens, condition, latents, keyframes, image_tokens;
} task;

// Empty if the task has no such part.
static byte_array read_part(const task *self, const char *part) {
    char *path = memory_format("%s/%s.%s", self->folder, self->name, part), piece[4096];
    FILE *file = fopen(path, "rbe");
    byte_array bytes = {0};
    while (file && !feof(file) && !ferror(file))
        bytes_append(&bytes, piece, fread(piece, 1, sizeof piece, file));
    if (file)
        fclose(file);
    free(path);
    return bytes;
}

static void append_part(const task *self, const char *part, const void *data, size_t bytes) {
    char *path = memory_format("%s/%s.%d.%s", self->folder, self->name, self->rank, part);
    FILE *file = fopen(path, "abe");
    bool written = file && fwrite(data, 1, bytes, file) == bytes;
    if (!file || fclose(file) != 0 || !written)
        must(FAIL(SHOAL_DATA_LOSS, "cannot write %s", path));
    free(path);
}

static void replace(void *values, size_t bytes, byte_array given) {
    if (given.count && given.count != bytes)
        must(FAIL(SHOAL_INVALID_ARGUMENT, "an input has %zu bytes of %zu", given.count, bytes));
    if (given.count)
        memcpy(values, given.items, bytes);
}

// The stream is this rank's rows.
static void keep_pass(const task *self, const video_stage *stage) {
    const h3_model *network = (const h3_model *)self->memory.model;
    const h3_blocks *blocks = h3_denoiser_blocks(stage->part);
    size_t bytes = element_bytes(blocks->stream.type) * blocks->rows * blocks->stream.width;
    void *stream = memory_unset(bytes + 1);
    device_copy(self->memory.at.dev, stream, blocks->stream.data, bytes);
    must(device_finish(self->memory.at.dev, WAIT_SECONDS));
    append_part(self, "streams", stream, bytes);
    append_part(self, "velocities", network->job.velocity,
                sizeof(float) * network->base.latent_count);
    free(stream);
}

// Buffers start as NaN, so that reading what was never written shows.
static void run_stage(task *self, const video_stage *stage, const clip_shape *clip) {
    residency *memory = &self->memory;
    video_model *network = memory->model;
    must(residency_enter(memory, stage, clip));
    device_set_bytes(memory->at.dev, memory->buffers.base, 0xff, memory->buffers.bytes);
    must(residency_bind(memory, stage));
    for (int unit = 0; unit < stage->units(network); unit++) {
        must(stage->run(network, stage->part, &memory->at, unit));
        if (stage->phase == PHASE_DENOISE)
            keep_pass(self, stage);
        else if (stage->phase != PHASE_TEXT && self->rank == 0)
            append_part(self, stage->phase == PHASE_SOUND ? "sound" : "frames", network->made,
                        network->made_bytes);
    }
    residency_leave(memory, stage);
}

static void run_job(task *self, video_job asked) {
    video_model *base = self->memory.model;
    h3_model *network = (h3_model *)base;
    h3_job *job = &network->job;
    asked.tokens = (const int32_t *)self->tokens.items;
    asked.clip.tokens = (int)(self->tokens.count / sizeof *asked.tokens);
    job->keyframe_rows = (const float *)self->keyframes.items;
    job->is_image_token = (const bool *)self->image_tokens.items;
    must(base->methods->begin_job(base, &asked));
    size_t latent_bytes = sizeof(float) * base->latent_count;
    append_part(self, "noise", base->latents, latent_bytes);
    replace(base->latents, latent_bytes, self->latents);
    replace(job->condition, sizeof(float) * asked.clip.tokens * network->config.text_width,
            self->condition);
    for (size_t i = 0; i < base->stages.count; i++)
        run_stage(self, &base->stages.items[i], &asked.clip);
    append_part(self, "final", base->latents, latent_bytes);
    base->methods->end_job(base);
}

static void open_model(task *self, int ranks, const json_t *flags) {
    char *words[MOST_FLAGS] = {"h3_job"};
    int count = (int)MIN(json_array_size(flags) + 1, MOST_FLAGS);
    for (int i = 1; i < count; i++)
        words[i] = (char *)json_string_value(json_array_get(flags, i - 1));
    settings options;
    must(settings_parse(FOR_WORKER, count, words, &options));
    device *dev = self->memory.at.dev;
    video_source source = video_source_of(&options, options.model, dev->kind, self->rank, ranks);
    source.denoiser_only = self->condition.count != 0;
    must(video_model_open(&source, &self->memory.model));
    self->memory.available = device_free_bytes(dev);
}

static void run_task(task self, int ranks, json_t *given) {
    video_job asked = {0};
    clip_shape *clip = &asked.clip;
    json_t *flags;
    json_int_t seed;
    double shifts[2];
    int first_frame, last_frame;
    if (json_unpack(given, "{so si si si si sI sF sF sb sb}", "flags", &flags, "width",
                    &clip->width, "height", &clip->height, "frames", &clip->frames, "passes",
                    &clip->passes, "seed", &seed, "flow_shift", &shifts[0], "audio_flow_shift",
                    &shifts[1], "first_frame", &first_frame, "last_frame", &last_frame) != 0)
        must(FAIL(SHOAL_INVALID_ARGUMENT, "task %s lacks a field", self.name));
    asked.seed = (uint64_t)seed;
    asked.flow_shift = (float)shifts[0];
    asked.audio_flow_shift = (float)shifts[1];
    byte_array *inputs[] = {&self.tokens, &self.condition, &self.latents, &self.keyframes,
                            &self.image_tokens};
    const char *const parts[] = {"tokens", "condition", "latents", "keyframes", "image_tokens"};
    for (size_t i = 0; i < COUNT_OF(inputs); i++)
        *inputs[i] = read_part(&self, parts[i]);
    open_model(&self, ranks, flags);
    h3_job *job = &((h3_model *)self.memory.model)->job;
    job->has_first_frame = first_frame;
    job->has_last_frame = last_frame;
    run_job(&self, asked);
    video_model_close(self.memory.model);
    for (size_t i = 0; i < COUNT_OF(inputs); i++)
        free(inputs[i]->items);
}

int main(int argc, char **argv) {
    world job = {0};
    world_join(&job, WAIT_SECONDS);
    log_start("h3_job", LOG_WARNING, LOG_TEXT);
    must(world_meet(&job, WAIT_SECONDS));
    if (argc != 4)
        must(FAIL(SHOAL_INVALID_ARGUMENT, "usage: h3_job FOLDER cpu|cuda mpi|ucx|nccl"));
    transport_kind kind = strcmp(argv[3], "nccl") == 0  ? TRANSPORT_NCCL
                          : strcmp(argv[3], "ucx") == 0 ? TRANSPORT_UCX
                                                        : TRANSPORT_MPI;
    if (kind == TRANSPORT_NCCL)
        comm_allow_shared_gpu(&job);
    workplace at = {.timeout = WAIT_SECONDS};
    must(strcmp(argv[2], "cuda") == 0 ? device_open_gpu(0, &at.dev) : device_open_cpu(1, &at.dev));
    must(comm_open(&job, (rank_set){0, 1, job.size}, kind, at.dev, WAIT_SECONDS, &at.team));

    json_t *tasks, *given;
    const char *name;
    must(json_file_read(argv[1], "tasks.json", &tasks));
    json_object_foreach(tasks, name, given) {
        run_task((task){argv[1], name, job.rank, .memory.at = at}, job.size, given);
    }
    json_decref(tasks);
    comm_close(at.team);
    device_close(at.dev);
    world_leave(&job);
    return EXIT_SUCCESS;
}
