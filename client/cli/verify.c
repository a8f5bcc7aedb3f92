// Runs the checks on one cluster, starts others where a check needs other flags, and sums up.
#include "client/cli/commands.h"
#include "client/cli/model_folder.h"
#include "client/cli/process.h"
#include "client/cli/remote.h"
#include "client/cli/verify_checks.h"
#include "client/cli/verify_prompts.h"
#include "common/json_fields.h"
#include "common/json_file.h"
#include "common/numbers.h"
#include "common/run_dir.h"
#include "common/spelling.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/random.h>

enum {
    SPARE_TOKENS = 64 // for the end of the long prompt
};

// Another way to the log-probabilities of the baseline, which is generated one request at a time
// with nothing cached.
typedef struct variant {
    const char *name;
    bool is_forced, at_once; // as in trace_order
    bool uses_cache;
    setting_id setting;
    const char *value; // unless NULL, it takes a cluster of its own, with `setting` so
} variant;

static const variant variants[] = {
    {"prefix-cache", .uses_cache = true},
    {"prefill", .is_forced = true},
    {"batching", .at_once = true},
    {"exact", .is_forced = true, .setting = SETTING_precision, .value = "exact"},
};
// For a model whose first cluster had no drafts.
static const variant with_lookup = {"drafts", .setting = SETTING_draft, .value = "lookup"};
static const char *const other_checks[] = {"reference", "fluency", "recall", "drafts"};

typedef struct verification {
    report results;
    settings serving; // for the clusters that it starts; without a model if it starts none
    json_t *recording;
    trace_list baseline;
    bool baseline_is_exact, has_drafted;
    uint64_t salt; // the baseline's
} verification;

static bool is_listed(const char *list, const char *name) {
    while (*(list += strspn(list, ", "))) {
        size_t size = strcspn(list, ", ");
        if (size == strlen(name) && strncasecmp(list, name, size) == 0)
            return true;
        list += size;
    }
    return false;
}

static bool is_wanted(const verification *self, const char *check) {
    return !self->serving.checks || is_listed(self->serving.checks, check);
}

static shoal_status check_name(const char *typed) {
    spelling search = {.typed = typed};
    for (size_t i = 0; i < COUNT_OF(variants) + COUNT_OF(other_checks); i++) {
        const char *name =
            i < COUNT_OF(variants) ? variants[i].name : other_checks[i - COUNT_OF(variants)];
        if (strcasecmp(typed, name) == 0)
            return SHOAL_OK;
        spelling_consider(&search, name);
    }
    return FAIL(SHOAL_INVALID_ARGUMENT, "--checks: there is no check '%.40s'%s", typed,
                search.hint);
}

static shoal_status check_names(const char *list) {
    char *copy = memory_format("%s", list ? list : ""), *rest = copy;
    shoal_status status = SHOAL_OK;
    for (const char *name; status == SHOAL_OK && (name = strtok_r(rest, ", ", &rest));)
        status = check_name(name);
    free(copy);
    return status;
}

static shoal_status describe(subject *cluster) {
    shoal_call *call = shoal_call_new(cluster->channel, cluster->timeout);
    const Shoal__StatusReply *reply;
    if (shoal_get_status(call, &(Shoal__StatusRequest)SHOAL__STATUS_REQUEST__INIT, &reply) ==
        SHOAL_OK) {
        cluster->context = reply->model->max_context;
        cluster->is_exact = reply->n_groups;
        for (size_t i = 0; i < reply->n_groups; i++) {
            cluster->is_exact &= strcmp(reply->groups[i]->precision, "exact") == 0;
            cluster->teams += reply->groups[i]->n_teams;
        }
    }
    return remote_finish(call);
}

