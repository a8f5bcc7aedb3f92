#include "coordinator/jobs/queue.h"

#include "common/clock.h"
#include "common/log.h"
#include "coordinator/access/admission.h"
#include "coordinator/jobs/ffmpeg.h"
#include "coordinator/jobs/take.h"

#include <stdlib.h>

typedef struct chore {
    offload_job job;
    video_jobs *all;
    shoal_status (*work)(void *context);
    void (*done)(void *context, shoal_status status);
    void *context;
} chore;

static shoal_status do_chore(void *context) {
    const chore *task = context;
    return task->work(task->context);
}

static void end_chore(void *context, shoal_status status) {
    chore task = *(chore *)context;
    free(context);
    task.all->chores--;
    task.done(task.context, status);
}

void jobs_start_chore(video_jobs *all, offload *thread, shoal_status (*work)(void *context),
                      void (*done)(void *context, shoal_status status), void *context) {
    if (all->closing) {
        done(context, FAIL(SHOAL_UNAVAILABLE, "the coordinator is stopping"));
        return;
    }
    chore *task = NEW(chore, 1);
    *task = (chore){{do_chore, end_chore, task, .may_block = true}, all, work, done, context};
    all->chores++;
    offload_run(thread, &task->job);
}

shoal_status jobs_need_ffmpeg(video_jobs *all) {
    const settings *options = all->shared->options;
    atomic_bool never = false;
    if (!all->has_ffmpeg)
        TRY(ffmpeg_try(&(ffmpeg_run){.program = options->ffmpeg,
                                     .timeout = options->ffmpeg_timeout,
                                     .is_abandoned = &never}));
    all->has_ffmpeg = true;
    return SHOAL_OK;
}

char *jobs_folder(const video_jobs *all, const char *id) {
    return memory_format("%s/%s", all->root, id);
}

video_job *jobs_find(const video_jobs *all, const char *id) {
    for (size_t i = 0; i < all->list.count; i++)
        if (strcmp(all->list.items[i]->id, id) == 0)
            return all->list.items[i];
    return NULL;
}

// Whoever runs the cluster must be able to stop a job, but without keys everybody is that user.
bool job_is_visible(const video_jobs *all, const video_job *made, const account *payer) {
    bool sees_all =
        payer == accounts_default(all->shared->keys) && !all->shared->options->no_api_key;
    return made->is_stored && !made->is_deleted &&
           (sees_all || strcmp(made->owner, payer->key.name) == 0);
}

shoal_status jobs_find_for(const video_jobs *all, const account *payer, const char *id,
                           video_job **found) {
    *found = jobs_find(all, id);
    if (!*found || !job_is_visible(all, *found, payer))
        return FAIL(SHOAL_NOT_FOUND, "this key has no video '%.100s'", id);
    return SHOAL_OK;
}

int64_t job_disk_bytes(const video_job *made) {
    const int64_t record =
        4096 + (int64_t)made->prompt.count + 12 * (int64_t)made->prompt_ids.count;
    return record + (made->state == JOB_FAILED      ? 0
                     : made->state == JOB_COMPLETED ? made->output_bytes
                                                    : made->reserved_bytes);
}

// Of a job that may be gone by the time that it is done.
typedef struct record_chore {
    video_jobs *all;
    char id[JOB_ID_BYTES];
    char *folder;
    json_t *record;
    job_state state;
    bool was_stale;
    jobs_caller caller;
} record_chore;

static record_chore *new_record_chore(video_jobs *all, const video_job *made) {
    record_chore *task = NEW(record_chore, 1);
    task->all = all;
    memcpy(task->id, made->id, sizeof task->id);
    task->folder = jobs_folder(all, made->id);
    return task;
}

static void free_record_chore(record_chore *task) {
    json_decref(task->record);
    free(task->folder);
    free(task);
}

static shoal_status write_record(void *context) {
    const record_chore *task = context;
    TRY(store_write_record(task->folder, json_incref(task->record)));
    if (task->state >= JOB_COMPLETED)
        store_tidy(task->folder, task->state);
    return SHOAL_OK;
}

