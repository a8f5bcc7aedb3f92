#include "client/cli/slurm.h"

#include "client/cli/launch.h"
#include "client/cli/process.h"
#include "client/cli/signals.h"
#include "common/capture.h"
#include "common/clock.h"
#include "common/numbers.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// In the order of the `launcher` setting's choices; CMakeLists.txt makes them from deploy/slurm/.
static const char *const scripts[] = {
#include "mpirun.sbatch.inc"
    ,
#include "srun.sbatch.inc"
};

static const double COMMAND_SECONDS = 120;
static const double OUTPUT_POLL_SECONDS = 0.1;
// The controller is asked soon after anything has happened, and then more and more rarely.
static const double FIRST_QUERY_SECONDS = 0.2, LONGEST_QUERY_SECONDS = 15;
static const double CONTROLLER_SILENCE_SECONDS = 600;

typedef struct batch_job {
    char id[24];
    char state[32]; // as squeue names it
    char *log_path;
    int log; // -1 until the job has made it
    int stop_requests;
} batch_job;

static shoal_status run_sbatch(string_array *words, batch_job *job) {
    ARRAY_PUSH(words, NULL);
    char *answer;
    TRY(capture_output((const char *const *)words->items, COMMAND_SECONDS, &answer));
    bool has_id = sscanf(answer, "%23[0-9]", job->id) == 1;
    if (!has_id)
        status_set_message("sbatch answered '%.200s' instead of a job id", answer);
    free(answer);
    return has_id ? SHOAL_OK : SHOAL_UNAVAILABLE;
}

// sbatch reads `%` in a path as a pattern.
static char *output_flag(const char *folder) {
    byte_array flag = {0};
    bytes_append_text(&flag, "--output=");
    for (const char *at = folder; *at; at++)
        bytes_append(&flag, *at == '%' ? "%%" : at, *at == '%' ? 2 : 1);
    bytes_append_text(&flag, "/slurm-%j.out");
    return flag.items;
}

static shoal_status submit(const char *command, settings values, settings_user user,
                           const char *folder, batch_job *job) {
    char *self;
    TRY(process_find_beside("shoal", &self));
    setenv("SHOAL", self, true);
    free(self);
    unsetenv("SHOAL_SLURM");
    values.given[SETTING_slurm] = values.given[SETTING_launcher] = NULL;

    int script = memfd_create("script", 0);
    if (script < 0 || dprintf(script, "%s", scripts[values.launcher]) < 0)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "cannot write the job's script: %s", strerror(errno));
    string_array words = {0};
    words_append(&words, "sbatch", "--parsable", "--open-mode=append", NULL);
    if (launch_ranks_asked(&values))
        ARRAY_PUSH(&words,
                   memory_format("--ntasks=%d", launch_ranks_asked(&values) * (int)values.groups));
    for (int index = 0; index < values.tail_count; index++)
        words_append(&words, values.tail[index], NULL);
    ARRAY_PUSH(&words, output_flag(folder));
    ARRAY_PUSH(&words, memory_format("/proc/self/fd/%d", script));
    words_append(&words, command, NULL);
    settings_forward(&values, user, &words);
    shoal_status status = run_sbatch(&words, job);
    string_array_free(&words);
    close(script);
    return status;
}

// True if there was any.
static bool show_output(batch_job *job) {
    if (job->log < 0)
        job->log = open(job->log_path, O_RDONLY | O_CLOEXEC);
    bool has_news = false;
    char block[4096];
    for (ssize_t size; job->log >= 0 && (size = read(job->log, block, sizeof block)) > 0;) {
        fwrite(block, 1, (size_t)size, stdout);
        has_news = true;
    }
    fflush(stdout);
    return has_news;
}

static bool is_in(const batch_job *job, const char *states) {
    return *job->state && strstr(states, job->state);
}

static bool has_ended(const batch_job *job) {
    return is_in(job, "COMPLETED CANCELLED FAILED TIMEOUT NODE_FAIL PREEMPTED OUT_OF_MEMORY "
                      "BOOT_FAIL DEADLINE");
}

static shoal_status query(batch_job *job) {
    const char *argv[] = {"squeue",         "--noheader", "--states=all", "--jobs", job->id,
                          "--format=%T %r", NULL};
    char *answer, state[sizeof job->state];
    TRY(capture_output(argv, COMMAND_SECONDS, &answer));
    bool is_listed = sscanf(answer, "%31s", state) == 1;
    if (is_listed && strcmp(state, job->state) != 0) {
        memcpy(job->state, state, sizeof state);
        if (is_in(job, "PENDING") && !strstr(answer, " None"))
            log_info("job %s waits for:%s", job->id, answer + strlen(state));
    }
    free(answer);
    return is_listed ? SHOAL_OK : FAIL(SHOAL_NOT_FOUND, "squeue does not list it");
}

// A running job's script is `shoal` itself, which drains on SIGTERM.
static void ask_to_stop(batch_job *job) {
    bool drains = ++job->stop_requests == 1 && query(job) == SHOAL_OK && is_in(job, "RUNNING");
    const char *drain[] = {"scancel", "--batch", "--signal=TERM", job->id, NULL};
    const char *cancel[] = {"scancel", job->id, NULL};
    char *answer;
    if (capture_output(drains ? drain : cancel, COMMAND_SECONDS, &answer) == SHOAL_OK)
        free(answer);
    else
        log_warning("%s", status_message());
}

static shoal_status follow(batch_job *job, int signals) {
    double last_event = clock_seconds(), last_query = 0, last_answer = last_event;
    while (!has_ended(job)) {
        poll(&(struct pollfd){signals, POLLIN, 0}, 1, (int)(1e3 * OUTPUT_POLL_SECONDS));
        double now = clock_seconds();
        for (int number; (number = signals_next(signals));)
            if (number != SIGCHLD && number != SIGUSR1) {
                ask_to_stop(job);
                last_event = now;
            }
        if (show_output(job))
            last_event = now;
        double pause = MIN(FIRST_QUERY_SECONDS + (now - last_event) / 2, LONGEST_QUERY_SECONDS);
        if (now < last_query + pause)
            continue;
        if (query(job) == SHOAL_OK)
            last_answer = now;
        else if (job->stop_requests > 1 || now > last_answer + CONTROLLER_SILENCE_SECONDS)
            return FAIL(SHOAL_UNAVAILABLE, "lost sight of job %s: %s", job->id, status_message());
        last_query = clock_seconds();
    }
    show_output(job);
    if (is_in(job, "COMPLETED") || (job->stop_requests && is_in(job, "CANCELLED")))
        return SHOAL_OK;
    return FAIL(SHOAL_ABORTED, "job %s ended as %s; its log is %s", job->id, job->state,
                job->log_path);
}

shoal_status slurm_run(const char *command, const settings *values, settings_user user,
                       const char *folder) {
    int signals;
    TRY(signals_watch(&signals));
    batch_job job = {.log = -1};
    shoal_status status = submit(command, *values, user, folder, &job);
    if (status == SHOAL_OK) {
        job.log_path = memory_format("%s/slurm-%s.out", folder, job.id);
        log_info("submitted job %s; its log is %s", job.id, job.log_path);
        status = follow(&job, signals);
    }
    if (job.log >= 0)
        close(job.log);
    close(signals);
    free(job.log_path);
    return status;
}
