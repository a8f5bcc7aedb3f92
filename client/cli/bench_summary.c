// A benchmark's figures, as JSON and as a table.
#include "client/cli/bench.h"

#include "common/json_fields.h"
#include "common/numbers.h"

#include <stdlib.h>

static const char *const statistics[] = {"mean", "p50", "p90", "p99", "max"};

// In milliseconds; null without samples.
static json_t *spread_of(sample_array *seconds) {
    if (!seconds->count)
        return json_null();
    double sum = 0;
    for (size_t i = 0; i < seconds->count; i++)
        sum += seconds->items[i];
    const double values[] = {sum / (double)seconds->count, percentile(seconds, 50),
                             percentile(seconds, 90), percentile(seconds, 99),
                             percentile(seconds, 100)};
    json_t *spread = json_object();
    for (size_t i = 0; i < COUNT_OF(statistics); i++)
        json_object_set_new(spread, statistics[i], json_real(1e3 * values[i]));
    return spread;
}

static void add_latencies(json_t *summary, load_run *run) {
    sample_array first = {0};
    sample_array each = {0};
    sample_array whole = {0};
    for (const outcome *one = run->outcomes; one < run->outcomes + run->requests; one++) {
        if (one->error)
            continue;
        ARRAY_PUSH(&first, one->first_token - one->arrived);
        ARRAY_PUSH(&whole, one->last_token - one->arrived);
        if (one->output_tokens > one->first_tokens)
            ARRAY_PUSH(&each, (one->last_token - one->first_token) /
                                  (double)(one->output_tokens - one->first_tokens));
    }
    json_object_set_new(summary, "first_token_ms", spread_of(&first));
    json_object_set_new(summary, "per_token_ms", spread_of(&each));
    json_object_set_new(summary, "gap_ms", spread_of(&run->gaps));
    json_object_set_new(summary, "request_ms", spread_of(&whole));
    free(first.items);
    free(each.items);
    free(whole.items);
}

json_t *bench_summary(const workload *work, load_run *run, const char *model) {
    json_int_t failed = 0;
    json_int_t input = 0;
    json_int_t cached = 0;
    json_int_t output = 0;
    const char *first_error = NULL;
    for (const outcome *one = run->outcomes; one < run->outcomes + run->requests; one++) {
        if (one->error) {
            first_error = failed++ ? first_error : one->error;
            continue;
        }
        input += one->input_tokens;
        cached += one->cached_tokens;
        output += one->output_tokens;
    }
    double seconds = run->ended - run->began;
    json_t *summary = json_pack(
        "{si ss sI sI sf sI sI ss? sf sI sI sI sf sf sf}", "version", 1, "model", model, "seed",
        (json_int_t)work->seed, "concurrency", (json_int_t)run->concurrency, "rate",
        work->values->rate, "requests", (json_int_t)run->requests, "failed", failed, "first_error",
        first_error, "seconds", seconds, "input_tokens", input, "cached_tokens", cached,
        "output_tokens", output, "requests_per_second",
        (double)((json_int_t)run->requests - failed) / seconds, "output_tokens_per_second",
        (double)output / seconds, "tokens_per_second", (double)(input + output) / seconds);
    add_latencies(summary, run);
    return summary;
}

static void print_spread(const json_t *summary, const char *key, const char *name) {
    const json_t *spread = json_object_get(summary, key);
    if (!json_is_object(spread))
        return;
    printf("%-22s", name);
    for (size_t i = 0; i < COUNT_OF(statistics); i++)
        printf(" %10.3f", figure(spread, statistics[i]));
    putchar('\n');
}

void bench_print(const json_t *summary, const settings *values) {
    printf("%s: %.0f requests in %.3f s, ", caption(summary, "model"), figure(summary, "requests"),
           figure(summary, "seconds"));
    if (values->rate > 0)
        printf("arriving at %g a second", values->rate);
    else
        printf("%.0f at a time", figure(summary, "concurrency"));
    printf("; %.0f failed; seed %lld\n", figure(summary, "failed"),
           json_integer_value(json_object_get(summary, "seed")));
    printf("tokens: %.0f in (%.0f from the cache), %.0f out\n", figure(summary, "input_tokens"),
           figure(summary, "cached_tokens"), figure(summary, "output_tokens"));
    printf("a second: %.2f requests, %.1f tokens out, %.1f in and out\n\n%-22s",
           figure(summary, "requests_per_second"), figure(summary, "output_tokens_per_second"),
           figure(summary, "tokens_per_second"), "ms");
    for (size_t i = 0; i < COUNT_OF(statistics); i++)
        printf(" %10s", statistics[i]);
    putchar('\n');
    print_spread(summary, "first_token_ms", "time to first token");
    print_spread(summary, "per_token_ms", "time per token");
    print_spread(summary, "gap_ms", "gap between tokens");
    print_spread(summary, "request_ms", "whole request");
}
