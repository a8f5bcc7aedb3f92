#include "cuda/primitives.cuh"

constexpr int THREADS = 512;

// A block a row. Each thread reads back only what it wrote itself.
static __global__ void __launch_bounds__(THREADS) add_norm_kernel(add_norm_args args) {
    start_next();
    int row = blockIdx.x, width = args.residual.width, own = 4 * threadIdx.x;
    for (int column = own; column < width; column += 4 * THREADS)
        prefetch_l2(args.gain + column);
    wait_for_inputs();

    // Most rows are one pass wide, so the first pass stays in registers.
    const tensor gains = {const_cast<float *>(args.gain), ELEMENT_F32, width};
    float4 first_gain = own < width ? load4(gains, 0, own) : float4{}, first_sum = {};
    float squares = 0;
    for (int column = own; column < width; column += 4 * THREADS) {
        float4 sum = args.branch_scale * load4(args.branch, row, column);
        if (!args.first)
            sum = sum + load4(args.residual, row, column);
        sum = round_to(args.residual.type, sum);
        store4(args.residual, row, column, sum);
        squares += dot(sum, sum);
        if (column == own)
            first_sum = sum;
    }
    float scale = args.output_scale * rsqrtf(block_sum(squares) / width + args.epsilon);
    if (own < width)
        store4(args.output, row, own, first_gain * (scale * first_sum));
    for (int column = own + 4 * THREADS; column < width; column += 4 * THREADS)
        store4(args.output, row, column,
               load4(gains, 0, column) * (scale * load4(args.residual, row, column)));
}

void cuda_add_norm(device *dev, const add_norm_args *args) {
    launch(dev, add_norm_kernel, {args->count, THREADS}, *args);
}
