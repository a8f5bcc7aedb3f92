// MPI as a carrier. It is never given GPU memory: a CUDA-aware MPI can deadlock beside NCCL.
#include "worker/comm/carrier.h"

#include <stdlib.h>

typedef struct mpi_carrier {
    carrier base;
    peers *members;
} mpi_carrier;

static peers *members_of(carrier *base) {
    return ((mpi_carrier *)base)->members;
}

static void send_message(carrier *base, int to, parcel message) {
    peers_send(members_of(base), to, message.data, message.bytes);
}

static void receive_message(carrier *base, int from, parcel room) {
    peers_receive(members_of(base), from, room.data, room.bytes);
}

static shoal_status wait_for_messages(carrier *base, double spin_seconds, const char *what) {
    return peers_wait(members_of(base), spin_seconds, what);
}

static size_t arrived_bytes(carrier *base, int from) {
    return members_of(base)->arrived_bytes[from];
}

static void close_carrier(carrier *base) {
    free(base);
}

shoal_status mpi_carrier_open(peers *members, carrier **opened) {
    mpi_carrier *self = NEW(mpi_carrier, 1);
    *self = (mpi_carrier){
        {send_message, receive_message, wait_for_messages, arrived_bytes, close_carrier, false},
        members};
    *opened = &self->base;
    return SHOAL_OK;
}
