#include "worker/engine/draft_script.h"

#include "common/json_file.h"

#include <stdlib.h>

static shoal_status read_tokens(const json_t *ids, int vocab_size, token_list *tokens) {
    bool valid = json_is_array(ids);
    for (size_t i = 0; valid && i < json_array_size(ids); i++) {
        json_int_t id = json_integer_value(json_array_get(ids, i));
        valid = json_is_integer(json_array_get(ids, i)) && id >= 0 && id < vocab_size;
        ARRAY_PUSH(tokens, (int32_t)id);
    }
    return valid ? SHOAL_OK
                 : FAIL(SHOAL_INVALID_ARGUMENT,
                        "--draft-script must give each seed a list of token ids below %d",
                        vocab_size);
}

shoal_status draft_script_read(const char *path, int vocab_size, draft_script *script) {
    json_t *object, *ids;
    if (json_path_read(path, &object) != SHOAL_OK)
        return FAIL(SHOAL_INVALID_ARGUMENT, "--draft-script %s: %s", path, status_message());
    shoal_status status = SHOAL_OK;
    const char *seed;
    json_object_foreach(object, seed, ids) {
        ARRAY_PUSH(script, (scripted_tokens){.seed = strtoull(seed, NULL, 10)});
        if (status == SHOAL_OK)
            status = read_tokens(ids, vocab_size, &script->items[script->count - 1].tokens);
    }
    json_decref(object);
    return status;
}

void draft_script_free(draft_script *script) {
    for (size_t i = 0; i < script->count; i++)
        free(script->items[i].tokens.items);
    free(script->items);
}

const token_list *draft_script_find(const draft_script *script, uint64_t seed) {
    for (size_t i = 0; script && i < script->count; i++)
        if (script->items[i].seed == seed)
            return &script->items[i].tokens;
    return NULL;
}
