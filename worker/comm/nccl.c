// Collectives on GPU memory, in the device's stream, where a graph can capture them.
#include "worker/comm/transport.h"

#ifdef SHOAL_HAS_CUDA

#include "worker/comm/patience.h"

#include <nccl.h>
#include <stdlib.h>

enum {
    LARGEST_TRIAL_FLOATS = 1 << 22
};

typedef struct nccl_transport {
    transport base;
    peers *team;
    device *dev;
    ncclComm_t nccl;
} nccl_transport;

static shoal_status failure(const nccl_transport *self, ncclResult_t result, const char *what) {
    return FAIL(SHOAL_UNAVAILABLE, "NCCL failed in %s: %s. %s", what, ncclGetErrorString(result),
                ncclGetLastError(self->nccl));
}

static ncclResult_t state_of(const nccl_transport *self) {
    ncclResult_t state, result = ncclCommGetAsyncError(self->nccl, &state);
    return result == ncclSuccess ? state : result;
}

// The communicator does not block, so that every wait can have a deadline. While a call is in
// progress its kernel is not yet in the stream, and nothing else may be launched.
static shoal_status settle(nccl_transport *self, ncclResult_t result, const char *what) {
    for (patience wait = patience_for(self->team->timeout, STEP_SPIN); result == ncclInProgress;) {
        if (!patience_pause(&wait))
            return FAIL(SHOAL_DEADLINE_EXCEEDED, "waited %g s for NCCL in %s", wait.limit, what);
        result = state_of(self);
    }
    return result == ncclSuccess ? SHOAL_OK : failure(self, result, what);
}

static shoal_status all_reduce(transport *base, float *values, size_t count) {
    nccl_transport *self = (nccl_transport *)base;
    return settle(
        self,
        ncclAllReduce(values, values, count, ncclFloat, ncclSum, self->nccl, self->dev->stream),
        "an all-reduce");
}

static shoal_status all_gather(transport *base, float *values, size_t count) {
    nccl_transport *self = (nccl_transport *)base;
    const float *own = values + (size_t)self->team->rank * count;
    return settle(self, ncclAllGather(own, values, count, ncclFloat, self->nccl, self->dev->stream),
                  "an all-gather");
}

static shoal_status check(transport *base) {
    nccl_transport *self = (nccl_transport *)base;
    return settle(self, state_of(self), "a step");
}

// Aborting needs no peer, and loses nothing once the device has finished.
static void close_transport(transport *base) {
    nccl_transport *self = (nccl_transport *)base;
    if (self->nccl)
        ncclCommAbort(self->nccl);
    free(self);
}

static shoal_status connect_ranks(nccl_transport *self) {
    // NCCL's status service would listen, without a key, on a fixed port.
    setenv("NCCL_RAS_ENABLE", "0", 0);
    struct {
        ncclUniqueId id;
        ncclResult_t result;
    } invitation = {0};
    if (self->team->rank == 0)
        invitation.result = ncclGetUniqueId(&invitation.id);
    TRY(peers_broadcast(self->team, &invitation, sizeof invitation, "NCCL's start"));
    TRY(settle(self, invitation.result, "its start"));

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t result = ncclCommInitRankConfig(&self->nccl, self->team->count, invitation.id,
                                                 self->team->rank, &config);
    return settle(self, result == ncclSuccess ? ncclInProgress : result, "its start");
}

// Links are made on first use, and which of them a collective uses depends on its size.
static shoal_status try_every_size(nccl_transport *self, float *values) {
    device_set_bytes(self->dev, values, 0, LARGEST_TRIAL_FLOATS * sizeof *values);
    for (size_t count = 1024; count <= LARGEST_TRIAL_FLOATS; count *= 8) {
        TRY(all_reduce(&self->base, values, count));
        TRY(all_gather(&self->base, values, count / (size_t)self->team->count));
    }
    if (device_finish(self->dev, self->team->timeout) != SHOAL_OK)
        return FAIL(SHOAL_UNAVAILABLE, "NCCL's first collectives failed: %s", status_message());
    return check(&self->base);
}

shoal_status nccl_transport_open(peers *team, device *dev, transport **opened) {
    nccl_transport *self = NEW(nccl_transport, 1);
    *self = (nccl_transport){{all_reduce, all_gather, check, close_transport}, team, dev, NULL};
    *opened = &self->base;
    TRY(connect_ranks(self));
    void *values;
    TRY(device_allocate(dev, LARGEST_TRIAL_FLOATS * sizeof(float), &values));
    // Freeing waits for the GPU, so after a failure it is left to the process's end.
    TRY(try_every_size(self, values));
    device_release(dev, values);
    return SHOAL_OK;
}

#else

shoal_status nccl_transport_open(peers *team, device *dev, transport **opened) {
    (void)team;
    *opened = NULL;
    return FAIL(SHOAL_FAILED_PRECONDITION, "cannot join %s to others: this build has no NCCL",
                dev->name);
}

#endif
