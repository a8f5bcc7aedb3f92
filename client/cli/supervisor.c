#include "client/cli/supervisor.h"

#include "client/cli/launch.h"
#include "client/cli/process.h"
#include "client/cli/remote.h"
#include "client/cli/restart.h"
#include "client/cli/signals.h"
#include "common/clock.h"
#include "common/json_file.h"
#include "common/numbers.h"
#include "common/run_dir.h"

#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const double START_POLL_SECONDS = 0.02;
static const double STATUS_CALL_SECONDS = 2;
static const double STATUS_POLL_SECONDS = 0.5;
// For a program that was told to exit, before harsher means. Two such waits in a row must fit in
// the ten seconds after scancel.
static const double EXIT_SECONDS = 4;
// For the launcher of a dead group, which a cut link or a stopped rank can hang.
static const double DEAD_LAUNCHER_SECONDS = 2;
// For a living group to find a coordinator that has moved, and register.
static const double RETURN_SECONDS = 5;

typedef struct supervisor {
    const settings *values;
    launch_plan plan;
    shoal_channel *channel;
    // The coordinator, which --join leaves out; then each group's launcher, or --renew's one child.
    child *children;
    restart *restarts; // [child_count]
    int child_count;
    struct pollfd *watched; // [child_count + 1]
    int signals;
    int stop_requests;
    relay_mode relay;
    bool ready;
    bool leaving;     // the groups have been asked to
    bool terminating; // the children have been told to end, so their ends are no news
    char *failure;    // the first cause
} supervisor;

static void set_relay(supervisor *self, relay_mode mode) {
    self->relay = settings_log_level(self->values) == LOG_DEBUG ? RELAY_EVERYTHING : mode;
}

// Makes this thread's message the cause of the cluster's end, unless it has one.
static void note_failure(supervisor *self) {
    if (!self->failure)
        self->failure = memory_format("%s", status_message());
}

static bool coordinator_runs(const supervisor *self) {
    return self->children[0].pid != 0;
}

static bool a_group_runs(const supervisor *self) {
    for (int index = 1; index < self->child_count; index++)
        if (self->children[index].pid)
            return true;
    return false;
}

static bool a_child_runs(const supervisor *self) {
    return coordinator_runs(self) || a_group_runs(self);
}

static bool a_restart_is_due(const supervisor *self, int first, int end) {
    for (int index = first; index < end; index++)
        if (self->restarts[index].due)
            return true;
    return false;
}

// The index of the child whose present group has this id, or 0.
static int child_of(const supervisor *self, const char *id) {
    for (int index = 1; index < self->child_count; index++)
        if (launch_is_group(&self->plan, index - 1, self->restarts[index].life, id))
            return index;
    return 0;
}

// Whether the run directory's file is this coordinator's, and not that of another or an earlier
// one.
static bool coordinator_wrote(const supervisor *self, const char *name) {
    json_t *published;
    if (json_file_read(self->values->run_dir, name, &published) != SHOAL_OK)
        return false;
    bool ours = json_integer_value(json_object_get(published, "pid")) == self->children[0].pid;
    json_decref(published);
    return ours;
}

static void note_loss(supervisor *self, const Shoal__LostGroup *lost) {
    int index = child_of(self, lost->id);
    if (index && self->children[index].pid && !self->restarts[index].kill_at)
        self->restarts[index].kill_at = clock_seconds() + DEAD_LAUNCHER_SECONDS;
}

// A coordinator cannot give up a group that stopped before it started, since it has never heard of
// it. Absence is counted in surveys, so that a pause of this process is not blamed on a group.
static void note_absences(supervisor *self) {
    double patience = self->values->team_timeout + RETURN_SECONDS;
    for (int index = 1; index < self->child_count && self->ready && !self->values->renew; index++) {
        restart *state = &self->restarts[index];
        if (!self->children[index].pid || !state->came_up || state->kill_at ||
            ++state->absences * STATUS_POLL_SECONDS <= patience)
            continue;
        log_warning("%s has not come back to the coordinator within %g s",
                    self->children[index].name, patience);
        state->kill_at = clock_seconds();
    }
}

