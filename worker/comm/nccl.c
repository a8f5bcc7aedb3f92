// Collectives on GPU memory, in the device's stream, where a graph can capture them.
#include "worker/comm/transport.h"

#ifdef SHOAL_HAS_CUDA

#include "worker/comm/patience.h"

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <stdlib.h>

enum {
    LARGEST_TRIAL_FLOATS = 1 << 22
};

typedef struct nccl_transport {
    transport base;
    peers *members;
    device *dev;
    ncclComm_t nccl;
    // Exchanges run on a stream of their own, which leaves the device's at `begun` and is joined
    // to it again at `exchanged`.
    cudaStream_t exchanges;
    cudaEvent_t begun, exchanged;
    size_t *sizes; // [2][members->count]: of the outgoing parcels, then of the incoming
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
    for (patience wait = patience_for(self->members->timeout, STEP_SPIN);
         result == ncclInProgress;) {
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
    const float *own = values + (size_t)self->members->rank * count;
    return settle(self, ncclAllGather(own, values, count, ncclFloat, self->nccl, self->dev->stream),
                  "an all-gather");
}

static shoal_status on_gpu(cudaError_t error) {
    if (error != cudaSuccess)
        return FAIL(SHOAL_INTERNAL, "CUDA failed in an exchange: %s", cudaGetErrorString(error));
    return SHOAL_OK;
}

// NCCL's receives must name their exact size.
static shoal_status trade_sizes(nccl_transport *self, const parcel *outgoing, parcel *incoming) {
    peers *members = self->members;
    size_t *own = self->sizes, *others = self->sizes + members->count;
    for (int peer = 0; peer < members->count; peer++) {
        if (peer == members->rank)
            continue;
        own[peer] = outgoing[peer].bytes;
        peers_receive(members, peer, &others[peer], sizeof *others);
        peers_send(members, peer, &own[peer], sizeof *own);
    }
    TRY(peers_wait(members, STEP_SPIN, "an exchange of rows"));
    for (int peer = 0; peer < members->count; peer++)
        if (peer != members->rank)
            incoming[peer].bytes = others[peer];
    return SHOAL_OK;
}

static shoal_status begin_exchange(transport *base, const parcel *outgoing, parcel *incoming,
                                   parcel_sizes sizes) {
    nccl_transport *self = (nccl_transport *)base;
    if (sizes == SIZES_VARY)
        TRY(trade_sizes(self, outgoing, incoming));
    TRY(on_gpu(cudaEventRecord(self->begun, self->dev->stream)));
    TRY(on_gpu(cudaStreamWaitEvent(self->exchanges, self->begun, 0)));
    // The group's end reports the first failure of a call within it.
    ncclGroupStart();
    for (int peer = 0; peer < self->members->count; peer++) {
        parcel out = outgoing[peer], in = incoming[peer];
        if (peer != self->members->rank && out.bytes)
            ncclSend(out.data, out.bytes, ncclChar, peer, self->nccl, self->exchanges);
        if (peer != self->members->rank && in.bytes)
            ncclRecv(in.data, in.bytes, ncclChar, peer, self->nccl, self->exchanges);
    }
    TRY(settle(self, ncclGroupEnd(), "an exchange of rows"));
    return on_gpu(cudaEventRecord(self->exchanged, self->exchanges));
}

static shoal_status finish_exchange(transport *base) {
    nccl_transport *self = (nccl_transport *)base;
    return on_gpu(cudaStreamWaitEvent(self->dev->stream, self->exchanged, 0));
}

static shoal_status check(transport *base) {
    nccl_transport *self = (nccl_transport *)base;
    return settle(self, state_of(self), "a step");
}

// Aborting needs no peer, and loses nothing once the device has finished.
static void abort_transport(transport *base) {
    nccl_transport *self = (nccl_transport *)base;
    if (self->nccl)
        ncclCommAbort(self->nccl);
    self->nccl = NULL;
}

static void close_transport(transport *base) {
    nccl_transport *self = (nccl_transport *)base;
    abort_transport(base);
    if (self->begun)
        cudaEventDestroy(self->begun);
    if (self->exchanged)
        cudaEventDestroy(self->exchanged);
    if (self->exchanges)
        cudaStreamDestroy(self->exchanges);
    free(self->sizes);
    free(self);
}

// Its kernels go first: every other team waits for them.
static shoal_status make_stream(nccl_transport *self) {
    int lowest, highest;
    TRY(on_gpu(cudaDeviceGetStreamPriorityRange(&lowest, &highest)));
    TRY(on_gpu(cudaStreamCreateWithPriority(&self->exchanges, cudaStreamNonBlocking, highest)));
    TRY(on_gpu(cudaEventCreateWithFlags(&self->begun, cudaEventDisableTiming)));
    return on_gpu(cudaEventCreateWithFlags(&self->exchanged, cudaEventDisableTiming));
}

static shoal_status connect_ranks(nccl_transport *self) {
    // NCCL's status service would listen, without a key, on a fixed port.
    setenv("NCCL_RAS_ENABLE", "0", 0);
    struct {
        ncclUniqueId id;
        ncclResult_t result;
    } invitation = {0};
    if (self->members->rank == 0)
        invitation.result = ncclGetUniqueId(&invitation.id);
    TRY(peers_broadcast(self->members, &invitation, sizeof invitation, "NCCL's start"));
    TRY(settle(self, invitation.result, "its start"));

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t result = ncclCommInitRankConfig(&self->nccl, self->members->count, invitation.id,
                                                 self->members->rank, &config);
    return settle(self, result == ncclSuccess ? ncclInProgress : result, "its start");
}

// Links are made on first use, and which of them a collective uses depends on its size.
static shoal_status try_every_size(nccl_transport *self, float *values) {
    device_set_bytes(self->dev, values, 0, LARGEST_TRIAL_FLOATS * sizeof *values);
    for (size_t count = 1024; count <= LARGEST_TRIAL_FLOATS; count *= 8) {
        TRY(all_reduce(&self->base, values, count));
        TRY(all_gather(&self->base, values, count / (size_t)self->members->count));
    }
    if (device_finish(self->dev, self->members->timeout) != SHOAL_OK)
        return FAIL(SHOAL_UNAVAILABLE, "NCCL's first collectives failed: %s", status_message());
    return check(&self->base);
}

shoal_status nccl_transport_open(peers *members, device *dev, transport **opened) {
    nccl_transport *self = NEW(nccl_transport, 1);
    *self = (nccl_transport){
        .base = {all_reduce, all_gather, begin_exchange, finish_exchange, NULL, check,
                 close_transport, abort_transport},
        .members = members,
        .dev = dev,
        .sizes = NEW(size_t, 2 * (size_t)members->count),
    };
    *opened = &self->base;
    TRY(connect_ranks(self));
    TRY(make_stream(self));
    void *values;
    TRY(device_allocate(dev, LARGEST_TRIAL_FLOATS * sizeof(float), &values));
    // Freeing waits for the GPU, so after a failure it is left to the process's end.
    TRY(try_every_size(self, values));
    device_release(dev, values);
    return SHOAL_OK;
}

#else

shoal_status nccl_transport_open(peers *members, device *dev, transport **opened) {
    (void)members;
    *opened = NULL;
    return FAIL(SHOAL_FAILED_PRECONDITION, "cannot join %s to others: this build has no NCCL",
                dev->name);
}

#endif
