#include "worker/doctor/trial.h"

#include "common/clock.h"
#include "common/numbers.h"

#include <math.h>
#include <stdlib.h>

enum {
    SMALL_FLOATS = 16,
    ROW_FLOATS = 4096,
    CPU_LARGE_FLOATS = 1 << 20,
    GPU_LARGE_FLOATS = 1 << 24, // NVLink carries this in 0.2 ms
    SMALL_REPEATS = 10,
    ROUNDS = 4, // the best counts
    MOST_SUMMED_RANKS = 64,
};

typedef struct trial {
    const world *job;
    transport_kind kind;
    device *dev;
    double timeout;
    comm *members;
    size_t large_floats;
    float *outgoing, *incoming; // [large_floats], on the device
    float *on_host;
} trial;

// Small whole numbers, so that sums are exact in any order.
static float value_of(int rank, size_t index) {
    return (float)((index * 7 + (size_t)rank * 13) % 1021);
}

static shoal_status finish(trial *self) {
    TRY(comm_check(self->members));
    TRY(device_finish(self->dev, self->timeout));
    return comm_check(self->members);
}

static void fill(trial *self, size_t count) {
    for (size_t i = 0; i < count; i++)
        self->on_host[i] = value_of(self->job->rank, i);
    device_copy(self->dev, self->outgoing, self->on_host, count * sizeof(float));
    device_set_bytes(self->dev, self->incoming, 0xff, count * sizeof(float));
}

// `values` must be the sum of those of `senders`.
static shoal_status verify(trial *self, const float *values, size_t count, rank_set senders) {
    device_copy(self->dev, self->on_host, values, count * sizeof *values);
    TRY(finish(self));
    for (size_t i = 0; i < count; i++) {
        float expected = 0;
        for (int sender = 0; sender < senders.count; sender++)
            expected += value_of(senders.first + sender * senders.stride, i);
        if (self->on_host[i] != expected)
            return FAIL(SHOAL_DATA_LOSS, "value %zu of a message arrived as %g instead of %g", i,
                        self->on_host[i], expected);
    }
    return SHOAL_OK;
}

static void exchange(trial *self, size_t count) {
    parcel out = {self->outgoing, count * sizeof(float)}, in = {self->incoming, out.bytes};
    parcel outgoing[] = {out, out}, incoming[] = {in, in};
    comm_begin_exchange(self->members, outgoing, incoming, SIZES_KNOWN);
    comm_finish_exchange(self->members);
}

static void all_reduce(trial *self, size_t count) {
    comm_all_reduce(self->members, self->outgoing, count);
}

static shoal_status time_calls(trial *self, void (*call)(trial *, size_t), size_t count,
                               int repeats, double *seconds) {
    double best = INFINITY;
    for (int round = 0; round < ROUNDS; round++) {
        // A rank that came late would find the other's message half sent, and time only the rest.
        TRY(peers_gather(comm_peers(self->members), self->on_host, 1, "the start of a trial"));
        double began = clock_seconds();
        for (int repeat = 0; repeat < repeats; repeat++)
            call(self, count);
        TRY(finish(self));
        best = fmin(best, (clock_seconds() - began) / repeats);
    }
    *seconds = best;
    return SHOAL_OK;
}

static shoal_status open_members(trial *self, rank_set members) {
    comm_close(self->members);
    return comm_open(self->job, members, self->kind, self->dev, self->timeout, &self->members);
}

// -1 if the rank sits this round out.
static int peer_of(const world *job, pairing round) {
    int half = CEIL_DIV(job->size, 2);
    int peer = round == PAIR_NEAR ? job->rank ^ 1 : (job->rank + half) % (2 * half);
    return peer < job->size && (round == PAIR_NEAR || job->size > 2) ? peer : -1;
}

static shoal_status try_pair(trial *self, int peer, link_figures *figures) {
    int rank = self->job->rank;
    TRY(open_members(self, (rank_set){MIN(rank, peer), abs(rank - peer), 2}));
    fill(self, self->large_floats);
    TRY(finish(self));
    double latency, large_seconds;
    TRY(time_calls(self, exchange, SMALL_FLOATS, SMALL_REPEATS, &latency));
    TRY(time_calls(self, exchange, self->large_floats, 1, &large_seconds));
    TRY(verify(self, self->incoming, self->large_floats, (rank_set){peer, 1, 1}));
    *figures =
        (link_figures){peer, latency, (double)(self->large_floats * sizeof(float)) / large_seconds};
    return SHOAL_OK;
}

// Opening tries the link between every two ranks.
static shoal_status try_whole_job(trial *self, double *seconds) {
    rank_set all = {0, 1, self->job->size};
    TRY(open_members(self, all));
    if (all.count > MOST_SUMMED_RANKS)
        return SHOAL_OK;
    fill(self, ROW_FLOATS);
    all_reduce(self, ROW_FLOATS);
    TRY(verify(self, self->outgoing, ROW_FLOATS, all));
    device_set_bytes(self->dev, self->outgoing, 0, ROW_FLOATS * sizeof(float));
    return time_calls(self, all_reduce, ROW_FLOATS, SMALL_REPEATS, seconds);
}

static bool all_passed(const world *job, shoal_status status, transport_figures *figures) {
    if (status != SHOAL_OK)
        snprintf(figures->failure, sizeof figures->failure, "%.319s", status_message());
    int64_t passed = status == SHOAL_OK;
    world_least(job, &passed, 1);
    return passed;
}

static shoal_status allocate(trial *self) {
    TRY(device_allocate(self->dev, 2 * self->large_floats * sizeof(float),
                        (void **)&self->outgoing));
    self->incoming = self->outgoing + self->large_floats;
    self->on_host = NEW(float, self->large_floats);
    return SHOAL_OK;
}

bool trial_of_transport(const world *job, transport_kind kind, device *dev, double timeout,
                        transport_figures *figures) {
    trial self = {.job = job,
                  .kind = kind,
                  .dev = dev,
                  .timeout = timeout,
                  .large_floats = dev->kind == DEVICE_CUDA ? GPU_LARGE_FLOATS : CPU_LARGE_FLOATS};
    bool passed = all_passed(job, allocate(&self), figures) &&
                  all_passed(job, try_whole_job(&self, &figures->all_reduce_seconds), figures);
    for (pairing round = 0; passed && round < PAIRINGS; round++) {
        int peer = peer_of(job, round);
        shoal_status status = peer < 0 ? SHOAL_OK : try_pair(&self, peer, &figures->links[round]);
        passed = all_passed(job, status, figures);
    }
    // After a failure the memory may still be in use, and is left to the process's end.
    if (passed) {
        comm_close(self.members);
        device_release(dev, self.outgoing);
        free(self.on_host);
    }
    return passed;
}
