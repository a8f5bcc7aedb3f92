// The ragged rows of one step. A sequence's rows are adjacent, at rising positions.
#pragma once

#include "common/numbers.h"

#include <stddef.h>
#include <stdint.h>

// A ring has this many slots more than its window, so that a short run of rows (a token and its
// drafts) can be written without harming what its first row reads.
enum {
    RING_SLACK = 8
};

// Padding rows have position -1 and the rest 0. They change no state; what operations write to
// their activation rows is unspecified, and may be NaN.
typedef struct batch_row {
    int32_t position;
    int32_t slot;  // the sequence's index in the page table and in every ring
    int32_t back;  // rows of the same sequence before this one, in this step
    int32_t ahead; // and after it
} batch_row;

// The numbers are fixed when a graph is captured, so they are upper bounds; the arrays are read on
// the device when it runs.
typedef struct batch {
    int count;      // rows, padding included
    int max_run;    // no sequence has more rows in this step
    int max_length; // no position reaches this
    const batch_row *rows;
    const int32_t *tokens;     // [count]; 0 in padding
    const int32_t *positions;  // [count], as in rows
    const int32_t *page_table; // [slots][page_stride]
    int page_stride;
    int page_tokens; // a power of two
} batch;

// The page that holds `position` of the sequence in `slot`.
HOST_DEVICE size_t batch_page(const batch *rows, int slot, int position) {
    return (size_t)rows->page_table[(size_t)slot * (size_t)rows->page_stride +
                                    (size_t)(position / rows->page_tokens)];
}