// A checkpoint without a chat encoding is asked only the other prompts.
static shoal_status make_baseline(verification *self, const subject *cluster) {
    const settings *values = &self->serving;
    int64_t room = (int64_t)cluster->context - values->answer_tokens - SPARE_TOKENS;
    size_t lines;
    TRY(subject_fit_filler(cluster, MIN(values->long_tokens, room), &lines));
    json_t *prompts = verify_prompts(lines);
    trace_list given = {0};
    shoal_status status = SHOAL_OK;
    for (size_t i = 0; i < json_array_size(prompts) && status == SHOAL_OK; i++) {
        const json_t *prompt = json_array_get(prompts, i);
        trace next = {0};
        status = subject_encode(cluster, prompt, &next.prompt);
        if (status == SHOAL_OK)
            ARRAY_PUSH(&given, next);
        else if (status == SHOAL_FAILED_PRECONDITION && !caption(prompt, "prompt"))
            status = SHOAL_OK;
    }
    trace_order order = {.tokens = (uint32_t)values->answer_tokens, .salt = self->salt};
    if (status == SHOAL_OK)
        status = subject_trace(cluster, &given, order, &self->baseline);
    self->baseline_is_exact = cluster->is_exact;
    traces_free(&given);
    json_decref(prompts);
    return status;
}

// Rounding may change a token, and so may a fault, which would then count at that place alone. So
// answers that leave the baseline are compared with their own scores as a prompt.
static shoal_status compare(const verification *self, const subject *cluster, const trace_list *got,
                            difference *found) {
    if (traces_have_same_tokens(&self->baseline, got)) {
        *found = traces_compare(&self->baseline, got);
        return SHOAL_OK;
    }
    trace_list scored = {0};
    shoal_status status = subject_trace(cluster, got, (trace_order){.is_forced = true}, &scored);
    if (status == SHOAL_OK)
        *found = traces_compare(&scored, got);
    traces_free(&scored);
    return status;
}

static shoal_status check_variant(verification *self, const subject *cluster, const variant *way) {
    trace_order order = {.is_forced = way->is_forced,
                         .at_once = way->at_once,
                         .tokens = (uint32_t)self->serving.answer_tokens,
                         .salt = self->salt + (way->uses_cache ? 0 : 1 + (size_t)(way - variants))};
    // Borrowed. The short prompts come again, since larger steps take other kernels.
    trace_list given = {0}, got = {0};
    size_t known = self->baseline.count;
    size_t batch = way->at_once ? cluster->teams * (size_t)self->serving.batch_requests : 0;
    for (size_t i = 0; i < MAX(known, batch); i++)
        ARRAY_PUSH(&given, self->baseline.items[i < known ? i : i % VERIFY_TEXT_PROMPTS]);
    shoal_status status = subject_trace(cluster, &given, order, &got);
    free(given.items);
    uint32_t cached = 0;
    for (size_t i = 0; i < got.count; i++)
        cached += got.items[i].cached_tokens;
    difference found;
    if (status == SHOAL_OK && way->uses_cache && !cached)
        report_not_run(&self->results, way->name, "no token came from the cache");
    else if (status == SHOAL_OK && (status = compare(self, cluster, &got, &found)) == SHOAL_OK)
        report_difference(&self->results, cluster, way->name, found, self->baseline_is_exact);
    traces_free(&got);
    return status;
}

// NULL if it can be run.
static const char *obstacle(const verification *self, const variant *way) {
    if (way->value && !self->serving.model)
        return "it starts a second cluster: shoal verify MODEL";
    const char *given = way->value ? self->serving.given[way->setting] : NULL;
    return given && strcasecmp(given, way->value) == 0 ? "the first cluster has that setting"
                                                       : NULL;
}

static shoal_status try_drafts(verification *self, const subject *cluster) {
    if (!self->baseline.count)
        TRY(make_baseline(self, cluster));
    return check_drafts(&self->results, cluster, &self->baseline, self->salt - 1,
                        &self->has_drafted);
}

