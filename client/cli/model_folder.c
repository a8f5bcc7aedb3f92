#include "client/cli/model_folder.h"

#include "client/cli/process.h"
#include "common/gguf.h"
#include "common/json_file.h"
#include "common/numbers.h"
#include "common/path.h"
#include "common/video_checkpoint.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

// All that Shoal reads of a repository, which often holds the weights in other formats too.
static const char *const needed_files[] = {
    "config.json", // the first, which alone is enough for a plan
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
    "model*.safetensors",
    "encoding/encoding_dsv4.py", // read as text, to tell DeepSeek's releases apart
};

// The length of the owner or the name that `text` begins with.
static size_t hub_word_length(const char *text) {
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) ||
           (length > 0 && text[length] && strchr("-_.", text[length])))
        length++;
    return length;
}

static bool is_hub_name(const char *model) {
    size_t owner = hub_word_length(model);
    if (owner == 0 || model[owner] != '/')
        return false;
    const char *name = model + owner + 1;
    return *name && name[hub_word_length(name)] == '\0';
}

// The model's folder in the cache, by the rules of huggingface_hub.constants.
static char *cached_repository(const char *model) {
    static const struct {
        const char *variable, *below;
    } places[] = {
        {"HF_HUB_CACHE", ""},
        {"HUGGINGFACE_HUB_CACHE", ""},
        {"HF_HOME", "/hub"},
        {"XDG_CACHE_HOME", "/huggingface/hub"},
        {"HOME", "/.cache/huggingface/hub"},
    };
    const char *home = getenv("HOME"), *slash = strchr(model, '/');
    for (size_t index = 0; index < COUNT_OF(places); index++) {
        const char *base = getenv(places[index].variable);
        if (!base || !*base)
            continue;
        bool in_home = home && base[0] == '~';
        return memory_format("%s%s%s/models--%.*s--%s", in_home ? home : "", base + in_home,
                             places[index].below, (int)(slash - model), model, slash + 1);
    }
    return NULL;
}

// The folder of the main branch's files, or NULL. Its name is the commit.
static char *find_snapshot(const char *model) {
    char *repository = cached_repository(model), *snapshot = NULL;
    if (!repository)
        return NULL;
    char *reference = memory_format("%s/refs/main", repository);
    FILE *file = fopen(reference, "re");
    char commit[65];
    if (file && fscanf(file, "%64[0-9a-f]", commit) == 1)
        snapshot = memory_format("%s/snapshots/%s", repository, commit);
    if (file)
        fclose(file);
    free(reference);
    free(repository);
    return snapshot;
}

// An interrupted download, or another program's, leaves only some of the files.
static bool can_be_served(const char *snapshot) {
    if (!path_holds(snapshot, "config.json") || !path_holds(snapshot, "tokenizer.json") ||
        !path_holds(snapshot, "tokenizer_config.json"))
        return false;
    json_t *index, *shard;
    if (json_file_read(snapshot, "model.safetensors.index.json", &index) != SHOAL_OK)
        return path_holds(snapshot, "model.safetensors");
    bool whole = true;
    const char *tensor, *previous = "";
    json_object_foreach(json_object_get(index, "weight_map"), tensor, shard) {
        const char *name = json_string_value(shard);
        if (whole && name && strcmp(name, previous) != 0) {
            whole = path_holds(snapshot, name);
            previous = name;
        }
    }
    json_decref(index);
    return whole;
}

// Not every repository has every file that Shoal reads. The hub's client keeps a list of those that
// a commit has; older clients only note the files that they asked for in vain.
static bool is_whole(const char *snapshot) {
    const char *commit = strrchr(snapshot, '/') + 1, *name;
    char *list = memory_format("../../trees/%s.json", commit);
    char *note = memory_format("../../.no_exist/%s/generation_config.json", commit);
    json_t *tree = NULL, *facts;
    bool whole = can_be_served(snapshot);
    if (json_file_read(snapshot, list, &tree) != SHOAL_OK || !json_object_get(tree, "files"))
        whole &= path_holds(snapshot, "generation_config.json") || path_holds(snapshot, note);
    json_object_foreach(json_object_get(tree, "files"), name, facts) {
        for (size_t index = 0; index < COUNT_OF(needed_files); index++)
            if (strcmp(needed_files[index], name) == 0)
                whole &= path_holds(snapshot, name);
    }
    json_decref(tree);
    free(note);
    free(list);
    return whole;
}

// The client has its own time limits, and shows its own progress and errors.
static shoal_status fetch(const char *model, const char *const *files, size_t file_count) {
    if (strcasestr(model, "minimax-h3"))
        return FAIL(
            SHOAL_NOT_FOUND,
            "%s is not a folder, nor in the hub cache, and Shoal does not fetch it: its "
            "licence excludes some territories. If it admits you, fetch it with `hf download`",
            model);
    log_info("fetching %s from the Hugging Face hub", model);
    string_array words = {0};
    words_append(&words, "hf", "download", model, NULL);
    for (size_t index = 0; index < file_count; index++)
        words_append(&words, "--include", files[index], NULL);
    pid_t pid;
    shoal_status status = process_start(&words, STDERR_FILENO, STDERR_FILENO, &pid);
    string_array_free(&words);
    if (status == SHOAL_NOT_FOUND)
        return FAIL(status,
                    "%s is not a folder, nor whole in the hub cache; to fetch it, put the hub's "
                    "client `hf` on PATH (pip install huggingface_hub)",
                    model);
    TRY(status);
    int wait_status;
    if (waitpid(pid, &wait_status, 0) != pid || wait_status != 0)
        return FAIL(SHOAL_NOT_FOUND, "%s is not a folder, and `hf download` could not fetch it",
                    model);
    return SHOAL_OK;
}

