// A band is 16 rows of weights, read side by side in steps of 128 columns. The hardware's
// prefetchers cannot follow that, so each step asks for its share of the next band, in order.
#pragma once

#include "cpu/vector/forms.h"

enum {
    STEP_COLUMNS = 128,
    STEP_GROUPS = STEP_COLUMNS / MXFP4_GROUP,
};

typedef struct band {
    const uint8_t *codes, *scales;
    size_t row_bytes;
    int rows; // 0 for none
} band;

ALWAYS_INLINE band band_at(weight_rows from) {
    const matrix *weight = from.weight;
    if (from.row >= from.end)
        return (band){0};
    size_t row = (size_t)from.row, cols = (size_t)weight->cols;
    band found = {.row_bytes = format_bytes(weight->format, cols),
                  .rows = MIN(BAND_ROWS, from.end - from.row)};
    found.codes = (const uint8_t *)weight->data + row * found.row_bytes;
    if (weight->format == MATRIX_FP8)
        found.scales = weight->scales + row / FP8_TILE * (cols / FP8_TILE);
    if (weight->format == MATRIX_MXFP4)
        found.scales = weight->scales + row * (cols / MXFP4_GROUP);
    return found;
}

// What a thread reads after a tile's first band.
ALWAYS_INLINE band band_after(weight_rows tile, weight_rows next) {
    tile.row += BAND_ROWS;
    return band_at(tile.row < tile.end ? tile : next);
}

// A step is `lines` cache lines of each row. This asks for one row's worth of `ahead`.
ALWAYS_INLINE void prefetch_share(const band *ahead, int lines, size_t step, int row) {
    for (int line = 0; ahead->rows && line < lines; line++)
        __builtin_prefetch(ahead->codes + ((step * BAND_ROWS + row) * lines + line) * CACHE_LINE, 0,
                           2);
}

// A step of MXFP4 has one line of scales.
ALWAYS_INLINE void prefetch_scales(const band *ahead, size_t step) {
    if (ahead->scales)
        __builtin_prefetch(ahead->scales + step * CACHE_LINE, 0, 2);
}
