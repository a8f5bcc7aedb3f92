// The arithmetic of `shoal profile` and `shoal bench`, on times that are made by hand.
#include "client/cli/bench.h"
#include "client/cli/profile.h"
#include "common/json_fields.h"
#include "common/numbers.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum {
    PRODUCT,
    NORM,
    REDUCE,
    COPY,
    CALL,
    MOST = 8
};

static char *names[] = {"product", "norm", "all_reduce", "copy", "call"};

typedef struct made_span {
    int name, step;
    int start, end; // milliseconds
} made_span;

// Each kernel is an operation of its own, with a floor of 1 ms.
typedef struct made_rank {
    Shoal__RankProfile profile;
    Shoal__ProfileStep steps[2], *step_list[2];
    Shoal__ProfileOperation operations[MOST], *operation_list[MOST];
    Shoal__ProfileSpan spans[MOST], *span_list[MOST];
} made_rank;

static void make_rank(made_rank *made, uint32_t team, const made_span *spans, size_t count) {
    Shoal__RankProfile *profile = &made->profile;
    *profile = (Shoal__RankProfile){.group = "g",
                                    .team = team,
                                    .device = "",
                                    .model = "",
                                    .names = names,
                                    .n_names = COUNT_OF(names),
                                    .steps = made->step_list,
                                    .operations = made->operation_list,
                                    .spans = made->span_list,
                                    .n_spans = count};
    for (size_t i = 0; i < count; i++) {
        made_span from = spans[i];
        made->steps[from.step] = (Shoal__ProfileStep){.rows = 1, .sequences = 1};
        made->step_list[from.step] = &made->steps[from.step];
        profile->n_steps = (size_t)from.step + 1;
        made->span_list[i] = &made->spans[i];
        made->spans[i] =
            (Shoal__ProfileSpan){.kind = from.name == COPY   ? SHOAL__PROFILE_SPAN__KIND__COPY
                                         : from.name == CALL ? SHOAL__PROFILE_SPAN__KIND__CALL
                                                             : SHOAL__PROFILE_SPAN__KIND__KERNEL,
                                 .name = from.name,
                                 .step = from.step,
                                 .operation = profile->n_operations,
                                 .start_ns = from.start * INT64_C(1000000),
                                 .end_ns = from.end * INT64_C(1000000)};
        if (from.name > REDUCE)
            continue;
        size_t next = profile->n_operations++;
        made->operation_list[next] = &made->operations[next];
        made->operations[next] = (Shoal__ProfileOperation){.name = from.name,
                                                           .step = from.step,
                                                           .collective = from.name == REDUCE,
                                                           .floor_seconds = 1e-3};
    }
}

#define MAKE_RANK(made, team, ...)                                                                 \
    make_rank(made, team, (made_span[]){__VA_ARGS__}, COUNT_OF(((made_span[]){__VA_ARGS__})))

static json_t *summarise(made_rank *ranks, size_t count) {
    Shoal__RankProfile *list[MOST];
    for (size_t i = 0; i < count; i++)
        list[i] = &ranks[i].profile;
    return profile_summary(&(Shoal__ProfileReply){.ranks = list, .n_ranks = count});
}

static const json_t *phase_of(const json_t *summary, size_t rank, const char *phase) {
    return json_object_get(json_array_get(json_object_get(summary, "ranks"), rank), phase);
}

static const json_t *row_of(const json_t *phase, const char *table, int name) {
    return json_object_get(json_object_get(phase, table), names[name]);
}

#define assert_figure(object, key, wanted) assert_float_equal(figure(object, key), wanted, 1e-5)

static void a_kernel_that_starts_early_is_charged_from_its_predecessors_end(void **state) {
    (void)state;
    made_rank rank;
    MAKE_RANK(&rank, 0, {CALL, 0, -9, -1}, {COPY, 0, -5, -5}, {PRODUCT, 0, 0, 10}, {NORM, 0, 1, 12},
              {PRODUCT, 0, 2, 19}, {PRODUCT, 1, 23, 30});
    json_t *summary = summarise(&rank, 1);
    const json_t *decode = phase_of(summary, 0, "decode");
    assert_figure(row_of(decode, "operations", PRODUCT), "ms", (10 + 7 + 7) / 2.0);
    assert_figure(row_of(decode, "operations", NORM), "ms", 2 / 2.0);
    assert_figure(row_of(decode, "calls", CALL), "ms", 8 / 2.0);
    assert_figure(decode, "idle_ms", 4 / 2.0);
    assert_figure(decode, "ms", 30 / 2.0);
    assert_figure(decode, "floor_ms", 4 / 2.0);
    json_decref(summary);
}

static void a_copy_is_busy_time_and_overlaps_only_kernels(void **state) {
    (void)state;
    made_rank rank;
    MAKE_RANK(&rank, 0, {PRODUCT, 0, 0, 4}, {NORM, 0, 1, 5}, {PRODUCT, 0, 8, 10}, {COPY, 0, 3, 13},
              {COPY, 0, 14, 15});
    json_t *summary = summarise(&rank, 1);
    const json_t *decode = phase_of(summary, 0, "decode");
    assert_figure(row_of(decode, "copies", COPY), "ms", 11);
    assert_figure(row_of(decode, "copies", COPY), "overlapped_ms", 2 + 2);
    assert_figure(decode, "idle_ms", 1);
    assert_figure(decode, "ms", 15);
    json_decref(summary);
}

