// What operations read and write. Every pointer is to the device's memory.
#pragma once

#include "blocks.h"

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

// Weights [rows][cols], row-major and dense, in the checkpoint's own format: y = W x.
// cols is a multiple of format_columns. rows may be zero.
typedef struct matrix {
    void *data;
    uint8_t *scales;
    matrix_format format;
    int rows, cols;
} matrix;

HOST_DEVICE size_t element_bytes(element_type type) {
    return type == ELEMENT_F32 ? 4 : 2;
}

HOST_DEVICE tensor rows_from(tensor rows, size_t first) {
    rows.data = (char *)rows.data + first * rows.width * element_bytes(rows.type);
    return rows;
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

// Whether its products round their inputs to A8, when they are asked to.
HOST_DEVICE bool format_takes_a8(matrix_format format) {
    return format == MATRIX_FP8 || format == MATRIX_MXFP4;
}

HOST_DEVICE bool format_has_scales(matrix_format format) {
    return format_takes_a8(format) || format == MATRIX_FP8_ANY || format == MATRIX_NVFP4;
}

HOST_DEVICE int format_columns(matrix_format format) {
    return format_has_blocks(format)   ? block_columns(format)
           : format_takes_a8(format)   ? FP8_TILE
           : format_has_scales(format) ? (int)RUN_COLUMNS
                                       : 8;
}

// format_bytes, for code that never meets a packed format.
HOST_DEVICE size_t unpacked_bytes(matrix_format format, size_t count) {
    return format == MATRIX_F32    ? 4 * count
           : format == MATRIX_BF16 ? 2 * count
           : format == MATRIX_FP8  ? count
                                   : count / 2;
}

// Bytes of `count` consecutive weights, which are whole blocks.
FOLDED size_t format_bytes(matrix_format format, size_t count) {
    return format_has_blocks(format)  ? count / block_columns(format) * block_bytes(format)
           : format == MATRIX_F16     ? 2 * count
           : format == MATRIX_FP8_ANY ? count
                                      : unpacked_bytes(format, count);
}

HOST_DEVICE size_t matrix_data_bytes(const matrix *weight) {
    return format_bytes(weight->format, (size_t)weight->rows * (size_t)weight->cols);
}

HOST_DEVICE size_t matrix_scale_bytes(const matrix *weight) {
    size_t rows = (size_t)weight->rows, cols = (size_t)weight->cols;
    size_t tiles = CEIL_DIV(rows, FP8_TILE) * CEIL_DIV(cols, FP8_TILE);
    return weight->format == MATRIX_FP8       ? tiles
           : weight->format == MATRIX_FP8_ANY ? tiles * sizeof(float)
           : weight->format == MATRIX_MXFP4   ? rows * (cols / MXFP4_GROUP)
           : weight->format == MATRIX_NVFP4   ? NVFP4_HEAD + rows * (cols / NVFP4_GROUP)
                                              : 0;
}

// One copy in a CUDA file, however often its kernels unroll matrix_load.
#ifdef __CUDACC__
static __host__ __device__ __noinline__
    __attribute__((unused))
#else
static inline
#endif
    float
    packed_load(matrix weight, size_t row, size_t column) {
    matrix_format format = weight.format;
    size_t cols = (size_t)weight.cols, index = row * cols + column;
    const uint8_t *bytes = (const uint8_t *)weight.data;
    const float *factors = (const float *)weight.scales;
    if (format == MATRIX_F16)
        return f16_decode(((const uint16_t *)bytes)[index]);
    if (format == MATRIX_FP8_ANY)
        return e4m3_decode(bytes[index]) *
               factors[row / FP8_TILE * CEIL_DIV(cols, FP8_TILE) + column / FP8_TILE];
    if (format == MATRIX_NVFP4)
        return e2m1_decode((uint8_t)(bytes[index / 2] >> (index % 2 * 4))) *
               (e4m3_decode(weight.scales[NVFP4_HEAD + index / NVFP4_GROUP]) * factors[0]);
    return block_load(format, bytes + format_bytes(format, index),
                      (int)column % block_columns(format));
}

// One weight, dequantised: the definition that every product follows.
HOST_DEVICE float matrix_load(const matrix *weight, size_t row, size_t column) {
    size_t cols = (size_t)weight->cols, index = row * cols + column;
    const uint8_t *bytes = (const uint8_t *)weight->data;
    if (format_is_packed(weight->format))
        return packed_load(*weight, row, column);
    if (weight->format == MATRIX_FP8)
        return e4m3_decode(bytes[index]) *
               e8m0_decode(weight->scales[row / FP8_TILE * (cols / FP8_TILE) + column / FP8_TILE]);
    if (weight->format == MATRIX_MXFP4)
        return e2m1_decode((uint8_t)(bytes[index / 2] >> (index % 2 * 4))) *
               e8m0_decode(weight->scales[index / MXFP4_GROUP]);
    return element_load(bytes, weight->format == MATRIX_F32 ? ELEMENT_F32 : ELEMENT_BF16, index);
}
