#include "cases.h"

enum {
    QUANTISE = 1,
    F32_INPUT = 2,
    NO_LIMIT = 4,
    ROUGH = 8,       // picks of -1, repeated picks, and padding rows of NaN
    ONE_EXPERT = 16, // every pick is the same
    BF16_OUTPUT = 32,
    WEIGHTED = 1 << 10, // the shared expert too
    LONGEST_LIST = 16,
};

typedef struct network_shape {
    matrix_format format;
    int hidden;
    matrix_format up, down;
} network_shape;

typedef struct experts_shape {
    const char *name;
    int width, options;
    int experts, present, picks; // the first `present` of a shuffled order are here
    network_shape routed, shared;
    int checked[LONGEST_LIST], timed[LONGEST_LIST]; // row counts
    int rows;
} experts_shape;

static expert random_expert(trial *t, network_shape network, int width) {
    expert made;
    made.gate = random_matrix(t, network.format, network.hidden, width);
    made.up = random_matrix(t, network.up, network.hidden, width);
    made.down = random_matrix(t, network.down, width, network.hidden);
    return made;
}

static void add_cost(trial *t, const expert *used, int rows) {
    const matrix *parts[] = {&used->gate, &used->up, &used->down};
    for (size_t i = 0; rows && i < COUNT_OF(parts); i++)
        trial_cost(t, (double)(matrix_data_bytes(parts[i]) + matrix_scale_bytes(parts[i])),
                   2.0 * rows * parts[i]->rows * parts[i]->cols);
}

// Spreads the experts that are here over all ids; the factor is prime to every count used.
static int expert_id(const experts_shape *shape, int place) {
    return (place * 37 + 1) % shape->experts;
}

static bool is_padding(const experts_shape *shape, int row) {
    return shape->options & ROUGH && row % 7 == 2;
}

static void draw_picks(trial *t, const experts_shape *shape, int row, int32_t *picks) {
    for (int i = 0; i < shape->picks; i++) {
        for (bool repeated = true; repeated;) {
            picks[i] = random_below(t, shape->experts);
            repeated = false;
            for (int earlier = 0; earlier < i; earlier++)
                repeated |= picks[earlier] == picks[i];
        }
    }
    for (int i = 0; i < shape->picks; i++) {
        int twist = shape->options & ROUGH ? random_below(t, 8) : -1;
        if (shape->options & ONE_EXPERT)
            picks[i] = expert_id(shape, 0);
        else if (is_padding(shape, row) || (twist == 0 && i > 0))
            picks[i] = -1;
        else if (twist == 1)
            picks[i] = picks[0];
    }
}

static void add_routing(trial *t, const experts_shape *shape, experts_args *args) {
    size_t total = (size_t)shape->rows * shape->picks;
    args->picks = blank_buffer(t, total * sizeof(int32_t));
    args->weights = random_floats(t, total, 0.5f, 0.2f);
    args->table = blank_buffer(t, shape->experts * sizeof(expert));
    int32_t *picks = image_of(t, args->picks);
    for (int row = 0; row < shape->rows; row++)
        draw_picks(t, shape, row, picks + row * shape->picks);

    expert *table = memset(image_of(t, args->table), 0, shape->experts * sizeof(expert));
    for (int place = 0; place < shape->present; place++) {
        int id = expert_id(shape, place), rows = 0;
        for (size_t i = 0; i < total; i++)
            rows += picks[i] == id;
        // One that is not picked gets wild pointers, so that reading it faults.
        if (rows)
            table[id] = random_expert(t, shape->routed, shape->width);
        else
            memset(&table[id], 0xff, sizeof(expert));
        args->other_formats |= rows ? other_formats(&table[id]) : 0;
        add_cost(t, &table[id], rows);
    }
}

