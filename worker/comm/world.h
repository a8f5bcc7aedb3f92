// The MPI job: one group. Every rank makes these calls in the same order, from its first thread.
// They serve the start and the end, so a rank that does not come in time ends the job, with a
// message.
#pragma once

#include "common/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef char host_name[68];

typedef struct world {
    int rank, size;
    int local_rank, local_size; // among the ranks of this host
    double timeout;             // seconds that a call waits for the other ranks
    host_name *hosts;           // [size]
    // If set, the job is on paper: this rank is alone, with no MPI, and the calls below do nothing.
    struct paper_links *paper;
} world;

void world_join(world *job, double timeout);

// Comes next. Every rank sends to every other, so that a dead link shows at once, and by name; this
// fills in the hosts and the local rank. After a failure there is only world_abort.
shoal_status world_meet(world *job, double seconds);

void world_leave(world *job);

// Logs this thread's status message, once, unless it only follows from the group's being given up.
void world_log_failure(void);
// Does that, and ends every rank.
_Noreturn void world_abort(void);

// OK if every rank brings OK. Otherwise the lowest rank that failed logs its message, and all get
// ABORTED: a cause is told once, however many ranks meet it.
shoal_status world_agree(const world *job, shoal_status status);

// Replaces each value with the least that any rank has.
void world_least(const world *job, int64_t *values, int count);

// From the first rank to the others.
void world_broadcast(const world *job, void *data, size_t bytes);

// `all` is [size][bytes], and this rank has filled its own row.
void world_gather(const world *job, void *all, size_t bytes);
