// For test_peer_memory.py: mpirun -np N check_peer_memory CIRCLE_RANKS..., on the CPU, where a
// served step never takes the graphs' way through peer memory.
#include "../models/must.h"
#include "common/log.h"
#include "kernels/journal.h"
#include "worker/comm/neighbours.h"
#include "worker/experts/dispatch.h"

#include <stdio.h>
#include <stdlib.h>

#define WAIT_SECONDS 60.0

enum {
    WIDTH = 32,
    HIDDEN = 16,
    EXPERTS = 12,
    PICKS = 3,
    SHARED_ROWS = 8, // the most that peer memory takes
    MOST_ROWS = 12,
    LAYERS = 60,
};

static void fill(float *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        values[i] = (float)drand48() - 0.5f;
}

// The results of layers of random sizes, and how many deliveries those took.
static int run_layers(const world *job, device *dev, int circle_ranks, float *results) {
    comm *rail;
    must(comm_open(job, (rank_set){0, 1, job->size}, TRANSPORT_UCX, dev, WAIT_SECONDS, &rail));
    must(comm_use_peer_memory(rail, job, circle_ranks));
    device_arena buffers = {0};
    dispatch_shape shape = {.format = {.width = WIDTH, .type = ELEMENT_F32, .pick_count = PICKS},
                            .team = job->rank,
                            .teams = job->size,
                            .team_ranks = 1,
                            .layers = 1,
                            .max_rows = MOST_ROWS,
                            .draft_rows = SHARED_ROWS};
    dispatcher *dispatch = dispatcher_open(rail, dev, shape, &buffers);
    must(arena_commit(&buffers, dev));
    must(dispatcher_prepare(dispatch));

    srand48(job->rank);
    _Alignas(64) float matrices[EXPERTS][WIDTH * HIDDEN], input[MOST_ROWS * WIDTH];
    float weights[MOST_ROWS * PICKS];
    int32_t picks[MOST_ROWS * PICKS];
    expert table[EXPERTS] = {0};
    for (int id = 0; id < EXPERTS; id++) {
        fill(matrices[id], COUNT_OF(matrices[id]));
        matrix in = {matrices[id], NULL, MATRIX_F32, HIDDEN, WIDTH};
        if (rank_of_expert(id, job->size, EXPERTS) == job->rank)
            table[id] = (expert){in, in, {matrices[id], NULL, MATRIX_F32, WIDTH, HIDDEN}};
    }
    experts_args args = {.count = MOST_ROWS,
                         .input = {input, ELEMENT_F32, WIDTH},
                         .limit = INFINITY,
                         .pick_count = PICKS,
                         .picks = picks,
                         .weights = weights,
                         .table = table,
                         .expert_count = EXPERTS,
                         .routed_hidden = HIDDEN,
                         .output = {results, ELEMENT_F32, WIDTH}};
    dev->measuring = true;
    dispatcher_begin_step(dispatch, true, false);
    dispatcher_begin(dispatch, NULL, &args);
    dispatcher_finish(dispatch);
    must(device_reserve_scratch(dev));

    journal work = {0};
    dev->journal = &work;
    for (int layer = 0; layer < LAYERS; layer++) {
        args.count = 1 + layer * 5 % MOST_ROWS;
        args.output.data = results + layer * MOST_ROWS * WIDTH;
        fill(input, COUNT_OF(input));
        fill(weights, COUNT_OF(weights));
        for (size_t i = 0; i < COUNT_OF(picks); i++)
            picks[i] = (int32_t)(lrand48() % (EXPERTS + 1)) - 1;
        dispatcher_begin_step(dispatch, layer % 7 != 0, false);
        dispatcher_begin(dispatch, NULL, &args);
        dispatcher_finish(dispatch);
    }
    dev->journal = NULL;
    must(comm_check(rail));
    must(device_finish(dev, WAIT_SECONDS));
    int deliveries = 0;
    for (size_t i = 0; i < work.entries.count; i++)
        deliveries += !strcmp(work.entries.items[i].name, "delivery");
    must(world_agree(job, SHOAL_OK));
    free(work.entries.items);
    dispatcher_close(dispatch);
    arena_release(&buffers, dev);
    comm_close(rail);
    return deliveries;
}

static shoal_status (*true_sum)(transport *self, float *values, size_t count);
static bool misleads;

static shoal_status add_up_wrongly(transport *self, float *values, size_t count) {
    TRY(true_sum(self, values, count));
    values[count - 1] += misleads && count > 1000 ? 1 : 0;
    return SHOAL_OK;
}

// One word differs, on the last rank alone.
static bool is_used_despite_a_difference(const world *job, device *dev) {
    peers members;
    transport *trusted;
    neighbours *near;
    peers_open(&members, job->rank, (rank_set){0, 1, job->size}, WAIT_SECONDS);
    must(carried_transport_open(mpi_carrier_open, &members, dev, &trusted));
    true_sum = trusted->all_reduce;
    trusted->all_reduce = add_up_wrongly;
    misleads = job->rank == job->size - 1;
    must(neighbours_open(job, &members, dev, MAX_PEERS, trusted, &near));
    bool is_used = near != NULL;
    neighbours_close(near);
    trusted->close(trusted);
    peers_close(&members);
    return is_used;
}

int main(int count, char **arguments) {
    world job;
    world_join(&job, WAIT_SECONDS);
    log_start("check_peer_memory", LOG_INFO, LOG_TEXT);
    must(world_meet(&job, WAIT_SECONDS));
    device *dev;
    must(device_open_cpu(1, &dev));
    static _Alignas(64) uint32_t results[2][LAYERS * MOST_ROWS * WIDTH];
    int without = run_layers(&job, dev, 1, (float *)results[0]), filled = 0;
    for (size_t i = 0; i < COUNT_OF(results[0]); i++)
        filled += isnormal(float_from_bits(results[0][i]));
    for (int i = 1; i < count; i++) {
        memset(results[1], 0, sizeof results[1]);
        int with = run_layers(&job, dev, (int)strtol(arguments[i], NULL, 10), (float *)results[1]);
        printf("circles of %s: %s results (%d values), %d deliveries against %d\n", arguments[i],
               memcmp(results[0], results[1], sizeof results[0]) ? "other" : "the same", filled,
               with, without);
    }
    printf("after a difference: %s\n", is_used_despite_a_difference(&job, dev) ? "used" : "unused");
    device_close(dev);
    world_leave(&job);
    return EXIT_SUCCESS;
}
