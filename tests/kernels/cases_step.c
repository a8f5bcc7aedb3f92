// begin_step, gather_rows and copy_spans.
#include "cases.h"

typedef struct begin_shape {
    int rows, updates;
} begin_shape;

static void build_begin(trial *t, const void *given) {
    const begin_shape *shape = given;
    const int slots = 512, table_size = 4096;
    size_t row_bytes = shape->rows * sizeof(int32_t);
    begin_step_args args = {.count = shape->rows,
                            .planned = blank_buffer(t, shape->rows * sizeof(planned_row)),
                            .update_count = copied_buffer(t, &shape->updates, sizeof(int32_t)),
                            .updates = blank_buffer(t, (shape->updates + 1) * sizeof(page_update)),
                            .cursors = blank_buffer(t, slots * sizeof(slot_cursor)),
                            .rows = blank_buffer(t, shape->rows * sizeof(batch_row)),
                            .tokens = blank_buffer(t, row_bytes),
                            .positions = blank_buffer(t, row_bytes),
                            .page_table = blank_buffer(t, table_size * sizeof(int32_t))};
    slot_cursor *cursors = image_of(t, args.cursors);
    for (int slot = 0; slot < slots; slot++)
        cursors[slot] = (slot_cursor){slot * 7 + 1, random_below(t, 9000)};
    planned_row *planned = image_of(t, args.planned);
    for (int i = 0; i < shape->rows; i++) {
        planned[i] = (planned_row){i % 3 ? random_below(t, 1000) : TOKEN_FROM_CURSOR,
                                   {10000 + i, (i * 5 + 3) % slots, i % 3, i % 2}};
        if (i % 8 == 7)
            planned[i] = (planned_row){0, {.position = -1}};
    }
    // The last lies past the count, and must not be entered.
    page_update *updates = image_of(t, args.updates);
    for (int i = 0; i <= shape->updates; i++)
        updates[i] = (page_update){(i * 37 + 5) % table_size, random_below(t, 1 << 20)};

    STEP(t, begin_step, &args);
    expect_same_bytes(t, "rows", args.rows, shape->rows * sizeof(batch_row));
    expect_same_bytes(t, "tokens", args.tokens, row_bytes);
    expect_same_bytes(t, "positions", args.positions, row_bytes);
    expect_same_bytes(t, "table", args.page_table, table_size * sizeof(int32_t));
    trial_cost(t, 11.0 * (double)row_bytes, 0);
}

typedef struct gather_shape {
    int rows, width;
    element_type from, to;
} gather_shape;

static void build_gather(trial *t, const void *given) {
    const gather_shape *shape = given;
    const int first = 40, table_rows = 50;
    gather_rows_args args = {.count = shape->rows,
                             .indices = blank_buffer(t, shape->rows * sizeof(int32_t)),
                             .table = random_tensor(t, shape->from, table_rows, shape->width, 1),
                             .first = first,
                             .table_rows = table_rows,
                             .output = blank_tensor(t, shape->to, shape->rows, shape->width)};
    const int32_t edges[] = {first + table_rows - 1, first, first - 1, first + table_rows, -1};
    int32_t *indices = image_of(t, args.indices);
    for (int i = 0; i < shape->rows; i++)
        indices[i] = i < (int)COUNT_OF(edges) ? edges[i] : random_below(t, 120);
    STEP(t, gather_rows, &args);
    expect_tensor(t, "output", args.output, shape->rows, 0);
    size_t element = element_bytes(shape->from) + element_bytes(shape->to);
    trial_cost(t, (double)element * shape->rows * shape->width, 0);
}

typedef struct copy_shape {
    int spans, most_bytes;
} copy_shape;

static void build_copy(trial *t, const void *given) {
    const copy_shape *shape = given;
    size_t stride = (size_t)shape->most_bytes + 16, total = shape->spans * stride;
    const char *from = (char *)random_floats(t, total / sizeof(float), 0, 1);
    char *to = blank_buffer(t, total);
    copy_spans_args args = {shape->spans, blank_buffer(t, shape->spans * sizeof(copy_span))};
    copy_span *spans = image_of(t, args.spans);
    for (int i = 0; i < shape->spans; i++) {
        int bytes = i == 0   ? shape->most_bytes
                    : i == 1 ? 0
                             : 16 * (1 + random_below(t, shape->most_bytes / 16));
        spans[i] = (copy_span){to + i * stride, from + (shape->spans - 1 - i) * stride, bytes};
        trial_cost(t, 2.0 * bytes, 0);
    }
    STEP(t, copy_spans, &args);
    expect_same_bytes(t, "copies", to, total);
}

KERNEL_CASES(step) {
    static const begin_shape begins[] = {{1, 0}, {8, 3}, {3, 2000}, {2500, 40}};
    for (const begin_shape *shape = begins; shape < begins + COUNT_OF(begins); shape++)
        ADD_CASE(build_begin, shape == begins ? CHECKED | TIMED : CHECKED, shape,
                 "begin_step/%d/updates%d", shape->rows, shape->updates);

    static const gather_shape gathers[] = {{1, 4096, ELEMENT_BF16, ELEMENT_F32},
                                           {17, 576, ELEMENT_BF16, ELEMENT_BF16},
                                           {8, 128, ELEMENT_F32, ELEMENT_BF16},
                                           {300, 4096, ELEMENT_F32, ELEMENT_F32}};
    for (const gather_shape *shape = gathers; shape < gathers + COUNT_OF(gathers); shape++)
        ADD_CASE(build_gather, shape == gathers ? CHECKED | TIMED : CHECKED, shape,
                 "gather_rows/%dx%d", shape->rows, shape->width);

    static const copy_shape copies[] = {{128, 80000}, {1, 16}, {3, 1 << 20}, {700, 592}};
    for (const copy_shape *shape = copies; shape < copies + COUNT_OF(copies); shape++)
        ADD_CASE(build_copy, shape == copies ? CHECKED | TIMED : CHECKED, shape, "copy_spans/%dx%d",
                 shape->spans, shape->most_bytes);
}
