// Every layout of a group, tried on paper.
#include "plan_layouts.h"

#include "common/video_checkpoint.h"
#include "paper_rank.h"
#include "worker/engine/draft_settings.h"
#include "worker/tools/tool.h"

#include <stdlib.h>

enum {
    USUAL_STAGES = 4,  // longer pipelines are tried only if asked for
    TIMED_CHUNKS = 16, // of a longer prompt, each stands for several
};

// For each stage its last rank, to which every uneven split gives the most.
typedef ARRAY(paper_rank *) stage_list;

// Of one batch.
typedef struct pass_time {
    double through;      // all the stages, one after another
    double slowest;      // the time for which it occupies a stage
    double link, misses; // within `through`
} pass_time;

static shoal_status time_pass(stage_list stages, step_shape shape, pass_time *pass) {
    *pass = (pass_time){0};
    for (size_t i = 0; i < stages.count; i++) {
        step_time time;
        TRY(paper_rank_time(stages.items[i], shape, &time));
        double own = time.computing + time.missing + time.exchanging + time.sending;
        pass->through += own;
        pass->slowest = fmax(pass->slowest, own + time.receiving);
        pass->link += time.exchanging + time.sending;
        pass->misses += time.missing;
    }
    return SHOAL_OK;
}

// A team's sequences are as many batches as there are stages, which follow one another round.
static shoal_status time_decoding(stage_list stages, int each, int teams, int position,
                                  decode_forecast *decode) {
    int batches = MIN((int)stages.count, each);
    pass_time pass;
    TRY(time_pass(stages, (step_shape){CEIL_DIV(each, batches), position, 1, teams}, &pass));
    *decode = (decode_forecast){each * teams, fmax(pass.through, batches * pass.slowest), pass.link,
                                pass.misses};
    return SHOAL_OK;
}

typedef struct prompt_time {
    double occupied;    // what it adds to a stream of prompts
    double first_token; // alone
} prompt_time;

// Chunks follow one another through the stages.
static shoal_status time_prompt(stage_list stages, int tokens, int max_rows, int teams,
                                prompt_time *prompt) {
    int whole = tokens / max_rows, rest = tokens % max_rows, timed = MIN(whole, TIMED_CHUNKS);
    double filling = 0;
    *prompt = (prompt_time){0};
    for (int i = 0; i < timed + (rest > 0); i++) {
        double stands_for = i < timed ? (double)whole / timed : 1;
        int first = i < timed ? (int)(((i + 0.5) * stands_for - 0.5) * max_rows) : tokens - rest;
        pass_time pass;
        TRY(time_pass(stages, (step_shape){1, first, i < timed ? max_rows : rest, teams}, &pass));
        prompt->occupied += stands_for * pass.slowest;
        filling = i ? filling : pass.through - pass.slowest;
    }
    prompt->first_token = prompt->occupied + filling;
    return SHOAL_OK;
}

static shoal_status predict_speeds(stage_list stages, const settings *options, forecast *one) {
    const engine_limits *limits = &one->limits;
    int in = (int)options->input_tokens, out = (int)options->output_tokens, teams = one->layout.dp;
    one->has_speeds = in + out <= limits->max_context;
    if (!one->has_speeds)
        return SHOAL_OK;
    int each =
        MIN(limits->slots, limits->cache.pages / CEIL_DIV(in + out, limits->cache.page_tokens));
    int asked = (int)options->concurrency, busy = asked ? MIN(asked, teams) : teams;
    each = asked ? MIN(each, CEIL_DIV(asked, teams)) : each;
    TRY(time_decoding(stages, 1, 1, in + out / 2, &one->alone));
    TRY(time_decoding(stages, each, busy, in + out / 2, &one->together));
    if (asked)
        one->together.sequences = MIN(one->together.sequences, asked);
    prompt_time prompt;
    TRY(time_prompt(stages, in, limits->max_rows, 1, &prompt));
    one->first_token_seconds = prompt.first_token;
    if (busy > 1)
        TRY(time_prompt(stages, in, limits->max_rows, busy, &prompt));
    one->prefill_rate = (double)busy * in / prompt.occupied;
    return SHOAL_OK;
}

static shoal_status start_stages(const settings *options, const hardware *host, forecast *one,
                                 stage_list *stages) {
    group_layout layout = one->layout;
    do {
        rank_seat seat = {layout.tp - 1, layout.dp - 1, (int)stages->count};
        paper_rank *paper;
        shoal_status status =
            paper_rank_start(options, host, layout_job_rank(layout, seat), &paper);
        ARRAY_PUSH(stages, paper);
        TRY(status);
        if (stages->count == 1)
            one->limits = paper->self.limits;
        int *agreed[SHARED_LIMITS], *own[SHARED_LIMITS];
        sizing_shared_limits(&one->limits, agreed);
        sizing_shared_limits(&paper->self.limits, own);
        for (int i = 0; i < SHARED_LIMITS; i++)
            *agreed[i] = MIN(*agreed[i], *own[i]);
        one->limits.max_rows = MIN(one->limits.max_rows, paper->self.limits.max_rows);
    } while ((int)stages->count < layout.pp);
    for (size_t i = 0; i < stages->count; i++)
        ARRAY_PUSH(&one->stages, paper_rank_memory(stages->items[i], &one->limits));
    return SHOAL_OK;
}

