#include "client/cli/bench.h"

#include "client/cli/commands.h"
#include "client/cli/remote.h"
#include "common/json_fields.h"
#include "common/numbers.h"

#include <math.h>
#include <sodium.h>
#include <stdlib.h>

enum {
    MOST_REQUESTS = 1 << 20,
    MOST_OPEN = 8192,
};

static shoal_status find_cluster(workload *work, run_dir_access *access, char **model) {
    shoal_channel *channel;
    TRY(remote_open(work->values->run_dir, &channel));
    shoal_call *call = shoal_call_new(channel, SHOAL_NO_TIMEOUT);
    const Shoal__ListModelsReply *reply;
    if (shoal_list_models(call, &(Shoal__ListModelsRequest)SHOAL__LIST_MODELS_REQUEST__INIT,
                          &reply) == SHOAL_OK) {
        work->vocab_size = reply->models[0]->vocab_size;
        *model = memory_format("%s", reply->models[0]->name);
    }
    shoal_channel_close(channel);
    TRY(remote_finish(call));
    char *path;
    TRY(run_dir_choose(work->values->run_dir, &path));
    shoal_status status = run_dir_read_for_http(path, access);
    free(path);
    return status;
}

static load_run plan_run(const workload *work) {
    const settings *values = work->values;
    load_run run = {.requests = (size_t)values->requests,
                    .concurrency = (size_t)values->concurrency};
    if (!run.concurrency)
        run.concurrency = values->rate > 0 ? MOST_OPEN : 1;
    if (!run.requests)
        run.requests = json_array_size(work->lines);
    if (!run.requests)
        run.requests = values->rate > 0 ? (size_t)MIN(ceil(10 * values->rate), MOST_REQUESTS)
                                        : 4 * run.concurrency;
    run.concurrency = MIN(run.concurrency, run.requests);
    run.outcomes = NEW(outcome, run.requests);
    return run;
}

static shoal_status measure(workload *work, FILE *saved) {
    run_dir_access access;
    char *model = NULL;
    load_run run = plan_run(work);
    shoal_status status = find_cluster(work, &access, &model);
    if (status == SHOAL_OK)
        status = bench_load(work, &access, &run);
    if (status == SHOAL_OK) {
        json_t *summary = bench_summary(work, &run, model);
        if (figure(summary, "failed") < (double)run.requests)
            figures_show(summary, work->values, saved, bench_print);
        if (figure(summary, "failed") > 0)
            status = FAIL(SHOAL_ABORTED, "%.0f of %zu requests failed; the first: %s",
                          figure(summary, "failed"), run.requests, caption(summary, "first_error"));
        json_decref(summary);
    }
    for (size_t i = 0; i < run.requests; i++)
        free(run.outcomes[i].error);
    free(run.outcomes);
    free(run.gaps.items);
    free(model);
    return status;
}

static shoal_status bench(const settings *values) {
    if (sodium_init() < 0)
        return FAIL(SHOAL_INTERNAL, "cannot start libsodium");
    // A seed of its own keeps a run's prompts out of an earlier run's cache.
    workload work = {.values = values,
                     .lines = json_array(),
                     .seed = values->given[SETTING_seed] ? (uint64_t)values->seed
                                                         : randombytes_random()};
    FILE *saved = NULL;
    shoal_status status = values->workload ? workload_read(values->workload, work.lines) : SHOAL_OK;
    if (status == SHOAL_OK)
        status = result_file_open(values->save, &saved);
    if (status == SHOAL_OK)
        status = measure(&work, saved);
    json_decref(work.lines);
    TRY(result_file_close(saved, values->save));
    return status;
}

const command bench_command = {
    .name = "bench",
    .summary = "Load a running cluster, and report its latency and throughput.",
    .user = FOR_BENCH,
    .usage =
        "usage: shoal bench [flags]\n\n"
        "Streams requests from a running cluster over HTTP, and reports the time to the first\n"
        "token, the time per token, the gaps between tokens and the throughput.\n\n"
        "  shoal bench --concurrency 64 --input-tokens 8K --output-tokens 1K\n"
        "  shoal bench --rate 5 --workload requests.jsonl --json",
    .run = bench,
};
