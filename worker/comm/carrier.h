// Messages that the host sends and waits for: at most one to each peer, and one from it, between
// waits. A carrier's own structure begins with this one.
#pragma once

#include "worker/comm/comm.h"

typedef struct carrier carrier;

struct carrier {
    void (*send)(carrier *self, int to, parcel message);
    void (*receive)(carrier *self, int from, parcel room);
    // A failure names the rank that was late and `what` it was late for.
    shoal_status (*wait)(carrier *self, double spin_seconds, const char *what);
    // Of the last message from that peer, after the wait.
    size_t (*arrived_bytes)(carrier *self, int from);
    void (*close)(carrier *self);
    bool reaches_gpu_memory;
};

// *opened is set, and is to be closed, even on failure.
typedef shoal_status carrier_opener(peers *members, carrier **opened);
carrier_opener mpi_carrier_open, ucx_carrier_open;

// When a transfer is done here, the peer may still lack this rank's answer, or the end of a message
// that a socket had no room for. UCX sends those only when called, so waits for anything else do.
void ucx_progress(void);
