// Compares a cluster with what `shoal verify record` took from another server.
#include "client/cli/verify_checks.h"
#include "client/cli/verify_prompts.h"
#include "common/json_fields.h"
#include "common/json_file.h"
#include "common/numbers.h"

#include <stdlib.h>
#include <string.h>

enum {
    NO_ID = -1
};

static shoal_status check_case(json_t *recorded) {
    const char *text;
    double logprob;
    json_t *tokens, *token, *top, *other;
    json_error_t error = {.text = "`tokens` must be a list that is not empty"};
    size_t index, rank;
    if (json_unpack_ex(recorded, &error, 0, "{ss so}", "name", &text, "tokens", &tokens) != 0 ||
        !json_array_size(tokens))
        return FAIL(SHOAL_INVALID_ARGUMENT, "%s", error.text);
    json_array_foreach(tokens, index, token) {
        if (json_unpack(token, "[sFo!]", &text, &logprob, &top) != 0 || !json_is_object(top))
            return FAIL(SHOAL_INVALID_ARGUMENT, "token %zu is not [text, number, object]", index);
        rank = 0;
        json_object_foreach(top, text, other) {
            if (!json_is_number(other) || ++rank > WIRE_MAX_TOP_LOGPROBS)
                return FAIL(SHOAL_INVALID_ARGUMENT,
                            "the alternatives of token %zu must be at most %d numbers", index,
                            WIRE_MAX_TOP_LOGPROBS);
        }
    }
    return SHOAL_OK;
}

shoal_status recording_read(const char *path, json_t **recording) {
    TRY(json_path_read(path, recording));
    json_t *cases = json_object_get(*recording, "cases");
    if (json_is_integer(json_object_get(*recording, "version")) &&
        figure(*recording, "version") > RECORDING_VERSION)
        return FAIL(SHOAL_FAILED_PRECONDITION, "%s has version %g; this Shoal reads %d", path,
                    figure(*recording, "version"), RECORDING_VERSION);
    if (figure(*recording, "version") != RECORDING_VERSION || !json_array_size(cases))
        return FAIL(SHOAL_INVALID_ARGUMENT, "%s was not made by `shoal verify record`", path);
    for (size_t i = 0; i < json_array_size(cases); i++)
        if (check_case(json_array_get(cases, i)) != SHOAL_OK)
            return FAIL(SHOAL_INVALID_ARGUMENT, "%s: cases[%zu]: %s", path, i, status_message());
    return SHOAL_OK;
}

// Servers name tokens by their text. One that is part of a character has none, and gets NO_ID.
static shoal_status find_id(const subject *cluster, json_t *known, const char *text, int32_t *id) {
    if (!json_object_get(known, text)) {
        id_list ids = {0};
        bool is_whole = *text && !strstr(text, "\xef\xbf\xbd");
        shoal_status status = is_whole ? subject_tokenize(cluster, text, false, &ids) : SHOAL_OK;
        json_object_set_new(known, text, json_integer(ids.count == 1 ? ids.items[0] : NO_ID));
        free(ids.items);
        TRY(status);
    }
    *id = (int32_t)figure(known, text);
    return SHOAL_OK;
}

// Stops at the first token that has no id.
static shoal_status read_answer(const subject *cluster, json_t *known, const json_t *tokens,
                                trace *made) {
    for (size_t i = 0; i < json_array_size(tokens); i++) {
        const char *text;
        double logprob;
        json_t *top, *other;
        json_unpack(json_array_get(tokens, i), "[sFo]", &text, &logprob, &top);
        position next = {.taken.logprob = (float)logprob};
        TRY(find_id(cluster, known, text, &next.taken.id));
        if (next.taken.id == NO_ID)
            break;
        json_object_foreach(top, text, other) {
            scored_token *alternative = &next.likeliest[next.likeliest_count];
            alternative->logprob = (float)json_number_value(other);
            TRY(find_id(cluster, known, text, &alternative->id));
            next.likeliest_count += alternative->id != NO_ID;
        }
        ARRAY_PUSH(&made->answer, next);
    }
    return SHOAL_OK;
}

// Sets *mismatch if the two sides do not see the same tokens.
static shoal_status read_cases(const subject *cluster, const json_t *cases, json_t *known,
                               trace_list *traces, char **mismatch) {
    size_t recorded_tokens = 0, found_tokens = 0;
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const json_t *recorded = json_array_get(cases, i);
        const json_t *tokens = json_object_get(recorded, "tokens");
        ARRAY_PUSH(traces, (trace){0});
        trace *made = &traces->items[i];
        shoal_status status = subject_encode(cluster, recorded, &made->prompt);
        if (status != SHOAL_OK)
            return FAIL(status, "the recorded prompt %zu: %s", i, status_message());
        if (made->prompt.count + json_array_size(tokens) >= cluster->context)
            return FAIL(SHOAL_OUT_OF_RANGE,
                        "the recorded prompt %zu and its answer pass the context of %u tokens: "
                        "record with smaller --long-tokens",
                        i, cluster->context);
        double count = figure(recorded, "prompt_tokens");
        if (count > 0 && count != (double)made->prompt.count) {
            *mismatch =
                memory_format("prompt %zu has %zu tokens here and %.0f there: the %s differ", i,
                              made->prompt.count, count,
                              caption(recorded, "prompt") ? "tokenizers" : "chat encodings");
            return SHOAL_OK;
        }
        TRY(read_answer(cluster, known, tokens, made));
        recorded_tokens += json_array_size(tokens);
        found_tokens += made->answer.count;
    }
    if (2 * found_tokens < recorded_tokens)
        *mismatch = memory_format("only %zu of the %zu recorded tokens could be followed with this "
                                  "model's tokenizer",
                                  found_tokens, recorded_tokens);
    return SHOAL_OK;
}

shoal_status check_reference(report *results, const subject *cluster, const json_t *recording) {
    trace_list expected = {0}, got = {0};
    json_t *known = json_object();
    char *mismatch = NULL;
    shoal_status status =
        read_cases(cluster, json_object_get(recording, "cases"), known, &expected, &mismatch);
    if (mismatch)
        report_add(results, cluster, "reference", 1, 0, mismatch);
    else if (status == SHOAL_OK)
        status = subject_trace(cluster, &expected, (trace_order){.is_forced = true}, &got);
    if (!mismatch && status == SHOAL_OK)
        report_difference(results, cluster, "reference", traces_compare(&expected, &got),
                          json_is_true(json_object_get(recording, "float32")));
    traces_free(&expected);
    traces_free(&got);
    json_decref(known);
    return status;
}
