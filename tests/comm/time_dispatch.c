// Times the two exchanges of a DeepSeek-V4 layer between CPU ranks, over UCX and as MPI_Alltoallv
// of the same messages, in alternating rounds. Every token goes to every other rank.
//
//   mpirun -np 2 time_dispatch
#include "common/clock.h"
#include "common/log.h"
#include "common/median.h"
#include "kernels/dispatch.h"
#include "worker/comm/comm.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define ROUND_SECONDS 0.004
#define WAIT_SECONDS 60.0

enum {
    ROUNDS = 21,
    MOST_TOKENS = 512,
};

static const record_format V4 = {4096, ELEMENT_BF16, true, 6};

typedef struct rig {
    world job;
    comm *ucx;
    size_t room; // for each peer
    char *outbox, *inbox;
    parcel *outgoing, *incoming;
    int *counts, *offsets;
    // What is being timed:
    size_t bytes;
    parcel_sizes sizes;
} rig;

static void over_ucx(rig *self) {
    for (int peer = 0; peer < self->job.size; peer++) {
        self->outgoing[peer] = (parcel){self->outbox + peer * self->room, self->bytes};
        self->incoming[peer] = (parcel){self->inbox + peer * self->room,
                                        self->sizes == SIZES_VARY ? self->room : self->bytes};
    }
    comm_begin_exchange(self->ucx, self->outgoing, self->incoming, self->sizes);
    if (!comm_finish_exchange(self->ucx) && comm_check(self->ucx) != SHOAL_OK)
        world_abort();
}

// It is told the sizes that a dispatch learns from the messages.
static void over_mpi(rig *self) {
    for (int peer = 0; peer < self->job.size; peer++) {
        self->counts[peer] = peer == self->job.rank ? 0 : (int)self->bytes;
        self->offsets[peer] = (int)(peer * self->room);
    }
    MPI_Alltoallv(self->outbox, self->counts, self->offsets, MPI_BYTE, self->inbox, self->counts,
                  self->offsets, MPI_BYTE, MPI_COMM_WORLD);
}

// The floor: no link delivers the bytes for less than one copy.
static void in_memory(rig *self) {
    for (int peer = 0; peer < self->job.size; peer++)
        if (peer != self->job.rank)
            memcpy(self->inbox + peer * self->room, self->outbox + peer * self->room, self->bytes);
}

// Seconds for one, on the slowest rank.
static double time_round(rig *self, void (*move)(rig *), int repeats) {
    move(self);
    double start = clock_seconds();
    for (int i = 0; i < repeats; i++)
        move(self);
    double seconds = clock_seconds() - start, *all = NEW(double, (size_t)self->job.size);
    // This wait, unlike MPI's own, lets UCX finish what the others wait for.
    all[self->job.rank] = seconds;
    if (peers_gather(comm_peers(self->ucx), all, sizeof *all, "a round") != SHOAL_OK)
        world_abort();
    for (int peer = 0; peer < self->job.size; peer++)
        seconds = MAX(seconds, all[peer]);
    free(all);
    return seconds / repeats;
}

static void compare(rig *self, const char *name, int tokens, size_t bytes, parcel_sizes sizes) {
    void (*const movers[])(rig *) = {over_ucx, over_mpi, in_memory};
    self->bytes = bytes;
    self->sizes = sizes;
    int repeats = (int)ceil(ROUND_SECONDS / time_round(self, over_mpi, 4));
    double seconds[COUNT_OF(movers)][ROUNDS], medians[COUNT_OF(movers)];
    for (int round = 0; round < ROUNDS; round++)
        for (size_t i = 0; i < COUNT_OF(movers); i++)
            seconds[i][round] = time_round(self, movers[i], repeats);
    for (size_t i = 0; i < COUNT_OF(movers); i++)
        medians[i] = 1e6 * upper_median(seconds[i], ROUNDS);
    if (self->job.rank == 0)
        printf("%-8s %6d %9zu %9.1f %9.1f %6.2f %9.1f\n", name, tokens, bytes, medians[0],
               medians[1], medians[0] / medians[1], medians[2]);
}

int main(void) {
    rig self = {.room = (size_t)MOST_TOKENS * V4.width * element_bytes(V4.type)};
    world_join(&self.job, WAIT_SECONDS);
    log_start("time_dispatch", LOG_INFO, LOG_TEXT);
    if (world_meet(&self.job, WAIT_SECONDS) != SHOAL_OK)
        world_abort();
    size_t ranks = (size_t)self.job.size;
    if (ranks < 2) {
        status_set_message("start at least two ranks: mpirun -np 2 time_dispatch");
        world_abort();
    }
    device *dev;
    if (device_open_cpu(1, &dev) != SHOAL_OK ||
        comm_open(&self.job, (rank_set){0, 1, self.job.size}, TRANSPORT_UCX, dev, WAIT_SECONDS,
                  &self.ucx) != SHOAL_OK)
        world_abort();
    self.outbox = memset(memory_zeroed(2 * ranks, self.room), 1, 2 * ranks * self.room);
    self.inbox = self.outbox + ranks * self.room;
    self.outgoing = NEW(parcel, 2 * ranks);
    self.incoming = self.outgoing + ranks;
    self.counts = NEW(int, 2 * ranks);
    self.offsets = self.counts + ranks;

    if (self.job.rank == 0)
        printf("         tokens     bytes    UCX us    MPI us  ratio   copy us\n");
    static const int token_counts[] = {1, 4, 8, 32, 64, 96, 128, MOST_TOKENS};
    for (size_t i = 0; i < COUNT_OF(token_counts); i++) {
        int tokens = token_counts[i];
        compare(&self, "dispatch", tokens, message_bytes(V4, tokens), SIZES_VARY);
        compare(&self, "combine", tokens, self.room / MOST_TOKENS * tokens, SIZES_KNOWN);
    }
    comm_close(self.ucx);
    device_close(dev);
    free(self.outbox);
    free(self.outgoing);
    free(self.counts);
    world_leave(&self.job);
    return EXIT_SUCCESS;
}
