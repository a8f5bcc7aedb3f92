// Messages in host memory among some ranks of the job, over MPI. Post some, then wait for them all.
// Those between two ranks arrive in the order posted.
#pragma once

#include "common/status.h"

#include <stdbool.h>
#include <stddef.h>

// Ranks first, first + stride and so on, of the job.
typedef struct rank_set {
    int first, stride, count;
} rank_set;

enum {
    PIPELINE_TAG = 0 // no set's stride
};

// A leader that is itself waiting for a rank is left time to name it first.
#define LISTENER_PATIENCE 1.5

typedef struct peers {
    int rank, count; // in the set
    int first, stride;
    int tag; // of its messages: the stride, which keeps a rank's sets apart
    double timeout;
    size_t *arrived_bytes; // of the last message from each peer
    struct posted_messages *posted;
} peers;

void peers_open(peers *members, int job_rank, rank_set set, double timeout);
void peers_close(peers *members);

static inline int peers_job_rank(const peers *members, int peer) {
    return members->first + peer * members->stride;
}

// At most one send to each peer, and one receive from it, until all are done.
void peers_send(peers *members, int to, const void *data, size_t bytes);
void peers_receive(peers *members, int from, void *data, size_t capacity);

// Whether all that was posted is done. A long message moves only while its sender polls or waits.
bool peers_poll(peers *members);

// A failure names the rank that was late and `what` it was late for. The set is then unusable.
shoal_status peers_wait(peers *members, double spin_seconds, const char *what);

// Whether a peer has sent what this rank has not yet asked to receive.
bool peers_have_spoken(peers *members);

// From rank 0 to every other rank, for which `bytes` is the room that there is.
shoal_status peers_broadcast(peers *members, void *data, size_t bytes, const char *what);

// `all` is [count][bytes], and this rank has filled its own row.
shoal_status peers_gather(peers *members, void *all, size_t bytes, const char *what);
