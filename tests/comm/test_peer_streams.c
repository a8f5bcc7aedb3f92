// The operations of peer memory, among ranks that run side by side with random delays. Every bit of
// every result is checked: of 120,000 exchanges on a GPU, and of a few hundred on the CPU.
#include "common/clock.h"
#include "peer_rig.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

enum {
    BATCH = 100, // exchanges between two checks; their launches fit in a stream's queue
    REPORTED_BATCHES = 50,
    POOL = 4 * RIG_FLOATS,
    RESULT_FLOATS = BATCH * 2 * RIG_FLOATS,
};

typedef enum exchange_kind {
    SUM,
    GATHER,
    MIX,
    DELIVERY,
    KINDS
} exchange_kind;

typedef struct exchange {
    exchange_kind kind;
    size_t count;  // floats from a rank
    size_t source; // in each rank's pool
    size_t result; // where it begins
} exchange;

typedef struct player {
    const peer_rig *rig;
    const rig_rank *rank;
    float *const *pools; // the host's, by rank
    float *results, *seen;
    int batches;
    long wrong;
} player;

static uint32_t draw(uint64_t *state, uint32_t limit) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 33) % limit;
}

// Mostly small, where the ranks are closest together. A mix is followed by two outputs in BF16.
static size_t plan_batch(uint64_t *state, int ranks, exchange *planned) {
    size_t used = 0, width = (size_t)rig_width(ranks);
    for (exchange *each = planned; each < planned + BATCH; each++) {
        exchange_kind kind = draw(state, KINDS);
        size_t most = draw(state, 8) ? width : RIG_ROWS * width;
        size_t count = kind == MIX ? width * (1 + (size_t)draw(state, most / width))
                                   : 4 * (1 + (size_t)draw(state, most / (kind == SUM ? 4 : 16)));
        *each = (exchange){kind, count, 4 * (size_t)draw(state, (POOL - 2 * RIG_FLOATS) / 4), used};
        used += count * (kind == SUM ? 1 : kind == MIX ? 2 : ranks);
    }
    return used;
}

static void mix_both_ways(const rig_rank *rank, float *values, size_t count) {
    int width = rig_width(rank->circle.count);
    mix_streams_args mix = rig_mix(rank, (int)count / width, width);
    mix.branch.data = values;
    for (int way = 0; way < 2; way++) {
        if (way)
            rig_delay(rank, 8);
        mix.peers = way ? NULL : &rank->circle;
        mix.output.data = values + count + way * count / 2;
        op_mix_streams(rank->dev, &mix);
    }
}

// Two landings serve in turn: a peer sends its next but one only after this rank's next.
static void deliver(const player *self, float *values, size_t count, int turn) {
    const rig_rank *rank = self->rank;
    int ranks = self->rig->count, own = rank->circle.own;
    size_t landing = (size_t)turn % 2 * ranks * RIG_FLOATS, bytes = count * sizeof *values;
    peer_deliver_args parcels = {.circle = &rank->circle};
    for (int peer = 0; peer < ranks; peer++) {
        parcels.parcels[peer].to = self->rig->ranks[peer].landings + landing + own * count;
        parcels.parcels[peer].from = values + peer * count;
        parcels.parcels[peer].bytes = bytes;
    }
    op_peer_deliver(rank->dev, &parcels);
    op_peer_await(rank->dev, &(peer_await_args){&rank->circle});
    combine_rows_args copy = {.count = 1,
                              .term_count = 1,
                              .terms = {rank->landings + landing},
                              .term_type = ELEMENT_F32,
                              .output = {values, ELEMENT_F32, ranks * (int)count}};
    op_combine_rows(rank->dev, &copy);
}

static float expected(const player *self, const exchange *each, size_t i) {
    size_t own = (size_t)self->rank->circle.own, from = i / each->count, at = i % each->count;
    if (each->kind == GATHER)
        return self->pools[from][each->source + i];
    if (each->kind == DELIVERY)
        return self->pools[from][each->source + own * each->count + at];
    float sum = self->pools[0][each->source + i];
    for (int rank = 1; rank < self->rig->count; rank++)
        sum += self->pools[rank][each->source + i];
    return sum;
}

