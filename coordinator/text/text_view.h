// Text by pointer and size, since requests and tokens may hold NULs.
#pragma once

#include "common/memory.h"

#include <jansson.h>
#include <stdbool.h>
#include <string.h>

// Bytes that someone else owns; they need not end in a NUL.
typedef struct text_view {
    const char *bytes;
    size_t size;
} text_view;

// The bytes [start, end) of a text.
typedef struct text_span {
    size_t start, end;
} text_span;
typedef ARRAY(text_span) span_array;

static inline text_view view_of_text(const char *text) {
    return (text_view){text, strlen(text)};
}

static inline text_view view_of_bytes(const byte_array *bytes) {
    return (text_view){bytes->items ? bytes->items : "", bytes->count};
}

// Empty unless `value` is a string; NUL-terminated either way.
static inline text_view view_of_json(const json_t *value) {
    const char *text = json_string_value(value);
    return (text_view){text ? text : "", json_string_length(value)};
}

static inline text_view view_of_field(const json_t *object, const char *key) {
    return view_of_json(json_object_get(object, key));
}

static inline text_view view_slice(text_view text, size_t start, size_t end) {
    return (text_view){text.bytes + start, end - start};
}

static inline bool view_equals(text_view a, text_view b) {
    return a.size == b.size && memcmp(a.bytes, b.bytes, a.size) == 0;
}

static inline bool view_is(text_view text, const char *other) {
    return view_equals(text, view_of_text(other));
}

static inline bool view_starts_with(text_view text, const char *start) {
    size_t size = strlen(start);
    return text.size >= size && memcmp(text.bytes, start, size) == 0;
}

static inline bool view_ends_with(text_view text, const char *end) {
    size_t size = strlen(end);
    return text.size >= size && memcmp(text.bytes + text.size - size, end, size) == 0;
}

// The offset of the first `part`, or text.size if there is none.
static inline size_t view_find(text_view text, const char *part) {
    const char *found = memmem(text.bytes, text.size, part, strlen(part));
    return found ? (size_t)(found - text.bytes) : text.size;
}

static inline bool view_contains(text_view text, const char *part) {
    return view_find(text, part) < text.size;
}
