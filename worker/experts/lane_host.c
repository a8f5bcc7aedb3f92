// The host's side of the CPU lane: its mailbox, its measurement, and the copies that follow its
// jobs.
#include "worker/experts/tiers_state.h"

#include "common/clock.h"

#include <math.h>
#include <sched.h>
#include <string.h>

enum {
    MOST_PENDING = REQUEST_RING / 2,
    TRIAL_COPIES = 128,
    TRIAL_MARK = DEVICE_MARKS - 1,
};

// A fetch often shares the link with an earlier job's copy, and it holds up the hits, which a job
// runs beside. So it counts as 1.55 times its length. But a job beside a fetch leaves its expert
// out of the cache, and a slow lane has only such jobs: at half the link's rate, the two cancel.
double tiers_link_cost(const lane_facts *facts) {
    double ratio = facts->cpu_rate / facts->link_rate;
    return ratio * MIN(2 * ratio, 1.55);
}

static shoal_status allocate_mailbox(expert_tiers *self) {
    lane_host *host = &self->lane;
    const matrix *gate = &self->cache.record.shapes.gate;
    size_t cells = (size_t)LANE_MAX_ROWS * gate->cols, ring = REQUEST_RING * sizeof(uint64_t);
    size_t bytes = sizeof(lane_mailbox) + 2 * ring + cells * (sizeof(float) + sizeof(uint16_t));
    TRY(device_allocate_host(self->dev, bytes, &host->block));
    lane_mailbox *mailbox = memset(host->block, 0, bytes);
    uint64_t *requests = (uint64_t *)(mailbox + 1);
    host->tickets = requests + REQUEST_RING;
    mailbox->output = (float *)(host->tickets + REQUEST_RING);
    mailbox->input = (uint16_t *)(mailbox->output + cells);
    mailbox->width = gate->cols;
    mailbox->hidden = gate->rows;
    host->view = (cache_lane){.mailbox = mailbox,
                              .input = mailbox->input,
                              .output = mailbox->output,
                              .timeout = self->options.timeout,
                              .requests = requests,
                              .most_pending = MIN(MOST_PENDING, self->cache.slot_count / 2)};
    return SHOAL_OK;
}

static shoal_status fail_late(const expert_tiers *self) {
    return FAIL(SHOAL_DEADLINE_EXCEEDED, "the CPU lane did not finish an expert in %g s",
                self->options.timeout);
}

static shoal_status run_job(expert_tiers *self, double deadline) {
    lane_mailbox *mailbox = self->lane.view.mailbox;
    uint64_t order = mailbox->posted + 1;
    int key = self->by_use[self->options.homes - 1 - (int)(order % (uint64_t)self->options.homes)];
    const tier_layer *layer = self->layers.items;
    while (key >= layer->first_key + layer->shard->expert_count)
        layer++;
    mailbox->jobs[0] =
        (lane_job){record_expert(&layer->record, self->cache.homes, self->home_of[key]), 1, {1}};
    mailbox->job_count = mailbox->row_count = mailbox->quantise = 1;
    mailbox->limit = INFINITY;
    __atomic_store_n(&mailbox->posted, order, __ATOMIC_RELEASE);
    while (__atomic_load_n(&mailbox->done, __ATOMIC_ACQUIRE) != order) {
        if (clock_seconds() > deadline)
            return fail_late(self);
        sched_yield();
    }
    return SHOAL_OK;
}

static void copy_home(expert_tiers *self, cache_move move) {
    const expert_cache *cache = &self->cache;
    size_t bytes = cache->record.bytes;
    device_copy_aside(self->dev, cache->slots + move.slot * bytes, cache->homes + move.home * bytes,
                      bytes);
}

// The two share the host's memory, so they are timed together. The copies change no slot.
static shoal_status measure(expert_tiers *self, lane_facts *facts) {
    double deadline = clock_seconds() + self->options.timeout;
    lane_wake(self->lane.threads);
    TRY(run_job(self, deadline));
    int copies = MIN(TRIAL_COPIES, self->cache.slot_count), jobs = 0;
    double start = clock_seconds();
    for (int slot = 0; slot < copies; slot++)
        copy_home(self, (cache_move){self->home_of[self->mirror.owners[slot]], slot});
    device_join(self->dev);
    device_mark(self->dev, TRIAL_MARK);
    for (bool copied = false; !copied && clock_seconds() < deadline; jobs++) {
        TRY(run_job(self, deadline));
        TRY(device_poll(self->dev, TRIAL_MARK, &copied));
    }
    double rate = (double)self->cache.record.bytes / (clock_seconds() - start);
    *facts = (lane_facts){lane_name(self->lane.threads), copies * rate, jobs * rate};
    return SHOAL_OK;
}

shoal_status tiers_add_lane(expert_tiers *self, int threads, bool forced, lane_facts *facts) {
    lane_host *host = &self->lane;
    TRY(allocate_mailbox(self));
    TRY(lane_open(threads, host->view.mailbox, &host->threads));
    TRY(measure(self, facts));
    double cost = tiers_link_cost(facts);
    host->view.link_cost = (float)(forced ? MAX(cost, 1) : cost);
    device_copy(self->dev, &self->cache.ledger->orders, &host->view.mailbox->posted,
                sizeof(uint64_t));
    return device_finish(self->dev, self->options.timeout);
}

// A job takes nearly twice as long while the link reads the same record, so copies begin between
// jobs.
static bool is_working(const lane_mailbox *mailbox) {
    return __atomic_load_n(&mailbox->done, __ATOMIC_ACQUIRE) !=
           __atomic_load_n(&mailbox->posted, __ATOMIC_ACQUIRE);
}

shoal_status tiers_poll(expert_tiers *self) {
    if (!self || !self->lane.threads)
        return SHOAL_OK;
    lane_host *host = &self->lane;
    const uint64_t mask = (1 << INDEX_BITS) - 1;
    for (;; host->served++) {
        uint64_t ticket = host->served + 1, *source = &host->tickets[ticket % REQUEST_RING];
        uint64_t request =
            __atomic_load_n(&host->view.requests[ticket % REQUEST_RING], __ATOMIC_ACQUIRE);
        cache_move move = {(int32_t)(request >> INDEX_BITS & mask), (int32_t)(request & mask)};
        if (request != request_of(ticket, move) || is_working(host->view.mailbox))
            return self->counts->lane_timeouts ? fail_late(self) : SHOAL_OK;
        copy_home(self, move);
        *source = ticket;
        device_copy_aside(self->dev, &self->cache.ledger->arrived, source, sizeof *source);
    }
}
