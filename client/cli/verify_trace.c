#include "client/cli/verify_trace.h"

#include "client/cli/remote.h"
#include "client/cli/verify_prompts.h"
#include "common/json_fields.h"
#include "common/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// Servers write stand-ins such as -9999 for what lies far below this.
static const float LEAST_COMPARED_LOGPROB = -20;
static const double MOST_DIFFERENCE = 100; // what a NaN counts as

enum {
    SAMPLE_LINES = 256,
    // A recorded answer may end at once, and a few values are too noisy to be judged alone.
    LEAST_AVERAGED = 8 * RECORDED_ALTERNATIVES,
};

void traces_free(trace_list *traces) {
    for (size_t i = 0; i < traces->count; i++) {
        free(traces->items[i].prompt.items);
        free(traces->items[i].answer.items);
    }
    free(traces->items);
    *traces = (trace_list){0};
}

static ProtobufCBinaryData data_of_text(const char *text) {
    return (ProtobufCBinaryData){strlen(text), (uint8_t *)text};
}

static void append_ids(id_list *ids, const int32_t *more, size_t count) {
    for (size_t i = 0; i < count; i++)
        ARRAY_PUSH(ids, more[i]);
}

static shoal_status tokenize(const subject *cluster, Shoal__Prompt *prompt, id_list *ids) {
    Shoal__TokenizeRequest request = SHOAL__TOKENIZE_REQUEST__INIT;
    request.prompt = prompt;
    shoal_call *call = shoal_call_new(cluster->channel, cluster->timeout);
    const Shoal__TokenizeReply *reply;
    if (shoal_tokenize(call, &request, &reply) == SHOAL_OK)
        append_ids(ids, reply->ids, reply->n_ids);
    return remote_finish(call);
}

shoal_status subject_tokenize(const subject *cluster, const char *text, bool adds_special_tokens,
                              id_list *ids) {
    Shoal__Prompt prompt = SHOAL__PROMPT__INIT;
    prompt.form_case = SHOAL__PROMPT__FORM_TEXT;
    prompt.text = data_of_text(text);
    prompt.omit_special_tokens = !adds_special_tokens;
    return tokenize(cluster, &prompt, ids);
}

// Lines differ in length, so it keeps a margin.
shoal_status subject_fit_filler(const subject *cluster, int64_t tokens, size_t *lines) {
    byte_array sample = {0};
    id_list ids = {0};
    verify_filler(&sample, 0, SAMPLE_LINES);
    shoal_status status = subject_tokenize(cluster, sample.items, false, &ids);
    if (status == SHOAL_OK)
        *lines = (size_t)(0.97 * (double)MAX(tokens, 0) * SAMPLE_LINES / (double)MAX(ids.count, 1));
    free(sample.items);
    free(ids.items);
    return status;
}

shoal_status subject_encode(const subject *cluster, const json_t *prompt, id_list *ids) {
    if (caption(prompt, "prompt"))
        return subject_tokenize(cluster, caption(prompt, "prompt"), true, ids);
    Shoal__ChatMessage message = SHOAL__CHAT_MESSAGE__INIT, *messages[] = {&message};
    const char *content;
    if (json_unpack((json_t *)prompt, "{s[{ss ss}!]}", "messages", "role", &message.role, "content",
                    &content) != 0)
        return FAIL(SHOAL_INVALID_ARGUMENT, "a case has neither a prompt nor one message");
    message.content = data_of_text(content);
    Shoal__Chat chat = SHOAL__CHAT__INIT;
    chat.messages = messages;
    chat.n_messages = 1;
    chat.thinking = SHOAL__CHAT__THINKING__THINKING_OFF;
    Shoal__Prompt whole = SHOAL__PROMPT__INIT;
    whole.form_case = SHOAL__PROMPT__FORM_CHAT;
    whole.chat = &chat;
    return tokenize(cluster, &whole, ids);
}

