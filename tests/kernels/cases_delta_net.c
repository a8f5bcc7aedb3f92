#include "attention_batches.h"

enum {
    PAGE_TOKENS = 64
};

typedef struct delta_case {
    const batch_plan *plan;
    element_type type;
    delta_shape shape;
    bool is_timed;
    bool has_options; // silu, and tiled heads
} delta_case;

static void fill_normal(trial *t, float *values, int count, float deviation) {
    for (int i = 0; i < count; i++)
        values[i] = deviation * random_normal(t);
}

// All else stays poison. Logs are of every length.
static void fill_state(trial *t, const delta_net_args *image, batch_row first, int head) {
    delta_shape shape = image->shape;
    delta_state state = delta_state_of(image, first.slot, head);
    int pending = (first.position + head) % (DELTA_LOG + 1);
    *state.settled = MAX(first.position - pending, 0);
    if (*state.settled)
        fill_normal(t, state.matrix, shape.key_dim * shape.value_dim, 0.05f);
    for (int position = *state.settled; position < first.position; position++) {
        float *update = state.log + position % DELTA_LOG * delta_update_floats(shape);
        fill_normal(t, update, shape.key_dim + shape.value_dim, 0.1f);
        update[shape.key_dim + shape.value_dim] = 0.9f;
    }
}

static void add_state(trial *t, delta_net_args *args, const ragged_batch *rows, tensor inputs,
                      tensor states) {
    args->inputs = inputs.data;
    args->states = states.data;
    delta_net_args image = *args;
    image.states = image_of(t, states.data);
    inputs.data = image_of(t, inputs.data);
    const batch *host = &rows->on_host;
    for (const batch_row *row = host->rows; row < host->rows + host->count; row++) {
        if (row->back || row->position <= 0)
            continue;
        for (int head = 0; head < args->shape.key_heads * args->shape.group; head++)
            fill_state(t, &image, *row, head);
        for (int back = 1; back <= MIN(DELTA_KERNEL - 1, row->position); back++)
            for (int i = 0; i < inputs.width; i++)
                tensor_store(inputs, delta_input_place(row->slot, row->position - back), i,
                             random_normal(t));
    }
}

// A round goes on from its second row, as if every draft was wrong, and a chunk from its last.
static batch next_batch(trial *t, const ragged_batch *rows) {
    batch next = rows->on_device;
    next.rows = copied_buffer(t, rows->on_host.rows, next.count * sizeof *next.rows);
    batch_row *image = image_of(t, next.rows);
    for (batch_row *row = image; row < image + next.count; row++)
        if (row->position >= 0)
            row->position += row->back + row->ahead < RING_SLACK ? 1 : row->back + row->ahead;
    return next;
}

