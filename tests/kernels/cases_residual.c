// add_norm and mix_streams.
#include "cases.h"

typedef enum residual_form {
    FIRST,
    MIDDLE,
    HEAD,
    CHAIN // first, middle, middle, head
} residual_form;

typedef struct residual_shape {
    int rows, width;
    element_type type;
    residual_form form;
} residual_shape;

// Float32 results differ only in their order of sums. That flips the rounding of a few BF16
// elements, each by 2^-8; wrong rounding throughout would give 2e-3.
static double tolerance(element_type type) {
    return type == ELEMENT_F32 ? 1e-5 : 1e-3;
}

// From 8 rows up, the last is padding.
static const int32_t *padded_positions(trial *t, int rows) {
    int32_t *positions = trial_memory(t, rows * sizeof *positions);
    positions[rows - 1] = rows >= 8 ? -1 : 0;
    return positions;
}

static void build_add_norm(trial *t, const void *given) {
    const residual_shape *shape = given;
    int rows = shape->rows, width = shape->width;
    const int32_t *positions = padded_positions(t, rows);
    add_norm_args args = {
        .count = rows,
        .first = shape->form == FIRST,
        .branch = random_tensor(t, rows % 2 ? ELEMENT_F32 : shape->type, rows, width, 2),
        .branch_scale = 0.22f,
        .gain = random_floats(t, width, 1, 0.3f),
        .epsilon = 1e-2f,
        .output_scale = 0.7f,
        .output = blank_tensor(t, shape->type, rows, width)};
    args.residual = args.first ? blank_tensor(t, shape->type, rows, width)
                               : random_tensor(t, shape->type, rows, width, 1);
    poison_padding(t, args.branch, rows, positions);
    STEP(t, add_norm, &args);
    expect_live_rows(t, "residual", args.residual, rows, positions, tolerance(shape->type));
    expect_live_rows(t, "output", args.output, rows, positions, tolerance(shape->type));
    trial_cost(t, (4.0 + 3.0 * (double)element_bytes(shape->type)) * rows * width, 0);
}

static mix_weights random_mix_weights(trial *t, int width, int logit_count) {
    mix_weights weights = {.logit_count = logit_count};
    weights.projection = random_matrix(t, MATRIX_F32, logit_count, STREAMS * width).data;
    weights.base = random_floats(t, logit_count, 0, 1);
    weights.scale = copied_buffer(t, (float[]){0.7f, 1.1f, 1.9f},
                                  (logit_count == STREAMS ? 1 : 3) * sizeof(float));
    weights.gain = random_floats(t, width, 1, 0.3f);
    return weights;
}

// The branch between two calls. Its input is fixed, so that rounding flips do not grow.
static void add_product(trial *t, int rows, tensor branch) {
    const int cols = 128;
    tensor input = random_tensor(t, ELEMENT_BF16, rows, cols, 1);
    poison_padding(t, input, rows, padded_positions(t, rows));
    matrix weight = random_matrix(t, MATRIX_BF16, branch.width, cols);
    STEP(t, linear,
         &(linear_args){
             .count = rows, .input = input, .product_count = 1, .products = {{weight, branch}}});
    trial_cost(t, (double)matrix_data_bytes(&weight), 0);
}

static void build_mix(trial *t, const void *given) {
    const residual_shape *shape = given;
    int rows = shape->rows, width = shape->width, calls = shape->form == CHAIN ? 4 : 1;
    bool fresh = shape->form == FIRST || shape->form == CHAIN;
    const int32_t *positions = padded_positions(t, rows);
    mix_streams_args args = {.count = rows,
                             .branch = random_tensor(t, ELEMENT_F32, rows, width, 1),
                             .norm_epsilon = 1e-2f,
                             .mix_epsilon = 1e-3f,
                             .sinkhorn_steps = 20,
                             .output = blank_tensor(t, shape->type, rows, width)};
    poison_padding(t, args.branch, rows, positions);
    args.streams = fresh ? blank_tensor(t, shape->type, rows, STREAMS * width)
                         : random_tensor(t, shape->type, rows, STREAMS * width, 1);
    tensor logits = fresh ? blank_tensor(t, ELEMENT_F32, rows, MIX_LOGITS)
                          : random_tensor(t, ELEMENT_F32, rows, MIX_LOGITS, 2);
    args.logits = logits.data;

    for (int call = 0; call < calls; call++) {
        bool head = shape->form == HEAD || call == 3;
        args.first = fresh && call == 0;
        args.weights = random_mix_weights(t, width, head ? STREAMS : MIX_LOGITS);
        if (!args.first)
            add_product(t, rows, args.branch);
        STEP(t, mix_streams, &args);
        double projected = (double)args.weights.logit_count * STREAMS * width;
        double row_bytes = width * (4.0 + (2 * STREAMS + 1) * (double)element_bytes(shape->type));
        trial_cost(t, 4 * projected + rows * row_bytes, 2 * projected * rows);
    }
    double limit = tolerance(shape->type) * calls;
    expect_live_rows(t, "streams", args.streams, rows, positions, limit);
    expect_live_rows(t, "output", args.output, rows, positions, limit);
    if (args.weights.logit_count == MIX_LOGITS) // nothing reads the head's
        expect_live_rows(t, "logits", logits, rows, positions, limit);
}

static void add_residual_cases(residual_shape shape) {
    static const char *const forms[] = {"first", "middle", "head", "chain"};
    const char *type = shape.type == ELEMENT_F32 ? "f32" : "bf16";
    bool typical = shape.width == 4096 && shape.type == ELEMENT_BF16 && shape.rows != 3;
    int uses = typical && shape.form == MIDDLE ? CHECKED | TIMED : CHECKED;
    if (shape.form <= MIDDLE)
        ADD_CASE(build_add_norm, uses, &shape, "add_norm/%s/%s/%dx%d", forms[shape.form], type,
                 shape.rows, shape.width);
    // A time of the middle form includes the small product before it.
    ADD_CASE(build_mix, typical && shape.form == FIRST ? CHECKED | TIMED : uses, &shape,
             "mix_streams/%s/%s/%dx%d", forms[shape.form], type, shape.rows, shape.width);
}

KERNEL_CASES(residual) {
    static const int row_counts[] = {1, 3, 8, 17, 300}, widths[] = {128, 4096};
    for (size_t w = 0; w < COUNT_OF(widths); w++) {
        for (size_t r = 0; r < COUNT_OF(row_counts); r++) {
            for (residual_form form = FIRST; form <= CHAIN; form++) {
                add_residual_cases((residual_shape){row_counts[r], widths[w], ELEMENT_BF16, form});
                if (form == MIDDLE || form == CHAIN)
                    add_residual_cases(
                        (residual_shape){row_counts[r], widths[w], ELEMENT_F32, form});
            }
        }
    }
    ADD_CASE(build_add_norm, CHECKED, (&(residual_shape){5, 576, ELEMENT_BF16, MIDDLE}),
             "add_norm/middle/bf16/5x576");
    ADD_CASE(build_mix, CHECKED, (&(residual_shape){2101, 4096, ELEMENT_BF16, MIDDLE}),
             "mix_streams/middle/bf16/2101x4096");
    ADD_CASE(build_mix, TIMED, (&(residual_shape){4096, 4096, ELEMENT_BF16, MIDDLE}),
             "mix_streams/middle/bf16/4096x4096");
    ADD_CASE(build_mix, CHECKED, (&(residual_shape){2, 7168, ELEMENT_BF16, CHAIN}),
             "mix_streams/chain/bf16/2x7168");
}
