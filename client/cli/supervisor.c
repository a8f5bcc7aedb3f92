#include "client/cli/supervisor.h"

#include "client/cli/launch.h"
#include "client/cli/process.h"
#include "client/cli/remote.h"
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
static const double GUEST_POLL_SECONDS = 1;
// For a program that was told to exit, before harsher means. Two such waits in a row must fit in
// the ten seconds after scancel.
static const double EXIT_SECONDS = 4;

typedef struct supervisor {
    const settings *values;
    launch_plan plan;
    shoal_channel *channel;
    child *children; // the coordinator, which --join leaves out, then each group's launcher
    int child_count;
    struct pollfd *watched; // [child_count + 1]
    int signals;
    int stop_requests;
    relay_mode relay;
    bool ready;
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

typedef struct group_count {
    int ready;  // of those that this process started
    int guests; // those that others started, in any state
} group_count;

static group_count count_groups(const supervisor *self) {
    shoal_call *call = shoal_call_new(self->channel, STATUS_CALL_SECONDS);
    Shoal__StatusRequest request = SHOAL__STATUS_REQUEST__INIT;
    const Shoal__StatusReply *reply;
    group_count count = {0};
    if (shoal_get_status(call, &request, &reply) == SHOAL_OK)
        for (size_t index = 0; index < reply->n_groups; index++) {
            const Shoal__GroupStatus *group = reply->groups[index];
            if (strncmp(group->id, self->plan.mark, strlen(self->plan.mark)) != 0)
                count.guests++;
            else
                count.ready += strcmp(group->state, "ready") == 0;
        }
    shoal_call_free(call);
    return count;
}

// A coordinator is kept for the groups that have joined it, too.
static bool has_work(const supervisor *self) {
    if (self->values->join)
        return a_group_runs(self);
    return coordinator_runs(self) && (a_group_runs(self) || count_groups(self).guests > 0);
}

static void signal_groups(const supervisor *self, int number) {
    for (int index = 1; index < self->child_count; index++)
        if (self->children[index].pid)
            kill(self->children[index].pid, number);
}

static void note_end(supervisor *self, child *ended, int wait_status) {
    ended->pid = 0;
    ended->wait_status = wait_status;
    child_relay(ended, self->relay);
    // scancel signals every process of a job at once.
    bool is_cancelled = self->stop_requests > 0 && getenv("SLURM_JOB_ID");
    if (self->terminating || is_cancelled || (self->ready && wait_status == 0))
        return;
    bool goes_on = self->ready && ended != self->children && has_work(self);
    child_explain_end(ended);
    if (goes_on)
        log_warning("a group is lost, and the others go on: %s", status_message());
    else
        note_failure(self);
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
        if (number == SIGUSR1 && self->ready)
            signal_groups(self, SIGUSR1);
        else
            self->stop_requests += number != SIGCHLD;
    }
    int wait_status;
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;)
        for (int index = 0; index < self->child_count; index++)
            if (self->children[index].pid == pid)
                note_end(self, &self->children[index], wait_status);
}

static bool must_end(const supervisor *self) {
    return self->failure || self->stop_requests > 0;
}

// workers.json may be that of another cluster in the same folder, which these ranks must not join.
static bool coordinator_listens(const supervisor *self) {
    json_t *published;
    if (json_file_read(self->values->run_dir, "workers.json", &published) != SHOAL_OK)
        return false;
    bool ours = json_integer_value(json_object_get(published, "pid")) == self->children[0].pid;
    json_decref(published);
    return ours;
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
    TRY(launch_coordinator(&self->plan, &self->children[0]));
    while (!coordinator_listens(self))
        TRY(wait_a_little(self, deadline, "the coordinator"));
    return SHOAL_OK;
}

static shoal_status start(supervisor *self) {
    double deadline = clock_seconds() + self->values->start_timeout;
    TRY(launch_plan_make(self->values, &self->plan));
    TRY(signals_watch(&self->signals));
    TRY(start_coordinator(self, deadline));
    for (int index = 1; index < self->child_count; index++)
        TRY(launch_group(&self->plan, index - 1, &self->children[index]));
    TRY(remote_open(self->values->run_dir, &self->channel));
    while (count_groups(self).ready < self->values->groups)
        TRY(wait_a_little(self, deadline, "the workers"));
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

    while (!must_end(self) && has_work(self))
        handle_events(self, a_group_runs(self) ? INFINITY : GUEST_POLL_SECONDS);
    if (!self->failure)
        drain(self);
}

shoal_status supervise(const settings *values, void (*announce)(const settings *values)) {
    supervisor self = {.values = values, .child_count = (int)values->groups + 1, .signals = -1};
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
    free(self.watched);
    free(self.failure);
    return status;
}
