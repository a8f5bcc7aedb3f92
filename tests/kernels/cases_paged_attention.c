#include "attention_batches.h"

typedef struct paged_shape {
    const batch_plan *plan;
    element_type type;
    int heads, kv_heads, head_dim, page_tokens;
    bool gains;
} paged_shape;

static tensor cache_rows(const kv_cache *cache, void *pages) {
    return (tensor){pages, cache->type, cache->head_dim};
}

static int cache_row_count(const paged_shape *shape, const ragged_batch *rows) {
    return rows->pages * shape->kv_heads * shape->page_tokens;
}

// Random before each sequence's first row, and poison from there on.
static void *random_pages(trial *t, const paged_shape *shape, const ragged_batch *rows) {
    tensor pages = blank_tensor(t, shape->type, cache_row_count(shape, rows), shape->head_dim);
    tensor image = {image_of(t, pages.data), pages.type, pages.width};
    const batch *host = &rows->on_host;
    for (const batch_row *row = host->rows; row < host->rows + host->count; row++) {
        for (int position = 0; row->back == 0 && position < row->position; position++) {
            size_t first = batch_page(host, row->slot, position) * shape->kv_heads;
            for (size_t head = first; head < first + shape->kv_heads; head++)
                for (int i = 0; i < shape->head_dim; i++)
                    tensor_store(image, head * shape->page_tokens + position % shape->page_tokens,
                                 i, random_normal(t));
        }
    }
    return pages.data;
}

// The two run back to back, as in a layer, so attention must wait for the newest keys.
static void build_paged(trial *t, const void *given) {
    const paged_shape *shape = given;
    ragged_batch rows = planned_batch(t, shape->plan, shape->page_tokens);
    int count = rows.on_host.count, dim = shape->head_dim;
    kv_cache cache = {.type = shape->type, .kv_heads = shape->kv_heads, .head_dim = dim};
    cache.keys = random_pages(t, shape, &rows);
    cache.values = random_pages(t, shape, &rows);

    store_kv_args store = {.batch = rows.on_device, .epsilon = 1e-6f, .cache = cache};
    store.queries = random_rows(t, &rows, shape->type, shape->heads * dim, 2);
    store.keys = random_rows(t, &rows, shape->type, shape->kv_heads * dim, 1);
    store.values = random_rows(t, &rows, shape->type, shape->kv_heads * dim, 1);
    store.query_gain = shape->gains ? random_floats(t, dim, 2, 0.2f) : NULL;
    store.key_gain = shape->gains ? random_floats(t, dim, 1, 0.2f) : NULL;
    store.frequencies = rotary_frequencies(t, dim / 2);
    tensor output = blank_tensor(t, shape->type, count, shape->heads * dim);
    STEP(t, store_kv, &store);
    STEP(t, paged_attention,
         &(paged_attention_args){rows.on_device, store.queries, 1 / sqrtf((float)dim), cache,
                                 output});

    // In BF16, a few stored values round the other way, and probabilities are rounded too.
    bool exact = shape->type == ELEMENT_F32;
    double stored = exact ? 1e-6 : 3e-4;
    const int32_t *positions = rows.on_host.positions;
    expect_live_rows(t, "queries", store.queries, count, positions, stored);
    expect_tensor(t, "keys", cache_rows(&cache, cache.keys), cache_row_count(shape, &rows), stored);
    expect_tensor(t, "values", cache_rows(&cache, cache.values), cache_row_count(shape, &rows), 0);
    expect_live_rows(t, "output", output, count, positions, exact ? 1e-5 : 4e-3);

    double element = (double)element_bytes(shape->type);
    for (const batch_row *row = rows.on_host.rows; row < rows.on_host.rows + count; row++) {
        double seen = row->position + 1, cached = row->ahead ? 0 : seen * shape->kv_heads;
        trial_cost(t, 2 * element * dim * (cached + shape->heads), 4 * seen * shape->heads * dim);
    }
}

static void add_paged(int uses, paged_shape shape) {
    ADD_CASE(build_paged, uses, &shape, "paged_attention/%s/%d:%dx%d/%s",
             shape.type == ELEMENT_F32 ? "f32" : "bf16", shape.heads, shape.kv_heads,
             shape.head_dim, shape.plan->name);
}

KERNEL_CASES(paged_attention) {
    static const batch_plan checked[] = {
        {"first", .runs = {{0, 1}}, .limit = 32768},
        {"decode", {{63, 1}, {64, 1}, {0, 1}, {4500, 1}, {700, 1}}, .padding = 3, .limit = 32768},
        {"drafts", {{60, 8}, {1021, 5}, {0, 2}}, .padding = 1, .limit = 32768},
        {"many", {{130, 1}, {17, 1}}, .repeats = 70, .padding = 2},
        {"ragged", {{0, 150}, {301, 77}, {500, 1}, {0, 9}, {63, 2}}, .padding = 2},
    };
    for (const batch_plan *plan = checked; plan < checked + COUNT_OF(checked); plan++) {
        add_paged(CHECKED, (paged_shape){plan, ELEMENT_BF16, 32, 4, 128, 16, true});
        add_paged(CHECKED, (paged_shape){plan, ELEMENT_BF16, 9, 3, 64, 64, false});
        add_paged(CHECKED, (paged_shape){plan, ELEMENT_F32, 6, 2, 48, 16, true});
    }
    for (int i = 2; i <= 4; i += 2) {
        add_paged(CHECKED, (paged_shape){&checked[i], ELEMENT_BF16, 2, 2, 128, 128, false});
        add_paged(CHECKED, (paged_shape){&checked[i], ELEMENT_BF16, 24, 1, 64, 4, false});
        add_paged(CHECKED, (paged_shape){&checked[i], ELEMENT_BF16, 40, 2, 128, 16, true});
        add_paged(CHECKED, (paged_shape){&checked[i], ELEMENT_BF16, 4, 2, 256, 32, true});
    }

    static const batch_plan timed[] = {
        {"1x1K", .runs = {{1023, 1}}, .limit = 32768},
        {"1x8K", .runs = {{8191, 1}}, .limit = 32768},
        {"32x2K", {{2047, 1}}, .repeats = 31, .limit = 32768},
        {"prefill-4K", .runs = {{0, 4096}}},
    };
    for (const batch_plan *plan = timed; plan < timed + COUNT_OF(timed); plan++)
        add_paged(TIMED, (paged_shape){plan, ELEMENT_BF16, 32, 4, 128, 16, true});
}