static char *describe_model(const model *network) {
    const char *drafter = network->drafter.name;
    return memory_format("%s%s%s", network->description, drafter ? ", and " : "",
                         drafter ? drafter : "");
}

// Adds the layout, whether or not it fits. One that the model rules out is an invalid argument.
static shoal_status try_layout(settings options, group_layout layout, forecasts *all) {
    options.ranks = all->ranks;
    options.tp = layout.tp;
    options.dp = layout.dp;
    options.pp = layout.pp;
    forecast one = {.layout = layout};
    stage_list stages = {0};
    shoal_status status = start_stages(&options, &all->host, &one, &stages);
    if (status == SHOAL_OK)
        status = predict_speeds(stages, &options, &one);
    if (status == SHOAL_RESOURCE_EXHAUSTED) {
        one.refusal = memory_format("%s", status_message());
        status = SHOAL_OK;
    }
    if (status == SHOAL_OK)
        ARRAY_PUSH(&all->layouts, one);
    else
        free(one.stages.items);
    if (status == SHOAL_OK && !all->model)
        all->model = describe_model(stages.items[0]->self.network);
    for (size_t i = 0; i < stages.count; i++)
        paper_rank_close(stages.items[i]);
    free(stages.items);
    return status;
}

static bool allows(int64_t asked, int count) {
    return !asked || asked == count;
}

// If none is possible, the reason given is that of the plainest: fewest stages, then smallest
// teams.
static shoal_status try_layouts(const settings *options, forecasts *all) {
    int ranks = all->ranks, plainest = 0;
    char reason[STATUS_MESSAGE_BYTES];
    snprintf(reason, sizeof reason, "impossible layout: --tp, --dp and --pp cannot make %d ranks",
             ranks);
    bool has_stages = options->given[SETTING_pp] != NULL;
    int most_stages = has_stages ? (int)options->pp : USUAL_STAGES;
    for (int pp = has_stages ? most_stages : 1; pp <= most_stages; pp++)
        for (int tp = ranks / pp; tp > 0; tp--) {
            int dp = ranks / pp / tp;
            if (tp * dp * pp != ranks || !allows(options->tp, tp) || !allows(options->dp, dp))
                continue;
            plainest = plainest ? plainest : pp;
            shoal_status status = try_layout(*options, (group_layout){tp, dp, pp}, all);
            if (status != SHOAL_INVALID_ARGUMENT)
                TRY(status);
            else if (pp == plainest)
                snprintf(reason, sizeof reason, "%s", status_message());
        }
    return all->layouts.count ? SHOAL_OK : FAIL(SHOAL_INVALID_ARGUMENT, "%s", reason);
}

// Without the weights' headers, they are taken to be the release's, which has any drafter that the
// config describes.
static shoal_status plan_from_config(settings options, forecasts *all) {
    options.random_weights = true;
    if (draft_wish(&options) == DRAFTER_IF_STORED) {
        settings drafting = options;
        TRY(settings_set(&drafting, SETTING_draft, "model"));
        shoal_status status = try_layouts(&drafting, all);
        if (status != SHOAL_INVALID_ARGUMENT)
            return status;
    }
    return try_layouts(&options, all);
}

static shoal_status plan(const settings *given) {
    settings options = *given;
    options.model = options.argument_count ? options.arguments[0] : options.model;
    if (!options.model || options.argument_count > 1)
        return FAIL(SHOAL_INVALID_ARGUMENT, "plan takes one model; see --help");
    if (is_video_checkpoint(options.model))
        return FAIL(SHOAL_UNIMPLEMENTED,
                    "plan is for language models; `shoal check` gives a video model's weights");
    if (options.transport != TRANSPORT_AUTO)
        log_warning("--transport does not change a link's time here; --hardware-set does");
    // The ranks would each log their start.
    if (!options.given[SETTING_log_level])
        log_start("plan", LOG_ERROR, (log_format)options.log_format);
    forecasts all = {0};
    TRY(hardware_read(&options, &all.host));
    all.ranks = hardware_group_ranks(&all.host, &options);
    shoal_status status = try_layouts(&options, &all);
    if (status == SHOAL_NOT_FOUND)
        status = plan_from_config(options, &all);
    if (status == SHOAL_OK)
        forecasts_print(&all, &options);
    forecasts_free(&all);
    return status;
}

int plan_main(int argc, char **argv) {
    return run_tool(FOR_PLAN, argc, argv, plan);
}
