#include "simulation.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

typedef struct cell {
    uint64_t hash, poisoned;
} cell;

typedef struct toy_device {
    device *memory;
    state_layout layout;
    state_store store;
    cell *pages, *rings;
    int ring_slots;
    int32_t *page_table;
    slot_cursor *cursors;
    cell *fresh; // by row
    void *plan;
    sample_result *results[STEPS_IN_FLIGHT];
} toy_device;

static cell fold(cell into, cell other) {
    uint64_t mixed = (into.hash ^ other.hash) * 0x9e3779b97f4a7c15u + 1;
    return (cell){mixed ^ mixed >> 29, into.poisoned | other.poisoned};
}

static cell token_cell(int32_t token) {
    return (cell){(uint64_t)token, token == TOY_POISON};
}

static int32_t sample_from(cell state, uint64_t seed) {
    return (int32_t)(fold(state, (cell){seed, 0}).hash % TOY_POISON);
}

// The longest that a model may declare.
static int window_of(const engine_limits *limits) {
    return limits->cache.needs_snapshots ? limits->cache.page_tokens : 0;
}

int32_t toy_next_token(const simulation *self, const int32_t *tokens, int length, uint64_t seed) {
    cell *states = NEW(cell, (size_t)length), paged = {0};
    for (int position = 0; position < length; position++) {
        cell state = fold(paged, token_cell(tokens[position]));
        for (int at = MAX(0, position - window_of(&self->limits)); at < position; at++)
            state = fold(state, states[at]);
        states[position] = state;
        paged = fold(paged, state);
    }
    int32_t token = sample_from(states[length - 1], seed);
    free(states);
    return token;
}

simulation simulation_open(engine_limits limits) {
    limits.vocab_size = TOY_VOCABULARY;
    toy_device *toy = NEW(toy_device, 1);
    int page_tokens = limits.cache.page_tokens, window = window_of(&limits);
    toy->ring_slots = window + 3;
    ARRAY_PUSH(&toy->layout.pieces,
               (state_piece){STATE_PAGED, &toy->pages, page_tokens * sizeof(cell), 0, 0});
    ARRAY_PUSH(&toy->layout.pieces,
               (state_piece){STATE_RING, &toy->rings, sizeof(cell), toy->ring_slots, window});
    assert_int_equal(device_open_cpu(1, &toy->memory), SHOAL_OK);
    assert_int_equal(store_open(&toy->store, &toy->layout, toy->memory, limits.cache.pages,
                                limits.slots + limits.tap_slots, limits.cache.snapshots),
                     SHOAL_OK);
    memset(toy->store.arena.base, 0xff, toy->store.arena.bytes);
    plan_header most = plan_capacity(&limits);
    toy->page_table = NEW(int32_t, (size_t)limits.slots * limits_page_stride(&limits));
    toy->cursors = NEW(slot_cursor, (size_t)limits.slots);
    toy->fresh = NEW(cell, (size_t)limits.max_rows);
    toy->plan = memory_zeroed(1, plan_bytes(&most));
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        toy->results[i] = NEW(sample_result, (size_t)most.outputs);
    return (simulation){.queue = scheduler_open(&limits), .limits = limits, .toy = toy};
}

void simulation_close(simulation *self) {
    toy_device *toy = self->toy;
    scheduler_close(self->queue);
    store_close(&toy->store, toy->memory);
    device_close(toy->memory);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        free(toy->results[i]);
    free(toy->layout.pieces.items);
    free(toy->page_table);
    free(toy->cursors);
    free(toy->fresh);
    free(toy->plan);
    free(toy);
    free(self->events.items);
}

request toy_request(uint64_t id, const int32_t *tokens, int length, int max_tokens) {
    request asked = {
        .id = id, .seed = id, .prompt_length = length, .max_tokens = max_tokens, .top_p = 1};
    for (int i = 0; i < length; i++)
        ARRAY_PUSH(&asked.tokens, tokens[i]);
    return asked;
}

static void check_counts(const simulation *self, const plan_header *header) {
    plan_header most = plan_capacity(&self->limits);
    assert_in_range(header->rows, 1, most.rows);
    assert_in_range(header->outputs, 1, most.outputs);
    assert_in_range(header->updates, 0, most.updates);
    assert_in_range(header->restores, 0, most.restores);
    assert_in_range(header->saves, 0, most.saves);
    assert_true(header->taps == 0 || header->taps == header->rows);
    assert_int_equal(header->kind == PLAN_GRAPH, self->limits.graphs && header->max_run == 1);
    if (header->kind == PLAN_GRAPH) {
        assert_int_equal(header->rows, limits_bucket(&self->limits, header->sequences));
        assert_int_equal(header->outputs, header->rows);
    }
}

static void copy_rings(toy_device *toy, const ring_copy *copies, int count, bool saving) {
    for (int i = 0; i < count; i++) {
        copy_span spans[2];
        int used = (saving ? store_save_spans : store_restore_spans)(&toy->store, copies[i], spans);
        assert_in_range(used, 1, store_most_spans(&toy->layout));
        for (int span = 0; span < used; span++)
            memcpy(spans[span].to, spans[span].from, spans[span].bytes);
    }
}

