#include "worker/weights/checkpoint.h"

#include "common/json_file.h"
#include "common/model_files.h"
#include "worker/weights/gguf_tensors.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define SINGLE_FILE "model.safetensors"
#define DIFFUSERS_FILE "diffusion_pytorch_model.safetensors"
#define DIFFUSERS_INDEX DIFFUSERS_FILE ".index.json"

const stored_tensor *checkpoint_find(const checkpoint *source, const char *name) {
    size_t position;
    if (!name_table_find(source->positions, name, &position))
        return NULL;
    return source->tensors.items[position];
}

static shoal_status list_file(checkpoint *source, const stored_file *file) {
    for (size_t i = 0; i < file->tensors.count; i++) {
        const stored_tensor *stored = &file->tensors.items[i];
        const stored_tensor *earlier = checkpoint_find(source, stored->name);
        if (earlier)
            return FAIL(SHOAL_DATA_LOSS, "tensor %s is in both %s and %s", stored->name,
                        earlier->file->path, file->path);
        name_table_add(&source->positions, stored->name, source->tensors.count);
        ARRAY_PUSH(&source->tensors, stored);
    }
    return SHOAL_OK;
}

// No name means that the checkpoint is itself a file.
static shoal_status add_file(checkpoint *source, const char *name) {
    char *path = memory_format("%s%s%s", source->folder, name ? "/" : "", name ? name : "");
    stored_file *file;
    shoal_status status = safetensors_open(path, &file);
    free(path);
    TRY(status);
    ARRAY_PUSH(&source->files, file);
    return list_file(source, file);
}

// Takes over `path`.
static shoal_status add_gguf(checkpoint *source, char *path) {
    shoal_status status = gguf_list_tensors(path, &source->files);
    free(path);
    for (size_t i = 0; i < source->files.count && status == SHOAL_OK; i++)
        status = list_file(source, source->files.items[i]);
    return status;
}

// `shards` gives each file that has been opened its position.
static shoal_status add_indexed(checkpoint *source, name_table **shards, const char *name,
                                const char *shard) {
    if (!shard || strchr(shard, '/'))
        return FAIL(SHOAL_DATA_LOSS, "%s/%s does not put tensor %s in a file of that folder",
                    source->folder, source->index_name, name);
    size_t position = source->files.count;
    if (!name_table_find(*shards, shard, &position)) {
        shoal_status status = add_file(source, shard);
        if (status == SHOAL_NOT_FOUND)
            return FAIL(status, "shard %s; the download is incomplete", status_message());
        TRY(status);
        name_table_add(shards, shard, position);
    }
    const stored_tensor *stored = checkpoint_find(source, name);
    if (!stored || stored->file != source->files.items[position])
        return FAIL(SHOAL_DATA_LOSS,
                    "%s/%s lacks tensor %s, which the index puts there; are the files of two "
                    "releases mixed?",
                    source->folder, shard, name);
    return SHOAL_OK;
}

static shoal_status add_shards(checkpoint *source, const json_t *index) {
    json_t *map = json_object_get(index, "weight_map"), *shard;
    if (json_object_size(map) == 0)
        return FAIL(SHOAL_DATA_LOSS, "%s/%s has no weight_map", source->folder, source->index_name);
    name_table *shards = NULL;
    shoal_status status = SHOAL_OK;
    const char *name;
    json_object_foreach(map, name, shard) {
        status = add_indexed(source, &shards, name, json_string_value(shard));
        if (status != SHOAL_OK)
            break;
    }
    name_table_free(shards);
    return status;
}

// Says what the folder holds instead of a checkpoint.
static shoal_status fail_without_weights(const char *folder) {
    static const char *const hints[][2] = {
        {"*-of-*.safetensors", "it has shards, but their index is missing"},
        {"*model*.bin", "PyTorch's .bin files are not supported"},
    };
    DIR *listing = opendir(folder);
    if (!listing)
        return FAIL(SHOAL_NOT_FOUND, "cannot open %s: %s", folder, strerror(errno));
    const char *hint = "the weights were not downloaded";
    for (const struct dirent *entry; (entry = readdir(listing));)
        for (size_t i = 0; i < COUNT_OF(hints); i++)
            if (fnmatch(hints[i][0], entry->d_name, 0) == 0)
                hint = hints[i][1];
    closedir(listing);
    return FAIL(SHOAL_NOT_FOUND, "%s has neither " SINGLE_FILE " nor " CHECKPOINT_INDEX ": %s",
                folder, hint);
}

// Even a link to nothing, so that opening it can say so.
static bool holds(const checkpoint *source, const char *name) {
    char *path = memory_format("%s/%s", source->folder, name);
    struct stat about;
    bool found = lstat(path, &about) == 0;
    free(path);
    return found;
}

// As in transformers, a single file wins over an index.
static shoal_status add_files(checkpoint *source) {
    char *gguf;
    TRY(model_find_gguf(source->folder, &gguf));
    if (gguf)
        return add_gguf(source, gguf);
    struct stat about;
    if (stat(source->folder, &about) == 0 && S_ISREG(about.st_mode))
        return add_file(source, NULL);
    if (holds(source, SINGLE_FILE))
        return add_file(source, SINGLE_FILE);
    if (holds(source, DIFFUSERS_FILE))
        return add_file(source, DIFFUSERS_FILE);
    source->index_name = holds(source, DIFFUSERS_INDEX) ? DIFFUSERS_INDEX : CHECKPOINT_INDEX;
    json_t *index;
    shoal_status status = json_file_read(source->folder, source->index_name, &index);
    if (status == SHOAL_NOT_FOUND)
        return fail_without_weights(source->folder);
    TRY(status);
    status = add_shards(source, index);
    json_decref(index);
    return status;
}

shoal_status checkpoint_open(const char *folder, checkpoint **opened) {
    checkpoint *source = NEW(checkpoint, 1);
    source->folder = memory_format("%s", folder);
    shoal_status status = add_files(source);
    if (status == SHOAL_OK)
        *opened = source;
    else
        checkpoint_close(source);
    return status;
}

void checkpoint_close(checkpoint *source) {
    if (!source)
        return;
    for (size_t i = 0; i < source->files.count; i++)
        stored_file_close(source->files.items[i]);
    free(source->files.items);
    free(source->tensors.items);
    name_table_free(source->positions);
    free(source->folder);
    free(source);
}
