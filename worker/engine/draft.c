#include "worker/engine/draft.h"

#include <stdlib.h>

step_draft draft_open(const engine_limits *limits) {
    plan_header capacity = plan_capacity(limits);
    return (step_draft){limits, plan_at(memory_zeroed(1, plan_bytes(&capacity)), &capacity), 0};
}

void draft_close(step_draft *draft) {
    free(draft->plan.header);
}

void draft_begin(step_draft *draft) {
    *draft->plan.header = (plan_header){.kind = PLAN_EAGER};
    draft->used_taps = 0;
}

int draft_rows_left(const step_draft *draft) {
    return draft->limits->max_rows - draft->plan.header->rows;
}

static void map_pages(step_draft *draft, sequence *item, int length) {
    int first = item->slot * limits_page_stride(draft->limits);
    for (; item->mapped_pages * draft->limits->cache.page_tokens < length; item->mapped_pages++)
        draft->plan.updates[draft->plan.header->updates++] =
            (page_update){first + item->mapped_pages, item->claim.pages.items[item->mapped_pages]};
}

void draft_resume(step_draft *draft, sequence *item, cache_hit hit) {
    item->planned = hit.length;
    item->mapped_pages = 0;
    map_pages(draft, item, hit.length);
    if (hit.snapshot != NO_BLOCK)
        draft->plan.restores[draft->plan.header->restores++] =
            (ring_copy){item->slot, hit.snapshot, hit.length};
}

// The page of rows before `position`, in the run that is about to be added, goes to this slot too.
static int add_tap(step_draft *draft, const sequence *item, int position) {
    int slot = draft->limits->slots + draft->used_taps++, count = draft->limits->cache.page_tokens;
    int first_row = draft->plan.header->rows + (position - item->planned) - count;
    for (int i = 0; i < count; i++)
        draft->plan.taps[first_row + i] = (batch_row){position - count + i, slot, i, count - 1 - i};
    return slot;
}

// Adds the snapshots of a run that would go up to `end`. Gives its end, which is earlier if a
// snapshot in its middle cannot be tapped.
static int add_snapshots(step_draft *draft, cache *accounts, sequence *item, int end) {
    plan_header *header = draft->plan.header;
    for (int row = 0; row < end - item->planned; row++)
        draft->plan.taps[header->rows + row] = (batch_row){.position = -1};
    for (int at = item->planned; (at = cache_next_snapshot(accounts, &item->claim, at, end));) {
        int snapshot = cache_take_snapshot(accounts, &item->claim, at);
        if (snapshot == NO_BLOCK)
            break;
        if (draft->used_taps == draft->limits->tap_slots ||
            at - item->planned < draft->limits->cache.page_tokens)
            end = at;
        int slot = at == end ? item->slot : add_tap(draft, item, at);
        draft->plan.saves[header->saves++] = (ring_copy){slot, snapshot, at};
    }
    return end;
}

static void add_output(step_draft *draft, const request *asked, int row, bool sampled) {
    int output = draft->plan.header->outputs++;
    draft->plan.output_rows[output] = row;
    draft->plan.samples[output] = (sample_request){
        .seed = asked->seed,
        .row = sampled ? row : -1,
        .top_k = asked->top_k < draft->limits->vocab_size ? (int32_t)asked->top_k : 0,
        .top_p = asked->top_p,
        .temperature = asked->temperature,
        .top_count = (int32_t)asked->top_count,
    };
}

int draft_add_run(step_draft *draft, cache *accounts, sequence *item, int end) {
    plan_header *header = draft->plan.header;
    int first = item->planned;
    end = add_snapshots(draft, accounts, item, end);
    bool samples = end >= item->prefill_end;
    for (int position = first; position < end; position++) {
        int32_t token =
            position < item->prefill_end ? item->asked.tokens.items[position] : TOKEN_FROM_CURSOR;
        int ahead = end - 1 - position, row = header->rows++;
        draft->plan.rows[row] =
            (planned_row){token, {position, item->slot, position - first, ahead}};
        if (ahead == 0 || draft->limits->all_logits)
            add_output(draft, &item->asked, row, samples && ahead == 0);
    }
    map_pages(draft, item, end);
    item->planned = end;
    header->sequences++;
    header->max_run = MAX(header->max_run, end - first);
    header->max_length = MAX(header->max_length, end);
    return samples ? header->outputs - 1 : NO_SAMPLE;
}

bool draft_write(step_draft *draft, void *plan) {
    plan_header *header = draft->plan.header;
    if (!header->rows)
        return false;
    header->taps = draft->used_taps ? header->rows : 0;
    if (draft->limits->graphs && header->max_run == 1) {
        header->kind = PLAN_GRAPH;
        header->rows = header->outputs = limits_bucket(draft->limits, header->sequences);
        plan_pad(&draft->plan, header->sequences, header->sequences);
    }
    plan_pack(&draft->plan, plan);
    return true;
}
