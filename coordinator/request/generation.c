#include "coordinator/request/generation.h"

#include "common/numbers.h"
#include "coordinator/text/utf8.h"
#include "proto/wire.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

// Dividing logits by less could overflow, and would pick the likeliest token anyway.
#define LEAST_TEMPERATURE 1e-5

generation_options generation_defaults(const served_model *model) {
    return (generation_options){.sampling = model->sampling, .max_tokens = UNLIMITED_TOKENS};
}

static shoal_status check_stops(const served_model *model, const generation_options *options) {
    if (options->stop_count > MAX_STOP_STRINGS)
        return FAIL(SHOAL_INVALID_ARGUMENT, "stop has %zu strings; the limit is %d",
                    options->stop_count, MAX_STOP_STRINGS);
    size_t bytes = 0;
    for (size_t i = 0; i < options->stop_count; i++) {
        bytes += options->stops[i].size;
        if (bytes > MAX_STOP_BYTES)
            return FAIL(SHOAL_INVALID_ARGUMENT, "stop holds more than the limit of %d bytes",
                        MAX_STOP_BYTES);
        if (utf8_valid_prefix(options->stops[i]) != options->stops[i].size)
            return FAIL(SHOAL_INVALID_ARGUMENT, "stop[%zu] is not UTF-8", i);
    }
    return bytes ? served_model_need_text(model, "stop") : SHOAL_OK;
}

static shoal_status check_options(const served_model *model, const generation_options *options,
                                  const char **culprit) {
    const sampling_options *sampling = &options->sampling;
    *culprit = "temperature";
    if (!(sampling->temperature >= 0 && sampling->temperature <= MAX_TEMPERATURE))
        return FAIL(SHOAL_INVALID_ARGUMENT, "temperature must be from 0 to %g, not %g",
                    MAX_TEMPERATURE, sampling->temperature);
    *culprit = "top_p";
    if (!(sampling->top_p >= 0 && sampling->top_p <= 1))
        return FAIL(SHOAL_INVALID_ARGUMENT, "top_p must be from 0 to 1, not %g", sampling->top_p);
    *culprit = "top_logprobs";
    uint32_t most_top = (uint32_t)MIN(WIRE_MAX_TOP_LOGPROBS, model->vocab_size);
    if (options->top_logprobs > most_top)
        return FAIL(SHOAL_INVALID_ARGUMENT, "top_logprobs must be at most %u, not %u", most_top,
                    options->top_logprobs);
    *culprit = "stop";
    TRY(check_stops(model, options));
    *culprit = "stop_token_ids";
    if (options->stop_id_count > MAX_STOP_IDS)
        return FAIL(SHOAL_INVALID_ARGUMENT, "stop_token_ids has %zu ids; the limit is %d",
                    options->stop_id_count, MAX_STOP_IDS);
    TRY(served_model_check_ids(model, *culprit, options->stop_ids, options->stop_id_count));
    *culprit = "generated_ids";
    return served_model_check_ids(model, *culprit, options->resumed_ids, options->resumed_count);
}

// Puts the edge values in the one form that workers handle.
static sampling_options plain_sampling(sampling_options sampling, int32_t vocab_size) {
    if (sampling.temperature < LEAST_TEMPERATURE || (float)sampling.top_p == 0)
        return (sampling_options){.temperature = 0, .top_p = 1};
    if (sampling.top_k >= vocab_size)
        sampling.top_k = 0;
    return sampling;
}

static bool is_stop_id(const generation *run, int32_t id) {
    for (size_t i = 0; i < run->stop_ids.count; i++)
        if (run->stop_ids.items[i] == id)
            return true;
    return false;
}

static void add_stop_ids(generation *run, const int32_t *ids, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (ids[i] < run->model->vocab_size && !is_stop_id(run, ids[i]))
            ARRAY_PUSH(&run->stop_ids, ids[i]);
}

static void finish(generation *run, Shoal__FinishReason reason) {
    if (run->decoder)
        output_finish(run->decoder, &run->text);
    run->finish = reason;
}

