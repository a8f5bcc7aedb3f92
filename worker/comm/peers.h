// Messages in host memory between the ranks of a team, over MPI. Post some, then wait for them all.
// Those between two ranks arrive in the order posted.
#pragma once

#include "common/status.h"

#include <stddef.h>

typedef struct peers {
    int rank, count;
    int first; // rank 0's number in the job
    double timeout;
    struct posted_messages *posted;
} peers;

void peers_open(peers *team, int job_rank, int count, double timeout);
void peers_close(peers *team);

// At most one send to each peer, and one receive from it, between waits.
void peers_send(peers *team, int to, const void *data, size_t bytes);
void peers_receive(peers *team, int from, void *data, size_t capacity);

// A failure names the rank that was late and `what` it was late for. The team is then unusable.
shoal_status peers_wait(peers *team, double spin_seconds, const char *what);

// From rank 0 to every other rank, for which `bytes` is the room that there is.
shoal_status peers_broadcast(peers *team, void *data, size_t bytes, const char *what);
