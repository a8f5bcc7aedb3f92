#include "worker/comm/peers.h"

#include "common/memory.h"
#include "worker/comm/patience.h"

#include <mpi.h>
#include <stdlib.h>

enum {
    TEAM_TAG = 1
};

typedef struct posted_messages {
    int count;
    struct {
        MPI_Request request;
        int peer;
    } messages[];
} posted_messages;

void peers_open(peers *team, int job_rank, int count, double timeout) {
    size_t bytes = sizeof *team->posted + 2 * (size_t)count * sizeof *team->posted->messages;
    *team = (peers){.rank = job_rank % count,
                    .count = count,
                    .first = job_rank - job_rank % count,
                    .timeout = timeout,
                    .posted = memory_zeroed(1, bytes)};
}

void peers_close(peers *team) {
    free(team->posted);
}

static MPI_Request *post(peers *team, int peer) {
    posted_messages *posted = team->posted;
    posted->messages[posted->count].peer = peer;
    return &posted->messages[posted->count++].request;
}

void peers_send(peers *team, int to, const void *data, size_t bytes) {
    MPI_Isend(data, (int)bytes, MPI_BYTE, team->first + to, TEAM_TAG, MPI_COMM_WORLD,
              post(team, to));
}

void peers_receive(peers *team, int from, void *data, size_t capacity) {
    MPI_Irecv(data, (int)capacity, MPI_BYTE, team->first + from, TEAM_TAG, MPI_COMM_WORLD,
              post(team, from));
}

shoal_status peers_wait(peers *team, double spin_seconds, const char *what) {
    posted_messages *posted = team->posted;
    int count = posted->count;
    posted->count = 0;
    patience wait = patience_for(team->timeout, spin_seconds);
    for (int i = 0; i < count;) {
        int done;
        MPI_Test(&posted->messages[i].request, &done, MPI_STATUS_IGNORE);
        if (done)
            i++;
        else if (!patience_pause(&wait))
            return FAIL(SHOAL_DEADLINE_EXCEEDED, "waited %g s for rank %d in %s", team->timeout,
                        team->first + posted->messages[i].peer, what);
    }
    return SHOAL_OK;
}

// Not a tree: teams are small, and a sleeping rank would hold up those below it.
shoal_status peers_broadcast(peers *team, void *data, size_t bytes, const char *what) {
    if (team->rank != 0)
        peers_receive(team, 0, data, bytes);
    else
        for (int peer = 1; peer < team->count; peer++)
            peers_send(team, peer, data, bytes);
    return peers_wait(team, BRIEF_SPIN, what);
}