// Returns how many of the tokens belong to the completion.
static size_t take_tokens(generation *run, const int32_t *ids, size_t count) {
    count = MIN(count, run->max_tokens - run->ids.count);
    size_t plain = 0;
    while (plain < count && !is_stop_id(run, ids[plain]))
        plain++;
    size_t taken = run->decoder ? output_push(run->decoder, ids, plain, &run->text) : plain;
    bool stopped = run->decoder && output_stop(run->decoder) >= 0;
    if (!stopped && plain < count) {
        stopped = true;
        taken++;
    }
    ARRAY_APPEND(&run->ids, ids, taken);
    if (stopped)
        finish(run, SHOAL__FINISH_REASON__FINISH_STOP);
    else if (run->ids.count == run->max_tokens)
        finish(run, SHOAL__FINISH_REASON__FINISH_LENGTH);
    return taken;
}

static shoal_status set_up(generation *run, const prompt_source *prompt,
                           const generation_options *options, const char **culprit) {
    const served_model *model = run->model;
    output_options output = {.stops = options->stops,
                             .stop_count = options->stop_count,
                             .keep_special_tokens = options->keep_special_tokens};
    *culprit = prompt_field(prompt->form);
    TRY(prompt_encode(model, prompt, &run->prompt, &output.reasoning));
    if (!run->prompt.count)
        return FAIL(SHOAL_INVALID_ARGUMENT, "the prompt is empty");
    if (model->tok)
        run->decoder = output_new(model->tok, &output);

    add_stop_ids(run, options->stop_ids, options->stop_id_count);
    if (!options->ignore_eos) {
        add_stop_ids(run, model->eos_ids.items, model->eos_ids.count);
        if (prompt->form == PROMPT_CHAT) {
            const token_array *turn_ends = chat_stop_tokens(model->chat);
            add_stop_ids(run, turn_ends->items, turn_ends->count);
        }
    }

    // Replaying leaves the decoder holding back just what it held back the first time.
    *culprit = "generated_ids";
    ARRAY_RESERVE(&run->ids, options->resumed_count);
    if (take_tokens(run, options->resumed_ids, options->resumed_count) < options->resumed_count)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "generated_ids go on past a stop or max_tokens, at index %zu", run->ids.count);
    generation_mark_read(run);
    return SHOAL_OK;
}

shoal_status generation_new(const served_model *model, const prompt_source *prompt,
                            const generation_options *options, generation **made,
                            const char **culprit) {
    TRY(check_options(model, options, culprit));
    generation *run = NEW(generation, 1);
    run->model = model;
    run->sampling = plain_sampling(options->sampling, model->vocab_size);
    run->max_tokens = options->max_tokens;
    run->max_tokens_must_fit = options->max_tokens_must_fit;
    run->wants_logprobs = options->logprobs || options->top_logprobs;
    run->top_count = options->top_logprobs;
    run->priority = options->priority;
    run->seed = options->seed;
    if (!options->has_seed) {
        // 53 bits, so that a drawn seed survives any JSON parser on its way back.
        randombytes_buf(&run->seed, sizeof run->seed);
        run->seed >>= 11;
    }
    shoal_status status = set_up(run, prompt, options, culprit);
    if (status != SHOAL_OK) {
        generation_free(run);
        return status;
    }
    *made = run;
    *culprit = NULL;
    return SHOAL_OK;
}

void generation_free(generation *run) {
    if (!run)
        return;
    if (run->payer)
        account_close_request(run->payer, (int64_t)run->prompt.count);
    if (run->decoder)
        output_free(run->decoder);
    free(run->prompt.items);
    free(run->stop_ids.items);
    free(run->ids.items);
    free(run->text.reasoning.items);
    free(run->text.content.items);
    free(run->logprobs.items);
    free(run->top_logprobs.items);
    free(run->top_ids.items);
    free(run->message);
    free(run);
}

shoal_status generation_check_context(const generation *run, uint32_t max_context) {
    size_t completion = run->max_tokens_must_fit ? run->max_tokens : MAX(run->ids.count, 1);
    if (run->prompt.count + completion > max_context)
        return FAIL(SHOAL_OUT_OF_RANGE,
                    "the maximum context length is %u tokens, but the request needs %zu: %zu in "
                    "the prompt and %zu for the completion",
                    max_context, run->prompt.count + completion, run->prompt.count, completion);
    return SHOAL_OK;
}

void generation_fit_context(generation *run, uint32_t max_context) {
    run->max_tokens = (uint32_t)MIN(run->max_tokens, max_context - run->prompt.count);
    if (!generation_is_over(run) && run->ids.count == run->max_tokens) {
        finish(run, SHOAL__FINISH_REASON__FINISH_LENGTH);
        generation_mark_read(run); // it ended here the first time too
    }
}

