#include "coordinator/text/utf8.h"

#include <utf8proc.h>

static const char REPLACEMENT[] = "\xef\xbf\xbd";

// 0 for a byte that cannot begin a character.
static size_t character_size(uint8_t lead) {
    if (lead < 0x80)
        return 1;
    if (lead < 0xc2 || lead > 0xf4)
        return 0;
    if (lead < 0xe0)
        return 2;
    return lead < 0xf0 ? 3 : 4;
}

// The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
static bool continues(const utf8_partial *partial, uint8_t byte) {
    uint8_t lead = partial->count == 1 ? partial->bytes[0] : 0;
    uint8_t least = 0x80;
    uint8_t most = 0xbf;
    if (lead == 0xe0 || lead == 0xf0)
        least = lead == 0xe0 ? 0xa0 : 0x90;
    if (lead == 0xed || lead == 0xf4)
        most = lead == 0xed ? 0x9f : 0x8f;
    return byte >= least && byte <= most;
}

void utf8_repair(utf8_partial *partial, text_view input, byte_array *text) {
    size_t whole = partial->count ? 0 : utf8_valid_prefix(input);
    bytes_append(text, input.bytes, whole);
    for (size_t i = whole; i < input.size; i++) {
        uint8_t byte = (uint8_t)input.bytes[i];
        if (partial->count && !continues(partial, byte))
            utf8_repair_finish(partial, text);
        partial->bytes[partial->count++] = byte;
        size_t size = character_size(partial->bytes[0]);
        if (size == 0) {
            utf8_repair_finish(partial, text);
        } else if (size == partial->count) {
            bytes_append(text, partial->bytes, size);
            partial->count = 0;
        }
    }
}

void utf8_repair_finish(utf8_partial *partial, byte_array *text) {
    if (partial->count)
        bytes_append_text(text, REPLACEMENT);
    partial->count = 0;
}

size_t utf8_valid_prefix(text_view text) {
    const uint8_t *bytes = (const uint8_t *)text.bytes;
    size_t at = 0;
    while (at < text.size) {
        int32_t point = 0;
        utf8proc_ssize_t size =
            bytes[at] < 0x80
                ? 1
                : utf8proc_iterate(bytes + at, (utf8proc_ssize_t)(text.size - at), &point);
        if (size < 0)
            break;
        at += (size_t)size;
    }
    return at;
}

int32_t utf8_next(text_view text, size_t *at) {
    int32_t point = 0;
    *at += (size_t)utf8proc_iterate((const uint8_t *)text.bytes + *at,
                                    (utf8proc_ssize_t)(text.size - *at), &point);
    return point;
}

int32_t utf8_previous(text_view text, size_t *at) {
    do
        --*at;
    while (((uint8_t)text.bytes[*at] & 0xc0) == 0x80);
    size_t start = *at;
    return utf8_next(text, &start);
}

bool utf8_is_space(int32_t point) {
    utf8proc_category_t category = utf8proc_category(point);
    return (point >= '\t' && point <= '\r') || point == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
           category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}
