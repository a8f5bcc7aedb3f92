#include "small_tokenizer.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <utf8proc.h>

static json_t *byte_vocabulary(void) {
    json_t *vocab = json_object();
    int32_t next_spare = 0x100;
    for (int byte = 0; byte < 256; byte++) {
        bool printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
        uint8_t spelling[5] = {0};
        utf8proc_encode_char(printable ? byte : next_spare++, spelling);
        json_object_set_new(vocab, (char *)spelling, json_integer(byte));
    }
    json_object_set_new(vocab, "ab", json_integer(TOKEN_AB));
    return vocab;
}

static json_t *added(int id, const char *content, bool special) {
    return json_pack("{sisssb}", "id", id, "content", content, "special", special);
}

int small_tokenizer_start(void **state) {
    char folder[] = P_tmpdir "/shoal-tokenizer-XXXXXX";
    if (!mkdtemp(folder))
        return -1;
    json_t *file = json_pack(
        "{s{ss} s{sos[s]} s[ooo]}", "pre_tokenizer", "type", "ByteLevel", "model", "vocab",
        byte_vocabulary(), "merges", "a b", "added_tokens", added(TOKEN_THINK, "<think>", false),
        added(TOKEN_END_THINK, "</think>", false), added(TOKEN_SPECIAL, "<|end|>", true));
    char *path = memory_format("%s/tokenizer.json", folder);
    tokenizer *tok = NULL;
    bool loaded = json_dump_file(file, path, 0) == 0 && tokenizer_load(folder, &tok) == SHOAL_OK;
    unlink(path);
    rmdir(folder);
    free(path);
    json_decref(file);
    *state = tok;
    return loaded ? 0 : -1;
}

int small_tokenizer_stop(void **state) {
    tokenizer_free(*state);
    return 0;
}