// `way` is NULL for the first cluster.
static shoal_status check_cluster(verification *self, subject *cluster, const variant *way) {
    TRY(describe(cluster));
    if (way == &with_lookup)
        return try_drafts(self, cluster);
    if (self->recording && is_wanted(self, "reference"))
        TRY(check_reference(&self->results, cluster, self->recording));
    if (way)
        return check_variant(self, cluster, way);
    if (!self->recording && is_wanted(self, "reference"))
        report_not_run(&self->results, "reference", "give --reference FILE");
    if (is_wanted(self, "fluency"))
        TRY(check_fluency(&self->results, cluster));
    for (way = variants; way < variants + COUNT_OF(variants); way++) {
        if (!is_wanted(self, way->name) || obstacle(self, way))
            continue;
        if (!self->baseline.count)
            TRY(make_baseline(self, cluster));
        if (!way->value)
            TRY(check_variant(self, cluster, way));
    }
    if (is_wanted(self, "drafts"))
        TRY(try_drafts(self, cluster));
    return is_wanted(self, "recall") ? check_recall(&self->results, cluster) : SHOAL_OK;
}

// Signals are left as they are: a cluster ends with the process that started it.
static shoal_status visit_cluster(verification *self, const variant *way) {
    settings values = self->serving;
    if (way)
        TRY(settings_set(&values, way->setting, way->value));
    if (way == &with_lookup) // whether or not they pay
        TRY(settings_set(&values, SETTING_draft_length, "3"));
    own_cluster started;
    subject cluster = {.timeout = values.timeout, .started = values.model ? &started : NULL};
    shoal_status status = values.model ? own_cluster_start(&started, values, false, -1) : SHOAL_OK;
    if (status == SHOAL_OK)
        status = remote_open(values.run_dir, &cluster.channel);
    if (status == SHOAL_OK) {
        shoal_channel_set_resume_timeout(cluster.channel, 0); // the next may hold other weights
        status = check_cluster(self, &cluster, way);
    }
    shoal_channel_close(cluster.channel);
    if (values.model)
        own_cluster_stop(&started);
    return status;
}

static shoal_status give_verdict(const report *results) {
    size_t failed = 0, run = 0;
    bool has_reference = false;
    for (size_t i = 0; i < json_array_size(results->findings); i++) {
        const json_t *finding = json_array_get(results->findings, i);
        bool was_run = strcmp(caption(finding, "result"), "not run") != 0;
        run += was_run;
        failed += strcmp(caption(finding, "result"), "fail") == 0;
        has_reference |= was_run && strcmp(caption(finding, "check"), "reference") == 0;
    }
    const char *verdict = failed || !run ? "fail" : has_reference ? "pass" : "consistent";
    if (results->values->json)
        json_print(json_pack("{si ss sO}", "version", 1, "verdict", verdict, "findings",
                             results->findings));
    if (!run)
        return FAIL(SHOAL_FAILED_PRECONDITION, "none of the checks could be run");
    if (failed)
        return FAIL(
            SHOAL_DATA_LOSS,
            "%zu of %zu checks failed: do not trust this model's answers until you know why",
            failed, run);
    if (!results->values->json)
        printf("\n%s: %zu of %zu checks passed%s\n", has_reference ? "PASS" : "CONSISTENT", run,
               run,
               has_reference ? "." : ", but only a reference can show that the answers are right.");
    return SHOAL_OK;
}

static shoal_status run_checks(verification *self) {
    if (getentropy(&self->salt, sizeof self->salt) != 0)
        return FAIL(SHOAL_INTERNAL, "cannot draw random bytes");
    if (self->serving.reference)
        TRY(recording_read(self->serving.reference, &self->recording));
    if (!self->serving.json)
        printf("%-7s %-12s %-9s %9s %7s\n", "result", "check", "precision", "figure", "limit");
    TRY(visit_cluster(self, NULL));
    for (const variant *way = variants; way < variants + COUNT_OF(variants); way++) {
        if (!way->value || !is_wanted(self, way->name))
            continue;
        if (obstacle(self, way))
            report_not_run(&self->results, way->name, obstacle(self, way));
        else
            TRY(visit_cluster(self, way));
    }
    if (is_wanted(self, "drafts") && !self->has_drafted && self->serving.model)
        TRY(visit_cluster(self, &with_lookup));
    if (is_wanted(self, "drafts") && !self->has_drafted)
        report_not_run(&self->results, "drafts", "the cluster accepted no draft");
    return give_verdict(&self->results);
}

