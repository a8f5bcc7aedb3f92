#include "cpu/products.h"

void cpu_linear(device *dev, const linear_args *args) {
    prepared_inputs inputs;
    size_t bytes = padded_bytes(args->count, args->input.width);
    if (SCRATCH(dev, {&inputs.plain, bytes}, {&inputs.quantised, args->quantise ? bytes : 0}))
        run_products(dev, args, &inputs);
}
