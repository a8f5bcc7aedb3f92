// Collectives made of a carrier's messages. Libraries choose the order of a reduction by its size,
// and a sum's bits must not depend on the batch; so ranks exchange their terms and each adds them.
//
// The host waits for a GPU before it sends. If the carrier cannot reach the GPU's memory, messages
// pass through pinned memory.
#include "kernels/operations.h"
#include "worker/comm/patience.h"
#include "worker/comm/transport.h"

#include <stdlib.h>

// Long messages move only while both ends poll, so a wait spins for as long as a slow link needs.
#define SLOW_BYTES_PER_SECOND 20e6

enum {
    PIECE_FLOATS = 1 << 17, // of a collective, from each rank at a time
};

typedef struct carried_transport {
    transport base;
    carrier *messages;
    peers *members;
    device *dev;
    bool staged;
    void *staging;
    size_t staging_bytes, staging_wanted;
    parcel *staged_outgoing, *staged_incoming; // [members->count]
    // Of the exchange that has begun:
    parcel *incoming;
    parcel_sizes sizes;
    size_t most_bytes;
    // Of the collectives:
    parcel *own_pieces, *other_pieces; // [members->count]
    float *terms;                      // on the device, [members->count][PIECE_FLOATS]
} carried_transport;

// Ranks begin with different peers, so that no one link has all the first messages.
static int nth_peer(const carried_transport *self, int n) {
    return (self->members->rank + n) % self->members->count;
}

// Peers that are sent the same data share its copy.
static bool repeats_last(const carried_transport *self, const parcel *outgoing, int n) {
    parcel own = outgoing[nth_peer(self, n)], last = outgoing[nth_peer(self, n - 1)];
    return n > 1 && own.data == last.data && own.bytes == last.bytes;
}

static size_t total_bytes(const carried_transport *self, const parcel *outgoing,
                          const parcel *incoming) {
    size_t bytes = 0;
    for (int n = 1; n < self->members->count; n++)
        bytes += outgoing[nth_peer(self, n)].bytes + incoming[nth_peer(self, n)].bytes;
    return bytes;
}

static void expect(transport *base, const parcel *outgoing, const parcel *incoming) {
    carried_transport *self = (carried_transport *)base;
    size_t bytes = total_bytes(self, outgoing, incoming);
    self->staging_wanted = MAX(self->staging_wanted, bytes);
}

// What has been measured is allocated by the first step that warms up.
static shoal_status reserve_staging(carried_transport *self) {
    if (self->staging && self->staging_wanted <= self->staging_bytes)
        return SHOAL_OK;
    TRY(device_finish(self->dev, self->members->timeout));
    device_release_host(self->dev, self->staging);
    TRY(device_allocate_host(self->dev, self->staging_wanted, &self->staging));
    self->staging_bytes = self->staging_wanted;
    return SHOAL_OK;
}

static shoal_status stage(carried_transport *self, const parcel *outgoing, const parcel *incoming) {
    expect(&self->base, outgoing, incoming);
    TRY(reserve_staging(self));
    char *next = self->staging;
    for (int n = 1; n < self->members->count; n++) {
        int peer = nth_peer(self, n);
        self->staged_incoming[peer] = (parcel){next, incoming[peer].bytes};
        next += incoming[peer].bytes;
        if (repeats_last(self, outgoing, n)) {
            self->staged_outgoing[peer] = self->staged_outgoing[nth_peer(self, n - 1)];
            continue;
        }
        self->staged_outgoing[peer] = (parcel){next, outgoing[peer].bytes};
        device_copy(self->dev, next, outgoing[peer].data, outgoing[peer].bytes);
        next += outgoing[peer].bytes;
    }
    return SHOAL_OK;
}

static shoal_status begin_exchange(transport *base, const parcel *outgoing, parcel *incoming,
                                   parcel_sizes sizes) {
    carried_transport *self = (carried_transport *)base;
    self->incoming = incoming;
    self->sizes = sizes;
    self->most_bytes = total_bytes(self, outgoing, incoming);
    if (self->staged) {
        TRY(stage(self, outgoing, incoming));
        outgoing = self->staged_outgoing;
        incoming = self->staged_incoming;
    }
    if (self->dev->kind != DEVICE_CPU)
        TRY(device_finish(self->dev, self->members->timeout));
    for (int n = 1; n < self->members->count; n++)
        if (sizes == SIZES_VARY || incoming[nth_peer(self, n)].bytes)
            self->messages->receive(self->messages, nth_peer(self, n), incoming[nth_peer(self, n)]);
    for (int n = 1; n < self->members->count; n++)
        if (sizes == SIZES_VARY || outgoing[nth_peer(self, n)].bytes)
            self->messages->send(self->messages, nth_peer(self, n), outgoing[nth_peer(self, n)]);
    return SHOAL_OK;
}

