#include "client/cli/batch_send.h"
#include "client/cli/commands.h"
#include "client/cli/http_client.h"
#include "client/cli/model_folder.h"
#include "client/cli/remote.h"
#include "client/cli/signals.h"
#include "client/cli/slurm.h"
#include "common/clock.h"
#include "common/json_fields.h"
#include "common/json_file.h"
#include "common/numbers.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    OPEN_CHECKS = 16,
    LEAST_OPEN = 64,
    MOST_OPEN = 6144, // what the default --max-open-requests leaves to background requests
    FAULTS_IN_LOG = 5,
};
static const double STATUS_CALL_SECONDS = 5;

typedef struct batch {
    settings values;
    batch_input input;
    batch_output output;
    int signals;
    char *folder, *run_path;
    double began;
} batch;

// Twice what the teams run at once, so that none waits for its next request.
static size_t count_to_fill(const char *run_path) {
    shoal_channel *channel;
    if (remote_open(run_path, &channel) != SHOAL_OK)
        return LEAST_OPEN;
    shoal_call *call = shoal_call_new(channel, STATUS_CALL_SECONDS);
    const Shoal__StatusReply *reply;
    size_t slots = 0;
    if (shoal_get_status(call, &(Shoal__StatusRequest)SHOAL__STATUS_REQUEST__INIT, &reply) ==
        SHOAL_OK)
        for (size_t group = 0; group < reply->n_groups; group++)
            for (size_t team = 0; team < reply->groups[group]->n_teams; team++)
                slots += reply->groups[group]->teams[team]->max_sequences;
    shoal_call_free(call);
    shoal_channel_close(channel);
    return MIN(MAX(2 * slots, LEAST_OPEN), MOST_OPEN);
}

static shoal_status send_to(batch_pass *pass, const char *run_path) {
    pass->run_path = run_path;
    pass->most_open = pass->output ? (size_t)pass->values->concurrency : OPEN_CHECKS;
    if (!pass->most_open)
        pass->most_open = count_to_fill(run_path);
    size_t allowed = http_most_connections();
    if (pass->most_open > allowed) {
        log_warning("the limit of open files allows only %zu requests at once", allowed);
        pass->most_open = allowed;
    }
    return batch_send(pass);
}

// The caller releases pass->faults.
static shoal_status make_pass(batch *self, bool only_checks, batch_pass *pass) {
    *pass = (batch_pass){.values = &self->values,
                         .input = &self->input,
                         .output = only_checks ? NULL : &self->output,
                         .signals = self->signals,
                         .answered = self->output.answered,
                         .failed = only_checks ? 0 : self->output.failed,
                         .faults = json_array()};
    if (pass->answered == self->input.lines)
        return SHOAL_OK;
    if (!self->folder)
        return send_to(pass, self->run_path);
    own_cluster cluster;
    shoal_status status = own_cluster_start(&cluster, self->values, only_checks, self->signals);
    pass->cluster = &cluster;
    if (status == SHOAL_OK)
        status = send_to(pass, cluster.run_path);
    pass->cluster = NULL;
    own_cluster_stop(&cluster);
    return status;
}

static void log_faults(const batch *self, const batch_pass *pass, size_t most) {
    for (size_t index = 0; index < MIN(json_array_size(pass->faults), most); index++) {
        const json_t *fault = json_array_get(pass->faults, index);
        log_warning("%s, line %.0f: %s", self->input.file.path, figure(fault, "line"),
                    caption(fault, "message"));
    }
}

static shoal_status check(batch *self) {
    batch_pass pass;
    shoal_status status = make_pass(self, true, &pass);
    if (status == SHOAL_OK && self->values.json) {
        json_print(json_pack("{sI sI sI sO}", "lines", (json_int_t)pass.answered, "failed",
                             (json_int_t)pass.failed, "prompt_tokens",
                             (json_int_t)pass.prompt_tokens, "faults", pass.faults));
    } else if (status == SHOAL_OK) {
        log_faults(self, &pass, SIZE_MAX);
        printf("%" PRId64 " of %" PRId64 " lines are good, with %" PRId64 " prompt tokens\n",
               pass.answered - pass.failed, pass.answered, pass.prompt_tokens);
    }
    if (status == SHOAL_OK && pass.failed)
        status = FAIL(SHOAL_INVALID_ARGUMENT, "%" PRId64 " of %" PRId64 " lines would fail",
                      pass.failed, pass.answered);
    json_decref(pass.faults);
    return status;
}

// A few bad lines hold up nothing, but no GPU is taken for a file that has only such.
static shoal_status check_before_start(batch *self) {
    batch_pass pass;
    shoal_status status = make_pass(self, true, &pass);
    log_faults(self, &pass, FAULTS_IN_LOG);
    json_decref(pass.faults);
    TRY(status);
    if (pass.failed == self->input.lines)
        return FAIL(SHOAL_INVALID_ARGUMENT, "every line would fail, so no cluster is started");
    log_info("checked %" PRId64 " lines, of which %" PRId64 " will fail",
             pass.answered - self->output.answered, pass.failed);
    return SHOAL_OK;
}

