#include "worker/profile/report.h"

#include "common/clock.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

typedef struct reporter {
    const recording *source;
    wire_arena *arena;
    Shoal__RankProfile *report;
    json_t *names; // each name's index
    double origin;
} reporter;

static uint32_t name_index(reporter *self, const char *name) {
    if (!json_object_get(self->names, name))
        json_object_set_new_nocheck(self->names, name,
                                    json_integer((json_int_t)json_object_size(self->names)));
    return (uint32_t)json_integer_value(json_object_get(self->names, name));
}

static void list_names(reporter *self) {
    Shoal__RankProfile *report = self->report;
    report->names = wire_arena_take(self->arena, json_object_size(self->names), sizeof(char *));
    const char *name;
    json_t *index;
    json_object_foreach(self->names, name, index) {
        char *kept = wire_arena_take(self->arena, strlen(name) + 1, 1);
        report->names[report->n_names++] = memcpy(kept, name, strlen(name) + 1);
    }
}

static int64_t nanoseconds(const reporter *self, double time) {
    return llround(1e9 * (time - self->origin));
}

static void add_span(reporter *self, const activity *done, size_t step, size_t operation) {
    static const Shoal__ProfileSpan__Kind kinds[] = {
        [ACTIVITY_CALL] = SHOAL__PROFILE_SPAN__KIND__CALL,
        [ACTIVITY_KERNEL] = SHOAL__PROFILE_SPAN__KIND__KERNEL,
        [ACTIVITY_COPY] = SHOAL__PROFILE_SPAN__KIND__COPY,
        [ACTIVITY_FILL] = SHOAL__PROFILE_SPAN__KIND__FILL};
    Shoal__ProfileSpan *span = wire_new(self->arena, &shoal__profile_span__descriptor);
    span->kind = kinds[done->kind];
    span->name = name_index(self, done->name);
    span->step = (uint32_t)step;
    span->operation = (uint32_t)operation;
    span->start_ns = nanoseconds(self, done->start);
    span->end_ns = nanoseconds(self, done->end);
    span->bytes = done->bytes;
    self->report->spans[self->report->n_spans++] = span;
}

static void add_step(reporter *self, const recorded_step *recorded) {
    Shoal__ProfileStep *step = wire_new(self->arena, &shoal__profile_step__descriptor);
    for (int i = 0; i < recorded->plan.rows; i++)
        step->rows += self->source->rows.items[recorded->first_row + i].row.position >= 0;
    step->sequences = (uint32_t)recorded->plan.sequences;
    step->max_length = (uint32_t)recorded->plan.max_length;
    step->drafts = (uint32_t)recorded->plan.drafts;
    for (int i = 0; recorded->accepted && i < recorded->plan.proposals; i++)
        step->accepted += (uint32_t)recorded->accepted[i];
    if (recorded->counts) {
        cache_counts now = *recorded->counts, before = recorded == self->source->steps.items
                                                           ? self->source->first_counts
                                                           : *recorded[-1].counts;
        step->expert_hits = (uint32_t)(now.hits - before.hits);
        step->experts_fetched = (uint32_t)(now.fetched - before.fetched);
        step->experts_computed = (uint32_t)(now.computed - before.computed);
    }
    step->graph = recorded->plan.kind == PLAN_GRAPH;
    step->launch_start_ns = nanoseconds(self, recorded->began);
    step->launch_end_ns = nanoseconds(self, recorded->launched);
    self->report->steps[self->report->n_steps++] = step;
}

static void add_operation(reporter *self, size_t step, step_rows *rows, size_t work,
                          expert_use routed) {
    const recording *source = self->source;
    const journal_entry *entry = &source->work.entries.items[work];
    work_cost cost = cost_of(entry, rows, routed);
    Shoal__ProfileOperation *operation =
        wire_new(self->arena, &shoal__profile_operation__descriptor);
    operation->name = name_index(self, cost_label(entry).text);
    operation->step = (uint32_t)step;
    operation->collective = entry->kind == WORK_COLLECTIVE;
    operation->bytes = operation->collective ? entry->args.collective_bytes : (uint64_t)cost.bytes;
    operation->flops = (uint64_t)cost.flops;
    operation->floor_seconds = cost_floor(cost, self->report->bandwidth, source->dev->peak_flops);
    operation->experts = (uint32_t)routed.distinct;
    self->report->operations[self->report->n_operations++] = operation;
}

// `uses` is by journal entry.
static shoal_status count_experts(const recording *source, double timeout, expert_use *uses) {
    expert *table = NEW(expert, MAX_EXPERTS);
    shoal_status status = SHOAL_OK;
    for (size_t i = 0; i < source->picks.count && status == SHOAL_OK; i++) {
        if (uses[source->picks.items[i].work].weights > 0)
            continue; // an earlier step has fetched this layer's table
        const experts_args *first =
            &source->work.entries.items[source->picks.items[i].work].args.experts;
        device_copy(source->dev, table, first->table, first->expert_count * sizeof *table);
        status = device_finish(source->dev, timeout);
        for (size_t later = i; later < source->picks.count; later++) {
            saved_picks saved = source->picks.items[later];
            const experts_args *args = &source->work.entries.items[saved.work].args.experts;
            if (args->table == first->table)
                uses[saved.work] = cost_of_picks(args, saved.picks, table);
        }
    }
    free(table);
    return status;
}

