#include "worker/comm/peers.h"

#include "common/memory.h"
#include "worker/comm/activity.h"
#include "worker/comm/carrier.h"
#include "worker/comm/patience.h"

#include <limits.h>
#include <mpi.h>
#include <stdlib.h>

enum {
    PIECE_BYTES = 1 << 30
};

// MPI counts in an int, so a longer message is one element of a type of its own.
typedef struct byte_run {
    int count;
    MPI_Datatype type;
} byte_run;

typedef struct posted_message {
    MPI_Request request;
    byte_run run;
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

static byte_run run_of(size_t bytes) {
    if (bytes <= INT_MAX)
        return (byte_run){(int)bytes, MPI_BYTE};
    int lengths[] = {(int)(bytes / PIECE_BYTES), (int)(bytes % PIECE_BYTES)};
    MPI_Aint starts[] = {0, (MPI_Aint)(bytes - bytes % PIECE_BYTES)};
    MPI_Datatype parts[] = {MPI_DATATYPE_NULL, MPI_BYTE}, whole;
    MPI_Type_contiguous(PIECE_BYTES, MPI_BYTE, &parts[0]);
    MPI_Type_create_struct(2, lengths, starts, parts, &whole);
    MPI_Type_free(&parts[0]);
    MPI_Type_commit(&whole);
    return (byte_run){1, whole};
}

static posted_message *post(peers *members, int peer, bool incoming, size_t bytes) {
    posted_message *message = &members->posted->messages[members->posted->count++];
    *message = (posted_message){.run = run_of(bytes), .peer = peer, .incoming = incoming};
    return message;
}

void peers_send(peers *members, int to, const void *data, size_t bytes) {
    posted_message *message = post(members, to, false, bytes);
    MPI_Isend(data, message->run.count, message->run.type, peers_job_rank(members, to),
              members->tag, MPI_COMM_WORLD, &message->request);
}

void peers_receive(peers *members, int from, void *data, size_t capacity) {
    posted_message *message = post(members, from, true, capacity);
    MPI_Irecv(data, message->run.count, message->run.type, peers_job_rank(members, from),
              members->tag, MPI_COMM_WORLD, &message->request);
}

static bool is_done(peers *members, posted_message *message) {
    int done;
    MPI_Status status;
    MPI_Test(&message->request, &done, &status);
    if (done && message->incoming) {
        MPI_Count bytes;
        MPI_Get_elements_x(&status, MPI_BYTE, &bytes);
        members->arrived_bytes[message->peer] = (size_t)bytes;
    }
    if (done && message->run.type != MPI_BYTE)
        MPI_Type_free(&message->run.type);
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
