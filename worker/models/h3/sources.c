// Finds the four checkpoints and the tokenizer, in either release's folders or in single files.
#include "worker/models/h3/h3.h"

#include "common/json_file.h"
#include "common/path.h"
#include "worker/weights/dense_layers.h"
#include "worker/weights/loader.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#define OFFICIAL_FOLDER "FL2VA"

// The hub's repository has the diffusers release at its root and the official one in a folder, and
// people download either. The two share the text encoder and the tokenizer. NULL if there is none.
static char *find_folder(const char *release, const char *name) {
    const char *last = strrchr(release, '/');
    bool is_official = strcmp(last + 1, OFFICIAL_FOLDER) == 0;
    const char *const places[] = {"", "/" OFFICIAL_FOLDER, is_official ? "/.." : ""};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        char *path = memory_format("%s%s/%s", release, places[i], name);
        if (path_holds(path, ""))
            return path;
        free(path);
    }
    return NULL;
}

static shoal_status open_weights(const video_source *source, const char *path, weight_plan **plan) {
    if (!source->random_weights)
        return weights_from_checkpoint(path, plan);
    *plan = weights_from_seed(source->seed);
    return SHOAL_OK;
}

// The official video decoder wraps a folder that has the sizes and the weights.
static shoal_status read_folder(const video_source *source, const char *folder, const char *file,
                                video_checkpoint *found) {
    TRY(json_file_read(folder, "config.json", &found->config));
    char *inner = memory_format("%s/source", folder);
    json_t *sizes = NULL;
    shoal_status status =
        path_holds(inner, "config.json") ? json_file_read(inner, "config.json", &sizes) : SHOAL_OK;
    if (sizes)
        json_object_update_new(found->config, sizes);
    if (status == SHOAL_OK)
        status = open_weights(source,
                              file                    ? file
                              : path_holds(inner, "") ? inner
                                                      : folder,
                              &found->listed);
    free(inner);
    return status;
}

static shoal_status add_checkpoint(const video_source *source, const char *release,
                                   const char *name, const char *other_name, const char *file,
                                   video_model *model) {
    ARRAY_PUSH(&model->checkpoints, (video_checkpoint){.folder = name});
    char *folder = find_folder(release, name);
    if (!folder && other_name)
        folder = find_folder(release, other_name);
    if (!folder)
        return FAIL(SHOAL_NOT_FOUND,
                    "%s has no %s/; --components names the folder of a MiniMax-H3 release, which "
                    "has the tokenizer and each component's config.json",
                    release, name);
    shoal_status status =
        read_folder(source, folder, file, &model->checkpoints.items[model->checkpoints.count - 1]);
    free(folder);
    return status;
}

// Its shapes give its sizes. The release's config, if there is one, gives the rest.
static shoal_status add_single_file(const video_source *source, const char *release,
                                    video_model *model) {
    ARRAY_PUSH(&model->checkpoints, (video_checkpoint){.folder = "transformer"});
    video_checkpoint *found = model->checkpoints.items;
    if (source->random_weights)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "random weights need a release's folder, and %s is a file", source->path);
    char *folder = find_folder(release, found->folder);
    shoal_status status = folder && path_holds(folder, "config.json")
                              ? json_file_read(folder, "config.json", &found->config)
                              : SHOAL_OK;
    free(folder);
    TRY(status);
    if (!found->config)
        found->config = json_object();
    TRY(weights_from_checkpoint(source->path, &found->listed));
    return h3_infer_config(found->listed, source->path, found->config);
}

static shoal_status read_shift(const char *release, const char *name, float *shift) {
    char *folder = find_folder(release, name);
    json_t *config = NULL;
    config_reader reader = {0};
    if (folder && path_holds(folder, "scheduler_config.json"))
        reader.status = json_file_read(folder, "scheduler_config.json", &config);
    reader.object = config;
    config_expect(&reader, "stochastic_sampling", "false");
    *shift = config_real_or(&reader, "shift", *shift);
    json_decref(config);
    free(folder);
    return reader.status;
}

static shoal_status add_others(const video_source *source, const char *release, h3_model *model) {
    video_model *base = &model->base;
    TRY(read_shift(release, "scheduler", &model->config.video_shift));
    TRY(read_shift(release, "audio_scheduler", &model->config.audio_shift));
    if (source->denoiser_only)
        return SHOAL_OK;
    TRY(add_checkpoint(source, release, "text_encoder", NULL, source->text_encoder, base));
    TRY(add_checkpoint(source, release, "vae", "video_vae", source->video_decoder, base));
    TRY(add_checkpoint(source, release, "audio_vae", NULL, source->audio_decoder, base));
    char *tokenizer = find_folder(release, "tokenizer");
    if (tokenizer && path_holds(tokenizer, "tokenizer.json"))
        base->tokenizer_path = realpath(tokenizer, NULL);
    free(tokenizer);
    return SHOAL_OK;
}

shoal_status h3_find_sources(const video_source *source, h3_model *model) {
    bool is_file = !path_holds(source->path, "");
    char *beside = memory_format("%s", source->path);
    const char *given = source->components ? source->components
                        : is_file          ? dirname(beside)
                                           : source->path;
    char *release = realpath(given, NULL), *own = realpath(source->path, NULL);
    shoal_status status = SHOAL_OK;
    if (!release || !own)
        status = FAIL(SHOAL_NOT_FOUND, "there is no %s", own ? given : source->path);
    else if (is_file)
        status = add_single_file(source, release, &model->base);
    else
        status = add_checkpoint(source, own, "transformer", NULL, NULL, &model->base);
    if (status == SHOAL_OK)
        status = add_others(source, release, model);
    if (status == SHOAL_OK && source->random_weights && source->random_format >= DENSE_INT8)
        weights_imitate_repack(model->base.checkpoints.items[H3_DENOISER].listed,
                               source->random_format);
    free(beside);
    free(release);
    free(own);
    return status;
}