static cell *paged_cell(const simulation *self, int slot, int position) {
    int page_tokens = self->limits.cache.page_tokens;
    int page =
        self->toy->page_table[slot * limits_page_stride(&self->limits) + position / page_tokens];
    return &self->toy->pages[(size_t)page * page_tokens + position % page_tokens];
}

static cell *ring_cell(const toy_device *toy, int slot, int position) {
    return &toy->rings[slot * toy->ring_slots + position % toy->ring_slots];
}

// Gives the number of its rows.
static int compute_run(simulation *self, const step_plan *plan, int first_row) {
    toy_device *toy = self->toy;
    batch_row first = plan->rows[first_row].row;
    assert_in_range(first.slot, 0, self->limits.slots - 1);
    assert_in_range(first.ahead, 0, plan->header->max_run - 1);
    assert_in_range(first.position + first.ahead, 0, plan->header->max_length - 1);
    cell paged = {0};
    for (int at = 0; at < first.position; at++)
        paged = fold(paged, *paged_cell(self, first.slot, at));
    for (int i = 0; i <= first.ahead; i++) {
        planned_row planned = plan->rows[first_row + i];
        batch_row wanted = {first.position + i, first.slot, i, first.ahead - i};
        assert_memory_equal(&planned.row, &wanted, sizeof wanted);
        if (planned.token == TOKEN_FROM_CURSOR) {
            assert_int_equal(toy->cursors[first.slot].position, wanted.position);
            planned.token = toy->cursors[first.slot].token;
        }
        cell state = fold(paged, token_cell(planned.token));
        for (int at = MAX(0, wanted.position - window_of(&self->limits)); at < wanted.position;
             at++)
            state = fold(state, *ring_cell(toy, first.slot, at));
        toy->fresh[first_row + i] = *ring_cell(toy, first.slot, wanted.position) = state;
        *paged_cell(self, first.slot, wanted.position) = state;
        paged = fold(paged, state);
    }
    self->rows += first.ahead + 1;
    return first.ahead + 1;
}

static void sample_outputs(toy_device *toy, const step_plan *plan, sample_result *results) {
    for (int i = 0; i < plan->header->outputs; i++) {
        sample_request asked = plan->samples[i];
        results[i] = (sample_result){.token = -1};
        if (asked.row < 0)
            continue;
        assert_int_equal(plan->output_rows[i], asked.row);
        batch_row row = plan->rows[asked.row].row;
        results[i].token = sample_from(toy->fresh[asked.row], asked.seed);
        results[i].logprob = toy->fresh[asked.row].poisoned ? NAN : -1;
        toy->cursors[row.slot] = (slot_cursor){results[i].token, row.position + 1};
    }
}

bool simulation_launch(simulation *self) {
    toy_device *toy = self->toy;
    if (!scheduler_plan(self->queue, toy->plan))
        return false;
    const plan_header *header = toy->plan;
    check_counts(self, header);
    step_plan plan = plan_at(toy->plan, header);
    copy_rings(toy, plan.restores, header->restores, false);
    // A device enters them all at once.
    for (int i = 0; i < header->updates; i++)
        toy->page_table[plan.updates[i].index] = NO_BLOCK;
    for (int i = 0; i < header->updates; i++) {
        assert_int_equal(toy->page_table[plan.updates[i].index], NO_BLOCK);
        toy->page_table[plan.updates[i].index] = plan.updates[i].page;
    }
    int row = 0;
    for (int run = 0; run < header->sequences; run++)
        row += compute_run(self, &plan, row);
    for (; row < header->rows; row++)
        assert_int_equal(plan.rows[row].row.position, -1);
    for (row = 0; row < header->taps; row++)
        if (plan.taps[row].position >= 0) {
            assert_in_range(plan.taps[row].slot - self->limits.slots, 0,
                            self->limits.tap_slots - 1);
            *ring_cell(toy, plan.taps[row].slot, plan.taps[row].position) = toy->fresh[row];
        }
    copy_rings(toy, plan.saves, header->saves, true);
    sample_outputs(toy, &plan, toy->results[self->steps++ % STEPS_IN_FLIGHT]);
    self->last = *header;
    self->restores += header->restores;
    self->tapped_steps += header->taps > 0;
    return true;
}

bool simulation_complete(simulation *self) {
    if (self->completed == self->steps)
        return false;
    scheduler_complete(self->queue, self->toy->results[self->completed++ % STEPS_IN_FLIGHT],
                       &self->events);
    return true;
}

void simulation_drain(simulation *self) {
    while (simulation_launch(self) || simulation_complete(self)) {
    }
    scheduler_load load = scheduler_measure(self->queue);
    assert_int_equal(load.running + load.waiting, 0);
    assert_int_equal(load.free_pages, self->limits.cache.pages);
    assert_int_equal(scheduler_audit(self->queue), SHOAL_OK);
}
