#include "worker/comm/comm.h"

#include "kernels/journal.h"
#include "worker/comm/transport.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct comm {
    peers ranks;
    device *dev;
    transport *tensors; // NULL in a team of one
    shoal_status failure;
    char failure_message[STATUS_MESSAGE_BYTES];
};

shoal_status comm_open(const world *job, int ranks, device *dev, double timeout, comm **team) {
    comm *self = *team = NEW(comm, 1);
    self->dev = dev;
    peers_open(&self->ranks, job->rank, ranks, timeout);
    if (ranks == 1)
        return SHOAL_OK;
    if (dev->kind == DEVICE_CUDA)
        return nccl_transport_open(&self->ranks, dev, &self->tensors);
    self->tensors = mpi_transport_open(&self->ranks);
    return SHOAL_OK;
}

void comm_close(comm *team) {
    if (!team)
        return;
    if (team->tensors)
        team->tensors->close(team->tensors);
    peers_close(&team->ranks);
    free(team);
}

static bool has_work(const comm *team, size_t count) {
    return team && team->tensors && count && !team->dev->measuring && team->failure == SHOAL_OK;
}

static void keep_failure(comm *team, shoal_status status) {
    team->failure = status;
    if (status != SHOAL_OK)
        snprintf(team->failure_message, sizeof team->failure_message, "%s", status_message());
}

void comm_all_reduce(comm *team, float *values, size_t count) {
    if (!has_work(team, count))
        return;
    journal_begin_collective(team->dev, "all_reduce", count * sizeof *values);
    keep_failure(team, team->tensors->all_reduce(team->tensors, values, count));
    journal_end(team->dev);
}

void comm_all_gather(comm *team, float *values, size_t count) {
    if (!has_work(team, count))
        return;
    journal_begin_collective(team->dev, "all_gather", count * sizeof *values);
    keep_failure(team, team->tensors->all_gather(team->tensors, values, count));
    journal_end(team->dev);
}

shoal_status comm_check(comm *team) {
    if (!team || !team->tensors)
        return SHOAL_OK;
    if (team->failure != SHOAL_OK)
        return FAIL(team->failure, "%s", team->failure_message);
    return team->tensors->check ? team->tensors->check(team->tensors) : SHOAL_OK;
}

shoal_status comm_announce(comm *team, const void *message, size_t bytes) {
    return peers_broadcast(&team->ranks, (void *)message, bytes, "the handing out of a step");
}

shoal_status comm_listen(comm *team, void *message, size_t capacity) {
    return peers_broadcast(&team->ranks, message, capacity, "the handing out of a step");
}

shoal_status comm_collect(comm *team, byte_array *bytes) {
    static const char what[] = "the collecting of a report";
    peers *ranks = &team->ranks;
    if (ranks->rank != 0) {
        peers_send(ranks, 0, &bytes->count, sizeof bytes->count);
        TRY(peers_wait(ranks, 0, what));
        peers_send(ranks, 0, bytes->items, bytes->count);
        return peers_wait(ranks, 0, what);
    }
    for (int peer = 1; peer < ranks->count; peer++) {
        size_t count = 0;
        peers_receive(ranks, peer, &count, sizeof count);
        TRY(peers_wait(ranks, 0, what));
        ARRAY_RESERVE(bytes, bytes->count + count + 1);
        peers_receive(ranks, peer, bytes->items + bytes->count, count);
        TRY(peers_wait(ranks, 0, what));
        bytes->count += count;
    }
    return SHOAL_OK;
}

void comm_allow_shared_gpu(const world *job) {
    char host_id[64];
    snprintf(host_id, sizeof host_id, "shoal-%d-%ld", job->rank, (long)getpid());
    setenv("NCCL_HOSTID", host_id, 1);
    setenv("NCCL_IB_DISABLE", "1", 0);
    if (job->local_size == job->size)
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}
