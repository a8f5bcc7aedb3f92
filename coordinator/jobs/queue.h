// What the files of this folder share: the list of jobs, and the changes of a job's state.
#pragma once

#include "coordinator/jobs/jobs.h"
#include "coordinator/jobs/prompts.h"
#include "coordinator/jobs/store.h"

struct video_jobs {
    const service *shared;
    char *root;
    char *unusable; // why the folder cannot be had, or NULL
    job_array list; // oldest first
    ARRAY(struct take *) takes;
    const Worker__Register *model; // a group's, in the arena; NULL until one has come
    wire_arena model_arena;
    ARRAY(uint64_t) last_turns; // by account number: when it last had a group, in turns
    uint64_t turns;
    struct event *tick;
    size_t chores; // that are not done, on any thread
    bool closing;
    video_totals totals;

    // One thread does all that concerns records and saved steps, so that it happens in order.
    offload *disk; // NULL until there is a store, or a job
    // These are that thread's.
    int lock; // -1 until the folder is claimed
    prompt_reader prompts;
    bool has_ffmpeg;
};

// As offload_run, on a pool of one thread, but never on the loop.
void jobs_start_chore(video_jobs *all, offload *thread, shoal_status (*work)(void *context),
                      void (*done)(void *context, shoal_status status), void *context);

// For chores on the disk's thread.
shoal_status jobs_need_ffmpeg(video_jobs *all);

// The caller frees it.
char *jobs_folder(const video_jobs *all, const char *id);

// NULL if it is no more.
video_job *jobs_find(const video_jobs *all, const char *id);

// NOT_FOUND unless the job exists for this key.
shoal_status jobs_find_for(const video_jobs *all, const account *payer, const char *id,
                           video_job **found);
bool job_is_visible(const video_jobs *all, const video_job *made, const account *payer);

int64_t job_disk_bytes(const video_job *made);

// Brings its record up to date, in the background.
void jobs_store(video_jobs *all, video_job *made);

// Completes it if `status` is OK, and otherwise fails it with the thread's message.
void jobs_finish(video_jobs *all, video_job *made, shoal_status status);

// Takes it off the list and frees it, leaving the disk alone.
void jobs_forget(video_jobs *all, video_job *made);

// Stops it and removes it from the disk, and then calls `caller` if that has a function.
void jobs_remove(video_jobs *all, video_job *made, jobs_caller caller);

// The queued job that a free group is to get, or NULL.
video_job *jobs_take_turn(video_jobs *all);

// 0 if it is not known.
double job_seconds_left(const video_job *made);

Shoal__Video *job_describe(const video_jobs *all, const video_job *made, wire_arena *arena);
