#include "cuda/launch.cuh"
#include "fill_cells.h"

constexpr int FILL_WARPS = 8;

// A warp to a row.
static __global__ void fill_rows(fill_random_args args) {
    start_next();
    wait_for_inputs();
    int row = blockIdx.x * FILL_WARPS + threadIdx.x / WARP;
    if (row < args.block.rows)
        fill_cells(&args, row, threadIdx.x % WARP, WARP);
}

void cuda_fill_random(device *dev, const fill_random_args *args) {
    launch(dev, fill_rows, {dim3(CEIL_DIV(args->block.rows, FILL_WARPS)), dim3(FILL_WARPS * WARP)},
           *args);
}