static void a_copy_that_ends_under_a_kernel_takes_none_of_its_time_and_hides_no_gap(void **state) {
    (void)state;
    made_rank rank;
    MAKE_RANK(&rank, 0, {NORM, 0, 0, 4}, {COPY, 0, 1, 9}, {PRODUCT, 0, 6, 10});
    json_t *summary = summarise(&rank, 1);
    const json_t *decode = phase_of(summary, 0, "decode");
    assert_figure(row_of(decode, "operations", PRODUCT), "ms", 4);
    assert_figure(row_of(decode, "copies", COPY), "overlapped_ms", 3 + 3);
    assert_figure(decode, "idle_ms", 2);
    assert_figure(decode, "ms", 10);
    json_decref(summary);
}

static void waiting_is_what_a_rank_spends_beyond_the_last_of_its_team(void **state) {
    (void)state;
    made_rank ranks[3];
    MAKE_RANK(&ranks[0], 0, {PRODUCT, 0, 0, 2}, {REDUCE, 0, 2, 10}, {NORM, 0, 10, 15},
              {REDUCE, 0, 15, 17});
    MAKE_RANK(&ranks[1], 0, {PRODUCT, 0, 100, 109}, {REDUCE, 0, 109, 110}, {REDUCE, 0, 110, 117});
    MAKE_RANK(&ranks[2], 1, {REDUCE, 0, 0, 50});
    json_t *summary = summarise(ranks, 3);
    const double wanted[][2] = {{1 + 2, 7}, {1 + 2, 5}, {50, 0}};
    for (size_t i = 0; i < COUNT_OF(ranks); i++) {
        const json_t *row = row_of(phase_of(summary, i, "decode"), "collectives", REDUCE);
        assert_figure(row, "transfer_ms", wanted[i][0]);
        assert_figure(row, "waiting_ms", wanted[i][1]);
    }
    json_decref(summary);
}

static void prefill_and_decode_are_summed_apart(void **state) {
    (void)state;
    made_rank rank;
    MAKE_RANK(&rank, 0, {PRODUCT, 0, 0, 40}, {PRODUCT, 1, 40, 43});
    rank.steps[0].rows = 100;
    json_t *summary = summarise(&rank, 1);
    assert_figure(phase_of(summary, 0, "prefill"), "ms", 40);
    assert_figure(phase_of(summary, 0, "decode"), "ms", 3);
    json_decref(summary);
}

static void a_benchmark_leaves_failures_out_and_counts_merged_tokens(void **state) {
    (void)state;
    outcome outcomes[] = {
        {.arrived = 0,
         .first_token = 1,
         .last_token = 3,
         .first_tokens = 1,
         .input_tokens = 10,
         .output_tokens = 5},
        {.arrived = 1,
         .first_token = 4,
         .last_token = 7,
         .first_tokens = 3,
         .input_tokens = 20,
         .output_tokens = 5},
        {.arrived = 2,
         .first_token = 7,
         .last_token = 7,
         .first_tokens = 1,
         .input_tokens = 30,
         .output_tokens = 1},
        {.arrived = 0, .first_token = 9, .last_token = 9, .input_tokens = 99, .error = "lost"},
    };
    load_run run = {.requests = COUNT_OF(outcomes), .outcomes = outcomes, .ended = 10};
    for (int gap = 100; gap >= 0; gap--)
        ARRAY_PUSH(&run.gaps, 1e-3 * gap);
    json_t *summary = bench_summary(&(workload){.values = &settings_defaults}, &run, "model");
    assert_figure(summary, "failed", 1);
    assert_figure(summary, "output_tokens_per_second", 1.1);
    assert_figure(summary, "tokens_per_second", 7.1);
    assert_figure(json_object_get(summary, "first_token_ms"), "p50", 3000);
    assert_figure(json_object_get(summary, "first_token_ms"), "p90", 4600);
    assert_figure(json_object_get(summary, "per_token_ms"), "mean", (500 + 1500) / 2.0);
    assert_figure(json_object_get(summary, "gap_ms"), "p99", 99);
    assert_figure(json_object_get(summary, "request_ms"), "max", 6000);
    json_decref(summary);
    free(run.gaps.items);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_kernel_that_starts_early_is_charged_from_its_predecessors_end),
        cmocka_unit_test(a_copy_is_busy_time_and_overlaps_only_kernels),
        cmocka_unit_test(a_copy_that_ends_under_a_kernel_takes_none_of_its_time_and_hides_no_gap),
        cmocka_unit_test(waiting_is_what_a_rank_spends_beyond_the_last_of_its_team),
        cmocka_unit_test(prefill_and_decode_are_summed_apart),
        cmocka_unit_test(a_benchmark_leaves_failures_out_and_counts_merged_tokens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
