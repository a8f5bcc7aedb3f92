#include "cases.h"

enum {
    NORM = 1,
    QUANTISE = 2,
    F32_INPUT = 4,
    SPARE_COLUMNS = 8, // outputs are wider than their products
    ROUGH = 16,        // inputs and scales of very different sizes, zeros and a NaN row
    LONGEST_LIST = 20,
};

typedef struct product_shape {
    matrix_format format;
    int rows;
    element_type output;
} product_shape;

typedef struct linear_shape {
    const char *name;
    int cols, groups, options;
    int product_count;
    product_shape products[LINEAR_MAX_PRODUCTS];
    int checked[LONGEST_LIST], timed[LONGEST_LIST]; // row counts
    int rows;
} linear_shape;

// Neighbouring groups differ enough that a scale from the wrong one shows.
static void roughen_input(trial *t, tensor input, int rows) {
    tensor image = {image_of(t, input.data), input.type, input.width};
    for (int row = 0; row < rows; row++) {
        for (int first = 0; first < input.width; first += A8_GROUP) {
            int level = random_below(t, 8);
            float factor = level == 0 && first > 0 ? 0 : ldexpf(1.1f, level - 4);
            for (int i = first; i < MIN(first + A8_GROUP, input.width); i++)
                tensor_store(image, row, i, factor * tensor_load(image, row, i));
        }
    }
}

static void roughen_scales(trial *t, const matrix *weight) {
    size_t count = format_takes_a8(weight->format) ? matrix_scale_bytes(weight) : 0;
    uint8_t *scales = count ? image_of(t, weight->scales) : NULL;
    for (size_t i = 1; i < count; i++) {
        int kind = random_below(t, 16);
        scales[i] = kind == 0 ? 0 : (uint8_t)(scales[i] - random_below(t, kind < 4 ? 24 : 4));
    }
}

// Where two results differ by e before a rounding of relative step s, they differ by about
// sqrt(e s) after it.
static double tolerance(const linear_shape *shape, const product_shape *made) {
    bool a8 = shape->options & QUANTISE && format_takes_a8(made->format);
    bool f32 = shape->options & F32_INPUT;
    // A GPU rounds these weights to BF16, by 1.7e-3 in the mean and by up to 3.9e-3 in one block.
    if (!f32 && format_is_packed(made->format) && made->format != MATRIX_NVFP4)
        return 4e-3;
    if (made->output == ELEMENT_BF16 || (shape->options & NORM && (a8 || !f32)))
        return 2e-3;
    // Tensor cores add E4M3 products with about 14 bits, and truncate their float32 sums.
    return f32 ? 3e-6 : a8 ? 5e-4 : 3e-5;
}

static void build_linear(trial *t, const void *given) {
    static const char *const names[LINEAR_MAX_PRODUCTS] = {"y0", "y1", "y2", "y3",
                                                           "y4", "y5", "y6", "y7"};
    const linear_shape *shape = given;
    int rows = shape->rows, width = shape->cols * MAX(shape->groups, 1);
    element_type type = shape->options & F32_INPUT ? ELEMENT_F32 : ELEMENT_BF16;
    linear_args args = {.count = rows,
                        .input = random_tensor(t, type, rows, width, 1.5f),
                        .norm_epsilon = 1e-2f,
                        .quantise = shape->options & QUANTISE,
                        .groups = shape->groups,
                        .product_count = shape->product_count};
    if (shape->options & NORM)
        args.norm_gain = random_floats(t, width, 1, 0.3f);
    int32_t *positions = trial_memory(t, rows * sizeof *positions);
    if (shape->options & ROUGH) {
        roughen_input(t, args.input, rows);
        if (rows >= 3)
            positions[rows / 2] = -1;
        poison_padding(t, args.input, rows, positions);
    }
    trial_cost(t, (double)rows * width * (double)element_bytes(type), 0);

    for (int i = 0; i < shape->product_count; i++) {
        const product_shape *wanted = &shape->products[i];
        product *made = &args.products[i];
        int spare = shape->options & SPARE_COLUMNS ? 1 + i : 0;
        made->weight = random_matrix(t, wanted->format, wanted->rows, shape->cols);
        made->output = blank_tensor(t, wanted->output, rows, wanted->rows + spare);
        if (shape->options & ROUGH)
            roughen_scales(t, &made->weight);
        if (wanted->rows)
            expect_live_rows(t, names[i], made->output, rows, positions, tolerance(shape, wanted));
        else
            expect_same_bytes(t, names[i], made->output.data,
                              element_bytes(wanted->output) * rows * spare);
        trial_cost(t,
                   (double)(matrix_data_bytes(&made->weight) + matrix_scale_bytes(&made->weight) +
                            element_bytes(wanted->output) * rows * wanted->rows),
                   2.0 * rows * wanted->rows * shape->cols);
    }
    STEP(t, linear, &args);
}

