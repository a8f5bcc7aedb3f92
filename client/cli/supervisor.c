#include "client/cli/supervisor.h"

#include "client/cli/launch.h"
#include "client/cli/process.h"
#include "client/cli/remote.h"
#include "common/clock.h"
#include "common/json_file.h"
#include "common/numbers.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

static const double START_POLL_SECONDS = 0.02;
static const double STATUS_CALL_SECONDS = 2;
static const double EXIT_SECONDS = 5; // for a program that was told to exit, before harsher means

typedef struct supervisor {
    const settings *values;
    child *children; // the coordinator, then each group's mpirun
    int child_count;
    struct pollfd *watched; // [child_count + 1]
    int signals;
    int stop_requests;
    relay_mode relay;
    bool ready;
    bool terminating; // the children have been told to end, so their ends are no news
    char *failure;    // the first cause
} supervisor;

static shoal_status watch_signals(supervisor *self) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGTERM);
    struct sigaction hang_up;
    if (sigaction(SIGHUP, NULL, &hang_up) == 0 && hang_up.sa_handler != SIG_IGN) // nohup
        sigaddset(&set, SIGHUP);
    signal(SIGCHLD, SIG_DFL);
    signal(SIGPIPE, SIG_IGN);
    sigprocmask(SIG_BLOCK, &set, NULL);
    self->signals = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
    if (self->signals < 0)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "cannot watch signals: %s", strerror(errno));
    return SHOAL_OK;
}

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

static void note_end(supervisor *self, child *ended, int wait_status) {
    ended->pid = 0;
    ended->wait_status = wait_status;
    child_relay(ended, self->relay);
    if (self->terminating || (self->ready && wait_status == 0))
        return;
    child_explain_end(ended);
    if (self->ready && ended != self->children && a_group_runs(self))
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
    for (struct signalfd_siginfo got; read(self->signals, &got, sizeof got) == sizeof got;)
        self->stop_requests += got.ssi_signo != SIGCHLD;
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

static bool all_groups_answer(const supervisor *self, shoal_channel *channel) {
    shoal_call *call = shoal_call_new(channel, STATUS_CALL_SECONDS);
    Shoal__StatusRequest request = SHOAL__STATUS_REQUEST__INIT;
    const Shoal__StatusReply *reply;
    int ready = 0;
    if (shoal_get_status(call, &request, &reply) == SHOAL_OK)
        for (size_t index = 0; index < reply->n_groups; index++)
            ready += strcmp(reply->groups[index]->state, "ready") == 0;
    shoal_call_free(call);
    return ready >= self->values->groups;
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

static shoal_status start(supervisor *self) {
    double deadline = clock_seconds() + self->values->start_timeout;
    TRY(watch_signals(self));
    TRY(launch_coordinator(self->values, &self->children[0]));
    while (!coordinator_listens(self))
        TRY(wait_a_little(self, deadline, "the coordinator"));
    for (int index = 1; index < self->child_count; index++)
        TRY(launch_group(self->values, index - 1, &self->children[index]));

    shoal_channel *channel;
    TRY(remote_open(self->values->run_dir, &channel));
    shoal_status status = SHOAL_OK;
    while (status == SHOAL_OK && !all_groups_answer(self, channel))
        status = wait_a_little(self, deadline, "the workers");
    shoal_channel_close(channel);
    return status;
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
    wait_while(self, coordinator_runs, self->values->drain_timeout + EXIT_SECONDS);
    wait_while(self, a_group_runs, EXIT_SECONDS);
}

// Only mpirun can end the ranks of other hosts, so it gets its time even after a second signal.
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

    while (!must_end(self) && coordinator_runs(self) && a_group_runs(self))
        handle_events(self, INFINITY);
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
