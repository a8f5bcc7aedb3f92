#include "client/cli/commands.h"
#include "client/cli/launch.h"
#include "client/cli/process.h"
#include "client/cli/slurm.h"
#include "common/clock.h"
#include "common/run_dir.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>

enum {
    POLL_MS = 50,
    LEAST_RANKS = 2, // one rank has no link to try
};
static const double EXIT_SECONDS = 5;

static bool relay_until_end(child *launcher, relay_mode mode, double seconds) {
    for (double deadline = clock_seconds() + seconds; clock_seconds() < deadline;) {
        bool has_ended = waitpid(launcher->pid, &launcher->wait_status, WNOHANG) != 0;
        poll(&(struct pollfd){launcher->output, POLLIN, 0}, 1, has_ended ? 0 : POLL_MS);
        child_relay(launcher, mode);
        if (has_ended)
            return true;
    }
    return false;
}

static shoal_status watch(const settings *values, child *launcher) {
    relay_mode mode = settings_log_level(values) == LOG_DEBUG ? RELAY_EVERYTHING : RELAY_STARTING;
    if (!relay_until_end(launcher, mode, values->start_timeout)) {
        kill(launcher->pid, SIGTERM);
        relay_until_end(launcher, RELAY_NOTHING, EXIT_SECONDS);
        return FAIL(SHOAL_DEADLINE_EXCEEDED, "%s did not end within --start-timeout, %g s",
                    launcher->name, values->start_timeout);
    }
    if (launcher->wait_status == 0) {
        child_release_kept(launcher);
        return SHOAL_OK;
    }
    child_explain_end(launcher);
    return SHOAL_ABORTED;
}

static shoal_status launch(const settings *values) {
    launch_plan plan;
    child launcher = {.output = -1};
    process_adopt_orphans();
    shoal_status status = launch_plan_make(values, &plan);
    if (!values->ranks && !plan.hosts.count)
        plan.ranks = LEAST_RANKS;
    if (status == SHOAL_OK)
        status = launch_doctor(&plan, &launcher);
    if (status == SHOAL_OK)
        status = watch(values, &launcher);
    process_kill_descendants();
    child_free(&launcher);
    launch_plan_free(&plan);
    return status;
}

static shoal_status submit(const settings *values) {
    char *folder;
    TRY(run_dir_make(NULL, &folder));
    shoal_status status = slurm_run("doctor", values, FOR_DOCTOR, folder);
    free(folder);
    return status;
}

static shoal_status doctor(const settings *values) {
    if (values->slurm)
        return submit(values);
    // Both mpirun and srun --mpi=pmix set this in the ranks that they start.
    if (getenv("PMIX_RANK"))
        return process_become("shoal-worker", (const char *[]){"doctor", NULL}, values,
                              FOR_DOCTOR_RANK);
    return launch(values);
}

const command doctor_command = {
    .name = "doctor",
    .summary = "Check the links and the devices that a cluster would use.",
    .user = FOR_DOCTOR,
    .usage = "usage: shoal doctor [flags] [-- arguments for the launcher]\n\n"
             "Starts ranks as `shoal serve` would, tries every transport between them, compares\n"
             "their devices, and says what to change. It can also be run under mpirun or srun.\n\n"
             "  shoal doctor --ranks 8\n"
             "  shoal doctor --interface ib0 -- --hostfile hosts\n"
             "  shoal doctor --slurm -- --nodes 2 --ntasks-per-node 8 --gpus-per-node 8",
    .takes_tail = true,
    .run = doctor,
};
