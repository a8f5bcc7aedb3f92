#include "coordinator/text/added_tokens.h"

#include "common/numbers.h"
#include "coordinator/text/utf8.h"

#include <stdlib.h>
#include <utf8proc.h>

// Node 0 stands for the root.
static uint32_t child_of(const added_tokens *added, uint32_t parent, char byte) {
    if (!parent)
        return added->roots[(uint8_t)byte];
    uint32_t node = added->nodes.items[parent].child;
    while (node && added->nodes.items[node].byte != (uint8_t)byte)
        node = added->nodes.items[node].sibling;
    return node;
}

void added_tokens_insert(added_tokens *added, text_view content, added_token token) {
    if (!added->nodes.count)
        ARRAY_PUSH(&added->nodes, (trie_node){0});
    uint32_t node = 0;
    for (size_t i = 0; i < content.size; i++) {
        uint32_t child = child_of(added, node, content.bytes[i]);
        if (!child) {
            uint8_t byte = (uint8_t)content.bytes[i];
            uint32_t *first = node ? &added->nodes.items[node].child : &added->roots[byte];
            trie_node fresh = {.byte = byte, .sibling = *first};
            child = *first = (uint32_t)added->nodes.count;
            ARRAY_PUSH(&added->nodes, fresh);
        }
        node = child;
    }
    added->nodes.items[node].ends_token = true;
    added->nodes.items[node].token = token;
}

void added_tokens_free(added_tokens *added) {
    free(added->nodes.items);
}

// The longest token that starts at `start`, or NULL.
static const added_token *longest_at(const added_tokens *added, text_view text, size_t start,
                                     size_t *end) {
    const added_token *longest = NULL;
    uint32_t node = 0;
    for (size_t at = start; at < text.size; at++) {
        node = child_of(added, node, text.bytes[at]);
        if (!node)
            break;
        if (added->nodes.items[node].ends_token) {
            longest = &added->nodes.items[node].token;
            *end = at + 1;
        }
    }
    return longest;
}

int32_t added_tokens_find(const added_tokens *added, text_view content) {
    size_t end = 0;
    const added_token *token = longest_at(added, content, 0, &end);
    return token && end == content.size ? token->id : -1;
}

size_t spans_first_after(const span_array *spans, size_t offset) {
    size_t low = 0;
    for (size_t high = spans->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (spans->items[middle].end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static bool is_quoted(const added_search *search, text_span match) {
    size_t index = spans_first_after(search->quoted, search->origin + match.start);
    return index < search->quoted->count &&
           search->quoted->items[index].start < search->origin + match.end;
}

// Unicode's \w: letters (the circled and squared ones too), marks, digits, connectors and joiners.
static bool is_word_character(int32_t point) {
    utf8proc_category_t category = utf8proc_category(point);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || point == 0x200c || point == 0x200d ||
           (point >= 0x24b6 && point <= 0x24e9) ||
           (point >= 0x1f130 && point <= 0x1f189 && (point - 0x1f130) % 32 < 26);
}

static bool is_inside_word(text_view text, text_span match) {
    return (match.start > 0 && is_word_character(utf8_previous(text, &match.start))) ||
           (match.end < text.size && is_word_character(utf8_next(text, &match.end)));
}

static text_span with_white_space(const added_search *search, const added_token *token,
                                  text_span match) {
    text_span span = {MAX(match.start, search->taken), match.end};
    size_t at = span.start;
    while (token->lstrip && at > search->taken && utf8_is_space(utf8_previous(search->text, &at)))
        span.start = at;
    if (token->rstrip)
        span.end = MAX(span.end, search->taken);
    at = span.end;
    while (token->rstrip && at < search->text.size && utf8_is_space(utf8_next(search->text, &at)))
        span.end = at;
    return span;
}

int32_t added_tokens_next(const added_tokens *added, added_search *search, text_span *before) {
    for (size_t at = search->at; at < search->text.size; at++) {
        if (!added->roots[(uint8_t)search->text.bytes[at]])
            continue;
        text_span match = {at, at};
        const added_token *token = longest_at(added, search->text, at, &match.end);
        if (!token || (token->control && is_quoted(search, match)))
            continue;
        if (token->single_word && is_inside_word(search->text, match)) {
            at = match.end - 1;
            continue;
        }
        text_span span = with_white_space(search, token, match);
        *before = (text_span){search->taken, span.start};
        search->at = match.end;
        search->taken = span.end;
        return token->id;
    }
    *before = (text_span){search->taken, search->text.size};
    return -1;
}
