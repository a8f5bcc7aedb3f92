// The gated streams, and the n-grams that enter them.
#include "attention_batches.h"

enum {
    PAGE_TOKENS = 64
};

typedef struct gates_case {
    element_type type;
    int rows, width, rank;
    stream_entry entry;
    bool is_last, only_enters;
} gates_case;

static void build_gates(trial *t, const void *given) {
    const gates_case *own = given;
    int rows = own->rows, all = STREAMS * own->width;
    gate_streams_args args = {.count = rows, .entry = own->entry, .epsilon = 1e-6f};
    args.branch = random_tensor(t, ELEMENT_F32, rows, own->width, 1);
    args.streams = own->entry == ENTRY_FIRST ? blank_tensor(t, own->type, rows, all)
                                             : random_tensor(t, own->type, rows, all, 3);
    args.shares = random_floats(t, (size_t)rows * STREAMS, 1, 0.3f);
    if (!own->only_enters) {
        // Large gains make up for the division by STREAMS, so that the gates differ.
        args.weights.gain = random_floats(t, all, 4, 1);
        args.weights.down = random_matrix(t, MATRIX_BF16, own->rank, all);
        args.weights.up = random_matrix(t, MATRIX_BF16, all, own->rank);
        if (!own->is_last)
            args.weights.inject = random_matrix(t, MATRIX_BF16, STREAMS, all);
        args.output = blank_tensor(t, own->type, rows, own->width);
    }
    STEP(t, gate_streams, &args);
    double weights = (2.0 * own->rank + args.weights.inject.rows) * all;
    trial_cost(t, 2 * weights + rows * (4.0 * all + 6.0 * own->width), 2 * weights * rows);

    bool exact = own->type == ELEMENT_F32;
    expect_tensor(t, "streams", args.streams, rows, exact ? 1e-6 : 3e-4);
    expect_tensor(t, "shares", (tensor){args.shares, ELEMENT_F32, STREAMS}, rows,
                  exact ? 1e-5 : 4e-3);
    if (!own->only_enters)
        expect_tensor(t, "output", args.output, rows, exact ? 1e-5 : 5e-3);
}

static void add_gates(int uses, gates_case own) {
    static const char *const entries[] = {"kept", "started", "added", "injected"};
    ADD_CASE(build_gates, uses, &own, "gate_streams/%s/%dx%d/%s%s%s/%d",
             own.type == ELEMENT_F32 ? "f32" : "bf16", own.width, own.rank, entries[own.entry],
             own.is_last ? "-last" : "", own.only_enters ? "-only" : "", own.rows);
}

KERNEL_CASES(gated_streams) {
    static const int checked[] = {1, 3, 8, 9, 70}, timed[] = {1, 4, 8, 32, 4096};
    for (const int *rows = checked; rows < checked + COUNT_OF(checked); rows++) {
        add_gates(CHECKED, (gates_case){ELEMENT_BF16, *rows, 2560, 320, .entry = ENTRY_INJECTED});
        add_gates(CHECKED, (gates_case){ELEMENT_F32, *rows, 72, 24, .entry = ENTRY_INJECTED});
    }
    // Each warpgroup has several tiles.
    add_gates(CHECKED, (gates_case){ELEMENT_BF16, 421, 2560, 320, .entry = ENTRY_INJECTED});
    for (int rows = 2; rows <= 12; rows += 10) {
        for (int entry = ENTRY_NONE; entry < ENTRY_INJECTED; entry++)
            add_gates(CHECKED, (gates_case){ELEMENT_BF16, rows, 512, 320, .entry = entry});
        add_gates(CHECKED, (gates_case){ELEMENT_BF16, rows, 256, 32, ENTRY_INJECTED, true, false});
        add_gates(CHECKED, (gates_case){ELEMENT_BF16, rows, 2560, 0, ENTRY_INJECTED, false, true});
    }
    for (const int *rows = timed; rows < timed + COUNT_OF(timed); rows++)
        add_gates(TIMED, (gates_case){ELEMENT_BF16, *rows, 2560, 320, .entry = ENTRY_INJECTED});
}

typedef struct ngram_case {
    const batch_plan *plan;
    element_type type;
    matrix_format format;
    int width, heads;
} ngram_case;

// Its last rows are missing, and so zeros.
static const host_table *random_table(trial *t, const ngram_case *own, int rows, int ordered) {
    enum {
        PARTS = 3
    };
    host_table *table = trial_memory(t, sizeof *table);
    *table = (host_table){.parts = trial_memory(t, PARTS * sizeof *table->parts),
                          .part_rows = CEIL_DIV(rows, PARTS),
                          .rows = rows - 5,
                          .stored = {own->format, own->width / own->heads, 0.3f}};
    size_t row_bytes = format_bytes(own->format, table->stored.cols);
    for (int i = 0; i < PARTS; i++) {
        uint8_t *bytes = trial_memory(t, table->part_rows * row_bytes);
        // Finite in every format.
        for (size_t at = 0; at < table->part_rows * row_bytes; at++)
            bytes[at] = (uint8_t)(random_bits(t) & 0xbf);
        table->parts[i] = (char *)bytes;
    }
    table->order = pinned_buffer(t, sizeof *table->order);
    *table->order = (table_order){0, pinned_buffer(t, ordered * sizeof(int32_t)),
                                  pinned_buffer(t, ordered * row_bytes)};
    return table;
}

