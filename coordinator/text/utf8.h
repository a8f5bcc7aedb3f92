// Makes valid UTF-8 out of tokens' bytes, which may stop in the middle of a character or be wrong.
#pragma once

#include "coordinator/text/text_view.h"

#include <stdint.h>

// The start of a character whose other bytes have not come yet. All zero is none.
typedef struct utf8_partial {
    uint8_t bytes[4];
    uint8_t count;
} utf8_partial;

// Appends the whole characters to `text`. Each longest run of bytes that could have begun a
// character, and each other stray byte, becomes one U+FFFD, as Unicode recommends and Rust does.
void utf8_repair(utf8_partial *partial, text_view input, byte_array *text);

// At the end of the input: an unfinished character becomes U+FFFD.
void utf8_repair_finish(utf8_partial *partial, byte_array *text);

// How many bytes at the start of `text` are whole, valid characters.
size_t utf8_valid_prefix(text_view text);

// The next two take valid UTF-8, and move *at over the character that they return.
int32_t utf8_next(text_view text, size_t *at);
int32_t utf8_previous(text_view text, size_t *at);

// Unicode's White_Space.
bool utf8_is_space(int32_t point);
