#include "coordinator/text/nfc.h"

#include "common/numbers.h"
#include "coordinator/text/utf8.h"

#include <stdlib.h>
#include <utf8proc.h>

enum {
    LONGEST_DECOMPOSITION = 4,
    POSITION_BITS = 35, // of a sort key, between the combining class and the 21 bits of the point
    POINT_BITS = 21,
};

typedef struct nfc_scratch {
    ARRAY(int32_t) points;
    ARRAY(uint64_t) keys;
} nfc_scratch;

// Characters that neither move nor combine. The library has the tables of Unicode 9, so that goes
// for the marks and compositions added from then to Unicode 16. U+11A7 is here because utf8proc 2.8
// swallows it after a Hangul syllable.
static const int32_t INERT[][2] = {
    {0x07fd, 0x07fd},   {0x0897, 0x089f},   {0x08ca, 0x08d3},   {0x09fe, 0x09fe},
    {0x0c3c, 0x0c3c},   {0x0d3b, 0x0d3c},   {0x0eba, 0x0eba},   {0x11a7, 0x11a7},
    {0x1715, 0x1715},   {0x1abf, 0x1ace},   {0x1df6, 0x1dfa},   {0xa82c, 0xa82c},
    {0x105c0, 0x105f3}, {0x10d24, 0x10f85}, {0x11070, 0x11070}, {0x1133b, 0x1133b},
    {0x11380, 0x113e2}, {0x1145e, 0x1145e}, {0x11839, 0x11a99}, {0x11d42, 0x11f42},
    {0x1611e, 0x1612f}, {0x16d63, 0x16d6a}, {0x16ff0, 0x16ff1}, {0x1e08f, 0x1e5ef},
};

static bool is_inert(int32_t point) {
    for (size_t i = 0; i < COUNT_OF(INERT) && point >= INERT[i][0]; i++)
        if (point <= INERT[i][1])
            return true;
    return false;
}

static uint64_t combining_class(int32_t point) {
    return (uint64_t)utf8proc_get_property(point)->combining_class;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t first = *(const uint64_t *)a;
    uint64_t second = *(const uint64_t *)b;
    return (first > second) - (first < second);
}

// Sorts each run of marks by class, stably. utf8proc's own sort is quadratic in a run's length.
static void order_marks(nfc_scratch *scratch) {
    int32_t *points = scratch->points.items;
    for (size_t start = 0; start < scratch->points.count; start += scratch->keys.count + 1) {
        scratch->keys.count = 0;
        for (size_t i = start; i < scratch->points.count && combining_class(points[i]); i++)
            ARRAY_PUSH(&scratch->keys, (combining_class(points[i]) << POSITION_BITS | i)
                                               << POINT_BITS |
                                           (uint64_t)points[i]);
        if (scratch->keys.count < 2)
            continue;
        qsort(scratch->keys.items, scratch->keys.count, sizeof(uint64_t), compare_keys);
        for (size_t i = 0; i < scratch->keys.count; i++)
            points[start + i] = (int32_t)(scratch->keys.items[i] & ((1U << POINT_BITS) - 1));
    }
}

static void decompose(nfc_scratch *scratch, int32_t point) {
    // One more, for the NUL that utf8proc_reencode writes.
    ARRAY_RESERVE(&scratch->points, scratch->points.count + LONGEST_DECOMPOSITION + 1);
    scratch->points.count +=
        (size_t)utf8proc_decompose_char(point, scratch->points.items + scratch->points.count,
                                        LONGEST_DECOMPOSITION, UTF8PROC_COMPOSE, NULL);
}

static void compose(nfc_scratch *scratch, byte_array *normal) {
    if (!scratch->points.count)
        return;
    order_marks(scratch);
    utf8proc_ssize_t size =
        utf8proc_reencode(scratch->points.items, (utf8proc_ssize_t)scratch->points.count,
                          UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    bytes_append(normal, scratch->points.items, (size_t)size);
    scratch->points.count = 0;
}

void nfc_append(text_view text, byte_array *normal) {
    nfc_scratch scratch = {0};
    for (size_t at = 0; at < text.size;) {
        // ASCII combines with nothing before it, so only the last of a run can change.
        size_t start = at;
        while (at + 1 < text.size && ((uint8_t)text.bytes[at] | (uint8_t)text.bytes[at + 1]) < 0x80)
            at++;
        if (at == start) {
            int32_t point = utf8_next(text, &at);
            if (!is_inert(point)) {
                decompose(&scratch, point);
                continue;
            }
        }
        compose(&scratch, normal);
        bytes_append(normal, text.bytes + start, at - start);
    }
    compose(&scratch, normal);
    free(scratch.points.items);
    free(scratch.keys.items);
}