static void build_delta_net(trial *t, const void *given) {
    const delta_case *own = given;
    delta_shape shape = own->shape;
    ragged_batch rows = planned_batch(t, own->plan, PAGE_TOKENS);
    int count = rows.on_host.count, heads = shape.key_heads * shape.group;
    int keys = shape.key_heads * shape.key_dim, values = heads * shape.value_dim;
    delta_net_args args = {.batch = rows.on_device,
                           .shape = shape,
                           .epsilon = 1e-6f,
                           .silu_gates = own->has_options,
                           .tiled = own->has_options};
    int slots = rows.slots;
    args.taps = own->is_timed ? NULL : tap_every_page(t, &rows, 0, &slots);
    args.queries = random_rows(t, &rows, own->type, keys, 1);
    args.keys = random_rows(t, &rows, own->type, keys, 1);
    args.values = random_rows(t, &rows, own->type, values, 1);
    args.gates = random_rows(t, &rows, own->type, values, 1);
    args.decays = random_rows(t, &rows, ELEMENT_F32, ROUND_UP(heads, 4), 1);
    args.rates = random_rows(t, &rows, ELEMENT_F32, ROUND_UP(heads, 4), 1);
    args.query_kernel = random_floats(t, (size_t)keys * DELTA_KERNEL, 0, 0.5f);
    args.key_kernel = random_floats(t, (size_t)keys * DELTA_KERNEL, 0, 0.5f);
    args.value_kernel = random_floats(t, (size_t)values * DELTA_KERNEL, 0, 0.5f);
    args.decay_logs = random_floats(t, heads, -2, 2);
    args.decay_bias = random_floats(t, heads, -1, 1);
    args.gain = random_floats(t, shape.value_dim, 1, 0.2f);
    args.output = blank_tensor(t, own->type, count, values);
    tensor inputs = blank_tensor(t, own->type, slots * DELTA_INPUT_SLOTS, 2 * keys + values);
    tensor states = blank_tensor(t, ELEMENT_F32, slots * heads, (int)delta_state_floats(shape));
    add_state(t, &args, &rows, inputs, states);
    STEP(t, delta_net, &args);
    for (const batch_row *row = rows.on_host.rows; row < rows.on_host.rows + count; row++) {
        double state_bytes = row->back ? 0 : sizeof(float) * (double)shape.key_dim * values;
        if (row->position >= 0)
            trial_cost(t, state_bytes + (double)element_bytes(own->type) * (2 * keys + 3 * values),
                       6.0 * shape.key_dim * values);
    }

    // In BF16, chunks round the operands of six products.
    double tolerance = own->type == ELEMENT_F32 ? 2e-5 : 8e-3;
    expect_live_rows(t, "output", args.output, count, rows.on_host.positions, tolerance);
    if (own->is_timed)
        return;
    // The state is read before the kernel's wait, which needs a product since it was written.
    product between = {random_matrix(t, MATRIX_BF16, 8, 64), blank_tensor(t, ELEMENT_F32, 1, 8)};
    STEP(t, linear,
         &(linear_args){.count = 1,
                        .input = random_tensor(t, ELEMENT_BF16, 1, 64, 1),
                        .product_count = 1,
                        .products = {between}});
    args.batch = next_batch(t, &rows);
    args.taps = NULL;
    args.output = blank_tensor(t, own->type, count, values);
    STEP(t, delta_net, &args);
    expect_live_rows(t, "next", args.output, count, rows.on_host.positions, tolerance);
    expect_tensor(t, "inputs", inputs, slots * DELTA_INPUT_SLOTS, 0);
    expect_tensor(t, "states", states, slots * heads, tolerance);
}

static void add_delta_net(int uses, delta_case own) {
    own.is_timed = uses == TIMED;
    ADD_CASE(build_delta_net, uses, &own, "delta_net/%s/%d:%dx%dx%d/%s",
             own.type == ELEMENT_F32 ? "f32" : "bf16", own.shape.key_heads * own.shape.group,
             own.shape.key_heads, own.shape.key_dim, own.shape.value_dim, own.plan->name);
}

KERNEL_CASES(delta_net) {
    const delta_shape real = {16, 3, 128, 128}, of_eight_ranks = {2, 3, 128, 128};
    static const batch_plan checked[] = {
        {"start", .runs = {{0, 1}, {0, 8}, {1, 2}}},
        {"rounds", {{63, 1}, {60, 8}, {5, 4}, {4500, 3}}, .padding = 3},
        {"ragged", {{0, 150}, {301, 77}, {500, 1}, {7, 9}, {62, 11}, {64, 67}}, .padding = 2},
    };
    for (const batch_plan *plan = checked; plan < checked + COUNT_OF(checked); plan++) {
        add_delta_net(CHECKED, (delta_case){plan, ELEMENT_BF16, .shape = real});
        add_delta_net(CHECKED, (delta_case){plan, ELEMENT_BF16, .shape = of_eight_ranks});
        add_delta_net(CHECKED, (delta_case){plan, ELEMENT_F32, .shape = {1, 2, 128, 128}});
        add_delta_net(CHECKED,
                      (delta_case){plan, ELEMENT_F32, {2, 3, 16, 24}, .has_options = true});
    }
    add_delta_net(CHECKED,
                  (delta_case){&checked[2], ELEMENT_BF16, {2, 4, 128, 128}, .has_options = true});

    // More chunks than stages, and two runs for one block.
    static const batch_plan prompts = {"prompts", .runs = {{30, 335}, {0, 70}}};
    add_delta_net(CHECKED, (delta_case){&prompts, ELEMENT_BF16, .shape = real});

    static const batch_plan timed[] = {
        {"1x1", .runs = {{4095, 1}}},
        {"1x4", .runs = {{4095, 4}}},
        {"64x1", {{4095, 1}}, .repeats = 63},
        {"prefill-4K", .runs = {{0, 4096}}},
    };
    for (const batch_plan *plan = timed; plan < timed + COUNT_OF(timed); plan++)
        add_delta_net(TIMED, (delta_case){plan, ELEMENT_BF16, .shape = real});
}
