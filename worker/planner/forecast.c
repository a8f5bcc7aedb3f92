#include "worker/planner/forecast.h"

#include "common/json_file.h"

#include <inttypes.h>
#include <stdlib.h>

static size_t total_bytes(const stage_memory *stage) {
    return stage->budget.weights + stage->budget.buffers + stage->budget.scratch + stage->cache;
}

static int64_t cache_tokens(const forecast *one) {
    return (int64_t)one->limits.cache.pages * one->limits.cache.page_tokens;
}

static double decode_rate(decode_forecast decode) {
    return decode.sequences / decode.seconds;
}

// Tokens in and out, with prompts and answers taking turns.
static double serving_rate(const forecast *one, const settings *options) {
    double in = (double)options->input_tokens, out = (double)options->output_tokens;
    return (in + out) / (in / one->prefill_rate + (out - 1) / decode_rate(one->together));
}

static json_t *memory_json(const stage_memory *stage) {
    const memory_budget *budget = &stage->budget;
    return json_pack("{sI sI sI sI sI sI sI sf}", "bytes", (json_int_t)total_bytes(stage),
                     "weights", (json_int_t)budget->weights, "buffers", (json_int_t)budget->buffers,
                     "scratch", (json_int_t)budget->scratch, "cache", (json_int_t)stage->cache,
                     "available", (json_int_t)budget->available, "pinned",
                     (json_int_t)stage->pinned, "resident_share", stage->resident_share);
}

static json_t *decode_json(decode_forecast decode) {
    return json_pack("{si sf sf sf sf}", "sequences", decode.sequences, "step_ms",
                     1e3 * decode.seconds, "link_ms", 1e3 * decode.link_seconds, "miss_ms",
                     1e3 * decode.miss_seconds, "tokens_per_second", decode_rate(decode));
}

static json_t *layout_json(const forecast *one, const settings *options) {
    json_t *facts = json_pack("{si si si sb}", "tp", one->layout.tp, "dp", one->layout.dp, "pp",
                              one->layout.pp, "fits", !one->refusal);
    if (one->refusal) {
        json_object_set_new(facts, "reason", json_of_text(one->refusal));
        return facts;
    }
    json_t *stages = json_array();
    for (size_t i = 0; i < one->stages.count; i++)
        json_array_append_new(stages, memory_json(&one->stages.items[i]));
    json_object_update_new(facts, json_pack("{so sI si si si}", "memory", stages, "cache_tokens",
                                            (json_int_t)cache_tokens(one), "max_context",
                                            one->limits.max_context, "max_sequences",
                                            one->limits.slots, "max_rows", one->limits.max_rows));
    if (one->has_speeds)
        json_object_update_new(
            facts, json_pack("{so so s{sf sf} sf}", "one_sequence", decode_json(one->alone),
                             "batch", decode_json(one->together), "prefill", "first_token_ms",
                             1e3 * one->first_token_seconds, "tokens_per_second", one->prefill_rate,
                             "tokens_per_second", serving_rate(one, options)));
    return facts;
}

// With tiers every stage fills its device, and their host memory tells them apart.
static const stage_memory *fullest_stage(const forecast *one) {
    const stage_memory *fullest = one->stages.items;
    for (const stage_memory *stage = fullest; stage < one->stages.items + one->stages.count;
         stage++)
        if (total_bytes(stage) + stage->pinned > total_bytes(fullest) + fullest->pinned)
            fullest = stage;
    return fullest;
}

static void print_layout(const forecast *one) {
    printf("%3d %3d %3d  ", one->layout.tp, one->layout.dp, one->layout.pp);
}

static void print_memory(const forecast *one) {
    print_layout(one);
    if (one->refusal) {
        puts(one->refusal);
        return;
    }
    const stage_memory *stage = fullest_stage(one);
    const memory_budget *budget = &stage->budget;
    printf("%10s %10s %10s %10s %13" PRId64, size_describe(total_bytes(stage)).text,
           size_describe(budget->weights).text,
           size_describe(budget->buffers + budget->scratch).text, size_describe(stage->cache).text,
           cache_tokens(one));
    if (stage->resident_share < 1)
        printf("  %.0f%% of the experts; %s pinned", 100 * stage->resident_share,
               size_describe(stage->pinned).text);
    putchar('\n');
}

static void print_speeds(const forecast *one, int ranks, const settings *options) {
    print_layout(one);
    if (!one->has_speeds) {
        printf("a request can have at most %d tokens\n", one->limits.max_context);
        return;
    }
    printf("%11.1f %8.2f  %9d %8.2f %9.0f %9.0f %11.0f\n", 1e3 * one->first_token_seconds,
           1e3 * one->alone.seconds, one->together.sequences, 1e3 * one->together.seconds,
           decode_rate(one->together) / ranks, one->prefill_rate / ranks,
           serving_rate(one, options) / ranks);
}

static void print_table(const forecasts *all, const settings *options) {
    int hosts = CEIL_DIV(all->ranks, (int)all->host.ranks_per_host);
    printf("%s\n%d rank%s on %d host%s (%s)\n\nMemory of the fullest rank\n"
           " tp  dp  pp       total    weights    buffers      cache  tokens a team\n",
           all->model, all->ranks, all->ranks == 1 ? "" : "s", hosts, hosts == 1 ? "" : "s",
           options->hardware);
    bool any_fits = false;
    for (size_t i = 0; i < all->layouts.count; i++) {
        print_memory(&all->layouts.items[i]);
        any_fits |= !all->layouts.items[i].refusal;
    }
    if (!any_fits)
        return;
    printf(
        "\nPredicted, not measured: %" PRId64 " tokens in and %" PRId64 " out, with no drafts\n"
        "                  one request, ms   all at once, ms        tokens/s for each rank\n"
        " tp  dp  pp  first token  a token   requests  a token    decode   prefill  in and out\n",
        options->input_tokens, options->output_tokens);
    for (size_t i = 0; i < all->layouts.count; i++)
        if (!all->layouts.items[i].refusal)
            print_speeds(&all->layouts.items[i], all->ranks, options);
}

void forecasts_print(const forecasts *all, const settings *options) {
    if (!options->json) {
        print_table(all, options);
        return;
    }
    json_t *layouts = json_array();
    for (size_t i = 0; i < all->layouts.count; i++)
        json_array_append_new(layouts, layout_json(&all->layouts.items[i], options));
    json_print(json_pack("{so so si sI sI so}", "model", json_of_text(all->model), "hardware",
                         hardware_json(&all->host), "ranks", all->ranks, "input_tokens",
                         (json_int_t)options->input_tokens, "output_tokens",
                         (json_int_t)options->output_tokens, "layouts", layouts));
}

void forecasts_free(forecasts *all) {
    for (size_t i = 0; i < all->layouts.count; i++) {
        free(all->layouts.items[i].refusal);
        free(all->layouts.items[i].stages.items);
    }
    free(all->layouts.items);
    free(all->model);
}