// A last-bit difference before `down` can flip a rounding: A8's own error is 2.6e-2, and BF16's
// 1.7e-3. The wide kernel also rounds each routed result to BF16, as the reference does.
static double tolerance(const experts_shape *shape) {
    if (shape->options & F32_INPUT)
        return shape->options & QUANTISE ? 2e-3 : 5e-6;
    // A GPU rounds three packed matrices to BF16, and that flips most roundings before `down`.
    if (format_is_packed(shape->routed.format) || format_is_packed(shape->shared.format))
        return 6e-3;
    return shape->options & QUANTISE ? 1e-2 : 3e-3;
}

static void build_experts(trial *t, const void *given) {
    const experts_shape *shape = given;
    int rows = shape->rows;
    element_type type = shape->options & F32_INPUT ? ELEMENT_F32 : ELEMENT_BF16;
    experts_args args = {.count = rows,
                         .input = random_tensor(t, type, rows, shape->width, 2),
                         .quantise = shape->options & QUANTISE,
                         .limit = shape->options & NO_LIMIT ? INFINITY : 2,
                         .pick_count = shape->picks,
                         .expert_count = shape->experts,
                         .routed_format = shape->routed.format,
                         .routed_hidden = shape->routed.hidden};
    args.output = blank_tensor(t, shape->options & BF16_OUTPUT ? ELEMENT_BF16 : ELEMENT_F32, rows,
                               shape->width);
    if (shape->picks)
        add_routing(t, shape, &args);
    if (shape->shared.hidden) {
        args.shared = random_expert(t, shape->shared, shape->width);
        add_cost(t, &args.shared, rows);
        if (shape->options & WEIGHTED)
            args.shared_weights = random_floats(t, rows, 0.5f, 0.2f);
    }
    int32_t *positions = trial_memory(t, rows * sizeof *positions);
    for (int row = 0; row < rows; row++)
        positions[row] = is_padding(shape, row) ? -1 : row;
    poison_padding(t, args.input, rows, positions);
    STEP(t, experts, &args);
    expect_live_rows(t, "output", args.output, rows, positions, tolerance(shape));
    trial_cost(t, (double)(element_bytes(type) + sizeof(float)) * rows * shape->width, 0);
}

// With 8 experts and 3 picks, these reach every kernel and size of tile.
#define ALL_ROWS                                                                                   \
    { 1, 2, 3, 4, 5, 8, 9, 23, 64, 128, 129, 400, 600, 900 }
#define SOME_ROWS                                                                                  \
    { 1, 3, 8, 13, 70, 300 }
#define NONE                                                                                       \
    { .format = MATRIX_F32 }
