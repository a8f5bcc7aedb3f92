#include "attention_batches.h"

#include <assert.h>

enum {
    PAGE_TOKENS = 64,
    PAGE_BLOCKS = PAGE_TOKENS / BLOCK_TOKENS,
};

typedef struct block_shape {
    element_type type;
    int heads, kv_heads, head_dim, index_heads, index_dim, pick_count;
} block_shape;

typedef enum block_role {
    OF_TRUNK,
    FOLLOWING, // a drafter's cache is shifted,
    DRAFTING,  // and then has its third draft
} block_role;

typedef struct block_case {
    const batch_plan *plan;
    block_shape shape;
    block_role role;
} block_case;

static void fill_row(trial *t, tensor row) {
    assert(row.data);
    for (int i = 0; i < row.width; i++)
        tensor_store(row, 0, i, random_normal(t));
}

// Random before a run's first row, and poison from there on.
static void fill_cache(trial *t, block_cache cache, const batch *host) {
    cache.tokens = image_of(t, cache.tokens);
    cache.blocks = image_of(t, cache.blocks);
    cache.open = image_of(t, cache.open);
    if (cache.draft_tokens) {
        cache.draft_tokens = image_of(t, cache.draft_tokens);
        cache.draft_blocks = image_of(t, cache.draft_blocks);
    }
    for (int index = 0; index < host->count; index++) {
        batch_row row = host->rows[index];
        for (int position = 0; row.back == 0 && position < row.position; position++) {
            for (int head = 0; head < cache.kv_heads; head++)
                fill_row(t, token_at(&cache, token_line(host, &cache, index, row, head, position)));
            int block = position / BLOCK_TOKENS;
            if (block < complete_blocks(position))
                fill_row(t, block_at(&cache, block_line(host, &cache, index, row, block)));
            if (block == row.position / BLOCK_TOKENS)
                fill_row(t, (tensor){open_key_at(&cache, row.slot, position + cache.shift),
                                     ELEMENT_F32, cache.index_dim});
        }
    }
}

// As spread_rows moves them, in pages that were made for the rows as they were.
static void shift_rows(const batch *host) {
    for (int i = 0; i < host->count; i++) {
        batch_row *row = (batch_row *)&host->rows[i];
        *row = row->position > 0 ? (batch_row){row->position - 1, row->slot, row->back, row->ahead}
                                 : (batch_row){.position = -1};
        ((int32_t *)host->positions)[i] = row->position;
    }
}

// Rounding may flip close picks, so attention has its own. They are spread evenly, from a random
// start, and a few are missing.
static int32_t *random_picks(trial *t, const batch *host, int pick_count) {
    int32_t *picks = blank_buffer(t, sizeof *picks * host->count * pick_count);
    int32_t *image = image_of(t, picks);
    for (int row = 0; row < host->count; row++, image += pick_count) {
        int64_t blocks = complete_blocks(host->rows[row].position), used = MIN(blocks, pick_count);
        for (int i = 0; i < used; i++) {
            int first = (int)(blocks * i / used), end = (int)(blocks * (i + 1) / used);
            image[i] = i % 100 == 3 ? -1 : first + random_below(t, end - first);
        }
    }
    return picks;
}

// The share of the picks that are not the twin's. Both lists rise.
static double other_picks(const void *got, const void *expected, size_t bytes,
                          const void *context) {
    int each = ((const block_case *)context)->shape.pick_count;
    size_t count = bytes / sizeof(int32_t), same = 0;
    for (size_t first = 0; first < count; first += each) {
        const int32_t *ours = (const int32_t *)got + first;
        const int32_t *theirs = (const int32_t *)expected + first;
        for (int i = 0, j = 0; i < each && j < each;) {
            int32_t a = ours[i], b = theirs[j];
            same += a == b;
            i += a <= b;
            j += b <= a;
        }
    }
    return (double)(count - same) / (double)count;
}

