// What carries a team's tensors. A transport's own structure begins with this one.
#pragma once

#include "kernels/device.h"
#include "worker/comm/peers.h"

typedef struct transport transport;

struct transport {
    shoal_status (*all_reduce)(transport *self, float *values, size_t count);
    shoal_status (*all_gather)(transport *self, float *values, size_t count);
    // Failures that come after a call has returned. NULL if there are none.
    shoal_status (*check)(transport *self);
    void (*close)(transport *self);
};

transport *mpi_transport_open(peers *team);

// *opened is set, and is to be closed, even on failure.
shoal_status nccl_transport_open(peers *team, device *dev, transport **opened);
