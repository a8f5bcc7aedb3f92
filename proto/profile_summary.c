// Sums a profile's spans up, for each rank and for each of its phases: decode, prefill and denoise.
#include "proto/profile_summary.h"

#include "common/json_fields.h"
#include "common/median.h"
#include "common/numbers.h"

#include <stdlib.h>
#include <string.h>

typedef struct timed_rank {
    const Shoal__RankProfile *source;
    span_time *spans;
    double *operations; // seconds
    double *waiting;    // of those, in a collective, for a slower rank
} timed_rank;

typedef struct phase {
    const timed_rank *rank;
    const char *name;
    double share; // of one step in a mean
    json_t *figures;
} phase;

static timed_rank time_rank(const Shoal__RankProfile *source) {
    timed_rank rank = {source, profile_time_spans(source), NEW(double, source->n_operations),
                       NEW(double, source->n_operations)};
    for (size_t i = 0; i < source->n_spans; i++)
        if (source->spans[i]->kind == SHOAL__PROFILE_SPAN__KIND__KERNEL)
            rank.operations[source->spans[i]->operation] += rank.spans[i].charged;
    return rank;
}

// The rank that comes last to a collective waits for nobody, so the least time that any rank spends
// in it is the transfer. That needs no common clock.
static void find_waiting(timed_rank *team, size_t count) {
    sample_array least = {0}; // by the collective's number, which is the same on every rank
    for (int pass = 0; pass < 2; pass++) {
        for (timed_rank *rank = team; rank < team + count; rank++) {
            for (size_t i = 0, number = 0; i < rank->source->n_operations; i++) {
                if (!rank->source->operations[i]->collective)
                    continue;
                if (number == least.count)
                    ARRAY_PUSH(&least, rank->operations[i]);
                least.items[number] = MIN(least.items[number], rank->operations[i]);
                rank->waiting[i] = rank->operations[i] - least.items[number++];
            }
        }
    }
    free(least.items);
}

static bool holds(const phase *part, uint32_t step) {
    return strcmp(step_phase(part->rank->source->steps[step]), part->name) == 0;
}

static void add(const phase *part, json_t *row, const char *key, double amount) {
    double so_far = figure(row, key);
    json_object_set_new(row, key, json_real(so_far + part->share * amount));
}

// table[name], made if need be.
static json_t *row_of(json_t *table, const char *name) {
    if (!json_object_get(table, name))
        json_object_set_new(table, name, json_object());
    return json_object_get(table, name);
}

static json_t *operation_row(const phase *part, const Shoal__ProfileOperation *operation) {
    return row_of(row_of(part->figures, operation->collective ? "collectives" : "operations"),
                  part->rank->source->names[operation->name]);
}

static void add_operation(const phase *part, size_t index) {
    const timed_rank *rank = part->rank;
    const Shoal__ProfileOperation *operation = rank->source->operations[index];
    json_t *row = operation_row(part, operation);
    add(part, row, "count", 1);
    add(part, row, "ms", 1e3 * rank->operations[index]);
    add(part, row, "bytes", (double)operation->bytes);
    if (operation->collective) {
        add(part, row, "transfer_ms", 1e3 * (rank->operations[index] - rank->waiting[index]));
        add(part, row, "waiting_ms", 1e3 * rank->waiting[index]);
        return;
    }
    add(part, row, "floor_ms", 1e3 * operation->floor_seconds);
    add(part, row, "flops", (double)operation->flops);
    add(part, part->figures, "floor_ms", 1e3 * operation->floor_seconds);
    add(part, part->figures, "bytes", (double)operation->bytes);
    add(part, part->figures, "flops", (double)operation->flops);
    if (operation->experts)
        add(part, row, "distinct_experts", operation->experts);
}

static void add_span(const phase *part, size_t index) {
    const Shoal__RankProfile *source = part->rank->source;
    const Shoal__ProfileSpan *span = source->spans[index];
    span_time time = part->rank->spans[index];
    json_t *table;
    if (span->kind == SHOAL__PROFILE_SPAN__KIND__KERNEL)
        table = row_of(operation_row(part, source->operations[span->operation]), "kernels");
    else
        table = row_of(part->figures,
                       span->kind == SHOAL__PROFILE_SPAN__KIND__CALL ? "calls" : "copies");
    json_t *row = row_of(table, source->names[span->name]);
    add(part, row, "count", 1);
    add(part, row, "ms",
        1e3 *
            (span->kind == SHOAL__PROFILE_SPAN__KIND__KERNEL ? time.charged : span_seconds(span)));
    add(part, part->figures, "kernels", span->kind == SHOAL__PROFILE_SPAN__KIND__KERNEL);
    add(part, part->figures, "idle_ms", 1e3 * time.idle_before);
    if (span->kind == SHOAL__PROFILE_SPAN__KIND__COPY ||
        span->kind == SHOAL__PROFILE_SPAN__KIND__FILL) {
        add(part, row, "bytes", (double)span->bytes);
        add(part, row, "overlapped_ms", 1e3 * time.overlapped);
    }
}

