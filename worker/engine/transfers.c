#include "worker/cache/consignment.h"
#include "worker/engine/schedule.h"

#include <stdlib.h>

enum {
    // More would share the link, and all come nearer to their deadlines.
    MOST_MOVING = 8
};

#define EACH_BEGUN(each, self)                                                                     \
    for (transfer * (each) = TAILQ_FIRST(&(self)->transfers.begun), *next_begun;                   \
         (each) && (next_begun = TAILQ_NEXT(each, link), true); (each) = next_begun)

void transfers_open(scheduler *self) {
    TAILQ_INIT(&self->transfers.waiting);
    TAILQ_INIT(&self->transfers.begun);
}

static bool is_loan(const transfer *item) {
    return item->phase <= LOAN_OFFERED;
}

static void disown(transfer *item) {
    if (item->owner)
        item->owner->transfer = NULL;
    item->owner = NULL;
}

static void drop(scheduler *self, transfer *item) {
    disown(item);
    transfer_lists *lists = &self->transfers;
    TAILQ_REMOVE(item->phase == PULL_WAITING ? &lists->waiting : &lists->begun, item, link);
    consignment_close(&self->cache, &item->blocks);
    free(item->missing.items);
    free(item);
}

// Every sequence has ended, and so no pull waits.
void transfers_close(scheduler *self) {
    EACH_BEGUN(each, self) {
        drop(self, each);
    }
}

static transfer *transfer_for(sequence *item, transfer_phase phase, int pages) {
    item->transfer = NEW(transfer, 1);
    *item->transfer = (transfer){.phase = phase,
                                 .id = item->asked.id,
                                 .epoch = item->asked.epoch,
                                 .owner = item,
                                 .blocks = consignment_of(&item->claim, pages)};
    return item->transfer;
}

int scheduler_cached_tokens(const scheduler *self, const request *asked) {
    cache_claim claim = cache_claim_for(0, asked->salt.items, asked->salt.count);
    cache_hit hit =
        cache_look_up(&self->cache, &claim, asked->tokens.items, (int)asked->tokens.count);
    cache_claim_free(&claim);
    return hit.length;
}

// The last token is always computed, so its page does not count.
static int pages_before_last(const scheduler *self, const sequence *item) {
    return (sequence_length(item) - 1) / self->limits.cache.page_tokens;
}

static cache_hit look_up(const scheduler *self, sequence *item) {
    return cache_look_up(&self->cache, &item->claim, item->asked.tokens.items,
                         sequence_length(item));
}

void transfers_note_submitted(scheduler *self, sequence *item) {
    int pages = item->asked.offered_tokens / self->limits.cache.page_tokens;
    if (!pages)
        return;
    look_up(self, item); // which names its pages
    transfer *pull = transfer_for(item, PULL_WAITING, pages);
    TAILQ_INSERT_TAIL(&self->transfers.waiting, pull, link);
}

// As the scheduler admits their requests. Both have an owner.
static bool comes_before(const transfer *pull, const transfer *other) {
    return pull->is_due &&
           (!other->is_due || (other->owner->asked.background && !pull->owner->asked.background));
}

bool transfers_hold_back(const sequence *item) {
    const transfer *pull = item->transfer;
    return pull && (pull->phase == PULL_WAITING || pull->phase == PULL_MOVING);
}

void transfers_note_turn(scheduler *self, sequence *item) {
    transfer *pull = item->transfer;
    if (!pull)
        return;
    pull->is_due = true;
    if (pull->phase != PULL_WAITING)
        return;
    TAILQ_REMOVE(&self->transfers.waiting, pull, link);
    transfer *behind = TAILQ_FIRST(&self->transfers.waiting);
    while (behind && !comes_before(pull, behind))
        behind = TAILQ_NEXT(behind, link);
    if (behind)
        TAILQ_INSERT_BEFORE(behind, pull, link);
    else
        TAILQ_INSERT_TAIL(&self->transfers.waiting, pull, link);
}

bool transfers_lack_room(const scheduler *self, const sequence *item) {
    if (!item->asked.lends)
        return false;
    int pages = pages_before_last(self, item), others = 0;
    EACH_BEGUN(each, self) {
        pages += (int)each->blocks.names.count;
        others++;
    }
    const cache_shape *shape = &self->limits.cache;
    return others && (pages > shape->host_blocks[BLOCK_PAGE] ||
                      (shape->needs_snapshots && others >= shape->host_blocks[BLOCK_SNAPSHOT]));
}

static void begin_loan(scheduler *self, sequence *item) {
    int pages = MIN(pages_before_last(self, item), (int)item->claim.names.count);
    transfer *loan = transfer_for(item, LOAN_GATHERING, pages);
    TAILQ_INSERT_TAIL(&self->transfers.begun, loan, link);
}

void transfers_note_admitted(scheduler *self, sequence *item) {
    if (item->transfer)
        drop(self, item->transfer);
    if (!item->asked.lends)
        return;
    look_up(self, item); // a prompt that is being scored has not named all its pages
    begin_loan(self, item);
}