// Both sides of every switch between kernels and between sizes of tile.
#define ALL_ROWS                                                                                   \
    { 1, 2, 3, 4, 5, 7, 9, 16, 17, 32, 33, 64, 65, 128, 129, 192, 193, 256, 257, 300 }
#define SOME_ROWS                                                                                  \
    { 1, 3, 6, 8, 13, 50, 270 }
#define TIMED_ROWS                                                                                 \
    { 1, 6, 8, 16, 64, 4096 }
#define UNTIMED                                                                                    \
    { 0 }
#define F32(rows, output)                                                                          \
    { MATRIX_F32, rows, ELEMENT_##output }
#define BF16(rows, output)                                                                         \
    { MATRIX_BF16, rows, ELEMENT_##output }
#define FP8(rows, output)                                                                          \
    { MATRIX_FP8, rows, ELEMENT_##output }
#define MXFP4(rows, output)                                                                        \
    { MATRIX_MXFP4, rows, ELEMENT_##output }
#define PACKED(format, rows, output)                                                               \
    { MATRIX_##format, rows, ELEMENT_##output }
#define SMALL_BLOCKS(rows)                                                                         \
    PACKED(Q4_0, rows, F32), PACKED(Q4_1, 33, F32), PACKED(Q5_0, 20, BF16), PACKED(Q5_1, 17, F32), \
        PACKED(Q8_0, 70, F32), PACKED(IQ4_NL, 16, F32), PACKED(NVFP4, 131, F32),                   \
        PACKED(FP8_ANY, 140, F32)
#define LARGE_BLOCKS(rows)                                                                         \
    PACKED(Q2_K, rows, F32), PACKED(Q3_K, 33, F32), PACKED(Q4_K, 131, F32), PACKED(Q5_K, 17, F32), \
        PACKED(Q6_K, 70, F32), PACKED(IQ4_XS, 16, F32), PACKED(Q2_0, 40, F32),                     \
        PACKED(F16, 9, BF16)
#define LINEAR(name, cols, groups, options, checked, timed, ...)                                   \
    {                                                                                              \
        name, cols, groups, options, COUNT_OF(((product_shape[]){__VA_ARGS__})), {__VA_ARGS__},    \
            checked, timed, 0                                                                      \
    }
#define ROWS(...)                                                                                  \
    { __VA_ARGS__ }

KERNEL_CASES(linear) {
    const linear_shape kinds[] = {
        LINEAR("v4_inputs", 4096, 1, QUANTISE, ROWS(1, 2, 3, 4, 8, 16, 64, 200, 520), TIMED_ROWS,
               FP8(1024, BF16), FP8(512, BF16), BF16(1024, F32), BF16(1024, F32), BF16(256, F32),
               BF16(256, F32), BF16(64, F32)),
        LINEAR("v4_queries", 1024, 1, NORM | QUANTISE, SOME_ROWS, TIMED_ROWS, FP8(32768, BF16),
               FP8(8192, BF16)),
        LINEAR("v4_query_up", 1024, 1, NORM | QUANTISE, ROWS(1),
               ROWS(1, 6, 8, 16, 1020, 1024, 4096), FP8(32768, BF16)),
        LINEAR("v4_groups", 4096, 8, 0, SOME_ROWS, TIMED_ROWS, FP8(8192, BF16)),
        LINEAR("v4_output", 8192, 1, QUANTISE, SOME_ROWS,
               ROWS(1, 6, 8, 16, 64, 256, 1020, 1024, 4096), FP8(4096, F32)),
        // The GPU gives such products to cuBLASLt, but for the rows past a multiple of four.
        LINEAR("by_library", 512, 1, NORM | QUANTISE, ROWS(1027), UNTIMED, FP8(2048, BF16),
               BF16(64, F32), FP8(2176, F32)),
        LINEAR("v4_head_eighth", 4096, 1, 0, ROWS(1, 8, 20), ROWS(1, 8, 16, 64), BF16(16160, F32)),
        LINEAR("v4_exact", 8192, 1, F32_INPUT, ROWS(1, 70), ROWS(1, 2300), FP8(4096, F32)),
        LINEAR("qwen_qkv", 2048, 0, 0, SOME_ROWS, TIMED_ROWS, BF16(4096, BF16), BF16(512, BF16),
               BF16(512, BF16)),
        LINEAR("qwen_output", 4096, 0, 0, SOME_ROWS, UNTIMED, BF16(2048, F32)),
        LINEAR("smol_qkv", 576, 1, 0, ALL_ROWS, UNTIMED, BF16(576, BF16), BF16(192, BF16),
               BF16(192, BF16)),
        LINEAR("smol_odd_head", 576, 1, 0, ROWS(1, 4, 9, 100), UNTIMED, BF16(49155, F32)),

        LINEAR("formats", 768, 1, ROUGH | SPARE_COLUMNS, ALL_ROWS, UNTIMED, BF16(70, F32),
               FP8(300, F32), MXFP4(131, F32), BF16(0, F32), FP8(1, F32), MXFP4(64, BF16),
               BF16(129, BF16), FP8(136, BF16)),
        LINEAR("formats_a8", 768, 1, QUANTISE | ROUGH | SPARE_COLUMNS, ALL_ROWS, UNTIMED,
               BF16(70, F32), FP8(300, F32), MXFP4(131, F32), FP8(0, F32), FP8(1, BF16),
               MXFP4(64, BF16)),
        LINEAR("formats_norm", 2304, 1, NORM | QUANTISE | ROUGH, ALL_ROWS, UNTIMED, BF16(64, F32),
               FP8(256, F32), MXFP4(192, F32)),
        LINEAR("many_tiles", 256, 1, ROUGH, ROWS(1100, 2400), UNTIMED, BF16(1000, F32),
               FP8(640, F32), MXFP4(515, F32)),
        LINEAR("many_tiles_a8", 512, 1, QUANTISE | ROUGH, ROWS(1100, 2400, 8192), UNTIMED,
               FP8(1000, F32), MXFP4(1155, F32)),
        // Sums as long as an expert's, with too many tiles for blocks to share one.
        LINEAR("long_sums", 4096, 1, QUANTISE, ROWS(13, 200), UNTIMED, MXFP4(8704, F32)),
        // Outputs that are stored in pairs, in tiles that end early.
        LINEAR("pairs", 256, 1, QUANTISE | ROUGH, ALL_ROWS, UNTIMED, MXFP4(200, BF16),
               FP8(72, BF16), BF16(324, F32), MXFP4(4, F32)),
        // Clusters of 2, 4 and 8 blocks share a tile; with 67 tiles, none do.
        LINEAR("split_2", 1280, 1, QUANTISE | ROUGH, SOME_ROWS, UNTIMED, MXFP4(200, F32)),
        LINEAR("split_4", 1152, 1, QUANTISE | ROUGH, SOME_ROWS, UNTIMED, FP8(200, F32),
               BF16(64, F32)),
        LINEAR("split_8", 2176, 1, ROUGH, SOME_ROWS, UNTIMED, FP8(130, F32)),
        LINEAR("split_edge", 256, 1, 0, ROWS(13), UNTIMED, BF16(66 * 128, F32)),
        LINEAR("split_none", 256, 1, 0, ROWS(13), UNTIMED, BF16(67 * 128, F32)),
        LINEAR("groups_a8", 256, 3, QUANTISE | ROUGH, ALL_ROWS, UNTIMED, MXFP4(768, F32)),
        LINEAR("groups_bf16", 64, 2, ROUGH, SOME_ROWS, UNTIMED, BF16(256, F32)),
        LINEAR("one_line", 128, 1, QUANTISE, SOME_ROWS, UNTIMED, FP8(64, F32)),
        LINEAR("no_rows", 128, 1, NORM | SPARE_COLUMNS, ROWS(1, 20), UNTIMED, BF16(0, F32)),

        // Rows that end inside a step of 128 columns, at addresses that are only even.
        LINEAR("packed_small_blocks", 864, 1, ROUGH | SPARE_COLUMNS, ROWS(1, 8, 9, 32, 33, 70, 450),
               UNTIMED, SMALL_BLOCKS(48)),
        LINEAR("packed_large_blocks", 1280, 1, ROUGH, ROWS(1, 8, 9, 32, 33, 70, 450), UNTIMED,
               LARGE_BLOCKS(48)),
        LINEAR("packed_short", 64, 1, NORM | ROUGH, ROWS(1, 20, 1100), UNTIMED,
               PACKED(Q2_0, 130, F32), PACKED(Q8_0, 0, F32), PACKED(NVFP4, 1, F32), BF16(36, BF16)),
        LINEAR("packed_long", 10240, 1, 0, ROWS(1, 4), ROWS(1, 4), PACKED(Q8_0, 320, F32),
               BF16(4, F32)),
        // Rows that come in segments, in every layout.
        LINEAR("packed_segments", 11040, 1, ROUGH, ROWS(1, 11), UNTIMED, PACKED(NVFP4, 21, F32),
               PACKED(FP8_ANY, 140, F32), PACKED(Q5_0, 19, BF16), PACKED(F16, 3, F32)),
        LINEAR("packed_q4_k", 2560, 1, 0, ROWS(2), TIMED_ROWS, PACKED(Q4_K, 10240, BF16),
               PACKED(Q4_K, 6144, BF16)),
        LINEAR("packed_q6_k", 6144, 1, 0, ROWS(2), TIMED_ROWS, PACKED(Q6_K, 2560, F32)),
        LINEAR("packed_q8_0", 2560, 1, 0, ROWS(2), TIMED_ROWS, PACKED(Q8_0, 10240, BF16),
               PACKED(Q8_0, 6144, BF16)),

        LINEAR("plain_small_blocks", 96, 1, F32_INPUT | ROUGH, ROWS(1, 2, 3, 4, 13), UNTIMED,
               SMALL_BLOCKS(5)),
        LINEAR("plain_large_blocks", 512, 1, F32_INPUT | ROUGH, ROWS(1, 2, 3, 4, 13), UNTIMED,
               LARGE_BLOCKS(5)),
        LINEAR("plain_formats", 384, 1, F32_INPUT | ROUGH | SPARE_COLUMNS, SOME_ROWS, UNTIMED,
               F32(33, F32), BF16(70, F32), FP8(300, F32), MXFP4(131, F32), F32(0, F32),
               BF16(5, BF16)),
        LINEAR("plain_a8", 384, 1, F32_INPUT | QUANTISE | ROUGH, SOME_ROWS, UNTIMED, F32(33, F32),
               FP8(300, F32), MXFP4(131, F32)),
        LINEAR("plain_norm", 2120, 1, F32_INPUT | NORM, SOME_ROWS, UNTIMED, F32(40, F32),
               BF16(7, F32)),
        LINEAR("plain_groups", 72, 3, F32_INPUT, SOME_ROWS, UNTIMED, F32(384, F32)),
        LINEAR("plain_tiny", 8, 1, F32_INPUT, ROWS(1, 9), UNTIMED, BF16(3, F32)),
        LINEAR("plain_untuned", 128, 1, NORM | QUANTISE | ROUGH, SOME_ROWS, UNTIMED, MXFP4(96, F32),
               F32(20, F32), FP8(130, BF16)),
    };
    for (size_t k = 0; k < COUNT_OF(kinds); k++) {
        linear_shape shape = kinds[k];
        for (const int *rows = shape.checked; (shape.rows = *rows); rows++)
            ADD_CASE(build_linear, CHECKED, &shape, "linear/%s/%d", shape.name, *rows);
        for (const int *rows = shape.timed; (shape.rows = *rows); rows++)
            ADD_CASE(build_linear, TIMED, &shape, "linear/%s/%d", shape.name, *rows);
    }
}
