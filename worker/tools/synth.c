// shoal synth: a folder like a release's, with seeded random weights.
#include "worker/tools/synth.h"

#include "common/gguf.h"
#include "common/json_file.h"
#include "common/model_files.h"
#include "common/spelling.h"
#include "common/video_checkpoint.h"
#include "worker/engine/draft_settings.h"
#include "worker/tools/tool.h"
#include "worker/tools/tools.h"
#include "worker/tools/video_tools.h"
#include "worker/weights/loader.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

// Where the value that begins at `text` ends: at the first comma outside brackets and quotes.
static size_t value_length(const char *text) {
    size_t length = 0;
    bool quoted = false;
    for (int depth = 0; text[length] && (quoted || depth > 0 || text[length] != ','); length++) {
        char next = text[length];
        if (quoted && next == '\\' && text[length + 1])
            length++;
        else if (next == '"')
            quoted = !quoted;
        else if (!quoted)
            depth += (next == '[' || next == '{') - (next == ']' || next == '}');
    }
    return length;
}

// Takes `value`, which may be NULL.
static bool set_nested(json_t *object, const char *key, size_t length, json_t *value) {
    for (const char *dot; (dot = memchr(key, '.', length)); key = dot + 1) {
        size_t step = (size_t)(dot - key);
        const json_t *inner = json_object_getn(object, key, step);
        if (!inner || json_is_null(inner))
            json_object_setn_new(object, key, step, json_object());
        object = json_object_getn(object, key, step);
        length -= step + 1;
    }
    if (!json_is_null(value))
        return json_object_setn_new(object, key, length, value) == 0;
    json_object_deln(object, key, length);
    return true;
}

static json_t *parent_of(json_t *object, const char **key) {
    for (const char *dot; (dot = strchr(*key, '.')); *key = dot + 1)
        object = json_object_getn(object, *key, (size_t)(dot - *key));
    return object;
}

// A model reads a key if nonsense there makes it refuse a config that it otherwise accepts.
static bool is_read(const json_t *config, const char *key) {
    json_t *spoilt = json_deep_copy(config);
    set_nested(spoilt, key, strlen(key), json_pack("[[]]"));
    model *opened = NULL;
    bool refuses = model_open(spoilt, &opened) != SHOAL_OK;
    model_close(opened);
    json_decref(spoilt);
    return refuses;
}

// A key that the config did not have, and that nothing reads, is a slip.
static shoal_status check_key(json_t *original, const json_t *changed, const char *key) {
    static const char *const token_keys[] = {"bos_token_id", "eos_token_id", "pad_token_id"};
    spelling search = {.typed = key};
    json_t *parent = parent_of(original, &search.typed), *value;
    for (size_t i = 0; i < COUNT_OF(token_keys); i++)
        if (strcmp(key, token_keys[i]) == 0)
            return SHOAL_OK;
    if (json_object_get(parent, search.typed) || is_read(changed, key))
        return SHOAL_OK;
    const char *known;
    json_object_foreach(parent, known, value) {
        spelling_consider(&search, known);
    }
    return FAIL(SHOAL_INVALID_ARGUMENT,
                "--set: the config has no %.100s, and the model reads none%s", key, search.hint);
}

// Applies "a=1,b.c=[0,4],d=null". A value that is not JSON is taken as text.
static shoal_status apply_changes(json_t *config, const char *changes, string_array *keys) {
    for (const char *key = changes; *(key += strspn(key, ", "));) {
        size_t key_length = strcspn(key, "=, ");
        const char *text = key + key_length + strspn(key + key_length, " ");
        if (key_length == 0 || *text++ != '=')
            return FAIL(SHOAL_INVALID_ARGUMENT, "--set needs KEY=VALUE at \"%.60s\"", key);
        text += strspn(text, " ");
        size_t length = value_length(text);
        json_t *value = json_loadb(text, length, JSON_DECODE_ANY, NULL);
        if (!value && length && !strchr("[{\"", *text))
            value = json_stringn(text, length);
        if (!set_nested(config, key, key_length, value))
            return FAIL(SHOAL_INVALID_ARGUMENT, "--set cannot give %.*s the value \"%.*s\"",
                        (int)key_length, key, (int)length, text);
        ARRAY_PUSH(keys, memory_format("%.*s", (int)key_length, key));
        key = text + length;
    }
    return SHOAL_OK;
}