static size_t input_floats(const player *self, const exchange *each) {
    return each->count * (each->kind == GATHER || each->kind == DELIVERY ? self->rig->count : 1);
}

static bool is_right(const player *self, const exchange *each) {
    const float *seen = self->seen + each->result;
    for (size_t i = 0; i < input_floats(self, each); i++)
        if (each->kind != DELIVERY || i / each->count != (size_t)self->rank->circle.own)
            if (float_to_bits(seen[i]) != float_to_bits(expected(self, each, i)))
                return false;
    const uint16_t *outputs = (const uint16_t *)(seen + each->count);
    return each->kind != MIX || (isfinite(bf16_decode(outputs[0])) &&
                                 !memcmp(outputs, outputs + each->count, 2 * each->count));
}

static void *play(void *context) {
    player *self = context;
    const rig_rank *rank = self->rank;
    uint64_t common = 1, private = 2 + (uint64_t)rank->circle.own;
    exchange planned[BATCH];
    double began = clock_seconds();
    for (int done = 0, deliveries = 0; done < self->batches; done++) {
        size_t bytes = sizeof(float) * plan_batch(&common, self->rig->count, planned);
        memset(self->seen, 0xff, bytes);
        for (const exchange *each = planned; each < planned + BATCH; each++)
            memcpy(self->seen + each->result, self->pools[rank->circle.own] + each->source,
                   sizeof(float) * input_floats(self, each));
        device_copy(rank->dev, self->results, self->seen, bytes);
        for (const exchange *each = planned; each < planned + BATCH; each++) {
            float *values = self->results + each->result;
            rig_delay(rank,
                      8 + 8 * (int)draw(&private, draw(&private, 16) ? 8 : LONGEST_DELAY / 8));
            if (each->kind == MIX)
                mix_both_ways(rank, values, each->count);
            else if (each->kind == DELIVERY)
                deliver(self, values, each->count, deliveries++);
            else
                op_peer_collect(rank->dev, &(peer_collect_args){&rank->circle, values, each->count,
                                                                each->kind == GATHER});
        }
        device_copy(rank->dev, self->seen, self->results, bytes);
        rig_finish(rank, "a batch of exchanges");
        for (const exchange *each = planned; each < planned + BATCH; each++)
            self->wrong += !is_right(self, each);
        if (rank->circle.own == 0 && (done + 1) % REPORTED_BATCHES == 0)
            fprintf(stderr, "%d ranks: %d exchanges in %.2f s, %ld wrong on rank 0\n",
                    self->rig->count, (done + 1) * BATCH, clock_seconds() - began, self->wrong);
    }
    return NULL;
}

static void play_together(int ranks, bool on_gpu, int exchanges) {
    peer_rig rig;
    rig_open(&rig, ranks, on_gpu);
    player players[MAX_PEERS];
    pthread_t threads[MAX_PEERS];
    float *pools[MAX_PEERS];
    uint64_t state = 3;
    for (int i = 0; i < ranks; i++) {
        pools[i] = NEW(float, POOL);
        for (int at = 0; at < POOL; at++)
            pools[i][at] = (float)draw(&state, 1 << 30) / (1 << 29) - 0.999f;
        player *own = &players[i];
        *own = (player){&rig, &rig.ranks[i], pools, .batches = exchanges / BATCH};
        size_t bytes = sizeof(float) * RESULT_FLOATS;
        must(device_allocate(own->rank->dev, bytes, (void **)&own->results));
        must(device_allocate_host(own->rank->dev, bytes, (void **)&own->seen));
    }
    for (int i = 0; i < ranks; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, play, &players[i]), 0);
    for (int i = 0; i < ranks; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < ranks; i++) {
        assert_int_equal(players[i].wrong, 0);
        device_release(rig.ranks[i].dev, players[i].results);
        device_release_host(rig.ranks[i].dev, players[i].seen);
        free(pools[i]);
    }
    rig_close(&rig);
}