static void add_steps(const phase *part) {
    const Shoal__RankProfile *source = part->rank->source;
    double *seconds = NEW(double, source->n_steps);
    for (size_t i = 0; i < source->n_spans; i++)
        seconds[source->spans[i]->step] +=
            part->rank->spans[i].charged + part->rank->spans[i].idle_before;
    sample_array times = {0};
    for (uint32_t i = 0; i < source->n_steps; i++) {
        const Shoal__ProfileStep *step = source->steps[i];
        if (!holds(part, i))
            continue;
        ARRAY_PUSH(&times, 1e3 * seconds[i]);
        add(part, part->figures, "rows", step->rows);
        add(part, part->figures, "sequences", step->sequences);
        add(part, part->figures, "drafts", step->drafts);
        add(part, part->figures, "accepted", step->accepted);
        add(part, part->figures, "max_length", step->max_length);
        if (step->expert_hits || step->experts_fetched || step->experts_computed) {
            json_t *tiers = row_of(part->figures, "tiers");
            add(part, tiers, "hits", step->expert_hits);
            add(part, tiers, "fetched", step->experts_fetched);
            add(part, tiers, "computed", step->experts_computed);
        }
        if (step->blocks) {
            add(part, part->figures, "blocks", step->blocks);
            add(part, part->figures, "planned_bytes", (double)step->planned_bytes);
        }
        add(part, part->figures, "graphs", step->graph);
        add(part, part->figures, "launch_ms",
            1e-6 * (double)(step->launch_end_ns - step->launch_start_ns));
        add(part, part->figures, "ms", 1e3 * seconds[i]);
    }
    if (times.count)
        json_object_set_new(part->figures, "median_ms", json_real(percentile(&times, 50)));
    free(times.items);
    free(seconds);
}

static double column_sum(json_t *table, const char *key) {
    double sum = 0;
    for (void *at = json_object_iter(table); at; at = json_object_iter_next(table, at))
        sum += figure(json_object_iter_value(at), key);
    return sum;
}

static void finish_tiers(json_t *figures) {
    json_t *tiers = json_object_get(figures, "tiers");
    json_t *operations = json_object_get(figures, "operations");
    if (!tiers)
        return;
    double hits = figure(tiers, "hits"),
           misses = figure(tiers, "fetched") + figure(tiers, "computed");
    double claiming = figure(json_object_get(operations, "claim_experts"), "ms");
    double fetching = figure(json_object_get(operations, "fetch_experts"), "ms");
    double waiting = figure(json_object_get(operations, "await_lane"), "ms");
    json_object_update_new(
        tiers,
        json_pack("{sf sf sf sf sf sf}", "hit_rate", hits / (hits + misses), "arithmetic_ms",
                  column_sum(operations, "ms") - claiming - fetching - waiting, "claiming_ms",
                  claiming, "fetching_ms", fetching, "waiting_ms", waiting, "overlapped_ms",
                  column_sum(json_object_get(figures, "copies"), "overlapped_ms")));
}

static bool begins_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

// On a GPU, a dense operation is a library's product and then a kernel that ends it.
static const char *part_of_block(const char *operation, const char *kernel) {
    if (begins_with(operation, "full_attention"))
        return "attention";
    if (!begins_with(operation, "dense"))
        return "inputs";
    return begins_with(kernel, "feed_kernel") ? "endings" : "products";
}

// A pass over the number of its blocks, so what little it has outside them is counted too.
static void finish_block(const phase *step) {
    double blocks = figure(step->figures, "blocks");
    if (blocks <= 0)
        return;
    phase block = {.share = 1 / blocks, .figures = row_of(step->figures, "block")};
    const char *name, *kernel;
    json_t *operation, *timed;
    json_object_foreach(json_object_get(step->figures, "operations"), name, operation) {
        add(&block, row_of(block.figures, part_of_block(name, "")), "floor_ms",
            figure(operation, "floor_ms"));
        json_object_foreach(json_object_get(operation, "kernels"), kernel, timed) {
            json_t *row = row_of(block.figures, part_of_block(name, kernel));
            add(&block, row, "count", figure(timed, "count"));
            add(&block, row, "ms", figure(timed, "ms"));
        }
    }
    json_object_foreach(json_object_get(step->figures, "collectives"), name, operation) {
        json_t *row = row_of(block.figures, "collectives");
        add(&block, row, "count", column_sum(json_object_get(operation, "kernels"), "count"));
        add(&block, row, "ms", figure(operation, "ms"));
    }
}