static void add_look_up(trial *t, const ngram_case *own, const ragged_batch *rows,
                        const batch_row *taps, int slots) {
    ngram_hashes *hashes = trial_memory(t, sizeof *hashes);
    *hashes = (ngram_hashes){.multipliers = {23703573157769, 20109073645365, 8052911324071},
                             .heads = own->heads,
                             .boundary = 2};
    int table_rows = 0, count = rows->on_host.count;
    for (int head = 0; head < own->heads; head++) {
        hashes->offsets[head] = table_rows;
        hashes->sizes[head] = 101 + 2 * head;
        table_rows += (int)hashes->sizes[head];
    }
    size_t kept = (size_t)slots * NGRAM_TOKEN_SLOTS;
    kept_token *ring = blank_buffer(t, kept * sizeof *ring), *image = image_of(t, ring);
    for (size_t i = 0; i < kept; i++)
        image[i].token = random_below(t, 5);
    for (int i = 0; i < count; i++)
        ((int32_t *)rows->on_host.tokens)[i] %= 5;
    tensor output = blank_tensor(t, own->type, count, own->width);
    STEP(t, look_up_ngrams,
         &(look_up_ngrams_args){rows->on_device, taps, hashes,
                                random_table(t, own, table_rows, count * own->heads), ring,
                                output});
    expect_live_rows(t, "embedded", output, count, rows->on_host.positions, 0);
    expect_same_bytes(t, "tokens", ring, kept * sizeof *ring);
}

static void build_ngrams(trial *t, const void *given) {
    const ngram_case *own = given;
    ragged_batch rows = planned_batch(t, own->plan, PAGE_TOKENS);
    int count = rows.on_host.count, all = STREAMS * own->width, slots = rows.slots;
    add_ngrams_args args = {.batch = rows.on_device, .epsilon = 1e-6f};
    args.taps = tap_every_page(t, &rows, 0, &slots);
    add_look_up(t, own, &rows, args.taps, slots);

    args.keys = random_rows(t, &rows, own->type, all, 1);
    args.values = random_rows(t, &rows, own->type, own->width, 2);
    args.streams = random_rows(t, &rows, own->type, all, 1);
    args.key_gain = random_floats(t, all, 1, 0.2f);
    args.query_gain = random_floats(t, all, 1, 0.2f);
    args.value_gain = random_floats(t, all, 1, 0.2f);
    args.kernel = random_floats(t, (size_t)all * NGRAM_KERNEL, 0, 0.5f);
    args.ring = random_tensor(t, own->type, slots * NGRAM_SLOTS, all, 1).data;
    STEP(t, add_ngrams, &args);
    trial_cost(t, (double)count * (3 * all + 3 * own->width) * (double)element_bytes(own->type), 0);
    double tolerance = own->type == ELEMENT_F32 ? 1e-5 : 1e-3;
    expect_live_rows(t, "streams", args.streams, count, rows.on_host.positions, tolerance);
    expect_tensor(t, "ring", ngram_ring(&args), slots * NGRAM_SLOTS, tolerance);
}

static void add_ngrams(int uses, ngram_case own) {
    ADD_CASE(build_ngrams, uses, &own, "ngrams/%s/%d/%s", format_name(own.format), own.width,
             own.plan->name);
}

KERNEL_CASES(ngrams) {
    static const batch_plan checked[] = {
        {"rounds", {{0, 1}, {1, 8}, {60, 3}, {7, 1}}, .padding = 2},
        {"ragged", {{0, 70}, {301, 21}, {500, 1}}, .padding = 1},
    };
    for (const batch_plan *plan = checked; plan < checked + COUNT_OF(checked); plan++) {
        add_ngrams(CHECKED, (ngram_case){plan, ELEMENT_BF16, MATRIX_BF16, 2560, 16});
        add_ngrams(CHECKED, (ngram_case){plan, ELEMENT_BF16, MATRIX_FP8_ANY, 2560, 16});
        add_ngrams(CHECKED, (ngram_case){plan, ELEMENT_F32, MATRIX_IQ4_NL, 128, 4});
    }
    static const batch_plan timed[] = {{"1", .runs = {{4095, 1}}}, {"4K", .runs = {{0, 4096}}}};
    for (const batch_plan *plan = timed; plan < timed + COUNT_OF(timed); plan++)
        add_ngrams(TIMED, (ngram_case){plan, ELEMENT_BF16, MATRIX_FP8_ANY, 2560, 16});
}