static void every_result_is_right_on_the_cpu(void **state) {
    (void)state;
    play_together(2, false, 200);
    play_together(5, false, 200);
}

static void every_result_is_right_on_a_gpu(void **state) {
    (void)state;
    if (!rig_has_gpu())
        skip();
    play_together(2, true, 10000);
    play_together(MAX_PEERS, true, 10000);
    play_together(4, true, 100000);
}

// Rank 0 of three waits for the others, of which only rank 1 has sent.
static void wait_in_vain(bool on_gpu, bool for_delivery) {
    peer_rig rig;
    rig_open(&rig, 3, on_gpu);
    for (rig_rank *rank = rig.ranks + 1; rank >= rig.ranks; rank--) {
        rank->circle.seconds = 0.02;
        rank->circle.on_trial = true;
        if (for_delivery) {
            op_peer_deliver(rank->dev, &(peer_deliver_args){.circle = &rank->circle});
            op_peer_await(rank->dev, &(peer_await_args){&rank->circle});
        } else {
            op_peer_collect(rank->dev,
                            &(peer_collect_args){&rank->circle, rank->landings, 4, false});
        }
        assert_int_equal(device_finish(rank->dev, 30), SHOAL_OK);
    }
    assert_int_equal(*rig.ranks[0].circle.trouble, 1 + 2);
    rig_close(&rig);
}

static void a_wait_ends_and_names_the_late_rank(void **state) {
    (void)state;
    for (int on_gpu = 0; on_gpu <= rig_has_gpu(); on_gpu++)
        for (int for_delivery = 0; for_delivery < 2; for_delivery++)
            wait_in_vain(on_gpu, for_delivery);
}

static void a_rank_that_has_given_up_sends_nothing_more(void **state) {
    (void)state;
    peer_rig rig;
    rig_open(&rig, 2, false);
    rig_rank *own = &rig.ranks[0];
    own->circle.seconds = 0.001;
    op_peer_await(own->dev, &(peer_await_args){&own->circle});
    assert_int_equal(device_finish(own->dev, 1), SHOAL_DEADLINE_EXCEEDED);
    op_peer_collect(own->dev, &(peer_collect_args){&own->circle, own->landings, 4, false});
    op_peer_deliver(own->dev, &(peer_deliver_args){.circle = &own->circle});
    assert_int_equal(*peer_tray(&own->circle, 0, 1, 0), PEER_EMPTY);
    assert_int_equal(own->circle.windows[1]->turns.delivered[0], 0);
    rig_close(&rig);
}

// Padding rows may hold any bits.
static void a_value_that_looks_empty_arrives(void **state) {
    (void)state;
    for (int on_gpu = 0; on_gpu <= rig_has_gpu(); on_gpu++) {
        peer_rig rig;
        rig_open(&rig, 2, on_gpu);
        for (rig_rank *rank = rig.ranks; rank < rig.ranks + 2; rank++) {
            rank->circle.seconds = 0.02;
            rank->circle.on_trial = true;
            device_set_bytes(rank->dev, rank->landings, 0xff, 4 * sizeof(float));
            op_peer_collect(rank->dev,
                            &(peer_collect_args){&rank->circle, rank->landings, 4, false});
            must(device_finish(rank->dev, 30));
        }
        assert_int_equal(*rig.ranks[1].circle.trouble, 0);
        rig_close(&rig);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_wait_ends_and_names_the_late_rank),
        cmocka_unit_test(a_rank_that_has_given_up_sends_nothing_more),
        cmocka_unit_test(a_value_that_looks_empty_arrives),
        cmocka_unit_test(every_result_is_right_on_the_cpu),
        cmocka_unit_test(every_result_is_right_on_a_gpu),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
