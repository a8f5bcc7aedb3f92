#include "cuda/products/wide_blas.cuh"

#include "cuda/primitives.cuh"

namespace wide {

constexpr int LEAST_COUNT = 1024, LEAST_ROWS = 2048, THREADS = 256;

static blas_product job_for(const product &made, int count) {
    blas_product job = {};
    job.count = count;
    job.input.format = job.layer.format = DENSE_FP8;
    job.layer.rows = made.weight.rows;
    job.layer.cols = made.weight.cols;
    job.layer.data = const_cast<void *>(made.weight.data);
    job.scaling = SCALE_BLOCKS;
    job.type = made.output.type == ELEMENT_F32 ? SUMS_F32 : SUMS_BF16;
    job.sums = made.output.data;
    return job;
}

static bool suits_blas(const product &made) {
    const matrix &weight = made.weight;
    return weight.format == MATRIX_FP8 && weight.rows >= LEAST_ROWS &&
           weight.rows % FP8_TILE == 0 && weight.cols % (BLAS_SCALES_UNIT * FP8_TILE) == 0 &&
           made.output.width == weight.rows && (uintptr_t)made.output.data % 16 == 0;
}

unsigned products_for_blas(device *dev, const linear_args &args) {
    unsigned products = 0;
    if (args.count >= LEAST_COUNT && args.quantise && args.groups <= 1)
        for (int i = 0; i < args.product_count; i++)
            if (suits_blas(args.products[i]) &&
                blas_takes(dev, job_for(args.products[i], args.count)))
                products |= 1u << i;
    return products;
}

size_t blas_scale_bytes(const linear_args &args, unsigned products) {
    size_t most = 0;
    for (int i = 0; i < args.product_count; i++)
        if (products >> i & 1)
            most = MAX(most, matrix_scale_bytes(&args.products[i].weight));
    return most * sizeof(float);
}

// A library's kernel follows, so this never calls start_next().
static __global__ void widen_scales(const uint8_t *codes, int count, float *scales) {
    wait_for_inputs();
    if (int i = blockIdx.x * THREADS + threadIdx.x; i < count)
        scales[i] = __uint_as_float(codes[i] << 23);
}

void multiply_by_blas(device *dev, const product &made, const staged_input &input,
                      float *tile_scales) {
    int count = (int)matrix_scale_bytes(&made.weight);
    launch(dev, widen_scales, {CEIL_DIV(count, THREADS), THREADS},
           static_cast<const uint8_t *>(made.weight.scales), count, tile_scales);
    blas_product job = job_for(made, input.rows);
    job.input.data = input.data;
    job.input.scales = input.scales;
    job.layer.scales = tile_scales;
    blas_multiply(dev, job);
}

} // namespace wide
