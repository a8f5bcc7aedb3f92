// The cache's operations on small records, against a list in order of use, and on a GPU against
// the CPU.
#include "kernels/operations.h"
#include "worker/experts/tiers.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum {
    LAYERS = 5,
    EXPERTS = 40,
    KEYS = LAYERS * EXPERTS,
    SLOTS = 90,
    MOST_KEPT = 4,
    MOST_PENDING = 3,
    PICKS = 3,
    MOST_ROWS = 64,
    WIDTH = 16,
    RECORD_WORDS = 1028,
};

// All that a device works on. It is host memory, which a GPU reaches too.
typedef struct memory {
    lane_mailbox mailbox;
    uint32_t homes[KEYS][RECORD_WORDS], slots[SLOTS][RECORD_WORDS];
    uint16_t input[MOST_ROWS][WIDTH], lane_input[LANE_MAX_ROWS][WIDTH];
    float output[LANE_MAX_ROWS][WIDTH], lane_output[LANE_MAX_ROWS][WIDTH];
    float weights[MOST_ROWS * PICKS];
    int32_t picks[MOST_ROWS * PICKS], places[KEYS], home_of[KEYS], owners[SLOTS];
    uint64_t stamps[SLOTS], tickets[SLOTS], requests[REQUEST_RING];
    expert tables[LAYERS][EXPERTS];
    cache_ledger ledger;
} memory;

typedef struct rig {
    device *dev;
    memory *at;
    expert_cache cache;
    cache_lane lane;
} rig;

// Expert 0 of each layer is anchored, and expert 1 is another rank's.
static rig open_rig(bool on_gpu) {
    rig self;
    assert_int_equal(on_gpu ? device_open_gpu(0, &self.dev) : device_open_cpu(1, &self.dev), 0);
    assert_int_equal(device_allocate_host(self.dev, sizeof(memory), (void **)&self.at), 0);
    memory *at = memset(self.at, 0, sizeof(memory));
    for (int key = 0; key < KEYS; key++) {
        int id = key % EXPERTS, home = at->home_of[key] = KEYS - 1 - key;
        at->places[key] = id == 0 ? PLACE_ANCHORED : id == 1 ? PLACE_ELSEWHERE : PLACE_HOME;
        for (int word = 0; word < RECORD_WORDS; word++)
            at->homes[home][word] = (uint32_t)(key * RECORD_WORDS + word);
    }
    memset(at->owners, -1, sizeof at->owners);
    at->ledger.clock = STAMP_FIRST;
    self.cache = (expert_cache){.record = {.bytes = sizeof at->homes[0], .data = {0, 16, 32}},
                                .homes = (char *)at->homes,
                                .slots = (char *)at->slots,
                                .slot_count = SLOTS,
                                .most_kept = MOST_KEPT,
                                .places = at->places,
                                .home_of = at->home_of,
                                .owners = at->owners,
                                .stamps = at->stamps,
                                .tickets = at->tickets,
                                .ledger = &at->ledger};
    self.lane = (cache_lane){.mailbox = &at->mailbox,
                             .input = *at->lane_input,
                             .output = *at->lane_output,
                             .link_cost = 2.5f,
                             .timeout = 0.05,
                             .requests = at->requests,
                             .most_pending = MOST_PENDING};
    return self;
}

static void close_rig(rig *self) {
    device_release_host(self->dev, self->at);
    device_close(self->dev);
}

static int draw(uint64_t *state, int below) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (int)((*state >> 33) % (uint64_t)below);
}

// Low ids are the likelier, and -1 is padding.
static void draw_work(memory *at, int rows, uint64_t *state) {
    for (int pair = 0; pair < rows * PICKS; pair++) {
        at->picks[pair] = draw(state, 1 + draw(state, EXPERTS + 1)) - 1;
        at->weights[pair] = (float)draw(state, 64) / 64;
        at->input[pair / PICKS][pair % WIDTH] = (uint16_t)draw(state, 1 << 14);
    }
}

static void claim_and_fetch(const rig *self, int layer, int rows, bool has_lane) {
    memory *at = self->at;
    experts_args work = {.count = rows,
                         .input = {at->input, ELEMENT_BF16, WIDTH},
                         .limit = 7,
                         .pick_count = PICKS,
                         .picks = at->picks,
                         .weights = at->weights,
                         .table = at->tables[layer],
                         .expert_count = EXPERTS};
    cache_lane view = has_lane ? self->lane : (cache_lane){0};
    op_claim_experts(self->dev, &(claim_experts_args){self->cache, view, layer * EXPERTS, work});
    op_fetch_experts(self->dev, &(fetch_experts_args){self->cache});
    assert_int_equal(device_finish(self->dev, 60), SHOAL_OK);
}