// The model's own distribution, whatever its generation_config.json says.
static shoal_call *start(const subject *cluster, const id_list *ids, float temperature,
                         uint64_t seed, Shoal__GenerateRequest request) {
    Shoal__TokenIds tokens = SHOAL__TOKEN_IDS__INIT;
    tokens.ids = ids->items;
    tokens.n_ids = ids->count;
    Shoal__Prompt prompt = SHOAL__PROMPT__INIT;
    prompt.form_case = SHOAL__PROMPT__FORM_TOKENS;
    prompt.tokens = &tokens;
    Shoal__Sampling sampling = SHOAL__SAMPLING__INIT;
    sampling.optional_temperature_case = SHOAL__SAMPLING__OPTIONAL_TEMPERATURE_TEMPERATURE;
    sampling.temperature = temperature;
    sampling.optional_seed_case = SHOAL__SAMPLING__OPTIONAL_SEED_SEED;
    sampling.seed = seed;
    sampling.optional_repetition_penalty_case =
        SHOAL__SAMPLING__OPTIONAL_REPETITION_PENALTY_REPETITION_PENALTY;
    sampling.repetition_penalty = 1;
    request.prompt = &prompt;
    request.sampling = &sampling;
    request.ignore_eos = true;
    shoal_call *call = shoal_call_new(cluster->channel, cluster->timeout);
    shoal_generate(call, &request);
    return call;
}

static shoal_status finish(const subject *cluster, shoal_call *call) {
    shoal_status status = remote_finish(call);
    if (cluster->started)
        TRY(own_cluster_tend(cluster->started));
    return status;
}

shoal_status subject_continue(const subject *cluster, const id_list *prompt, uint32_t tokens,
                              byte_array *text) {
    Shoal__GenerateRequest request = SHOAL__GENERATE_REQUEST__INIT;
    request.max_tokens = tokens;
    shoal_call *call = start(cluster, prompt, 0, 0, request);
    for (const Shoal__GenerateReply *reply; shoal_generate_read(call, &reply);)
        bytes_append(text, reply->text.data, reply->text.len);
    return finish(cluster, call);
}

static shoal_call *start_trace(const subject *cluster, const trace_list *all, size_t index,
                               trace_order order) {
    const trace *given = &all->items[index];
    id_list ids = {0};
    append_ids(&ids, given->prompt.items, given->prompt.count);
    for (size_t i = 0; order.is_forced && i < given->answer.count; i++)
        ARRAY_PUSH(&ids, given->answer.items[i].taken.id);
    Shoal__GenerateRequest request = SHOAL__GENERATE_REQUEST__INIT;
    request.prompt_logprobs = request.prompt_only = order.is_forced;
    request.max_tokens = order.tokens;
    request.top_logprobs = WIRE_MAX_TOP_LOGPROBS;
    uint64_t salt[] = {order.salt, index};
    request.cache_salt = (ProtobufCBinaryData){sizeof salt, (uint8_t *)salt};
    shoal_call *call = start(cluster, &ids, order.is_greedy ? 0 : 1, index, request);
    free(ids.items);
    return call;
}

static void add_positions(trace *made, size_t first, size_t end, const int32_t *ids,
                          const float *logprobs, const int32_t *top_ids,
                          const float *top_logprobs) {
    for (size_t i = first; i < end; i++) {
        position next = {.taken = {ids[i], logprobs[i]}, .likeliest_count = WIRE_MAX_TOP_LOGPROBS};
        for (size_t rank = 0, at = i * WIRE_MAX_TOP_LOGPROBS; rank < WIRE_MAX_TOP_LOGPROBS; rank++)
            next.likeliest[rank] = (scored_token){top_ids[at + rank], top_logprobs[at + rank]};
        ARRAY_PUSH(&made->answer, next);
    }
}