// A GGUF, or a video model. The file keeps its name, by which its kind is told and its other parts
// are found, even if it is a link.
static shoal_status make_file_absolute(const char *path, char **absolute) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    char *parent = memory_format("%.*s.", (int)(name - path), path);
    char *folder = realpath(parent, NULL);
    bool is_shard =
        folder && strncmp(name, "model", strlen("model")) == 0 && path_holds(folder, "config.json");
    bool is_model = folder && (gguf_is_named(path) || (!is_shard && is_video_checkpoint(path)));
    if (is_model)
        *absolute = memory_format("%s/%s", folder, name);
    free(folder);
    free(parent);
    if (!is_model)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "%s is a file: name the folder that holds config.json, or a .gguf", path);
    return SHOAL_OK;
}

static shoal_status make_absolute(const char *path, char **folder) {
    struct stat facts;
    if (stat(path, &facts) == 0 && !S_ISDIR(facts.st_mode))
        return make_file_absolute(path, folder);
    char *absolute = realpath(path, NULL);
    if (!absolute)
        return FAIL(SHOAL_NOT_FOUND, "cannot open the model's folder %s: %s", path,
                    strerror(errno));
    *folder = absolute;
    return SHOAL_OK;
}

// The length of OWNER/NAME in OWNER/NAME/PATH.gguf, or 0.
static size_t gguf_repository_length(const char *model) {
    size_t owner = hub_word_length(model);
    size_t name = owner && model[owner] == '/' ? hub_word_length(model + owner + 1) : 0;
    size_t length = owner + 1 + name;
    return name && model[length] == '/' && gguf_is_named(model) ? length : 0;
}

// NULL unless the cache has every part.
static char *cached_gguf(const char *repository, const char *file) {
    char *snapshot = find_snapshot(repository);
    char *path = snapshot ? memory_format("%s/%s", snapshot, file) : NULL;
    gguf_model *opened = NULL;
    if (path && gguf_open(path, false, &opened) == SHOAL_FAILED_PRECONDITION) {
        free(path);
        path = NULL;
    }
    gguf_close(opened);
    free(snapshot);
    return path;
}

static shoal_status find_gguf_on_hub(const char *model, size_t length, char **absolute) {
    const char *file = model + length + 1;
    char *repository = memory_format("%.*s", (int)length, model);
    char *path = cached_gguf(repository, file), *parts = gguf_parts_pattern(file);
    shoal_status status = path ? SHOAL_OK : fetch(repository, (const char *const[]){parts}, 1);
    if (status == SHOAL_OK && !path && !(path = cached_gguf(repository, file)))
        status = FAIL(SHOAL_NOT_FOUND, "%s is not a file here, nor whole in the hub's %s", model,
                      repository);
    if (status == SHOAL_OK)
        status = make_absolute(path, absolute);
    free(parts);
    free(path);
    free(repository);
    return status;
}

// Takes the snapshot, which is NULL if a fetch has left none.
static shoal_status take_snapshot(const char *model, char *snapshot, char **folder) {
    if (!snapshot)
        return FAIL(SHOAL_NOT_FOUND, "`hf download` did not put %s in the hub cache", model);
    shoal_status status = make_absolute(snapshot, folder);
    free(snapshot);
    return status;
}

shoal_status model_folder_find(const char *model, char **folder) {
    size_t repository = gguf_repository_length(model);
    if (repository && access(model, F_OK) != 0)
        return find_gguf_on_hub(model, repository, folder);
    if (access(model, F_OK) == 0 || !is_hub_name(model))
        return make_absolute(model, folder);

    char *snapshot = find_snapshot(model);
    if (!snapshot || !(is_video_checkpoint(snapshot) || is_whole(snapshot))) {
        bool is_usable = snapshot && can_be_served(snapshot);
        free(snapshot);
        shoal_status status = fetch(model, needed_files, COUNT_OF(needed_files));
        if (status != SHOAL_OK && is_usable)
            return FAIL(status,
                        "%s; the cache lacks only a small file such as generation_config.json, and "
                        "is served as it is if you name its folder under snapshots/",
                        status_message());
        TRY(status);
        snapshot = find_snapshot(model);
    }
    return take_snapshot(model, snapshot, folder);
}

shoal_status model_folder_find_config(const char *model, char **folder) {
    if (access(model, F_OK) == 0 || !is_hub_name(model))
        return model_folder_find(model, folder);
    char *snapshot = find_snapshot(model);
    if (!snapshot || !path_holds(snapshot, "config.json")) {
        free(snapshot);
        TRY(fetch(model, needed_files, 1));
        snapshot = find_snapshot(model);
    }
    return take_snapshot(model, snapshot, folder);
}
