#include "cuda/products/products.cuh"

#include <stdio.h>

static bool is_packed(const linear_args &args) {
    bool any = false, all = args.input.type == ELEMENT_BF16 && args.groups <= 1;
    for (int i = 0; i < args.product_count; i++) {
        const matrix &weight = args.products[i].weight;
        any |= format_is_packed(weight.format);
        all &= suits_packed(weight.format, weight.cols);
    }
    return any && all;
}

static void note_untuned(device *dev, tensor input, matrix_format format, int rows) {
    if (dev->measuring && input.type == ELEMENT_BF16)
        snprintf(dev->untuned_matrix, sizeof dev->untuned_matrix, "%s %d x %d", format_name(format),
                 rows, input.width);
}

void cuda_linear(device *dev, const linear_args *args) {
    bool tuned = args->input.type == ELEMENT_BF16;
    for (int i = 0; i < args->product_count; i++)
        tuned = tuned && is_tuned(args->products[i].weight);
    if (tuned && narrow_takes(dev, *args))
        narrow_linear(dev, *args);
    else if (tuned)
        wide_linear(dev, *args);
    else if (is_packed(*args))
        packed_linear(dev, *args);
    else {
        const matrix &first = args->products[0].weight;
        note_untuned(dev, args->input, first.format, first.rows);
        plain_linear(dev, *args);
    }
}

static bool expert_is_tuned(matrix_format format, int hidden, int width) {
    return is_tuned({nullptr, nullptr, format, hidden, width}) &&
           is_tuned({nullptr, nullptr, format, width, hidden});
}

static bool is_packed(const experts_args &args) {
    bool any = false, all = args.input.type == ELEMENT_BF16;
    auto consider = [&](unsigned formats, int hidden) {
        for (int i = 0; i < MATRIX_FORMAT_COUNT; i++) {
            matrix_format format = (matrix_format)i;
            if (formats >> i & 1) {
                any |= format_is_packed(format);
                all &= suits_packed(format, hidden) && suits_packed(format, args.input.width);
            }
        }
    };
    if (args.pick_count)
        consider(1u << args.routed_format | args.other_formats, args.routed_hidden);
    if (const matrix &gate = args.shared.gate; gate.rows)
        consider(1u << gate.format | other_formats(&args.shared), gate.rows);
    return any && all;
}

void cuda_experts(device *dev, const experts_args *args) {
    const matrix &shared = args->shared.gate;
    int width = args->input.width;
    bool tuned =
        args->input.type == ELEMENT_BF16 && !args->other_formats &&
        !expert_is_mixed(&args->shared) &&
        (!args->pick_count || expert_is_tuned(args->routed_format, args->routed_hidden, width)) &&
        (!shared.rows || expert_is_tuned(shared.format, shared.rows, width));
    if (tuned && narrow_takes(dev, *args))
        narrow_experts(dev, *args);
    else if (tuned)
        wide_experts(dev, *args);
    else if (is_packed(*args))
        packed_experts(dev, *args);
    else {
        note_untuned(dev, args->input, args->pick_count ? args->routed_format : shared.format,
                     args->pick_count ? args->routed_hidden : shared.rows);
        plain_experts(dev, *args);
    }
}
