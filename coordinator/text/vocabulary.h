// Every token's bytes by id, and the ids of the BPE model's tokens by their bytes.
#pragma once

#include "coordinator/text/tokenizer.h"

enum {
    VOCABULARY_MOST_IDS = 1 << 22
};

typedef struct vocabulary_token {
    uint32_t offset, size; // in `bytes`
    bool special;
} vocabulary_token;

typedef struct vocabulary_slot {
    uint32_t offset, size; // size 0 is an empty slot
    int32_t id;
} vocabulary_slot;

// All zero is empty. Free it whether or not it loaded.
typedef struct vocabulary {
    byte_array bytes;
    ARRAY(vocabulary_token) tokens; // by id
    vocabulary_slot *slots;         // open addressing, at most half full
    size_t slot_mask;
} vocabulary;

// `entries` is model.vocab: spellings and their ids.
shoal_status vocabulary_load(vocabulary *vocab, json_t *entries);
void vocabulary_free(vocabulary *vocab);

// Reads an id, refusing what is out of range.
shoal_status vocabulary_read_id(const json_t *value, int32_t *id);

// Says what `id` decodes to, without letting vocabulary_find give it.
void vocabulary_set(vocabulary *vocab, int32_t id, text_view bytes, bool special);

// -1 if the model has no such token.
int32_t vocabulary_find(const vocabulary *vocab, text_view bytes);

text_view vocabulary_bytes(const vocabulary *vocab, int32_t id);

// The file spells each byte as a printable character. Appends the bytes that `spelling` stands
// for; false if it has some other character.
bool vocabulary_unspell(text_view spelling, byte_array *bytes);