static void print_summary(const batch *self, const batch_pass *pass) {
    double seconds = clock_seconds() - self->began;
    if (self->values.json) {
        json_print(json_pack("{sI sI sI sI sI sI sf}", "lines", (json_int_t)self->input.lines,
                             "answered", (json_int_t)pass->answered, "failed",
                             (json_int_t)pass->failed, "resumed", (json_int_t)self->output.answered,
                             "prompt_tokens", (json_int_t)pass->prompt_tokens, "completion_tokens",
                             (json_int_t)pass->completion_tokens, "seconds", seconds));
        return;
    }
    printf("%" PRId64 " of %" PRId64 " lines are answered, %" PRId64 " of them with an error.\n"
           "This run: %" PRId64 " lines, %" PRId64 " prompt and %" PRId64
           " generated tokens, in %.1f s.\n",
           pass->answered, self->input.lines, pass->failed, pass->answered - self->output.answered,
           pass->prompt_tokens, pass->completion_tokens, seconds);
}

static shoal_status answer(batch *self) {
    batch_pass pass;
    shoal_status status = make_pass(self, false, &pass);
    log_faults(self, &pass, FAULTS_IN_LOG);
    json_decref(pass.faults);
    if (status == SHOAL_OK || pass.answered)
        print_summary(self, &pass);
    if (status != SHOAL_OK && pass.answered)
        return FAIL(status, "%s; the same command goes on from here", status_message());
    if (status == SHOAL_OK && pass.failed == pass.answered)
        return FAIL(SHOAL_ABORTED, "every line has failed; --retry-failed tries them again");
    return status;
}

static shoal_status submit(batch *self) {
    settings values = self->values;
    char *input = realpath(values.arguments[0], NULL),
         *output = realpath(values.arguments[1], NULL);
    values.arguments[0] = input;
    values.arguments[1] = output;
    values.given[SETTING_serve] = self->folder;
    values.renew = false;
    values.given[SETTING_no_check] = "on";
    values.given[SETTING_retry_failed] = "off";
    batch_output_close(&self->output); // the job takes the lock
    shoal_status status = input && output
                              ? slurm_run("batch", &values, FOR_BATCH, self->run_path)
                              : FAIL(SHOAL_NOT_FOUND, "the input or the output has gone");
    free(input);
    free(output);
    return status;
}

static shoal_status find_model(batch *self) {
    settings *values = &self->values;
    const char *model = values->serve ? values->serve : values->check ? values->model : NULL;
    if (!model)
        return run_dir_choose(values->run_dir, &self->run_path);
    TRY(model_folder_find(model, &self->folder));
    TRY(settings_set(values, SETTING_model, self->folder));
    return values->served_name ? SHOAL_OK : settings_set(values, SETTING_served_name, model);
}

// The usual one may hold a cluster already, and batches run side by side.
static shoal_status make_run_dir(batch *self) {
    settings *values = &self->values;
    char *beside = memory_format("%s.run", values->arguments[1]);
    shoal_status status =
        run_dir_make(values->is_flag[SETTING_run_dir] ? values->run_dir : beside, &self->run_path);
    free(beside);
    TRY(status);
    return settings_set(values, SETTING_run_dir, self->run_path);
}

static shoal_status run(batch *self) {
    const settings *values = &self->values;
    if (values->argument_count < (values->check ? 1 : 2))
        return FAIL(SHOAL_INVALID_ARGUMENT, "name the files: shoal batch INPUT OUTPUT");
    for (int index = 0; index < values->argument_count; index++)
        if (strcmp(values->arguments[index], "-") == 0)
            return FAIL(SHOAL_INVALID_ARGUMENT,
                        "name a file in place of -: both are read again to resume");
    TRY(own_cluster_check_flags(values, FOR_BATCH,
                                values->serve || (values->check && values->model),
                                "give --serve MODEL"));
    TRY(find_model(self));
    signal(SIGXFSZ, SIG_IGN); // a write past `ulimit -f` then fails like one on a full disk
    TRY(batch_input_open(&self->input, values->arguments[0], (size_t)values->max_body));
    if (!values->check)
        TRY(batch_output_open(&self->output, values->arguments[1], &self->input,
                              values->retry_failed));
    TRY(signals_watch(&self->signals));
    if (values->check)
        return check(self);
    if (!self->folder || self->output.answered == self->input.lines)
        return answer(self);
    if (!values->no_check)
        TRY(check_before_start(self));
    TRY(make_run_dir(self));
    return values->slurm ? submit(self) : answer(self);
}

static shoal_status run_batch(const settings *values) {
    batch self = {.values = *values, .signals = -1, .began = clock_seconds()};
    shoal_status status = run(&self);
    if (self.signals >= 0)
        close(self.signals);
    batch_output_close(&self.output);
    batch_input_close(&self.input);
    free(self.folder);
    free(self.run_path);
    return status;
}

const command batch_command = {
    .name = "batch",
    .summary = "Answer a file of requests, and resume after an interruption.",
    .user = FOR_BATCH,
    .usage =
        "usage: shoal batch INPUT OUTPUT [flags] [-- arguments for the launcher]\n\n"
        "Answers a file of requests in OpenAI's batch format, giving way to interactive ones.\n"
        "Lines that OUTPUT answers already are passed over, so the same command resumes. With\n"
        "--serve it starts a cluster of its own, and takes the flags of `shoal serve` too.\n\n"
        "  shoal batch requests.jsonl answers.jsonl\n"
        "  shoal batch requests.jsonl --check --model MODEL\n"
        "  shoal batch requests.jsonl answers.jsonl --serve MODEL --slurm -- --gpus-per-node 8",
    .most_arguments = 2,
    .takes_tail = true,
    .run = run_batch,
};