static void on_record_written(void *context, shoal_status status) {
    record_chore *task = context;
    video_job *made = jobs_find(task->all, task->id);
    if (made && status != SHOAL_OK && !task->all->closing) {
        if (!task->was_stale)
            log_warning("the record of %s is out of date: %s", made->id, status_message());
        made->is_stale = true;
    }
    free_record_chore(task);
}

void jobs_store(video_jobs *all, video_job *made) {
    record_chore *task = new_record_chore(all, made);
    task->record = job_to_json(made);
    task->state = made->state;
    task->was_stale = made->is_stale;
    made->is_stale = false;
    jobs_start_chore(all, all->disk, write_record, on_record_written, task);
}

static void stop(video_job *made) {
    if (made->take)
        take_let_go(made->take);
    if (made->payer && !job_is_finished(made))
        account_close_request(made->payer, 0);
}

void jobs_finish(video_jobs *all, video_job *made, shoal_status status) {
    free(made->error);
    made->error = memory_format("%s", status == SHOAL_OK ? "" : status_message());
    made->error_status = status;
    stop(made);
    made->state = status == SHOAL_OK ? JOB_COMPLETED : JOB_FAILED;
    made->finished_at = unix_seconds();
    jobs_store(all, made);
    if (status != SHOAL_OK) {
        all->totals.failed++;
        log_warning("%s failed: %s", made->id, made->error);
        return;
    }
    all->totals.completed++;
    histogram_add(&all->totals.whole_job, made->finished_at - made->created_at, 1);
    log_info("%s is complete: text %.2f s, denoising %.2f s, sound %.2f s, frames %.2f s", made->id,
             made->seconds[0], made->seconds[1], made->seconds[2], made->seconds[3]);
}

void jobs_forget(video_jobs *all, video_job *made) {
    stop(made);
    size_t index = 0;
    while (all->list.items[index] != made)
        index++;
    memmove(all->list.items + index, all->list.items + index + 1,
            (--all->list.count - index) * sizeof(video_job *));
    job_free(made);
}

static shoal_status remove_folder(void *context) {
    return store_remove(((const record_chore *)context)->folder);
}

static void on_removed(void *context, shoal_status status) {
    record_chore *task = context;
    video_job *made = jobs_find(task->all, task->id);
    if (status == SHOAL_OK) {
        task->all->totals.cancelled += !job_is_finished(made);
        jobs_forget(task->all, made);
    } else {
        made->is_deleted = false;
    }
    if (task->caller.done)
        task->caller.done(task->caller.context,
                          (jobs_outcome){status, .retry_seconds = USUAL_RETRY_SECONDS});
    free_record_chore(task);
}

void jobs_remove(video_jobs *all, video_job *made, jobs_caller caller) {
    record_chore *task = new_record_chore(all, made);
    task->caller = caller;
    made->is_deleted = true;
    if (made->take)
        take_let_go(made->take);
    jobs_start_chore(all, all->disk, remove_folder, on_removed, task);
}

static uint64_t last_turn(const video_jobs *all, const video_job *made) {
    return made->payer && made->payer->number < all->last_turns.count
               ? all->last_turns.items[made->payer->number]
               : 0;
}

// By the key's priority; then a job that lost its group; then the key that has waited longest.
static bool goes_before(const video_jobs *all, const video_job *one, const video_job *other) {
    int64_t priority = one->payer ? one->payer->key.limits.priority : 0;
    int64_t other_priority = other->payer ? other->payer->key.limits.priority : 0;
    if (priority != other_priority)
        return priority < other_priority;
    if (!one->saved_passes != !other->saved_passes)
        return one->saved_passes;
    return last_turn(all, one) < last_turn(all, other);
}

video_job *jobs_take_turn(video_jobs *all) {
    video_job *next = NULL;
    for (size_t i = 0; i < all->list.count; i++) {
        video_job *made = all->list.items[i];
        if (made->state == JOB_QUEUED && made->is_stored && !made->is_deleted &&
            strcmp(made->model_type, all->model->model_type) == 0 &&
            (!next || goes_before(all, made, next)))
            next = made;
    }
    if (next && next->payer) {
        while (all->last_turns.count <= next->payer->number)
            ARRAY_PUSH(&all->last_turns, 0);
        all->last_turns.items[next->payer->number] = ++all->turns;
    }
    return next;
}
