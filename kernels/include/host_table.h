// A table too large for a device. It stays in the host's memory or in mapped files, and the host
// copies out the few rows that a step wants, as they are stored.
#pragma once

#include "tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// Rows that a device asks for. It is in device_allocate_host's memory.
typedef struct table_order {
    int32_t count;
    int32_t *rows; // [count]; one that the table lacks gives zeros
    void *found;   // [count] rows, in whole pieces of 16 bytes
} table_order;

// Any format without scales. MATRIX_FP8_ANY is E4M3 here, with `factor` for its only scale.
typedef struct table_format {
    matrix_format format;
    int cols;
    float factor;
} table_format;

typedef struct host_table {
    const char **parts; // runs of its rows; all but the last have part_rows
    int part_rows, rows;
    table_format stored;
    bool is_on_disk; // too large to stay in memory, so that most reads wait
    table_order *order;
} host_table;

HOST_DEVICE float table_load(table_format stored, const void *found, size_t row, int column) {
    matrix_format format = stored.format;
    size_t index = row * stored.cols + column;
    const uint8_t *bytes = (const uint8_t *)found;
    if (format_has_blocks(format))
        return block_load(format, bytes + format_bytes(format, index),
                          column % block_columns(format));
    if (format == MATRIX_FP8_ANY)
        return stored.factor * e4m3_decode(bytes[index]);
    if (format == MATRIX_F16)
        return f16_decode(((const uint16_t *)found)[index]);
    return element_load(found, format == MATRIX_F32 ? ELEMENT_F32 : ELEMENT_BF16, index);
}

// Carries out the table's order.
void host_table_read(const host_table *table);

#ifdef __cplusplus
}
#endif