typedef struct group_count {
    int ready;  // of those that this process started
    int guests; // those that others started, in any state
    bool is_known;
} group_count;

// Also notes which children have come up, and which groups the coordinator has given up.
static group_count survey_groups(supervisor *self) {
    shoal_call *call = shoal_call_new(self->channel, STATUS_CALL_SECONDS);
    Shoal__StatusRequest request = SHOAL__STATUS_REQUEST__INIT;
    const Shoal__StatusReply *reply;
    group_count count = {0};
    if (shoal_get_status(call, &request, &reply) == SHOAL_OK) {
        count.is_known = true;
        restart_note_up(&self->restarts[0]);
        for (size_t index = 0; index < reply->n_groups; index++) {
            const Shoal__GroupStatus *group = reply->groups[index];
            self->restarts[child_of(self, group->id)].absences = 0;
            if (strncmp(group->id, self->plan.mark, strlen(self->plan.mark)) != 0) {
                count.guests++;
            } else if (strcmp(group->state, "ready") == 0) {
                count.ready++;
                restart_note_up(&self->restarts[child_of(self, group->id)]);
            }
        }
        for (size_t index = 0; index < reply->n_lost_groups; index++)
            note_loss(self, reply->lost_groups[index]);
    }
    shoal_call_free(call);
    return count;
}

// A coordinator is kept for the groups that have joined it, too.
static bool has_work(supervisor *self) {
    bool has_groups = a_group_runs(self) || a_restart_is_due(self, 1, self->child_count);
    if (self->values->join)
        return has_groups;
    if (!coordinator_runs(self))
        return has_groups && a_restart_is_due(self, 0, 1);
    return has_groups || survey_groups(self).guests > 0;
}

static void signal_groups(const supervisor *self, int number) {
    for (int index = 1; index < self->child_count; index++)
        if (self->children[index].pid)
            kill(self->children[index].pid, number);
}

static bool may_restart(const supervisor *self, int index) {
    return self->ready && !self->stop_requests &&
           !(index && (self->leaving || self->values->renew));
}

// This thread's message says why the child ended, or could not start.
static void note_death(supervisor *self, int index) {
    char *cause = memory_format("%s", status_message());
    const char *what = index ? "a group" : "the coordinator";
    restart *next = &self->restarts[index];
    if (may_restart(self, index) && restart_plan(next, self->values)) {
        log_warning("%s is lost, and starts again in %g s: %s", what, next->delay, cause);
    } else if (self->ready && index && has_work(self)) {
        log_warning("a group is lost, and the others go on: %s", cause);
    } else {
        status_set_message("%s", cause);
        note_failure(self);
    }
    free(cause);
}

// A user's mpiruns on a host share one scratch folder, which each removes if it is empty, also
// while another is making it. Where that happens in a restart, the next one follows anyway.
static bool lost_race_to_start(const supervisor *self, int index) {
    enum {
        MOST_TRIES = 3
    };
    const char *notice = self->children[index].first_notice;
    return !self->ready && !self->stop_requests && self->restarts[index].life < MOST_TRIES &&
           notice && strstr(notice, "A call to mkdir was unable");
}

static shoal_status launch_child(supervisor *self, int index) {
    restart_begin_life(&self->restarts[index]);
    child *started = &self->children[index];
    child_free(started);
    *started = (child){.output = -1};
    if (index == 0)
        return launch_coordinator(&self->plan, started);
    if (self->values->renew)
        return launch_jobs(&self->plan, started);
    return launch_group(&self->plan, index - 1, self->restarts[index].life, started);
}