// Null if the rank had no such step.
static json_t *summarise_phase(const timed_rank *rank, const char *name) {
    const Shoal__RankProfile *source = rank->source;
    phase part = {.rank = rank, .name = name};
    int steps = 0;
    for (uint32_t i = 0; i < source->n_steps; i++)
        steps += holds(&part, i);
    if (!steps)
        return json_null();
    part.share = 1.0 / steps;
    part.figures = json_pack("{si s{} s{} s{} s{}}", "steps", steps, "operations", "collectives",
                             "copies", "calls");
    add_steps(&part);
    for (size_t i = 0; i < source->n_operations; i++)
        if (holds(&part, source->operations[i]->step))
            add_operation(&part, i);
    for (size_t i = 0; i < source->n_spans; i++)
        if (holds(&part, source->spans[i]->step))
            add_span(&part, i);
    finish_tiers(part.figures);
    finish_block(&part);
    return part.figures;
}

static json_t *summarise_rank(const timed_rank *rank) {
    const Shoal__RankProfile *source = rank->source;
    return json_pack("{ss si si si ss ss sf sf so so so}", "group", source->group, "team",
                     source->team, "stage", source->stage, "rank", source->rank, "device",
                     source->device, "model", source->model, "bandwidth", source->bandwidth,
                     "peak_flops", source->peak_flops, "decode", summarise_phase(rank, "decode"),
                     "prefill", summarise_phase(rank, "prefill"), "denoise",
                     summarise_phase(rank, "denoise"));
}

static int compare_ranks(const void *left, const void *right) {
    const Shoal__RankProfile *a = *(Shoal__RankProfile *const *)left;
    const Shoal__RankProfile *b = *(Shoal__RankProfile *const *)right;
    int groups = strcmp(a->group, b->group);
    return groups ? groups : (a->rank > b->rank) - (a->rank < b->rank);
}

static bool is_whole(const Shoal__RankProfile *rank) {
    for (size_t i = 0; i < rank->n_operations; i++)
        if (rank->operations[i]->name >= rank->n_names ||
            rank->operations[i]->step >= rank->n_steps)
            return false;
    for (size_t i = 0; i < rank->n_spans; i++) {
        const Shoal__ProfileSpan *span = rank->spans[i];
        bool is_kernel = span->kind == SHOAL__PROFILE_SPAN__KIND__KERNEL;
        if (span->name >= rank->n_names || span->step >= rank->n_steps ||
            (is_kernel && span->operation >= rank->n_operations))
            return false;
    }
    return true;
}

shoal_status profile_prepare(const Shoal__ProfileReply *reply) {
    if (reply->n_ranks)
        qsort(reply->ranks, reply->n_ranks, sizeof(void *), compare_ranks);
    for (size_t i = 0; i < reply->n_ranks; i++) {
        const Shoal__RankProfile *rank = reply->ranks[i];
        if (*rank->error || !is_whole(rank))
            return FAIL(SHOAL_FAILED_PRECONDITION, "rank %u of group %s: %s", rank->rank,
                        rank->group, *rank->error ? rank->error : "its profile is damaged");
    }
    return SHOAL_OK;
}

static bool same_team(const Shoal__RankProfile *a, const Shoal__RankProfile *b) {
    return a->team == b->team && a->stage == b->stage && strcmp(a->group, b->group) == 0;
}

json_t *profile_summary(const Shoal__ProfileReply *reply) {
    timed_rank *ranks = NEW(timed_rank, reply->n_ranks);
    for (size_t i = 0, first = 0; i < reply->n_ranks; i++) {
        ranks[i] = time_rank(reply->ranks[i]);
        if (i + 1 < reply->n_ranks && same_team(reply->ranks[i], reply->ranks[i + 1]))
            continue;
        find_waiting(ranks + first, i + 1 - first);
        first = i + 1;
    }
    json_t *list = json_array();
    for (size_t i = 0; i < reply->n_ranks; i++) {
        json_array_append_new(list, summarise_rank(&ranks[i]));
        free(ranks[i].spans);
        free(ranks[i].operations);
        free(ranks[i].waiting);
    }
    free(ranks);
    return json_pack("{si so}", "version", 1, "ranks", list);
}
