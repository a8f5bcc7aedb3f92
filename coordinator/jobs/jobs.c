// Opens and closes the jobs, learns the model from the groups, and keeps the deadlines.
#include "coordinator/jobs/jobs.h"

#include "common/clock.h"
#include "common/log.h"
#include "common/path.h"
#include "coordinator/access/accounts.h"
#include "coordinator/jobs/order.h"
#include "coordinator/jobs/take.h"
#include "coordinator/loop/timer.h"

#include <stdlib.h>
#include <unistd.h>

#define TICK_SECONDS 0.5

static bool tells_of_model(const Worker__Register *facts) {
    return facts->max_context && facts->vocab_size && order_check_limits(facts->video) == SHOAL_OK;
}

static bool are_same_limits(Worker__VideoLimits one, Worker__VideoLimits other) {
    byte_array first = {0}, second = {0};
    one.tokenizer_path = other.tokenizer_path;
    wire_pack(&one.base, &first);
    wire_pack(&other.base, &second);
    bool same = view_equals(view_of_bytes(&first), view_of_bytes(&second));
    free(first.items);
    free(second.items);
    return same;
}

static shoal_status check_group(void *context, const Worker__Register *facts) {
    const video_jobs *all = context;
    if (!facts->ready)
        return SHOAL_OK;
    TRY(order_check_limits(facts->video));
    if (!tells_of_model(facts) || facts->dp != 1)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "a video group must be one team, with a vocab_size and a max_context");
    const team_array *groups = teams_of_video(router_teams(all->shared->routes));
    for (size_t i = 0; i < groups->count; i++) {
        const Worker__Register *other = groups->items[i]->facts;
        if (other->ready && (other->max_context != facts->max_context ||
                             !are_same_limits(*other->video, *facts->video)))
            return FAIL(SHOAL_FAILED_PRECONDITION,
                        "its limits of size, length or prompt differ from those of group %s",
                        other->group_id);
    }
    return SHOAL_OK;
}

// Requests go on using the name that the first group gave the checkpoint.
static void on_group(void *context, team *member) {
    video_jobs *all = context;
    Worker__Register facts = *member->facts;
    bool is_known = all->model && all->model->checkpoint == facts.checkpoint;
    if (!tells_of_model(&facts) || (is_known && !facts.ready))
        return;
    if (is_known)
        facts.model_name = all->model->model_name;
    wire_arena arena = {0}; // the name may be in the old one
    all->model = wire_copy(&arena, &facts.base);
    wire_arena_free(&all->model_arena);
    all->model_arena = arena;
    takes_start(all);
}

static bool has_group_for(const video_jobs *all, const video_job *made) {
    const team_array *groups = teams_of_video(router_teams(all->shared->routes));
    for (size_t i = 0; i < groups->count; i++)
        if (team_takes_requests(groups->items[i]) &&
            strcmp(groups->items[i]->facts->model_type, made->model_type) == 0)
            return true;
    return false;
}

static void tend(video_jobs *all, video_job *made) {
    const settings *options = all->shared->options;
    if (job_is_finished(made) && unix_seconds() >= made->finished_at + options->video_keep)
        jobs_remove(all, made, (jobs_caller){0});
    else if (made->is_stale)
        jobs_store(all, made);
    if (job_is_finished(made))
        return;
    if (made->state == JOB_RUNNING || has_group_for(all, made) || !made->last_had_group)
        made->last_had_group = clock_seconds();
    else if (clock_seconds() - made->last_had_group > options->video_hold_timeout)
        jobs_finish(all, made,
                    FAIL(SHOAL_UNAVAILABLE, "no video group came within --video-hold-timeout, %g s",
                         options->video_hold_timeout));
}

static void on_tick(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor;
    (void)what;
    video_jobs *all = context;
    for (size_t i = 0; i < all->list.count; i++)
        if (all->list.items[i]->is_stored && !all->list.items[i]->is_deleted)
            tend(all, all->list.items[i]);
    takes_sweep(all);
    takes_start(all);
}

static int compare_ages(const void *a, const void *b) {
    return strcmp((*(video_job *const *)a)->id, (*(video_job *const *)b)->id);
}

static void take_up(video_jobs *all, video_job *made) {
    const account_list *keys = accounts_list(all->shared->keys);
    for (size_t i = 0; i < keys->count; i++)
        if (strcmp(keys->items[i]->key.name, made->owner) == 0)
            made->payer = keys->items[i];
    if (job_is_finished(made))
        return;
    if (made->payer)
        made->payer->open.requests++;
    if (made->finished_outputs == made->order.outputs)
        jobs_finish(all, made, SHOAL_OK);
}

static shoal_status load(video_jobs *all) {
    TRY(offload_start_serial(all->shared->loop, &all->disk));
    TRY(store_claim(all->root, &all->lock));
    TRY(store_load(all->root, &all->list));
    if (all->list.count)
        qsort(all->list.items, all->list.count, sizeof(video_job *), compare_ages);
    size_t unfinished = 0;
    for (size_t i = 0; i < all->list.count; i++) {
        take_up(all, all->list.items[i]);
        unfinished += !job_is_finished(all->list.items[i]);
    }
    if (unfinished)
        log_info("%zu unfinished video job%s in %s", unfinished, unfinished == 1 ? "" : "s",
                 all->root);
    return SHOAL_OK;
}

// Absolute, so that ffmpeg cannot take it for an option or a protocol.
static char *choose_root(const char *given, const char *run_path) {
    char *usual = memory_format("%s/videos", run_path);
    char *root = path_absolute(given ? given : usual);
    free(usual);
    return root;
}

shoal_status jobs_open(const service *shared, const char *run_path, video_jobs **opened) {
    video_jobs *all = *opened = NEW(video_jobs, 1);
    all->shared = shared;
    all->lock = -1;
    all->root = choose_root(shared->options->video_dir, run_path);
    all->tick = timer_every(shared->loop, TICK_SECONDS, on_tick, all);
    teams_listen_to_video(
        router_teams(shared->routes),
        (video_listener){check_group, on_group, takes_on_report, takes_on_lost, all});
    // A cluster that only ever serves text neither gets the folder nor fails for want of it.
    if (!shared->options->video_dir && access(all->root, F_OK) != 0)
        return SHOAL_OK;
    shoal_status status = load(all);
    if (status == SHOAL_OK || shared->model->is_absent)
        return status;
    log_warning("this cluster can make no video: %s", status_message());
    all->unusable = memory_format("%s", status_message());
    return SHOAL_OK;
}

void jobs_stop(video_jobs *all) {
    if (!all)
        return;
    all->closing = true;
    offload_stop(all->disk);
}

void jobs_close(video_jobs *all) {
    if (!all)
        return;
    takes_sweep(all);
    for (size_t i = 0; i < all->list.count; i++)
        job_free(all->list.items[i]);
    if (all->lock >= 0)
        close(all->lock);
    prompt_reader_free(&all->prompts);
    wire_arena_free(&all->model_arena);
    event_free(all->tick);
    free(all->list.items);
    free(all->takes.items);
    free(all->last_turns.items);
    free(all->unusable);
    free(all->root);
    free(all);
}

bool jobs_are_settled(const video_jobs *all, double seconds) {
    for (size_t i = 0; i < all->list.count && seconds > 0; i++)
        if (all->list.items[i]->take && job_seconds_left(all->list.items[i]) <= seconds)
            return false;
    return !all->chores;
}

const video_totals *jobs_totals(const video_jobs *all) {
    return &all->totals;
}