void transfers_note_ended(scheduler *self, sequence *item) {
    // It was pre-empted with its token on the way, and an offer is due all the same.
    if (item->asked.lends && !item->transfer)
        begin_loan(self, item);
    transfer *own = item->transfer;
    if (own && (is_loan(own) || own->phase == PULL_MOVING))
        disown(own);
    else if (own)
        drop(self, own);
}

void transfers_cancel_loans(scheduler *self, const uint64_t *id) {
    EACH_BEGUN(each, self) {
        if (is_loan(each) && (!id || each->id == *id))
            drop(self, each);
    }
}

// While its request runs, a page that is not there may still come.
static void gather(scheduler *self, transfer *loan) {
    move_list spills = {self->sketch.plan.spills, &self->sketch.plan.header->spills};
    int most = limits_lent_blocks(&self->limits);
    bool is_stuck = !consignment_lend_pages(&self->cache, &loan->blocks, spills, most);
    bool has_all = loan->blocks.consigned.count == loan->blocks.names.count;
    if (*spills.count < most && (has_all || (is_stuck && !loan->owner))) {
        consignment_end_loan(&self->cache, &loan->blocks, spills);
        loan->phase = LOAN_GATHERED;
    }
}

void transfers_plan(scheduler *self) {
    EACH_BEGUN(each, self) {
        // One that was pre-empted must not keep its room from those that it gave way to.
        if (is_loan(each) && each->owner && each->owner->phase != SEQUENCE_RUNNING)
            drop(self, each);
        else if (each->phase == LOAN_GATHERING)
            gather(self, each);
    }
}

const transfer *scheduler_next_loan(scheduler *self) {
    EACH_BEGUN(each, self) {
        if (each->phase == LOAN_GATHERED && !each->owner) {
            each->phase = LOAN_OFFERED;
            return each;
        }
    }
    return NULL;
}

// Of pulls with one prefix, the first moves it and the others wait.
static bool must_follow_another(const scheduler *self, const transfer *pull) {
    const cache_claim *own = &pull->blocks;
    size_t page = SIZE_MAX;
    EACH_BEGUN(each, self) {
        if (each->phase != PULL_MOVING || !each->owner)
            continue;
        page = page == SIZE_MAX ? consignment_first_missing(&self->cache, own) : page;
        if (page < MIN(own->names.count, each->blocks.names.count) &&
            same_name(own->names.items[page], each->blocks.names.items[page]))
            return true;
    }
    return false;
}

static bool has_room(const scheduler *self, const transfer *pull) {
    return pull->needs[BLOCK_PAGE] <= self->cache.host_pages.pool.idle &&
           pull->needs[BLOCK_SNAPSHOT] <= self->cache.host_snapshots.pool.idle;
}

// Those whose requests come later give up their hold, from the youngest on. They stay cached for as
// long as there is room.
static bool find_room(scheduler *self, transfer *pull) {
    if (!has_room(self, pull) && !pull->is_due)
        return false;
    consignment_count_needs(&self->cache, &pull->blocks, pull->needs);
    transfer *other = TAILQ_LAST(&self->transfers.begun, transfer_head);
    while (other && pull->is_due && !has_room(self, pull)) {
        transfer *older = TAILQ_PREV(other, transfer_head, link);
        if (other->phase == PULL_LANDED && comes_before(pull, other)) {
            drop(self, other);
            consignment_count_needs(&self->cache, &pull->blocks, pull->needs);
        }
        other = older;
    }
    return has_room(self, pull);
}

static void begin_pull(scheduler *self, transfer *pull) {
    TAILQ_REMOVE(&self->transfers.waiting, pull, link);
    TAILQ_INSERT_TAIL(&self->transfers.begun, pull, link);
    pull->phase = PULL_MOVING;
    if (look_up(self, pull->owner).length < pull->owner->asked.offered_tokens)
        consignment_reserve(&self->cache, &pull->blocks, &pull->missing);
}

transfer *scheduler_next_pull(scheduler *self) {
    transfer *pull = TAILQ_FIRST(&self->transfers.waiting);
    if (!pull)
        return NULL;
    int moving = 0;
    EACH_BEGUN(each, self) {
        moving += each->phase == PULL_MOVING && each->owner;
    }
    for (int passed = 0; pull && moving + passed < MOST_MOVING; passed++) {
        if (!must_follow_another(self, pull)) {
            if (!find_room(self, pull))
                return NULL;
            begin_pull(self, pull);
            return pull;
        }
        pull = TAILQ_NEXT(pull, link);
    }
    return NULL;
}

transfer *scheduler_stalled_pull(const scheduler *self) {
    transfer *first = TAILQ_FIRST(&self->transfers.waiting);
    return first && first->is_due ? first : NULL;
}

void scheduler_give_up_pull(scheduler *self, transfer *pull) {
    if (pull->phase == PULL_WAITING)
        drop(self, pull);
    else
        disown(pull);
}

void scheduler_end_pull(scheduler *self, transfer *pull, bool is_whole) {
    if (is_whole)
        consignment_land(&self->cache, &pull->blocks, &pull->missing);
    if (!is_whole || !pull->owner) {
        drop(self, pull);
        return;
    }
    pull->phase = PULL_LANDED;
}

void transfers_list_claims(const scheduler *self, claim_list *claims) {
    EACH_BEGUN(each, self) {
        ARRAY_PUSH(claims, &each->blocks);
    }
}
