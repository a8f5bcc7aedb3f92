// Large FP8 products of many rows, at which cuBLASLt is faster than the wide kernels.
#pragma once

#include "cuda/dense/blas.cuh"
#include "cuda/products/wide_input.cuh"

namespace wide {

// A bit for each such product.
unsigned products_for_blas(device *dev, const linear_args &args);
size_t blas_scale_bytes(const linear_args &args, unsigned products);
// `tile_scales` is scratch, of blas_scale_bytes.
void multiply_by_blas(device *dev, const product &made, const staged_input &input,
                      float *tile_scales);

} // namespace wide