static shoal_status finish(carried_transport *self, const char *what) {
    double spin = STEP_SPIN + (double)self->most_bytes / SLOW_BYTES_PER_SECOND;
    TRY(self->messages->wait(self->messages, spin, what));
    for (int n = 1; n < self->members->count; n++) {
        int peer = nth_peer(self, n);
        parcel *arrived = &self->incoming[peer];
        if (self->sizes == SIZES_VARY)
            arrived->bytes = self->messages->arrived_bytes(self->messages, peer);
        if (self->staged)
            device_copy(self->dev, arrived->data, self->staged_incoming[peer].data, arrived->bytes);
    }
    return SHOAL_OK;
}

static shoal_status finish_exchange(transport *base) {
    return finish((carried_transport *)base, "an exchange of rows");
}

// Sends `own` to every peer, and receives each one's into its row of `rows`.
static shoal_status share(carried_transport *self, float *own, float *rows, size_t stride,
                          size_t count, const char *what) {
    for (int peer = 0; peer < self->members->count; peer++) {
        self->own_pieces[peer] = (parcel){own, count * sizeof *own};
        self->other_pieces[peer] = (parcel){rows + (size_t)peer * stride, count * sizeof *own};
    }
    TRY(begin_exchange(&self->base, self->own_pieces, self->other_pieces, SIZES_KNOWN));
    return finish(self, what);
}

static shoal_status all_reduce(transport *base, float *values, size_t count) {
    carried_transport *self = (carried_transport *)base;
    int ranks = self->members->count;
    if (ranks > MAX_PARTIES)
        return FAIL(SHOAL_UNIMPLEMENTED, "an all-reduce among more than %d ranks needs NCCL",
                    MAX_PARTIES);
    for (size_t first = 0; first < count; first += PIECE_FLOATS) {
        size_t piece = MIN(count - first, PIECE_FLOATS);
        TRY(share(self, values + first, self->terms, piece, piece, "an all-reduce"));
        combine_rows_args sum = {.count = 1,
                                 .term_count = ranks,
                                 .term_type = ELEMENT_F32,
                                 .output = {values + first, ELEMENT_F32, (int)piece}};
        for (int rank = 0; rank < ranks; rank++)
            sum.terms[rank] = self->other_pieces[rank].data;
        sum.terms[self->members->rank] = values + first;
        op_combine_rows(self->dev, &sum);
    }
    return SHOAL_OK;
}

static shoal_status all_gather(transport *base, float *values, size_t count) {
    carried_transport *self = (carried_transport *)base;
    float *own = values + (size_t)self->members->rank * count;
    for (size_t first = 0; first < count; first += PIECE_FLOATS)
        TRY(share(self, own + first, values + first, count, MIN(count - first, PIECE_FLOATS),
                  "an all-gather"));
    return SHOAL_OK;
}

static void close_transport(transport *base) {
    carried_transport *self = (carried_transport *)base;
    self->messages->close(self->messages);
    device_release(self->dev, self->terms);
    device_release_host(self->dev, self->staging);
    free(self->own_pieces);
    free(self);
}

shoal_status carried_transport_open(carrier_opener *open_carrier, peers *members, device *dev,
                                    transport **opened) {
    size_t ranks = (size_t)members->count, term_bytes = ranks * PIECE_FLOATS * sizeof(float);
    carried_transport *self = NEW(carried_transport, 1);
    parcel *parcels = NEW(parcel, 4 * ranks);
    *self = (carried_transport){
        .base = {all_reduce, all_gather, begin_exchange, finish_exchange, expect, NULL,
                 close_transport, NULL},
        .members = members,
        .dev = dev,
        .staging_wanted = 2 * term_bytes,
        .own_pieces = parcels,
        .other_pieces = parcels + ranks,
        .staged_outgoing = parcels + 2 * ranks,
        .staged_incoming = parcels + 3 * ranks,
    };
    *opened = &self->base;
    TRY(open_carrier(members, &self->messages));
    self->staged = dev->kind != DEVICE_CPU && !self->messages->reaches_gpu_memory;
    return device_allocate(dev, term_bytes, (void **)&self->terms);
}