static const lane_job *job_of(const memory *at, int key) {
    for (int i = 0; i < at->ledger.lane_jobs; i++)
        if (at->mailbox.jobs[i].weights.gate.data == at->homes[at->home_of[key]])
            return &at->mailbox.jobs[i];
    return NULL;
}

// Each pick is served once: from a slot that has its bytes, or by the lane.
static void assert_served(const memory *at, int layer, int rows) {
    for (int pair = 0; pair < rows * PICKS; pair++) {
        int id = at->picks[pair], key = layer * EXPERTS + id;
        if (id < 2)
            continue;
        const expert *entry = &at->tables[layer][id];
        const lane_job *job = job_of(at, key);
        assert_true(!job != !entry->gate.data);
        if (job) {
            assert_true(job->rows >> (pair / PICKS) & 1);
            assert_true(job->factors[pair / PICKS] >= at->weights[pair]);
            continue;
        }
        assert_ptr_equal(entry->gate.data, at->slots[at->places[key]]);
        assert_ptr_equal(entry->down.data, at->slots[at->places[key]] + 8);
        assert_memory_equal(entry->gate.data, at->homes[at->home_of[key]], sizeof *at->homes);
    }
    if (at->ledger.lane_jobs) {
        assert_int_equal(at->mailbox.posted, at->ledger.orders);
        assert_int_equal(at->mailbox.job_count, at->ledger.lane_jobs);
        assert_memory_equal(at->lane_input, at->input, rows * sizeof *at->input);
    }
}

// As the host does. Until then the slot may hold anything.
static void deliver(memory *at, int count) {
    for (; count && at->ledger.arrived < at->ledger.counts.admitted; count--) {
        uint64_t ticket = ++at->ledger.arrived, request = at->requests[ticket % REQUEST_RING];
        int slot = (int)(request % (1 << INDEX_BITS)), home = at->home_of[at->owners[slot]];
        assert_int_equal(request, request_of(ticket, (cache_move){home, slot}));
        memcpy(at->slots[slot], at->homes[home], sizeof *at->homes);
    }
}

// One pick at a time, so that no two experts are equally recent.
static void the_least_recently_used_leaves(void **state) {
    (void)state;
    rig self = open_rig(false);
    int recent[SLOTS + 1], held = 0;
    uint64_t seed = 1, hits = 0, misses = 0;
    for (int turn = 0; turn < 5000; turn++) {
        int layer = turn % LAYERS, id = 2 + draw(&seed, 1 + draw(&seed, EXPERTS - 2));
        int key = layer * EXPERTS + id, place = 0;
        while (place < held && recent[place] != key)
            place++;
        *(place < held ? &hits : &misses) += 1;
        memmove(recent + 1, recent, place * sizeof *recent);
        recent[0] = key;
        held = MIN(held + (place == held), SLOTS);

        memcpy(self.at->picks, (int32_t[PICKS]){id, -1, id}, sizeof(int32_t[PICKS]));
        claim_and_fetch(&self, layer, 1, false);
        assert_served(self.at, layer, 1);
        assert_int_equal(self.at->ledger.counts.hits, hits);
        assert_int_equal(self.at->ledger.counts.fetched, misses);
    }
    assert_true(misses > 5 * SLOTS && hits > misses);
    close_rig(&self);
}

static void pick_in_turn(const rig *self, int layer, int first, int count) {
    int rows = CEIL_DIV(count, PICKS);
    for (int pair = 0; pair < rows * PICKS; pair++)
        self->at->picks[pair] = pair < count ? first + pair : -1;
    claim_and_fetch(self, layer, rows, false);
    assert_served(self->at, layer, rows);
}

static void a_prompt_keeps_its_last_picks_and_does_not_flush_the_rest(void **state) {
    (void)state;
    rig self = open_rig(false);
    for (int layer = 0; layer < LAYERS; layer++)
        for (int id = 2; id < 8; id++)
            pick_in_turn(&self, layer, id, 1);
    for (int layer = 0; layer < LAYERS; layer++) // 160 other experts, for 90 slots
        pick_in_turn(&self, layer, 8, EXPERTS - 8);
    uint64_t fetched = self.at->ledger.counts.fetched;
    for (int layer = 0; layer < LAYERS; layer++) {
        pick_in_turn(&self, layer, 2, 6);
        pick_in_turn(&self, layer, EXPERTS - MOST_KEPT, MOST_KEPT);
    }
    assert_int_equal(self.at->ledger.counts.fetched, fetched);
    close_rig(&self);
}