static shoal_status finish_trace(const subject *cluster, shoal_call *call, const trace *given,
                                 trace_list *traces) {
    trace made = {0};
    append_ids(&made.prompt, given->prompt.items, given->prompt.count);
    for (const Shoal__GenerateReply *reply; shoal_generate_read(call, &reply);) {
        const Shoal__PromptScores *scores = reply->prompt_scores;
        if (scores)
            add_positions(&made, given->prompt.count - 1, scores->n_logprobs, scores->ids + 1,
                          scores->logprobs, scores->top_ids, scores->top_logprobs);
        add_positions(&made, 0, reply->n_ids, reply->ids, reply->logprobs, reply->top_ids,
                      reply->top_logprobs);
        if (reply->usage)
            made.cached_tokens = reply->usage->cached_tokens;
    }
    ARRAY_PUSH(traces, made);
    return finish(cluster, call);
}

shoal_status subject_trace(const subject *cluster, const trace_list *given, trace_order order,
                           trace_list *made) {
    shoal_call **calls = NEW(shoal_call *, given->count);
    for (size_t i = 0; order.at_once && i < given->count; i++)
        calls[i] = start_trace(cluster, given, i, order);
    shoal_status status = SHOAL_OK;
    for (size_t i = 0; i < given->count; i++) {
        if (status != SHOAL_OK) {
            shoal_call_free(calls[i]);
            continue;
        }
        shoal_call *call = calls[i] ? calls[i] : start_trace(cluster, given, i, order);
        status = finish_trace(cluster, call, &given->items[i], made);
    }
    free(calls);
    return status;
}

typedef struct running_mean {
    double sum, count;
} running_mean;

// A token that is not among the likeliest is at most as likely as the last of them.
static void add_token(running_mean *mean, scored_token expected, const position *got) {
    if (expected.logprob < LEAST_COMPARED_LOGPROB)
        return;
    float last = got->likeliest[got->likeliest_count - 1].logprob;
    float logprob = expected.logprob < last ? expected.logprob : last;
    for (size_t rank = 0; rank < got->likeliest_count; rank++)
        if (got->likeliest[rank].id == expected.id)
            logprob = got->likeliest[rank].logprob;
    if (got->taken.id == expected.id)
        logprob = got->taken.logprob;
    mean->sum += fmin(fabs((double)logprob - expected.logprob), MOST_DIFFERENCE);
    mean->count++;
}

static void add_position(running_mean *mean, const position *expected, const position *got) {
    bool has_taken = false;
    for (size_t rank = 0; rank < MIN(expected->likeliest_count, RECORDED_ALTERNATIVES); rank++) {
        add_token(mean, expected->likeliest[rank], got);
        has_taken |= expected->likeliest[rank].id == expected->taken.id;
    }
    if (!has_taken)
        add_token(mean, expected->taken, got);
}

static int32_t likeliest_of(const position *at) {
    scored_token best = at->taken;
    for (size_t rank = 0; rank < at->likeliest_count; rank++)
        if (at->likeliest[rank].logprob > best.logprob)
            best = at->likeliest[rank];
    return best.id;
}

bool traces_have_same_tokens(const trace_list *some, const trace_list *others) {
    if (some->count != others->count)
        return false;
    for (size_t i = 0; i < some->count; i++) {
        const trace *one = &some->items[i], *other = &others->items[i];
        if (one->answer.count != other->answer.count)
            return false;
        for (size_t at = 0; at < one->answer.count; at++)
            if (one->answer.items[at].taken.id != other->answer.items[at].taken.id)
                return false;
    }
    return true;
}

difference traces_compare(const trace_list *expected, const trace_list *got) {
    difference found = {0};
    for (size_t i = 0; i < expected->count; i++) {
        const trace *one = &expected->items[i], *other = &got->items[i];
        running_mean mean = {0};
        for (size_t at = 0; at < MIN(one->answer.count, other->answer.count); at++) {
            const position *wanted = &one->answer.items[at], *had = &other->answer.items[at];
            add_position(&mean, wanted, had);
            found.positions++;
            found.same_likeliest += likeliest_of(wanted) == likeliest_of(had);
        }
        found.mean = fmax(found.mean, mean.sum / fmax(mean.count, LEAST_AVERAGED));
    }
    return found;
}