Worker__Submit generation_submission(const generation *run) {
    Worker__Submit submit = WORKER__SUBMIT__INIT;
    submit.request_id = run->request_id;
    submit.prompt_ids = run->prompt.items;
    submit.n_prompt_ids = run->prompt.count;
    submit.generated_ids = run->ids.items;
    submit.n_generated_ids = run->ids.count;
    submit.seed = run->seed;
    submit.temperature = (float)run->sampling.temperature;
    submit.top_p = (float)run->sampling.top_p;
    submit.top_k = (uint32_t)run->sampling.top_k;
    submit.max_tokens = run->max_tokens;
    submit.stop_token_ids = run->stop_ids.items;
    submit.n_stop_token_ids = run->stop_ids.count;
    submit.logprobs = run->wants_logprobs;
    submit.top_logprobs = run->top_count;
    submit.account = run->payer->number;
    submit.account_priority = (int32_t)run->payer->key.limits.priority;
    submit.priority = run->priority;
    return submit;
}

static shoal_status check_output(const generation *run, const Worker__Output *output) {
    size_t scored = run->wants_logprobs ? output->n_ids : 0;
    if (output->n_ids && output->offset != run->ids.count)
        return FAIL(SHOAL_INTERNAL, "token %u came where token %zu was due", output->offset,
                    run->ids.count);
    if (output->n_logprobs < scored || output->n_top_ids != scored * run->top_count ||
        output->n_top_logprobs != output->n_top_ids)
        return FAIL(SHOAL_INTERNAL, "the log-probabilities do not match the tokens");
    TRY(served_model_check_ids(run->model, "ids", output->ids, output->n_ids));
    return served_model_check_ids(run->model, "top_ids", output->top_ids, output->n_top_ids);
}

static shoal_status status_of_error(const Worker__Output *output) {
    bool known = output->status > SHOAL_OK && output->status <= SHOAL_UNAUTHENTICATED;
    return FAIL(known ? (shoal_status)output->status : SHOAL_INTERNAL, "%s", output->message);
}

void generation_accept(generation *run, const Worker__Output *output) {
    if (check_output(run, output) != SHOAL_OK) {
        generation_fail(run,
                        FAIL(SHOAL_INTERNAL, "a worker sent bad output: %s", status_message()));
        return;
    }
    uint32_t had_cached = run->cached_tokens;
    if (!had_cached)
        run->cached_tokens = (uint32_t)MIN(output->cached_tokens, run->prompt.count);
    size_t taken = take_tokens(run, output->ids, output->n_ids);
    account_add_tokens(run->payer, (int64_t)taken, run->cached_tokens - had_cached);
    if (run->wants_logprobs) {
        ARRAY_APPEND(&run->logprobs, output->logprobs, taken);
        ARRAY_APPEND(&run->top_ids, output->top_ids, taken * run->top_count);
        ARRAY_APPEND(&run->top_logprobs, output->top_logprobs, taken * run->top_count);
    }
    if (generation_is_over(run) || output->finish == WORKER__FINISH__FINISH_NONE)
        return;
    if (output->finish == WORKER__FINISH__FINISH_LENGTH)
        finish(run, SHOAL__FINISH_REASON__FINISH_LENGTH);
    else if (output->finish == WORKER__FINISH__FINISH_STOP)
        finish(run, SHOAL__FINISH_REASON__FINISH_STOP);
    else
        generation_fail(run, status_of_error(output));
}

void generation_fail(generation *run, shoal_status status) {
    run->status = status;
    run->message = memory_format("%s", status_message());
}

void generation_mark_read(generation *run) {
    run->read_count = run->ids.count;
    run->text.reasoning.count = run->text.content.count = 0;
    run->logprobs.count = run->top_logprobs.count = run->top_ids.count = 0;
}

Shoal__Usage generation_usage(const generation *run) {
    Shoal__Usage usage = SHOAL__USAGE__INIT;
    usage.prompt_tokens = (uint32_t)run->prompt.count;
    usage.completion_tokens = (uint32_t)run->ids.count;
    usage.cached_tokens = run->cached_tokens;
    usage.reasoning_tokens = run->decoder ? (uint32_t)output_reasoning_tokens(run->decoder) : 0;
    return usage;
}
