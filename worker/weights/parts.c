// Reads parts from the checkpoint, and converts those that are not placed as they are stored.
#include "worker/weights/parts.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    CONVERSION_CELLS = 16384,
};

static shoal_status read_widened(const stored_tensor *stored, size_t first, size_t count,
                                 float *to) {
    uint16_t codes[CONVERSION_CELLS];
    TRY(stored_read(stored, first * sizeof *codes, count * sizeof *codes, codes));
    for (size_t i = 0; i < count; i++)
        to[i] = stored->type == STORED_F16 ? f16_decode(codes[i]) : bf16_decode(codes[i]);
    return SHOAL_OK;
}

static shoal_status read_indices(const planned_tensor *planned, size_t first, size_t count,
                                 int32_t *to) {
    int64_t indices[CONVERSION_CELLS];
    TRY(stored_read(planned->stored, first * sizeof *indices, count * sizeof *indices, indices));
    for (size_t i = 0; i < count; i++) {
        if (indices[i] < 0 || indices[i] >= planned->pattern.limit)
            return FAIL(SHOAL_DATA_LOSS, "tensor %s in %s holds %" PRId64 ", outside 0 to %d",
                        planned->name, planned->stored->file->path, indices[i],
                        planned->pattern.limit - 1);
        to[i] = (int32_t)indices[i];
    }
    return SHOAL_OK;
}

static size_t stored_cell_bytes(const planned_tensor *planned) {
    return planned->stored->bytes / planned_cells(planned);
}

// Cells that are consecutive in the file.
static shoal_status read_run(const planned_tensor *planned, size_t cell_bytes, size_t first,
                             size_t count, char *to) {
    if (stored_cell_bytes(planned) == cell_bytes)
        return stored_read(planned->stored, first * cell_bytes, count * cell_bytes, to);
    for (size_t done = 0; done < count; done += CONVERSION_CELLS) {
        size_t some = MIN(count - done, CONVERSION_CELLS);
        void *next = to + done * cell_bytes;
        TRY(planned->type == STORED_I64 ? read_indices(planned, first + done, some, next)
                                        : read_widened(planned->stored, first + done, some, next));
    }
    return SHOAL_OK;
}

// The place in the whole tensor of the block's cell.
static size_t whole_cell(const planned_tensor *planned, cell_block block, size_t cell) {
    size_t row = block.first_row + cell / block.cols, col = block.first_col + cell % block.cols;
    return row * planned->pattern.whole_cols + col;
}

shoal_status part_read_cells(const planned_tensor *planned, const weight_part *part, size_t begin,
                             size_t end, char *to) {
    cell_block block = part->block;
    size_t cell_bytes = fill_cell_bytes(part->placed), first = whole_cell(planned, block, begin);
    if (block.cols == planned->pattern.whole_cols)
        return read_run(planned, cell_bytes, first, end - begin, to);
    stored_stripes stripes = {
        .offset = first * cell_bytes,
        .bytes = (end - begin) * cell_bytes,
        .first_bytes = (block.cols - begin % block.cols) * cell_bytes,
        .stripe_bytes = block.cols * cell_bytes,
        .gap_bytes = (planned->pattern.whole_cols - block.cols) * cell_bytes,
    };
    if (stored_cell_bytes(planned) == cell_bytes && stored_can_sieve(planned->stored, stripes))
        return stored_sieve(planned->stored, stripes, to);
    size_t span = whole_cell(planned, block, end - 1) + 1 - first;
    stored_expect(planned->stored, first * stored_cell_bytes(planned),
                  span * stored_cell_bytes(planned));
    for (size_t cell = begin, count; cell < end; cell += count) {
        count = MIN(end - cell, block.cols - cell % block.cols);
        TRY(read_run(planned, cell_bytes, whole_cell(planned, block, cell), count,
                     to + (cell - begin) * cell_bytes));
    }
    return SHOAL_OK;
}

shoal_status part_read_decoding(const planned_tensor *planned, const weight_part *part,
                                size_t begin, size_t end, char *to) {
    matrix_format format = planned->stored->blocks;
    size_t row_bytes = planned->stored->bytes / planned->rows, cols = (size_t)part->decoded.count;
    uint8_t *row = memory_unset(row_bytes);
    shoal_status status = SHOAL_OK;
    for (size_t cell = begin; cell < end && status == SHOAL_OK; cell++) {
        if (cell == begin || cell % cols == 0)
            status = stored_read(planned->stored, (part->block.first_row + cell / cols) * row_bytes,
                                 row_bytes, row);
        size_t column = part->decoded.first + cell % cols;
        if (status == SHOAL_OK)
            element_store(to, part->placed == FILL_BF16 ? ELEMENT_BF16 : ELEMENT_F32, cell - begin,
                          block_load(format, row + format_bytes(format, column),
                                     (int)column % block_columns(format)));
    }
    free(row);
    return status;
}

// The last part that begins at or before `offset`.
static size_t part_at(const weight_plan *plan, size_t offset) {
    size_t low = 0, high = plan->parts.count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(plan->parts.items[middle].offset <= offset ? &low : &high) = middle;
    }
    return low;
}

shoal_status parts_read(const weight_plan *plan, size_t offset, size_t bytes, void *to) {
    for (size_t i = part_at(plan, offset); i < plan->parts.count; i++) {
        const weight_part *part = &plan->parts.items[i];
        if (part->offset >= offset + bytes)
            break;
        size_t begin = MAX(offset, part->offset), cell_bytes = fill_cell_bytes(part->placed);
        size_t end = MIN(offset + bytes, part->offset + part_bytes(part));
        part_reader *read = part->read ? part->read : part_read_cells;
        TRY(read(&plan->tensors.items[part->tensor], part, (begin - part->offset) / cell_bytes,
                 (end - part->offset) / cell_bytes, (char *)to + (begin - offset)));
        for (size_t at = begin; part->added != 0 && at < end; at += sizeof(float))
            ((float *)to)[(at - offset) / sizeof(float)] += part->added;
    }
    return SHOAL_OK;
}
