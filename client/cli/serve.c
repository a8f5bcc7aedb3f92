#include "client/cli/commands.h"
#include "client/cli/model_folder.h"
#include "client/cli/shell.h"
#include "client/cli/slurm.h"
#include "client/cli/supervisor.h"
#include "common/run_dir.h"
#include "common/video_checkpoint.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The flag by which other commands find this cluster: none if they would by default.
static char *run_dir_flag(const char *run_path) {
    char *usual = NULL, *word = shell_quote(run_path);
    bool found = !getenv("SHOAL_RUN_DIR") && run_dir_choose(NULL, &usual) == SHOAL_OK &&
                 strcmp(usual, run_path) == 0;
    char *flag = found ? memory_format("%s", "") : memory_format(" --run-dir %s", word);
    free(word);
    free(usual);
    return flag;
}

// The key itself stays out of this, since it often lands in a log.
static void announce(const settings *values) {
    run_dir_access access;
    if (run_dir_read(values->run_dir, RUN_DIR_CLIENTS, &access) != SHOAL_OK)
        return;
    char *shoal = shell_quote(program_invocation_name), *flag = run_dir_flag(values->run_dir);
    // A step, such as an interactive shell, has a terminal; a batch script has none.
    const char *job = getenv("SLURM_STEP_ID") ? NULL : getenv("SLURM_JOB_ID");
    char stop[64];
    snprintf(stop, sizeof stop, job ? "`scancel --batch --signal=TERM %.20s`" : "Ctrl-C", job);
    bool makes_video = is_video_checkpoint(values->model);
    printf("\nServing %s at %s\n\n"
           "  %s %s%s\n\n"
           "  eval \"$(%s env%s)\"    # sets OPENAI_BASE_URL and OPENAI_API_KEY\n"
           "  curl \"$OPENAI_BASE_URL/%s\" -H \"Authorization: Bearer "
           "$OPENAI_API_KEY\" \\\n"
           "    -d '%s'\n\n"
           "The status page is at %s/, and takes the same key.\n"
           "%s lets open requests finish, and then stops the cluster.\n\n",
           values->served_name, access.http, shoal,
           makes_video ? "video \"A shoal of fish\" -o clip.mp4" : "chat", flag, shoal, flag,
           makes_video ? "videos" : "chat/completions",
           makes_video ? "{\"prompt\": \"A shoal of fish\"}"
                       : "{\"messages\": [{\"role\": \"user\", \"content\": \"Hello\"}]}",
           access.http, stop);
    fflush(stdout);
    free(shoal);
    free(flag);
}

static void announce_joining(const settings *values) {
    printf("\nServing %s in the cluster of %s\n\n"
           "Ctrl-C lets open requests finish, and then leaves the cluster.\n\n",
           values->served_name, values->run_dir);
    fflush(stdout);
}

static shoal_status serve_folder(settings values, const char *model, const char *folder,
                                 const char *run_path) {
    TRY(settings_set(&values, SETTING_model, folder));
    values.argument_count = 0;
    TRY(settings_set(&values, SETTING_run_dir, run_path));
    if (!values.served_name)
        TRY(settings_set(&values, SETTING_served_name, model));
    // With --renew, the coordinator runs here, and this command again, with --join, has the jobs.
    if (values.slurm && (values.join || !values.renew))
        return slurm_run("serve", &values, FOR_SERVE, run_path);
    return supervise(&values, values.join ? announce_joining : announce);
}

static shoal_status serve(const settings *values) {
    const char *model = values->argument_count ? values->arguments[0] : values->model;
    if (!model)
        return FAIL(SHOAL_INVALID_ARGUMENT, "name a model: shoal serve MODEL");
    if (values->renew && !values->slurm)
        return FAIL(SHOAL_INVALID_ARGUMENT, "--renew renews Slurm jobs, so it needs --slurm");
    char *run_path, *folder = NULL;
    TRY(run_dir_make(values->run_dir, &run_path));
    shoal_status status = model_folder_find(model, &folder);
    if (status == SHOAL_OK)
        status = serve_folder(*values, model, folder, run_path);
    free(folder);
    free(run_path);
    return status;
}

const command serve_command = {
    .name = "serve",
    .summary = "Start a cluster, and run it until Ctrl-C.",
    .user = FOR_SERVE,
    .usage = "usage: shoal serve MODEL [flags] [-- arguments for the launcher]\n\n"
             "Starts a coordinator and the MPI ranks that compute, and runs them until Ctrl-C or\n"
             "SIGTERM. MODEL is a checkpoint's folder or a hub name.\n\n"
             "  shoal serve HuggingFaceTB/SmolLM2-135M-Instruct --ranks 2\n"
             "  shoal serve ~/models/DeepSeek-V4-Flash --ranks 8 --http 0.0.0.0:8000\n"
             "  shoal serve MODEL --interface ib0 -- --hostfile hosts\n"
             "  shoal serve MODEL --slurm -- --nodes 2 --ntasks-per-node 8 --gpus-per-node 8",
    .most_arguments = 1,
    .takes_tail = true,
    .run = serve,
};
