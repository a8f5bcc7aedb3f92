#include "cases.h"

typedef enum logit_kind {
    SPREAD,
    TIED,    // a few dozen distinct values
    CROWDED, // within a few hundred ulps of each other
    BROKEN,  // by row: one NaN, one +infinity, all -infinity, all NaN, most -infinity
} logit_kind;

typedef struct sample_shape {
    const char *name;
    int rows, vocab_size, shards;
    logit_kind kind;
    // A negative temperature gives each row its own settings, and makes every seventh padding.
    float temperature, top_p;
    int top_k, top_count;
} sample_shape;

static float random_logit(trial *t, const sample_shape *shape, int row, int token) {
    float value = 4 * random_normal(t);
    if (shape->kind == TIED)
        return rintf(value);
    if (shape->kind == CROWDED)
        return 7 + 1e-5f * value;
    if (shape->kind == SPREAD)
        return value;
    bool chosen = token == shape->vocab_size * 2 / 3;
    const float broken[] = {chosen ? NAN : value, chosen ? INFINITY : value, -INFINITY, NAN,
                            token % 5000 == 4999 ? value : -INFINITY};
    return broken[row % COUNT_OF(broken)];
}

static sample_request make_request(trial *t, const sample_shape *shape, int index) {
    sample_request request = {random_bits(t), shape->rows - 1 - index, shape->top_k,
                              shape->top_p,   shape->temperature,      shape->top_count};
    if (shape->temperature >= 0)
        return request;
    static const float temperatures[] = {0, 1e-30f, 0.3f, 0.7f, 1, 1, 2, 50};
    static const float shares[] = {1, 1, 0.95f, 0.5f, 0.05f, 1e-9f};
    static const int limits[] = {0, 0, 0, 1, 2, 50, 128, 3000, 1 << 30};
    static const int counts[] = {0, 0, 1, 5, SAMPLE_MAX_TOP};
    request.temperature = temperatures[random_below(t, COUNT_OF(temperatures))];
    request.top_p = shares[random_below(t, COUNT_OF(shares))];
    request.top_k = limits[random_below(t, COUNT_OF(limits))];
    request.top_count = counts[random_below(t, COUNT_OF(counts))];
    if (index % 7 == 6)
        request.row = -1;
    return request;
}

static double logprob_error(float got, float expected) {
    if (got == expected || (isnan(got) && isnan(expected)))
        return 0;
    return isfinite(got - expected) ? fabsf(got - expected) : INFINITY;
}

// The largest error of a log-probability; infinite if any token differs.
static double result_error(const void *got, const void *expected, size_t bytes,
                           const void *context) {
    (void)context;
    const sample_result *results = got, *wanted = expected;
    double worst = 0;
    for (size_t i = 0; i < bytes / sizeof *results; i++) {
        if (results[i].token != wanted[i].token ||
            memcmp(results[i].top_tokens, wanted[i].top_tokens, sizeof wanted->top_tokens) != 0)
            return INFINITY;
        worst = fmax(worst, logprob_error(results[i].logprob, wanted[i].logprob));
        for (int j = 0; j < SAMPLE_MAX_TOP; j++)
            worst =
                fmax(worst, logprob_error(results[i].top_logprobs[j], wanted[i].top_logprobs[j]));
    }
    return worst;
}

static void build_sample(trial *t, const void *given) {
    const sample_shape *shape = given;
    int count = shape->rows, width = CEIL_DIV(shape->vocab_size, shape->shards);
    sample_args args = {.count = count,
                        .requests = blank_buffer(t, count * sizeof(sample_request)),
                        .rows = blank_buffer(t, count * sizeof(batch_row)),
                        .logits = blank_buffer(t, sizeof(float) * shape->shards * count * width),
                        .vocab_size = shape->vocab_size,
                        .shard_width = width,
                        .results = blank_buffer(t, count * sizeof(sample_result)),
                        .cursors = blank_buffer(t, (count + 1) * sizeof(slot_cursor))};
    sample_request *requests = image_of(t, args.requests);
    batch_row *rows = image_of(t, args.rows);
    float *logits = image_of(t, args.logits);
    for (int i = 0; i < count; i++) {
        requests[i] = make_request(t, shape, i);
        rows[i] = (batch_row){.position = random_below(t, 100000), .slot = i + 1};
        for (int token = 0; token < shape->vocab_size; token++)
            logits[((size_t)(token / width) * count + i) * width + token % width] =
                random_logit(t, shape, i, token);
    }
    STEP(t, sample, &args);
    expect_by(t, "results", args.results, count * sizeof(sample_result), result_error, NULL, 2e-5);
    expect_same_bytes(t, "cursors", args.cursors, (count + 1) * sizeof(slot_cursor));
    trial_cost(t, 4.0 * count * shape->vocab_size, 0);
}

KERNEL_CASES(sample) {
    static const sample_shape timed[] = {
        {"greedy", 1, 129280, 1, SPREAD, 0, 1, 0, 0},
        {"temperature", 1, 129280, 1, SPREAD, 1, 1, 0, 0},
        {"top_p", 1, 129280, 1, SPREAD, 1, 0.95f, 0, 0},
        {"top_k_top_p", 1, 129280, 1, SPREAD, 0.7f, 0.8f, 20, 0},
        {"top_logprobs", 1, 129280, 1, SPREAD, 0, 1, 0, SAMPLE_MAX_TOP},
        {"temperature", 64, 129280, 8, SPREAD, 1, 1, 0, 0},
        {"top_p", 64, 129280, 8, SPREAD, 1, 0.95f, 0, 0},
    };
    static const sample_shape mixed[] = {
        {"mixed", 100, 129280, 3, SPREAD, -1, 0, 0, 0},
        {"mixed", 300, 1000, 7, SPREAD, -1, 0, 0, 0},
        {"mixed", 100, 5, 2, SPREAD, -1, 0, 0, 0},
        {"mixed", 8, 600001, 1, SPREAD, -1, 0, 0, 0},
        {"tied", 100, 49152, 2, TIED, -1, 0, 0, 0},
        {"crowded", 60, 49152, 1, CROWDED, -1, 0, 0, 0},
        {"broken", 100, 20000, 4, BROKEN, -1, 0, 0, 0},
    };
    for (const sample_shape *shape = timed; shape < timed + COUNT_OF(timed); shape++)
        ADD_CASE(build_sample, CHECKED | TIMED, shape, "sample/%s/%dx%d", shape->name, shape->rows,
                 shape->vocab_size);
    for (const sample_shape *shape = mixed; shape < mixed + COUNT_OF(mixed); shape++)
        ADD_CASE(build_sample, CHECKED, shape, "sample/%s/%dx%d", shape->name, shape->rows,
                 shape->vocab_size);
}
