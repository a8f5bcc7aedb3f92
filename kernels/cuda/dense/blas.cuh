// cuBLASLt's products of an operand with a layer in the same format.
#pragma once

#include "cuda/launch.cuh"

// A GPU's handle and workspace, made when its first product is measured.
struct blas_state;
blas_state *&blas_of(device *dev);
void blas_close(blas_state *state);

enum sums_type {
    SUMS_F32,
    SUMS_BF16,
    SUMS_INT32
};

// The scales that FP8 sums take from both sides.
enum blas_scaling {
    SCALE_NOTHING,
    SCALE_ROWS,
    // The layer's are [rows / 128][cols / 128] and the input's [cols / 128][count]. The last size
    // of each is a multiple of BLAS_SCALES_UNIT.
    SCALE_BLOCKS
};
constexpr int BLAS_SCALES_UNIT = 4;

struct blas_product {
    int count;
    operand input;
    dense_layer layer; // its bias is not added
    blas_scaling scaling;
    sums_type type;
    void *sums; // [count][layer.rows]
};

// Whether the library has a kernel for it. The pointers do not matter.
bool blas_takes(device *dev, const blas_product &product);
void blas_multiply(device *dev, const blas_product &product);