static shoal_status add_operations(reporter *self, double timeout) {
    const recording *source = self->source;
    expert_use *uses = NEW(expert_use, source->work.entries.count);
    shoal_status status = count_experts(source, timeout, uses);
    for (size_t step = 0; step < source->steps.count; step++) {
        const recorded_step *recorded = &source->steps.items[step];
        add_step(self, recorded);
        step_rows rows = {.rows = source->rows.items + recorded->first_row,
                          .count = recorded->plan.rows};
        for (size_t work = recorded->first_work; work < recorded->end_work; work++)
            add_operation(self, step, &rows, work, uses[work]);
    }
    free(uses);
    return status;
}

// On the CPU an operation is done when its call returns.
static void add_timed_spans(reporter *self) {
    for (size_t work = 0; work < self->source->work.entries.count; work++) {
        const journal_entry *entry = &self->source->work.entries.items[work];
        add_span(
            self,
            &(activity){ACTIVITY_KERNEL, entry->name, .start = entry->start, .end = entry->end},
            self->report->operations[work]->step, work);
    }
}

// Deals a step's kernels, in order, to the journal's entries.
typedef struct dealer {
    const journal_entry *entries;
    size_t work, end;
    int dealt; // to entry `work`, of its own launches
    bool has_nccl;
} dealer;

static void move_to(dealer *at, size_t work) {
    if (work != at->work)
        *at = (dealer){.entries = at->entries, .work = work, .end = at->end};
}

// NCCL's kernels are not counted at their launch. One belongs to a collective before the back end's
// next kernel: the first that sends something and has none yet, or else simply the first.
static void find_collective(dealer *at) {
    size_t chosen = at->end;
    for (size_t work = at->work; work < at->end; work++) {
        const journal_entry *entry = &at->entries[work];
        bool current = work == at->work;
        if (entry->kind != WORK_COLLECTIVE && entry->launches > (current ? at->dealt : 0))
            break;
        if (entry->kind != WORK_COLLECTIVE)
            continue;
        chosen = MIN(chosen, work);
        if (entry->args.collective_bytes && !(current && at->has_nccl)) {
            chosen = work;
            break;
        }
    }
    move_to(at, chosen);
    at->has_nccl = true;
}

// False if no entry is left for the kernel.
static bool deal(dealer *at, const activity *kernel) {
    if (kernel->is_nccl) {
        find_collective(at);
    } else {
        while (at->work < at->end && at->dealt == at->entries[at->work].launches)
            move_to(at, at->work + 1);
        at->dealt++;
    }
    return at->work < at->end;
}

// A step has what was ordered from its start until the next step's, less the recording's own copy.
static shoal_status add_traced_spans(reporter *self, size_t step, size_t *next) {
    const recording *source = self->source;
    const recorded_step *recorded = &source->steps.items[step];
    double until = step + 1 < source->steps.count ? recorded[1].began : recorded->noted;
    dealer at = {.entries = source->work.entries.items,
                 .work = recorded->first_work,
                 .end = recorded->end_work};
    int launched = 0;
    int found = 0;
    bool all_dealt = true;
    for (size_t work = at.work; work < at.end; work++)
        launched += at.entries[work].launches;
    for (; *next < source->activities.count; ++*next) {
        const activity *done = &source->activities.items[*next];
        if (done->ordered >= until)
            break;
        if (done->ordered < recorded->began ||
            (done->ordered >= recorded->launched && done->ordered < recorded->noted))
            continue;
        bool is_kernel = done->kind == ACTIVITY_KERNEL;
        found += is_kernel && !done->is_nccl && done->end > 0;
        all_dealt &= !is_kernel || deal(&at, done);
        add_span(self, done, step, is_kernel ? at.work : 0);
    }
    if (found != launched || !all_dealt)
        return FAIL(SHOAL_DATA_LOSS, "CUPTI timed %d kernels in step %zu, which launched %d", found,
                    step, launched);
    return SHOAL_OK;
}

static shoal_status fill_report(reporter *self, double timeout) {
    const recording *source = self->source;
    TRY(add_operations(self, timeout));
    if (source->dev->kind == DEVICE_CPU)
        add_timed_spans(self);
    else
        for (size_t step = 0, next = 0; step < source->steps.count; step++)
            TRY(add_traced_spans(self, step, &next));
    list_names(self);
    return SHOAL_OK;
}

shoal_status report_recording(const recording *source, double timeout, wire_arena *arena,
                              Shoal__RankProfile *report) {
    reporter self = {source, arena, report, json_object(), source->steps.items[0].began};
    size_t work = source->work.entries.count;
    report->steps = wire_arena_take(arena, source->steps.count, sizeof(void *));
    report->operations = wire_arena_take(arena, work, sizeof(void *));
    report->spans = wire_arena_take(arena, work + source->activities.count, sizeof(void *));
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    report->origin_unix_ns =
        wall.tv_sec * INT64_C(1000000000) + wall.tv_nsec - nanoseconds(&self, clock_seconds());
    shoal_status status = fill_report(&self, timeout);
    json_decref(self.names);
    return status;
}