static void add_costs(trial *t, block_shape shape, const batch *host) {
    double element = (double)element_bytes(shape.type);
    for (const batch_row *row = host->rows; row < host->rows + host->count; row++) {
        double seen = seen_tokens(row->position, shape.pick_count);
        int blocks = complete_blocks(row->position);
        double scored = blocks > shape.pick_count ? (double)blocks * shape.index_dim : 0;
        double cached = row->ahead ? 0 : 2 * seen * shape.kv_heads * shape.head_dim + scored;
        trial_cost(t, element * (cached + 3.0 * shape.heads * shape.head_dim),
                   4 * seen * shape.heads * shape.head_dim + 2 * scored * shape.index_heads);
    }
}

// The three run back to back, as in a layer.
static void build_blocks(trial *t, const void *given) {
    const block_case *own = given;
    block_shape shape = own->shape;
    ragged_batch rows = planned_batch(t, own->plan, PAGE_TOKENS);
    const batch *host = &rows.on_host;
    int count = host->count, dim = shape.head_dim, slots = rows.slots;
    block_cache cache = {.type = shape.type,
                         .kv_heads = shape.kv_heads,
                         .head_dim = dim,
                         .index_dim = shape.index_dim,
                         .shift = own->role != OF_TRUNK};
    if (cache.shift)
        shift_rows(host);
    store_blocks_args store = {.batch = rows.on_device, .epsilon = 1e-6f, .rotary_pairs = dim / 8};
    store.rotary_magnitude = shape.type == ELEMENT_F32 ? 1.2f : 1;
    store.taps = tap_every_page(t, &rows, cache.shift, &slots);
    int lines = rows.pages * shape.kv_heads * PAGE_TOKENS, drafts = count * RING_SLACK;
    tensor tokens = blank_tensor(t, shape.type, lines, 2 * dim);
    tensor blocks = blank_tensor(t, shape.type, rows.pages * PAGE_BLOCKS, shape.index_dim);
    tensor open = blank_tensor(t, ELEMENT_F32, slots * OPEN_BLOCK_SLOTS, shape.index_dim);
    cache.tokens = tokens.data;
    cache.blocks = blocks.data;
    cache.open = open.data;
    if (own->role == DRAFTING) {
        cache.draft_tokens = blank_tensor(t, shape.type, drafts * shape.kv_heads, 2 * dim).data;
        cache.draft_blocks = blank_tensor(t, shape.type, drafts, shape.index_dim).data;
        cache.depth = 2;
    }
    fill_cache(t, cache, host);

    store.cache = cache;
    store.queries = random_rows(t, &rows, shape.type, shape.heads * 2 * dim, 1);
    store.keys = random_rows(t, &rows, shape.type, shape.kv_heads * dim, 1);
    store.values = random_rows(t, &rows, shape.type, shape.kv_heads * dim, 1);
    store.index_queries = random_rows(t, &rows, shape.type, shape.index_heads * shape.index_dim, 1);
    store.index_keys = random_rows(t, &rows, ELEMENT_F32, shape.index_dim, 1);
    store.query_gain = random_floats(t, dim, 2, 0.2f);
    store.key_gain = random_floats(t, dim, 1, 0.2f);
    store.index_query_gain = random_floats(t, shape.index_dim, 1, 0.2f);
    store.index_key_gain = random_floats(t, shape.index_dim, 1, 0.2f);
    store.frequencies = rotary_frequencies(t, store.rotary_pairs);
    size_t picks_bytes = sizeof(int32_t) * count * shape.pick_count;
    int32_t *picks = blank_buffer(t, picks_bytes);
    tensor output = blank_tensor(t, shape.type, count, shape.heads * dim);
    STEP(t, store_blocks, &store);
    STEP(t, select_blocks,
         &(select_blocks_args){rows.on_device, cache, store.index_queries, shape.pick_count,
                               .picks = picks});
    STEP(t, block_attention,
         &(block_attention_args){rows.on_device, cache, store.queries, 1 / sqrtf((float)dim),
                                 shape.pick_count, random_picks(t, host, shape.pick_count),
                                 output});
    add_costs(t, shape, host);

    // In BF16, a few stored values round the other way, and probabilities are rounded too.
    bool exact = shape.type == ELEMENT_F32;
    double stored = exact ? 1e-6 : 3e-4;
    expect_live_rows(t, "queries", store.queries, count, host->positions, stored);
    expect_live_rows(t, "index_queries", store.index_queries, count, host->positions, stored);
    expect_tensor(t, "tokens", tokens, lines, stored);
    expect_tensor(t, "blocks", blocks, rows.pages * PAGE_BLOCKS, stored);
    expect_tensor(t, "open", open, slots * OPEN_BLOCK_SLOTS, 0);
    expect_by(t, "picks", picks, picks_bytes, other_picks, own, 1e-3);
    expect_live_rows(t, "output", output, count, host->positions, exact ? 1e-5 : 4e-3);
}

