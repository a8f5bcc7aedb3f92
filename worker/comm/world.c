#include "worker/comm/world.h"

#include "common/log.h"
#include "worker/comm/patience.h"

#include <mpi.h>
#include <stdlib.h>

// MPI's own errors end the job: that is its default, and nothing here could go on after one.
void world_join(world *job, double timeout) {
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    *job = (world){.timeout = timeout};
    MPI_Comm_rank(MPI_COMM_WORLD, &job->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &job->size);
    MPI_Comm host;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, job->rank, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &job->local_rank);
    MPI_Comm_size(host, &job->local_size);
    MPI_Comm_free(&host);
}

void world_leave(void) {
    MPI_Finalize();
}

void world_abort(void) {
    log_error("%s", status_message());
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    _Exit(EXIT_FAILURE);
}

static bool await(const world *job, MPI_Request *request) {
    for (patience wait = patience_for(job->timeout, BRIEF_SPIN);;) {
        int done;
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
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INT64_T, MPI_MIN, MPI_COMM_WORLD, &request);
    if (!await(job, &request))
        give_up(job);
}

void world_gather(const world *job, void *all, size_t bytes) {
    MPI_Request request;
    MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD,
                   &request);
    if (!await(job, &request))
        give_up(job);
}