static void note_end(supervisor *self, int index, int wait_status) {
    child *ended = &self->children[index];
    // A launcher that was killed leaves its ranks behind, and a stopped one cannot end by itself.
    if (self->ready && wait_status != 0)
        process_kill_session(ended->pid);
    ended->pid = 0;
    ended->wait_status = wait_status;
    child_relay(ended, self->relay);
    bool was_given_up = self->restarts[index].kill_at != 0;
    self->restarts[index].kill_at = 0;
    // scancel signals every process of a job at once.
    bool is_cancelled = self->stop_requests > 0 && getenv("SLURM_JOB_ID");
    if (self->terminating || is_cancelled || (self->ready && wait_status == 0 && !was_given_up))
        return;
    if (lost_race_to_start(self, index)) {
        if (launch_child(self, index) != SHOAL_OK)
            note_death(self, index);
        return;
    }
    child_explain_end(ended);
    // Open MPI can crash while it cleans up, when every request has been answered.
    bool is_drained = self->stop_requests && !self->values->join && !coordinator_runs(self);
    if (index && is_drained && WIFSIGNALED(wait_status))
        log_warning("on the way out, %s", status_message());
    else
        note_death(self, index);
}

// Ends the launchers of dead groups and starts what is due. Returns the seconds until it next must.
static double tend_children(supervisor *self) {
    double next = INFINITY;
    for (int index = 0; index < self->child_count; index++) {
        restart *state = &self->restarts[index];
        bool is_late = state->life > 1 && !state->came_up &&
                       clock_seconds() > state->began + self->values->start_timeout;
        if (index && is_late && self->children[index].pid && !state->kill_at) {
            log_warning("%s did not start within --start-timeout, %g s", self->children[index].name,
                        self->values->start_timeout);
            state->kill_at = clock_seconds();
        }
        if (state->kill_at && clock_seconds() >= state->kill_at) {
            kill(self->children[index].pid, state->was_told ? SIGKILL : SIGTERM);
            state->was_told = true;
            state->kill_at = clock_seconds() + DEAD_LAUNCHER_SECONDS;
        }
        if (!may_restart(self, index))
            state->due = 0;
        if (state->due && clock_seconds() >= state->due && launch_child(self, index) != SHOAL_OK)
            note_death(self, index);
        if (state->due)
            next = MIN(next, state->due - clock_seconds());
    }
    return next;
}

// Waits up to `seconds` for output, a signal or a child's end, and deals with it.
static void handle_events(supervisor *self, double seconds) {
    for (int index = 0; index < self->child_count; index++)
        self->watched[index] = (struct pollfd){self->children[index].output, POLLIN, 0};
    self->watched[self->child_count] = (struct pollfd){self->signals, POLLIN, 0};
    poll(self->watched, self->child_count + 1,
         isinf(seconds) ? -1 : (int)ceil(1e3 * MAX(seconds, 0)));

    for (int index = 0; index < self->child_count; index++)
        if (self->watched[index].revents)
            child_relay(&self->children[index], self->relay);
    for (int number; (number = signals_next(self->signals));) {
        if (number == SIGUSR1 && self->ready) {
            self->leaving = true;
            signal_groups(self, self->values->renew ? SIGTERM : SIGUSR1);
        } else {
            self->stop_requests += number != SIGCHLD;
        }
    }
    int wait_status;
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;)
        for (int index = 0; index < self->child_count; index++)
            if (self->children[index].pid == pid)
                note_end(self, index, wait_status);
}

static bool must_end(const supervisor *self) {
    return self->failure || self->stop_requests > 0;
}

// CANCELLED if the start is over, by a signal or by a failure that has been noted.
static shoal_status wait_a_little(supervisor *self, double deadline, const char *awaited) {
    handle_events(self, START_POLL_SECONDS);
    if (must_end(self))
        return SHOAL_CANCELLED;
    if (clock_seconds() > deadline)
        return FAIL(SHOAL_DEADLINE_EXCEEDED, "%s did not start within --start-timeout, %g s",
                    awaited, self->values->start_timeout);
    return SHOAL_OK;
}

static shoal_status start_coordinator(supervisor *self, double deadline) {
    run_dir_access running;
    if (self->values->join)
        return run_dir_read(self->values->run_dir, RUN_DIR_WORKERS, &running) == SHOAL_OK
                   ? SHOAL_OK
                   : FAIL(SHOAL_UNAVAILABLE, "nothing to join: %s", status_message());
    TRY(launch_child(self, 0));
    while (!coordinator_wrote(self, "workers.json"))
        TRY(wait_a_little(self, deadline, "the coordinator"));
    return SHOAL_OK;
}