static void add_blocks(int uses, block_case own) {
    static const char *const roles[] = {"", "following/", "drafting/"};
    ADD_CASE(build_blocks, uses, &own, "block_attention/%s/%d:%dx%d/%s%s",
             own.shape.type == ELEMENT_F32 ? "f32" : "bf16", own.shape.heads, own.shape.kv_heads,
             own.shape.head_dim, roles[own.role], own.plan->name);
}

KERNEL_CASES(block_attention) {
    const block_shape shapes[] = {
        {ELEMENT_BF16, 24, 2, 256, 4, 128, 512},
        {ELEMENT_BF16, 3, 1, 256, 4, 128, 20}, // one rank of eight, with fewer picks
        {ELEMENT_F32, 6, 2, 48, 3, 32, 9},
    };
    static const batch_plan checked[] = {
        {"one", .runs = {{4095, 1}}, .limit = 32768},
        {"decode", {{63, 1}, {64, 1}, {5, 1}, {20001, 1}, {2054, 1}}, .padding = 3, .limit = 32768},
        {"rounds", {{60, 8}, {2049, 5}, {0, 2}}, .padding = 1, .limit = 32768},
        {"ragged", {{0, 150}, {2030, 41}, {500, 1}, {1, 9}, {63, 2}}, .padding = 2},
    };
    for (const block_shape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
        for (const batch_plan *plan = checked; plan < checked + COUNT_OF(checked); plan++)
            add_blocks(CHECKED, (block_case){plan, *shape, OF_TRUNK});
        add_blocks(CHECKED, (block_case){&checked[3], *shape, FOLLOWING});
        add_blocks(CHECKED, (block_case){&checked[1], *shape, DRAFTING});
    }

    // Enough rows to attend together, some of them past the first window of blocks.
    static const batch_plan prompts[] = {
        {"prompts", {{0, 290}, {2045, 23}, {500, 1}, {16380, 13}, {63, 2}}, .padding = 12},
        {"long_prompts", {{0, 700}, {16300, 351}, {500, 1}, {63, 2}}, .padding = 3},
    };
    add_blocks(CHECKED, (block_case){&prompts[0], shapes[0], OF_TRUNK});
    add_blocks(CHECKED, (block_case){&prompts[1], shapes[1], OF_TRUNK});
    add_blocks(CHECKED, (block_case){&prompts[1], shapes[1], FOLLOWING});

    static const batch_plan timed[] = {
        {"1x4K", .runs = {{4095, 1}}, .limit = 262144},
        {"4x4K", .runs = {{4095, 4}}, .limit = 262144},
        {"1x128K", .runs = {{131071, 1}}, .limit = 262144},
        {"32x4K", {{4095, 1}}, .repeats = 31, .limit = 262144},
        {"prefill-4K-after-4K", .runs = {{4096, 4096}}},
    };
    for (const batch_plan *plan = timed; plan < timed + COUNT_OF(timed); plan++)
        add_blocks(TIMED, (block_case){plan, shapes[0], OF_TRUNK});
}