static void run_turn(const rig *self, int turn, uint64_t seed) {
    int rows = 1 + draw(&seed, turn % 7 ? 2 : turn % 2 ? LANE_MAX_ROWS : MOST_ROWS);
    draw_work(self->at, rows, &seed);
    claim_and_fetch(self, turn % LAYERS, rows, rows <= LANE_MAX_ROWS);
    assert_served(self->at, turn % LAYERS, rows);
    assert_true(self->at->ledger.counts.admitted - self->at->ledger.arrived <= MOST_PENDING);
    deliver(self->at, turn % 100 < 30 ? 0 : draw(&seed, 3));
}

static void every_pick_is_served_however_late_the_copies_are(void **state) {
    (void)state;
    rig self = open_rig(false);
    for (int turn = 0; turn < 4000; turn++)
        run_turn(&self, turn, (uint64_t)turn * 977);
    cache_counts counts = self.at->ledger.counts;
    assert_true(counts.admitted > 200 && counts.computed > counts.admitted && counts.fetched > 200);
    close_rig(&self);
}

#define ASSERT_SAME(field) assert_memory_equal(&gpu.at->field, &cpu.at->field, sizeof cpu.at->field)

static void a_gpu_decides_as_the_cpu_does(void **state) {
    (void)state;
    if (device_gpu_count() == 0)
        skip();
    rig cpu = open_rig(false), gpu = open_rig(true);
    for (int turn = 0; turn < 1500; turn++) {
        run_turn(&cpu, turn, (uint64_t)turn * 977);
        run_turn(&gpu, turn, (uint64_t)turn * 977);
        cpu.at->ledger.counts.fetch_nanoseconds = gpu.at->ledger.counts.fetch_nanoseconds;
        ASSERT_SAME(places);
        ASSERT_SAME(owners);
        ASSERT_SAME(stamps);
        ASSERT_SAME(tickets);
        ASSERT_SAME(requests);
        ASSERT_SAME(ledger);
    }
    close_rig(&gpu);
    close_rig(&cpu);
}

static int jobs_at(double cpu_rate, int misses) {
    lane_facts facts = {.link_rate = 50e9, .cpu_rate = cpu_rate};
    return lane_share((float)tiers_link_cost(&facts), misses);
}

static void only_a_quick_lane_is_favoured(void **state) {
    (void)state;
    assert_int_equal(jobs_at(45e9, 1), 1);
    assert_int_equal(jobs_at(72e9, 2), 2);
    assert_int_equal(jobs_at(26e9, 1), 0);
    assert_int_equal(jobs_at(26e9, 4), 1);
    assert_int_equal(jobs_at(10e9, 8), 0);
}

static void the_lane_and_the_link_end_together(void **state) {
    (void)state;
    const int fast[] = {0, 1, 2, 3, 3, 4, 5, 6}, slow[] = {0, 0, 0, 0, 1, 1, 1, 1};
    for (int misses = 0; misses < 8; misses++) {
        assert_int_equal(lane_share(3, misses), fast[misses]);
        assert_int_equal(lane_share(0.25f, misses), slow[misses]);
    }
    assert_int_equal(lane_share(3, 200), LANE_MAX_JOBS);
}

static void await_order(const rig *self, int id, bool answered) {
    memory *at = self->at;
    memcpy(at->picks, (int32_t[PICKS]){id, -1, -1}, sizeof(int32_t[PICKS]));
    claim_and_fetch(self, 0, 1, true);
    at->mailbox.done = at->mailbox.posted - !answered;
    op_await_lane(self->dev,
                  &(await_lane_args){&at->ledger, self->lane, 1, {at->output, ELEMENT_F32, WIDTH}});
    assert_int_equal(device_finish(self->dev, 60), SHOAL_OK);
}

static void the_wait_for_the_lane_has_a_deadline(void **state) {
    (void)state;
    for (int on_gpu = 0; on_gpu <= MIN(device_gpu_count(), 1); on_gpu++) {
        rig self = open_rig(on_gpu);
        memory *at = self.at;
        at->output[0][5] = 1;
        at->lane_output[0][5] = 2;
        await_order(&self, 5, true);
        await_order(&self, 0, true); // a hit, to which the last result is not added
        assert_true(at->output[0][5] == 3 && !at->ledger.counts.lane_timeouts);
        await_order(&self, 6, false);
        assert_int_equal(at->ledger.counts.lane_timeouts, 1);
        await_order(&self, 7, false);
        assert_int_equal(at->mailbox.posted, 2);
        close_rig(&self);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_least_recently_used_leaves),
        cmocka_unit_test(a_prompt_keeps_its_last_picks_and_does_not_flush_the_rest),
        cmocka_unit_test(every_pick_is_served_however_late_the_copies_are),
        cmocka_unit_test(a_gpu_decides_as_the_cpu_does),
        cmocka_unit_test(the_lane_and_the_link_end_together),
        cmocka_unit_test(only_a_quick_lane_is_favoured),
        cmocka_unit_test(the_wait_for_the_lane_has_a_deadline),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
