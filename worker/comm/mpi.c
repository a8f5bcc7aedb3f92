// Collectives on host memory. MPI's own reductions choose their order by size, and a sum's bits
// must not depend on the batch; so ranks exchange their terms and each adds them up.
#include "common/numbers.h"
#include "worker/comm/patience.h"
#include "worker/comm/transport.h"

#include <stdlib.h>
#include <string.h>

enum {
    PIECE_FLOATS = 1 << 17, // from each rank at a time
    LANES = 16,             // a fixed trip count, which the compiler turns into vectors
};

typedef struct mpi_transport {
    transport base;
    peers *team;
    float *terms; // [ranks][PIECE_FLOATS]
} mpi_transport;

// Sends this rank's row of `rows` to every peer, and receives theirs.
static shoal_status exchange(peers *team, float *rows, size_t stride, size_t count,
                             const char *what) {
    for (int peer = 0; peer < team->count; peer++)
        if (peer != team->rank)
            peers_receive(team, peer, rows + (size_t)peer * stride, count * sizeof *rows);
    for (int step = 1; step < team->count; step++)
        peers_send(team, (team->rank + step) % team->count, rows + (size_t)team->rank * stride,
                   count * sizeof *rows);
    return peers_wait(team, STEP_SPIN, what);
}

static void add(float *restrict sums, const float *restrict terms, size_t count) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (size_t lane = 0; lane < LANES; lane++)
            sums[i + lane] += terms[i + lane];
    for (; i < count; i++)
        sums[i] += terms[i];
}

static shoal_status all_reduce(transport *base, float *values, size_t count) {
    mpi_transport *self = (mpi_transport *)base;
    for (size_t first = 0; first < count; first += PIECE_FLOATS) {
        size_t piece = MIN(count - first, PIECE_FLOATS);
        float *sums = values + first;
        memcpy(self->terms + (size_t)self->team->rank * piece, sums, piece * sizeof *sums);
        TRY(exchange(self->team, self->terms, piece, piece, "an all-reduce"));
        memcpy(sums, self->terms, piece * sizeof *sums);
        for (int rank = 1; rank < self->team->count; rank++)
            add(sums, self->terms + (size_t)rank * piece, piece);
    }
    return SHOAL_OK;
}

static shoal_status all_gather(transport *base, float *values, size_t count) {
    mpi_transport *self = (mpi_transport *)base;
    for (size_t first = 0; first < count; first += PIECE_FLOATS)
        TRY(exchange(self->team, values + first, count, MIN(count - first, PIECE_FLOATS),
                     "an all-gather"));
    return SHOAL_OK;
}

static void close_transport(transport *base) {
    free(((mpi_transport *)base)->terms);
    free(base);
}

transport *mpi_transport_open(peers *team) {
    mpi_transport *self = NEW(mpi_transport, 1);
    self->base =
        (transport){.all_reduce = all_reduce, .all_gather = all_gather, .close = close_transport};
    self->team = team;
    self->terms = NEW(float, (size_t)team->count *PIECE_FLOATS);
    return &self->base;
}
