#include "worker/comm/peers.h"

#include "common/memory.h"
#include "worker/comm/activity.h"
#include "worker/comm/carrier.h"
#include "worker/comm/patience.h"

#include <mpi.h>
#include <stdlib.h>

typedef struct posted_message {
    MPI_Request request;
    int peer;
    bool incoming;
} posted_message;

typedef struct posted_messages {
    int count, finished; // the first so many
    posted_message messages[];
} posted_messages;

void peers_open(peers *members, int job_rank, rank_set set, double timeout) {
    size_t bytes = sizeof(posted_messages) + 2 * (size_t)set.count * sizeof(posted_message);
    *members = (peers){.rank = (job_rank - set.first) / set.stride,
                       .count = set.count,
                       .first = set.first,
                       .stride = set.stride,
                       .tag = set.stride,
                       .timeout = timeout,
                       .arrived_bytes = NEW(size_t, (size_t)set.count),
                       .posted = memory_zeroed(1, bytes)};
}

void peers_close(peers *members) {
    free(members->arrived_bytes);
    free(members->posted);
}

static MPI_Request *post(peers *members, int peer, bool incoming) {
    posted_message *message = &members->posted->messages[members->posted->count++];
    *message = (posted_message){.peer = peer, .incoming = incoming};
    return &message->request;
}

void peers_send(peers *members, int to, const void *data, size_t bytes) {
    MPI_Isend(data, (int)bytes, MPI_BYTE, peers_job_rank(members, to), members->tag, MPI_COMM_WORLD,
              post(members, to, false));
}

void peers_receive(peers *members, int from, void *data, size_t capacity) {
    MPI_Irecv(data, (int)capacity, MPI_BYTE, peers_job_rank(members, from), members->tag,
              MPI_COMM_WORLD, post(members, from, true));
}

static bool is_done(peers *members, posted_message *message) {
    int done, bytes;
    MPI_Status status;
    MPI_Test(&message->request, &done, &status);
    if (done && message->incoming) {
        MPI_Get_count(&status, MPI_BYTE, &bytes);
        members->arrived_bytes[message->peer] = (size_t)bytes;
    }
    return done;
}

bool peers_poll(peers *members) {
    posted_messages *posted = members->posted;
    for (; posted->finished < posted->count; posted->finished++)
        if (!is_done(members, &posted->messages[posted->finished]))
            return false;
    posted->count = posted->finished = 0;
    return true;
}

shoal_status peers_wait(peers *members, double spin_seconds, const char *what) {
    posted_messages *posted = members->posted;
    activity_await(what);
    for (patience wait = patience_for(members->timeout, spin_seconds);;) {
        ucx_progress(); // even if there is no need to wait: an idle leader calls it nowhere else
        if (peers_poll(members))
            break;
        if (patience_pause(&wait))
            continue;
        int late = peers_job_rank(members, posted->messages[posted->finished].peer);
        // A step learns of its failure only at its end, and may post its masks before that.
        posted->count = posted->finished = 0;
        return FAIL(SHOAL_DEADLINE_EXCEEDED, "waited %g s for rank %d in %s", members->timeout,
                    late, what);
    }
    activity_await(NULL);
    return SHOAL_OK;
}

bool peers_have_spoken(peers *members) {
    // A probe that finds nothing then looks at the links, and leaves what came to the next probe.
    int found = 0;
    for (int look = 0; look < 2 && !found; look++)
        MPI_Iprobe(MPI_ANY_SOURCE, members->tag, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    return found;
}

// Not a tree: sets are small, and a sleeping rank would hold up those below it.
shoal_status peers_broadcast(peers *members, void *data, size_t bytes, const char *what) {
    if (members->rank != 0)
        peers_receive(members, 0, data, bytes);
    else
        for (int peer = 1; peer < members->count; peer++)
            peers_send(members, peer, data, bytes);
    return peers_wait(members, BRIEF_SPIN, what);
}

shoal_status peers_gather(peers *members, void *all, size_t bytes, const char *what) {
    for (int peer = 0; peer < members->count; peer++) {
        if (peer == members->rank)
            continue;
        peers_receive(members, peer, (char *)all + (size_t)peer * bytes, bytes);
        peers_send(members, peer, (char *)all + (size_t)members->rank * bytes, bytes);
    }
    return peers_wait(members, STEP_SPIN, what);
}