#define MIXED(gate, up, down, hidden)                                                              \
    { MATRIX_##gate, hidden, MATRIX_##up, MATRIX_##down }
#define ALL(format, hidden) MIXED(format, format, format, hidden)
// Qwen3.8's: 10 of 512. With a quarter of them, each has the rows of a prompt of 2,048 or 8,192.
#define SMALL_EXPERTS(name, routed, shared)                                                        \
    {                                                                                              \
        "small_" name, 2560,   NO_LIMIT | WEIGHTED, 512, 512, 10, routed,                          \
        shared,        {1, 4}, {1, 4, 16},          0},                                            \
    {                                                                                              \
        "quarter_" name, 2560, NO_LIMIT, 128, 128, 10, routed, NONE, {0}, {512, 2048}, 0           \
    }
#define PACKED_ROWS                                                                                \
    { 1, 4, 9, 32, 33, 300 }
#define F32(hidden) ALL(F32, hidden)
#define BF16(hidden) ALL(BF16, hidden)
#define FP8(hidden) ALL(FP8, hidden)
#define MXFP4(hidden) ALL(MXFP4, hidden)

KERNEL_CASES(experts) {
    static const experts_shape kinds[] = {
        {"v4",
         4096,
         QUANTISE | ROUGH,
         8,
         6,
         6,
         MXFP4(2048),
         FP8(2048),
         {1, 4, 6, 8, 11, 130},
         {0},
         0},
        {"v4_all_here", 4096, QUANTISE, 256, 256, 6, MXFP4(2048), FP8(2048), {2}, {1, 6, 8}, 0},
        {"v4_quarter", 4096, QUANTISE, 256, 64, 6, MXFP4(2048), FP8(512), {16}, {16, 64, 1024}, 0},
        // 192 and 512 rows for each expert.
        {"v4_48_experts", 4096, QUANTISE, 48, 48, 6, MXFP4(2048), NONE, {0}, {1536, 4096}, 0},
        {"v4_exact", 4096, F32_INPUT, 8, 8, 6, MXFP4(2048), FP8(2048), {3}, {1, 2300}, 0},
        {"qwen", 2048, NO_LIMIT, 128, 32, 8, BF16(768), NONE, {1, 8, 40, 300}, {16, 64, 4096}, 0},
        {"qwen_all_here", 2048, NO_LIMIT, 128, 128, 8, BF16(768), NONE, {1}, {1, 8}, 0},
        {"h3_text", 5120, NO_LIMIT, 0, 0, 0, NONE, BF16(25600), {3, 100}, {100}, 0},
        {"smol_dense", 576, NO_LIMIT, 0, 0, 0, NONE, BF16(1536), ALL_ROWS, {1, 64}, 0},

        {"mxfp4_a8", 512, QUANTISE | ROUGH, 8, 7, 3, MXFP4(256), FP8(384), ALL_ROWS, {0}, 0},
        {"mxfp4", 256, ROUGH, 8, 7, 3, MXFP4(512), FP8(128), ALL_ROWS, {0}, 0},
        {"fp8_a8", 384, QUANTISE | ROUGH, 8, 7, 3, FP8(128), BF16(192), ALL_ROWS, {0}, 0},
        {"bf16", 192, ROUGH, 8, 7, 3, BF16(320), NONE, ALL_ROWS, {0}, 0},
        {"guests",
         256,
         QUANTISE | ROUGH | BF16_OUTPUT,
         8,
         3,
         3,
         MXFP4(256),
         NONE,
         SOME_ROWS,
         {0},
         0},
        // Two sets of pairs, which share many experts.
        {"two_sets",
         256,
         QUANTISE | ROUGH,
         24,
         22,
         7,
         MXFP4(256),
         FP8(128),
         {1, 5, 6, 7, 8},
         {0},
         0},
        {"dense_a8", 256, QUANTISE | ROUGH, 0, 0, 0, NONE, MXFP4(512), SOME_ROWS, {0}, 0},
        // More tiles than blocks, which `down` claims four at a time.
        {"many_tiles", 1024, QUANTISE | ROUGH, 64, 60, 4, MXFP4(256), FP8(256), {40, 1200}, {0}, 0},
        {"one_expert", 256, QUANTISE | ONE_EXPERT, 64, 5, 4, MXFP4(256), NONE, SOME_ROWS, {0}, 0},
        {"none_here", 128, ROUGH, 8, 0, 2, BF16(64), NONE, SOME_ROWS, {0}, 0},
        {"nothing", 128, 0, 0, 0, 0, NONE, NONE, {1, 20}, {0}, 0},
        {"most_experts",
         64,
         ROUGH,
         MAX_EXPERTS,
         1000,
         MAX_PICKS,
         BF16(64),
         BF16(64),
         {1, 8, 100, 8192},
         {0},
         0},

        {"weighted", 2560, WEIGHTED | ROUGH, 16, 14, 10, BF16(640), BF16(640), SOME_ROWS, {0}, 0},
        {"weighted_dense", 256, WEIGHTED, 0, 0, 0, NONE, BF16(64), SOME_ROWS, {0}, 0},
        {"weighted_f32", 72, WEIGHTED | F32_INPUT, 8, 7, 3, F32(40), F32(88), {1, 70}, {0}, 0},

        SMALL_EXPERTS("nvfp4", ALL(NVFP4, 640), BF16(640)),
        SMALL_EXPERTS("fp8", ALL(FP8_ANY, 640), BF16(640)),
        SMALL_EXPERTS("q2_0", ALL(Q2_0, 640), ALL(Q8_0, 640)),
        SMALL_EXPERTS("q4_k", MIXED(Q4_K, Q4_K, Q5_1, 640), ALL(Q8_0, 640)),
        SMALL_EXPERTS("q8_0", ALL(Q8_0, 640), ALL(Q8_0, 640)),
        {"packed_nvfp4", 288, ROUGH, 8, 7, 3, ALL(NVFP4, 160), BF16(96), PACKED_ROWS, {0}, 0},
        {"packed_fp8",
         384,
         ROUGH | BF16_OUTPUT,
         8,
         3,
         3,
         ALL(FP8_ANY, 160),
         NONE,
         PACKED_ROWS,
         {0},
         0},
        {"packed_mixed",
         512,
         WEIGHTED | ROUGH,
         24,
         22,
         10,
         MIXED(Q4_K, Q6_K, Q2_0, 192),
         MIXED(Q8_0, Q3_K, F16, 288),
         PACKED_ROWS,
         {0},
         0},
        // In one kernel: more units than the ring has slots, and a last block with fewer rows.
        {"packed_layer_nvfp4",
         640,
         WEIGHTED | ROUGH,
         64,
         60,
         8,
         ALL(NVFP4, 640),
         BF16(256),
         {1, 2, 7},
         {0},
         0},
        {"packed_layer_fp8",
         384,
         ROUGH | BF16_OUTPUT,
         8,
         7,
         3,
         ALL(FP8_ANY, 256),
         NONE,
         {1, 8},
         {0},
         0},
        {"packed_layer_q5_k",
         512,
         ROUGH,
         8,
         2,
         2,
         ALL(Q5_K, 256),
         MIXED(Q3_K, Q3_K, Q5_0, 128),
         {1, 5},
         {0},
         0},
        {"packed_one_expert", 64, ONE_EXPERT, 64, 5, 4, ALL(Q2_0, 64), NONE, PACKED_ROWS, {0}, 0},
        {"packed_dense",
         576,
         NO_LIMIT,
         0,
         0,
         0,
         NONE,
         MIXED(Q5_0, Q5_0, Q6_K, 256),
         PACKED_ROWS,
         {0},
         0},
        {"packed_none_here", 128, ROUGH, 8, 0, 2, ALL(Q8_0, 64), NONE, {1, 40}, {0}, 0},

        {"plain_packed",
         256,
         F32_INPUT | ROUGH,
         8,
         7,
         3,
         MIXED(Q4_K, Q2_0, Q8_0, 96),
         ALL(NVFP4, 48),
         {1, 2, 13},
         {0},
         0},
        {"plain_f32", 72, F32_INPUT | ROUGH, 8, 7, 3, F32(40), F32(88), SOME_ROWS, {0}, 0},
        {"plain_scaled", 128, F32_INPUT | ROUGH, 8, 7, 3, MXFP4(128), FP8(256), SOME_ROWS, {0}, 0},
        {"plain_a8", 128, F32_INPUT | QUANTISE, 8, 8, 2, MXFP4(128), FP8(128), SOME_ROWS, {0}, 0},
        {"plain_dense", 576, F32_INPUT | NO_LIMIT, 0, 0, 0, NONE, BF16(1536), {1, 70}, {0}, 0},
        {"plain_untuned", 128, QUANTISE | ROUGH, 8, 7, 3, MXFP4(128), BF16(24), SOME_ROWS, {0}, 0},
    };
    for (size_t k = 0; k < COUNT_OF(kinds); k++) {
        experts_shape shape = kinds[k];
        for (const int *rows = shape.checked; (shape.rows = *rows); rows++)
            ADD_CASE(build_experts, CHECKED, &shape, "experts/%s/%d", shape.name, *rows);
        for (const int *rows = shape.timed; (shape.rows = *rows); rows++)
            ADD_CASE(build_experts, TIMED, &shape, "experts/%s/%d", shape.name, *rows);
    }
}