static shoal_status start(supervisor *self) {
    double deadline = clock_seconds() + self->values->start_timeout;
    TRY(launch_plan_make(self->values, &self->plan));
    TRY(signals_watch(&self->signals));
    TRY(start_coordinator(self, deadline));
    for (int index = 1; index < self->child_count; index++)
        TRY(launch_child(self, index));
    TRY(remote_open_as_owner(self->values->run_dir, &self->channel));
    // A job may wait any time in the queue, and then keeps the deadline itself.
    while (survey_groups(self).ready < self->values->groups) {
        TRY(wait_a_little(self, self->values->renew ? INFINITY : deadline, "the workers"));
    }
    return SHOAL_OK;
}

// A further signal cuts the wait short.
static void wait_while(supervisor *self, bool (*holds)(const supervisor *), double seconds) {
    double deadline = clock_seconds() + seconds;
    while (holds(self) && self->stop_requests < 2 && clock_seconds() < deadline)
        handle_events(self, deadline - clock_seconds());
}

// The coordinator finishes the open requests, and then tells the ranks to exit.
static void drain(supervisor *self) {
    if (self->values->renew && !self->leaving)
        signal_groups(self, SIGTERM);
    if (coordinator_runs(self))
        kill(self->children[0].pid, SIGTERM);
    else if (self->values->join)
        signal_groups(self, SIGUSR1);
    wait_while(self, self->values->join ? a_group_runs : coordinator_runs,
               self->values->drain_timeout + EXIT_SECONDS);
    wait_while(self, a_group_runs, EXIT_SECONDS);
}

// Only the launcher can end the ranks of other hosts, so it gets its time even after a second
// signal.
static void terminate(supervisor *self) {
    self->terminating = true;
    self->stop_requests = 0;
    for (int index = 0; index < self->child_count; index++)
        if (self->children[index].pid)
            kill(self->children[index].pid, SIGTERM);
    wait_while(self, a_child_runs, EXIT_SECONDS);
    process_kill_descendants();
}

static void run(supervisor *self, void (*announce)(const settings *)) {
    set_relay(self, RELAY_STARTING);
    shoal_status status = start(self);
    if (status != SHOAL_OK) {
        if (status != SHOAL_CANCELLED)
            note_failure(self);
        set_relay(self, RELAY_NOTHING);
        return;
    }
    handle_events(self, 0);
    self->ready = true;
    set_relay(self, RELAY_RUNNING);
    for (int index = 0; index < self->child_count; index++)
        child_release_kept(&self->children[index]);
    announce(self->values);

    for (double next_survey = 0; !must_end(self) && has_work(self);) {
        if (clock_seconds() >= next_survey) {
            // A coordinator tells clients where it is only once it has a group.
            if (survey_groups(self).is_known ||
                (coordinator_runs(self) && coordinator_wrote(self, "workers.json") &&
                 !coordinator_wrote(self, "cluster.json")))
                note_absences(self);
            next_survey = clock_seconds() + STATUS_POLL_SECONDS;
        }
        double pause = tend_children(self);
        handle_events(self, MIN(pause, next_survey - clock_seconds()));
    }
    if (!self->failure)
        drain(self);
}

shoal_status supervise(const settings *values, void (*announce)(const settings *values)) {
    supervisor self = {.values = values, .signals = -1};
    self.child_count = 1 + (values->renew ? 1 : (int)values->groups);
    self.restarts = NEW(restart, self.child_count);
    self.children = NEW(child, self.child_count);
    self.watched = NEW(struct pollfd, self.child_count + 1);
    for (int index = 0; index < self.child_count; index++)
        self.children[index].output = -1;
    process_adopt_orphans();

    run(&self, announce);
    terminate(&self);
    shoal_channel_close(self.channel);
    launch_plan_free(&self.plan);

    shoal_status status = self.failure ? FAIL(SHOAL_ABORTED, "%s", self.failure) : SHOAL_OK;
    for (int index = 0; index < self.child_count; index++)
        child_free(&self.children[index]);
    if (self.signals >= 0)
        close(self.signals);
    free(self.children);
    free(self.restarts);
    free(self.watched);
    free(self.failure);
    return status;
}
