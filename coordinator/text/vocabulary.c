#include "coordinator/text/vocabulary.h"

#include "coordinator/text/utf8.h"

#include <stdlib.h>
#include <xxhash.h>

// Bytes 33-126, 161-172 and 174-255 are spelled as themselves; the other 68, in rising order, as
// U+0100 onwards. -1 for a character that spells no byte.
static int spelled_byte(int32_t point) {
    if ((point >= 33 && point <= 126) || (point >= 161 && point <= 255 && point != 173))
        return point;
    int index = point - 0x100;
    if (index < 0 || index > 67)
        return -1;
    if (index <= 32)
        return index;
    return index == 67 ? 173 : 127 + (index - 33);
}

bool vocabulary_unspell(text_view spelling, byte_array *bytes) {
    ARRAY_RESERVE(bytes, bytes->count + spelling.size);
    for (size_t at = 0; at < spelling.size;) {
        int byte = spelled_byte(utf8_next(spelling, &at));
        if (byte < 0)
            return false;
        bytes->items[bytes->count++] = (char)byte;
    }
    return true;
}

// The slot that holds `bytes`, or the empty one where they would go.
static vocabulary_slot *slot_of(const vocabulary *vocab, text_view bytes) {
    for (size_t at = XXH3_64bits(bytes.bytes, bytes.size);; at++) {
        vocabulary_slot *slot = &vocab->slots[at & vocab->slot_mask];
        if (!slot->size ||
            view_equals(bytes, (text_view){vocab->bytes.items + slot->offset, slot->size}))
            return slot;
    }
}

int32_t vocabulary_find(const vocabulary *vocab, text_view bytes) {
    const vocabulary_slot *slot = slot_of(vocab, bytes);
    return slot->size ? slot->id : -1;
}

text_view vocabulary_bytes(const vocabulary *vocab, int32_t id) {
    if (id < 0 || (size_t)id >= vocab->tokens.count)
        return view_of_text("");
    const vocabulary_token *token = &vocab->tokens.items[id];
    return (text_view){vocab->bytes.items + token->offset, token->size};
}

shoal_status vocabulary_read_id(const json_t *value, int32_t *id) {
    json_int_t number = json_integer_value(value);
    if (!json_is_integer(value) || number < 0 || number >= VOCABULARY_MOST_IDS)
        return FAIL(SHOAL_INVALID_ARGUMENT, "a token's id is not a whole number from 0 to %d",
                    VOCABULARY_MOST_IDS - 1);
    *id = (int32_t)number;
    return SHOAL_OK;
}

void vocabulary_set(vocabulary *vocab, int32_t id, text_view bytes, bool special) {
    while (vocab->tokens.count <= (size_t)id)
        ARRAY_PUSH(&vocab->tokens, (vocabulary_token){0});
    vocab->tokens.items[id] =
        (vocabulary_token){(uint32_t)vocab->bytes.count, (uint32_t)bytes.size, special};
    bytes_append(&vocab->bytes, bytes.bytes, bytes.size);
}

static shoal_status add_entry(vocabulary *vocab, const char *spelling, const json_t *value,
                              byte_array *scratch) {
    int32_t id = 0;
    TRY(vocabulary_read_id(value, &id));
    scratch->count = 0;
    if (!vocabulary_unspell(view_of_text(spelling), scratch)) {
        // An added token that is listed here too: no merge leads to it.
        vocabulary_set(vocab, id, view_of_text(spelling), false);
        return SHOAL_OK;
    }
    text_view bytes = view_of_bytes(scratch);
    vocabulary_set(vocab, id, bytes, false);
    *slot_of(vocab, bytes) =
        (vocabulary_slot){vocab->tokens.items[id].offset, (uint32_t)bytes.size, id};
    return SHOAL_OK;
}

shoal_status vocabulary_load(vocabulary *vocab, json_t *entries) {
    if (!json_object_size(entries))
        return FAIL(SHOAL_INVALID_ARGUMENT, "model.vocab is missing or empty");
    size_t slot_count = 2;
    while (slot_count < 2 * json_object_size(entries))
        slot_count *= 2;
    vocab->slots = NEW(vocabulary_slot, slot_count);
    vocab->slot_mask = slot_count - 1;

    byte_array scratch = {0};
    shoal_status status = SHOAL_OK;
    for (void *entry = json_object_iter(entries); entry && status == SHOAL_OK;
         entry = json_object_iter_next(entries, entry))
        status =
            add_entry(vocab, json_object_iter_key(entry), json_object_iter_value(entry), &scratch);
    free(scratch.items);
    return status;
}

void vocabulary_free(vocabulary *vocab) {
    free(vocab->bytes.items);
    free(vocab->tokens.items);
    free(vocab->slots);
}
