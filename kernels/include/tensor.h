// What operations read and write. Every pointer is to the device's memory.
#pragma once

#include "formats.h"

#include <stdbool.h>
#include <stddef.h>

typedef enum element_type {
    ELEMENT_F32,
    ELEMENT_BF16
} element_type;

// Activations: dense rows of `width` elements. Operations compute in float32 and round on storing,
// so a model chooses its precision by the types of its buffers. Rows start on 16-byte boundaries
// unless an operation says that any width will do.
typedef struct tensor {
    void *data;
    element_type type;
    int width;
} tensor;

typedef enum matrix_format {
    MATRIX_F32,
    MATRIX_BF16,
    MATRIX_FP8,   // E4M3; scales are E8M0 [ceil(rows / 128)][cols / 128]
    MATRIX_MXFP4, // E2M1, the even column in the low nibble; scales are E8M0 [rows][cols / 32]
} matrix_format;

// Weights [rows][cols], row-major and dense, in the checkpoint's own format: y = W x.
// cols is a multiple of 8, and of 128 for the formats with scales. rows may be zero.
typedef struct matrix {
    void *data;
    uint8_t *scales;
    matrix_format format;
    int rows, cols;
} matrix;

HOST_DEVICE size_t element_bytes(element_type type) {
    return type == ELEMENT_F32 ? 4 : 2;
}

HOST_DEVICE float element_load(const void *data, element_type type, size_t index) {
    return type == ELEMENT_F32 ? ((const float *)data)[index]
                               : bf16_decode(((const uint16_t *)data)[index]);
}

HOST_DEVICE void element_store(void *data, element_type type, size_t index, float value) {
    if (type == ELEMENT_F32)
        ((float *)data)[index] = value;
    else
        ((uint16_t *)data)[index] = bf16_encode(value);
}

HOST_DEVICE float tensor_load(tensor source, size_t row, size_t column) {
    return element_load(source.data, source.type, row * (size_t)source.width + column);
}

HOST_DEVICE void tensor_store(tensor target, size_t row, size_t column, float value) {
    element_store(target.data, target.type, row * (size_t)target.width + column, value);
}

HOST_DEVICE bool format_has_scales(matrix_format format) {
    return format == MATRIX_FP8 || format == MATRIX_MXFP4;
}

// Bytes of `count` consecutive weights.
HOST_DEVICE size_t format_bytes(matrix_format format, size_t count) {
    return format == MATRIX_F32    ? 4 * count
           : format == MATRIX_BF16 ? 2 * count
           : format == MATRIX_FP8  ? count
                                   : count / 2;
}

HOST_DEVICE size_t matrix_data_bytes(const matrix *weight) {
    return format_bytes(weight->format, (size_t)weight->rows * (size_t)weight->cols);
}

HOST_DEVICE size_t matrix_scale_bytes(const matrix *weight) {
    size_t rows = (size_t)weight->rows, cols = (size_t)weight->cols;
    if (weight->format == MATRIX_FP8)
        return CEIL_DIV(rows, FP8_TILE) * (cols / FP8_TILE);
    return weight->format == MATRIX_MXFP4 ? rows * (cols / MXFP4_GROUP) : 0;
}

// One weight, dequantised: the definition that every product follows.
HOST_DEVICE float matrix_load(const matrix *weight, size_t row, size_t column) {
    size_t cols = (size_t)weight->cols, index = row * cols + column;
    const uint8_t *bytes = (const uint8_t *)weight->data;
    if (weight->format == MATRIX_FP8)
        return e4m3_decode(bytes[index]) *
               e8m0_decode(weight->scales[row / FP8_TILE * (cols / FP8_TILE) + column / FP8_TILE]);
    if (weight->format == MATRIX_MXFP4)
        return e2m1_decode((uint8_t)(bytes[index / 2] >> (index % 2 * 4))) *
               e8m0_decode(weight->scales[index / MXFP4_GROUP]);
    return element_load(bytes, weight->format == MATRIX_F32 ? ELEMENT_F32 : ELEMENT_BF16, index);
}
