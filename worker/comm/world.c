#include "worker/comm/world.h"

#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "worker/comm/activity.h"
#include "worker/comm/carrier.h"
#include "worker/comm/patience.h"

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    // A greeting begins with its host's name. It is long enough for Open MPI to spread it over all
    // the links that it believes in.
    LONGEST_GREETING = 512 << 10,
    ALL_GREETINGS = 32 << 20, // in a large job they are shorter
    GREETING_TAG = 0,
    MOST_NAMED = 8,
    // Over a cut link, MPI waits for ever for the launcher. SIGALRM then ends the process.
    ABORT_SECONDS = 5,
    FINALIZE_SECONDS = 120,
};

// MPI's own errors end the job: that is its default, and nothing here could go on after one.
void world_join(world *job, double timeout) {
    // Without mpirun, MPI looks at the host itself, and an OpenCL driver may then take SIGUSR1.
    setenv("HWLOC_COMPONENTS", "-opencl", false);
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    *job = (world){.timeout = timeout};
    MPI_Comm_rank(MPI_COMM_WORLD, &job->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &job->size);
}

// Of the ranks whose greeting has not come, or who have not taken this rank's.
static shoal_status name_unmet(const world *job, const MPI_Request *requests, double seconds) {
    char list[96] = "";
    int unmet = 0;
    for (int peer = 0; peer < job->size; peer++) {
        if (requests[peer] == MPI_REQUEST_NULL && requests[job->size + peer] == MPI_REQUEST_NULL)
            continue;
        size_t used = strlen(list);
        if (++unmet <= MOST_NAMED)
            snprintf(list + used, sizeof list - used, "%s%d", used ? ", " : "", peer);
    }
    return FAIL(SHOAL_UNAVAILABLE, "rank %d on %s could not reach rank%s %s%s over MPI in %g s",
                job->rank, job->hosts[job->rank], unmet > 1 ? "s" : "", list,
                unmet > MOST_NAMED ? " and more" : "", seconds);
}

shoal_status world_meet(world *job, double seconds) {
    int size = job->size;
    int bytes = MAX(MIN(LONGEST_GREETING, ALL_GREETINGS / size), (int)sizeof *job->hosts);
    job->hosts = NEW(host_name, (size_t)size);
    gethostname(job->hosts[job->rank], sizeof *job->hosts - 1);
    // After a failure MPI may still write to these, so they are left to the process's end.
    char *greetings = NEW(char, (size_t)size *bytes);
    char *own = greetings + (size_t)job->rank * bytes;
    memcpy(own, job->hosts[job->rank], sizeof *job->hosts);
    MPI_Request *requests = NEW(MPI_Request, 2 * (size_t)size);
    requests[job->rank] = requests[size + job->rank] = MPI_REQUEST_NULL;
    for (int step = 1; step < size; step++) {
        int peer = (job->rank + step) % size;
        MPI_Irecv(greetings + (size_t)peer * bytes, bytes, MPI_BYTE, peer, GREETING_TAG,
                  MPI_COMM_WORLD, &requests[peer]);
        MPI_Isend(own, bytes, MPI_BYTE, peer, GREETING_TAG, MPI_COMM_WORLD, &requests[size + peer]);
    }
    int *finished = NEW(int, 2 * (size_t)size), count = 0;
    for (patience wait = patience_for(seconds, BRIEF_SPIN); count != MPI_UNDEFINED;) {
        MPI_Testsome(2 * size, requests, &count, finished, MPI_STATUSES_IGNORE);
        if (count == 0 && !patience_pause(&wait))
            return name_unmet(job, requests, seconds);
    }
    for (int peer = 0; peer < size; peer++) {
        memcpy(job->hosts[peer], greetings + (size_t)peer * bytes, sizeof *job->hosts - 1);
        bool is_neighbour = strcmp(job->hosts[peer], own) == 0;
        job->local_rank += is_neighbour && peer < job->rank;
        job->local_size += is_neighbour;
    }
    free(finished);
    free(requests);
    free(greetings);
    return SHOAL_OK;
}

void world_leave(world *job) {
    free(job->hosts);
    alarm(FINALIZE_SECONDS);
    MPI_Finalize();
}

void world_log_failure(void) {
    static atomic_flag logged = ATOMIC_FLAG_INIT;
    if (!activity.abandoned && !atomic_flag_test_and_set(&logged))
        log_error("%s", status_message());
}

void world_abort(void) {
    world_log_failure();
    alarm(ABORT_SECONDS);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    _Exit(EXIT_FAILURE);
}

static bool await(const world *job, MPI_Request *request) {
    for (patience wait = patience_for(job->timeout, BRIEF_SPIN);;) {
        int done;
        ucx_progress();
        MPI_Test(request, &done, MPI_STATUS_IGNORE);
        if (done || !patience_pause(&wait))
            return done;
    }
}

static _Noreturn void give_up(const world *job) {
    status_set_message("waited %g s for the group's other ranks", job->timeout);
    world_abort();
}

shoal_status world_agree(const world *job, shoal_status status) {
    if (job->paper)
        return status;
    int first_failed = status == SHOAL_OK ? job->size : job->rank;
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, &first_failed, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD, &request);
    if (!await(job, &request)) {
        if (status != SHOAL_OK)
            world_abort();
        give_up(job);
    }
    if (first_failed == job->rank)
        log_error("%s", status_message());
    return first_failed == job->size ? SHOAL_OK : SHOAL_ABORTED;
}

void world_least(const world *job, int64_t *values, int count) {
    if (job->paper)
        return;
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INT64_T, MPI_MIN, MPI_COMM_WORLD, &request);
    if (!await(job, &request))
        give_up(job);
}

void world_broadcast(const world *job, void *data, size_t bytes) {
    if (job->paper)
        return;
    MPI_Request request;
    MPI_Ibcast(data, (int)bytes, MPI_BYTE, 0, MPI_COMM_WORLD, &request);
    if (!await(job, &request))
        give_up(job);
}

void world_gather(const world *job, void *all, size_t bytes) {
    if (job->paper)
        return;
    MPI_Request request;
    MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD,
                   &request);
    if (!await(job, &request))
        give_up(job);
}
