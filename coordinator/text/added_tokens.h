// Finds added tokens in text: leftmost first, then longest.
#pragma once

#include "coordinator/text/text_view.h"

#include <stdint.h>

typedef struct added_token {
    int32_t id;
    bool lstrip, rstrip; // takes the white space on that side with it
    bool single_word;    // does not count next to a letter or digit
    bool control;        // does not count in quoted text
} added_token;

typedef struct trie_node {
    uint32_t child, sibling; // 0 for none
    uint8_t byte;
    bool ends_token;
    added_token token;
} trie_node;

// All zero is empty.
typedef struct added_tokens {
    uint32_t roots[256]; // by first byte
    ARRAY(trie_node) nodes;
} added_tokens;

// A search through valid UTF-8. Set the first three fields and leave the rest zero.
typedef struct added_search {
    text_view text;
    size_t origin;            // where `text` starts, in the offsets of `quoted`
    const span_array *quoted; // in order and disjoint
    size_t at;                // where the search goes on
    size_t taken;             // the end of the last token, with its white space
} added_search;

// `content` is not empty.
void added_tokens_insert(added_tokens *added, text_view content, added_token token);
void added_tokens_free(added_tokens *added);

// The id of the token with exactly this content, or -1.
int32_t added_tokens_find(const added_tokens *added, text_view content);

// Gives the ordinary text up to the next token, and returns that token's id. At the end it gives
// the rest of the text and returns -1.
int32_t added_tokens_next(const added_tokens *added, added_search *search, text_span *before);

// The index of the first span that ends after `offset`, or the count.
size_t spans_first_after(const span_array *spans, size_t offset);