shoal_status synth_change_config(json_t *config, const char *changes) {
    json_t *original = json_deep_copy(config);
    string_array keys = {0};
    shoal_status status = apply_changes(config, changes, &keys);
    for (size_t i = 0; i < keys.count && status == SHOAL_OK; i++)
        status = check_key(original, config, keys.items[i]);
    string_array_free(&keys);
    json_decref(original);
    return status;
}

shoal_status synth_write_json(const char *folder, const char *name, json_t *value) {
    char *path = memory_format("%s/%s", folder, name);
    FILE *file = fopen(path, "wxe");
    // 15 digits give back any number that a person has typed.
    bool written = file && json_dumpf(value, file, JSON_INDENT(2) | JSON_REAL_PRECISION(15)) == 0 &&
                   fputc('\n', file) != EOF;
    shoal_status status = SHOAL_OK;
    if (!file || fclose(file) != 0 || !written)
        status = FAIL(SHOAL_FAILED_PRECONDITION, "cannot write %s: %s", path, strerror(errno));
    free(path);
    json_decref(value);
    return status;
}

static shoal_status read_config(const char *path, json_t **config) {
    struct stat about;
    if (gguf_is_named(path) || (stat(path, &about) == 0 && S_ISDIR(about.st_mode)))
        return model_file_read(path, "config.json", config);
    return json_path_read(path, config);
}

// A real download must never be written over.
shoal_status synth_make_folder(const char *folder) {
    DIR *listing = mkdir(folder, 0777) == 0 || errno == EEXIST ? opendir(folder) : NULL;
    if (!listing)
        return FAIL(SHOAL_FAILED_PRECONDITION, "cannot make the folder %s: %s", folder,
                    strerror(errno));
    bool empty = true;
    for (const struct dirent *entry; empty && (entry = readdir(listing));)
        empty = strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0;
    closedir(listing);
    return empty ? SHOAL_OK
                 : FAIL(SHOAL_ALREADY_EXISTS, "%s is not empty; synth writes over nothing", folder);
}

void synth_report(const settings *options, const char *folder, const char *description) {
    if (options->json)
        json_print(json_pack("{so ss sb}", "folder", json_of_text(folder), "model", description,
                             "has_weights", !options->no_weights));
    else
        printf("%s: %s, %s\n", folder, description,
               options->no_weights ? "without weights" : "with random weights");
}

static shoal_status write_folder(const settings *options, json_t *config, const weight_plan *plan,
                                 const model *declared) {
    const char *folder = options->arguments[1];
    TRY(synth_make_folder(folder));
    if (!options->no_weights)
        TRY(synth_write_weights(folder, plan, (size_t)options->shard_size));
    TRY(synth_write_tokenizer(folder, config, declared->vocab_size));
    TRY(synth_write_json(folder, "config.json", json_incref(config)));
    synth_report(options, folder, declared->description);
    return SHOAL_OK;
}

static shoal_status synthesise(const settings *options) {
    if (options->argument_count != 2)
        return FAIL(SHOAL_INVALID_ARGUMENT, "synth takes a config and a folder; see --help");
    if (is_video_checkpoint(options->arguments[0]))
        return synth_video_model(options, options->arguments[0], options->arguments[1]);
    json_t *config;
    TRY(read_config(options->arguments[0], &config));
    weight_plan *plan = weights_from_seed((uint64_t)options->seed);
    model *declared = NULL;
    shoal_status status = synth_change_config(config, options->set ? options->set : "");
    if (status == SHOAL_OK)
        status = declare_rank(config, (model_shard){.ranks = 1, .drafter = draft_wish(options)},
                              plan, &declared);
    if (status == SHOAL_OK)
        status = write_folder(options, config, plan, declared);
    model_close(declared);
    weights_close(plan);
    json_decref(config);
    return status;
}

int tool_synth(int argc, char **argv) {
    return run_tool(FOR_SYNTH, argc, argv, synthesise);
}
