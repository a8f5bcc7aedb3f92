#include "worker/tools/video_tools.h"

#include "common/json_fields.h"
#include "common/json_file.h"
#include "worker/diffusion/source.h"
#include "worker/tools/synth.h"
#include "worker/weights/loader.h"

#include <stdlib.h>

static json_t *describe_checkpoint(const video_checkpoint *part) {
    const checkpoint *source = part->listed->source;
    size_t bytes = 0;
    for (size_t i = 0; i < source->tensors.count; i++)
        bytes += source->tensors.items[i]->bytes;
    return json_pack("{ss so sI sI sI}", "name", part->folder, "path", json_of_text(source->folder),
                     "tensors", (json_int_t)source->tensors.count, "bytes", (json_int_t)bytes,
                     "files", (json_int_t)source->files.count);
}

static json_t *describe_model(const video_model *network) {
    json_t *checkpoints = json_array(), *stages = json_array();
    for (size_t i = 0; i < network->checkpoints.count; i++)
        json_array_append_new(checkpoints, describe_checkpoint(&network->checkpoints.items[i]));
    for (size_t i = 0; i < network->stages.count; i++) {
        const video_stage *stage = &network->stages.items[i];
        if (!stage->is_brief)
            json_array_append_new(stages, json_pack("{ss sI}", "name", stage->name, "bytes",
                                                    (json_int_t)weights_bytes(stage->weights)));
    }
    return json_pack("{ss so so sb}", "model", network->description, "checkpoints", checkpoints,
                     "stages", stages, "has_tokenizer", network->tokenizer_path != NULL);
}

static void print_model(const json_t *facts) {
    size_t index;
    const json_t *next;
    printf("model          %s\n", caption(facts, "model"));
    json_array_foreach(json_object_get(facts, "checkpoints"), index, next) {
        printf("%-14s %.0f tensors, %.4g GB, in %s\n", caption(next, "name"),
               figure(next, "tensors"), 1e-9 * figure(next, "bytes"), caption(next, "path"));
    }
    json_array_foreach(json_object_get(facts, "stages"), index, next) {
        printf("%-14s %.4g GB of weights on the first rank's device while it runs\n",
               caption(next, "name"), 1e-9 * figure(next, "bytes"));
    }
    if (json_is_false(json_object_get(facts, "has_tokenizer")))
        puts("warning        there is no tokenizer/tokenizer.json: prompts can only be token ids");
    puts("ok             every tensor that the model needs is there, with its shape and type");
}

static shoal_status check_tokenizer(const char *folder) {
    json_t *content = NULL;
    shoal_status status = folder ? json_file_read(folder, "tokenizer.json", &content) : SHOAL_OK;
    json_decref(content);
    return status;
}

shoal_status check_video_model(const settings *options, const char *path) {
    video_source source =
        video_source_of(options, path, DEVICE_CPU, 0, (int)MAX(options->ranks, 1));
    video_model *network;
    TRY(video_model_open(&source, &network));
    shoal_status status = check_tokenizer(network->tokenizer_path);
    json_t *facts = describe_model(network);
    if (status == SHOAL_OK && options->json)
        json_print(json_incref(facts));
    else if (status == SHOAL_OK)
        print_model(facts);
    json_decref(facts);
    video_model_close(network);
    return status;
}

static shoal_status amend(json_t *config, const void *changes) {
    return synth_change_config(config, changes);
}

static shoal_status write_checkpoint(const settings *options, const char *folder,
                                     const video_checkpoint *part) {
    TRY(synth_make_folder(folder));
    if (!options->no_weights)
        TRY(synth_write_weights(folder, part->listed, (size_t)options->shard_size));
    return synth_write_json(folder, "config.json", json_incref(part->config));
}

static shoal_status write_tokenizer(const char *folder, const video_model *network) {
    TRY(synth_make_folder(folder));
    json_t *config = json_pack("{ss}", "model_type", network->type);
    shoal_status status = synth_write_tokenizer(folder, config, network->limits.vocab_size);
    json_decref(config);
    return status;
}

static shoal_status write_release(const settings *options, const char *folder,
                                  const video_model *network) {
    TRY(synth_make_folder(folder));
    for (size_t i = 0; i <= network->checkpoints.count; i++) {
        const video_checkpoint *part =
            i < network->checkpoints.count ? &network->checkpoints.items[i] : NULL;
        char *inner = memory_format("%s/%s", folder, part ? part->folder : "tokenizer");
        shoal_status status =
            part ? write_checkpoint(options, inner, part) : write_tokenizer(inner, network);
        free(inner);
        TRY(status);
    }
    return SHOAL_OK;
}

shoal_status synth_video_model(const settings *options, const char *path, const char *folder) {
    video_source source = {.path = path,
                           .random_weights = true,
                           .seed = (uint64_t)options->seed,
                           .random_format = DENSE_BF16,
                           .amend = options->set ? amend : NULL,
                           .context = options->set,
                           .shard = {.ranks = 1}};
    video_model *network;
    TRY(video_model_open(&source, &network));
    shoal_status status = write_release(options, folder, network);
    if (status == SHOAL_OK)
        synth_report(options, folder, network->description);
    video_model_close(network);
    return status;
}