// Its run directory lies inside the usual one, which every host can reach, and which may be in use.
static shoal_status plan_clusters(settings *values, const char *model, char **folder,
                                  char **run_path) {
    if (values->is_flag[SETTING_slurm])
        return FAIL(SHOAL_INVALID_ARGUMENT, "verify submits no job: run it inside one");
    TRY(settings_set(values, SETTING_slurm, "off"));
    char *usual;
    TRY(model_folder_find(model, folder));
    TRY(run_dir_make(values->run_dir, &usual));
    *run_path = memory_format("%s/verify", usual);
    free(usual);
    if (!values->given[SETTING_log_level])
        TRY(settings_set(values, SETTING_log_level, "warning"));
    TRY(settings_set(values, SETTING_http, "127.0.0.1:0"));
    TRY(settings_set(values, SETTING_model, *folder));
    return settings_set(values, SETTING_run_dir, *run_path);
}

// libcurl loads many libraries, which every other command would wait for.
static shoal_status record(const settings *values) {
    if (values->is_flag[SETTING_model] || values->is_flag[SETTING_served_name])
        return FAIL(SHOAL_INVALID_ARGUMENT, "the other server's model is --remote-model NAME");
    TRY(own_cluster_check_flags(values, FOR_VERIFY, false, "`record` starts none"));
    return process_become("shoal-record", (const char *[]){NULL}, values, FOR_VERIFY);
}

static shoal_status verify(const settings *values) {
    const char *model = values->is_flag[SETTING_model] ? values->model : NULL;
    if (values->argument_count && strcasecmp(values->arguments[0], "record") == 0)
        return record(values);
    if (values->argument_count)
        model = values->arguments[0];
    if (values->is_flag[SETTING_url] || values->is_flag[SETTING_remote_model] ||
        values->is_flag[SETTING_float32])
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "--url, --remote-model and --float32 are for `shoal verify record`");
    TRY(own_cluster_check_flags(values, FOR_VERIFY, model, "name a MODEL"));
    TRY(check_names(values->checks));
    verification self = {.results = {values, json_array()}, .serving = *values};
    self.serving.model = NULL; // a variable or the settings file may name one for `shoal serve`
    char *folder = NULL, *run_path = NULL;
    shoal_status status =
        model ? plan_clusters(&self.serving, model, &folder, &run_path) : SHOAL_OK;
    if (status == SHOAL_OK)
        status = run_checks(&self);
    traces_free(&self.baseline);
    json_decref(self.recording);
    json_decref(self.results.findings);
    free(run_path);
    free(folder);
    return status;
}

const command verify_command = {
    .name = "verify",
    .summary = "Tell whether a model's answers come out right.",
    .user = FOR_VERIFY,
    .usage = "usage: shoal verify record --url URL --reference FILE [--remote-model NAME]\n"
             "       shoal verify [MODEL] [--reference FILE] [flags] [-- launcher's arguments]\n\n"
             "`record` stores the log-probabilities of any OpenAI-compatible server. Otherwise it\n"
             "compares Shoal's with them, and with its own under other conditions. With MODEL it\n"
             "starts clusters as `shoal serve` would; without, it checks the one that runs.\n\n"
             "  shoal verify record --url http://other:8000/v1 --reference v4.json\n"
             "  shoal verify ~/models/DeepSeek-V4-Flash --ranks 8 --reference v4.json\n"
             "  shoal verify --checks recall --recall-tokens 1M",
    .actions = "record",
    .most_arguments = 1,
    .takes_tail = true,
    .run = verify,
};
