// shoal-record, which is `shoal verify record`: stores another server's log-probabilities. It asks
// only for those of generated tokens, since few servers can score a prompt.
#include "client/cli/verify_prompts.h"
#include "common/command_end.h"
#include "common/json_fields.h"
#include "common/json_file.h"
#include "common/numbers.h"
#include "common/settings.h"
#include "proto/wire.h"

#include <curl/curl.h>
#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    MOST_REPLY_BYTES = 64 << 20,
    USUAL_TIMEOUT_SECONDS = 600,
    CONNECT_SECONDS = 30,
    FILLER_LINE_TOKENS = 16, // at most, in the tokenizers of the served models
};

typedef struct server {
    CURL *curl;
    char *base; // without a closing slash
    char error[CURL_ERROR_SIZE];
} server;

static size_t take_bytes(char *bytes, size_t size, size_t count, void *context) {
    byte_array *body = context;
    if (body->count + size * count > MOST_REPLY_BYTES)
        return 0;
    bytes_append(body, bytes, size * count);
    return size * count;
}

// Control characters of a stranger's text must not reach the terminal.
static const char *printable(char *text) {
    for (char *letter = text; *letter; letter++)
        if (*letter < ' ' || *letter > '~')
            *letter = ' ';
    return text;
}

static shoal_status read_reply(server *other, const char *route, byte_array *body, json_t **reply) {
    long code = 0;
    curl_easy_getinfo(other->curl, CURLINFO_RESPONSE_CODE, &code);
    if (code == 401 || code == 403)
        return FAIL(SHOAL_UNAUTHENTICATED, "%s gave %ld: set OPENAI_API_KEY to the server's key",
                    route, code);
    if (code != 200)
        return FAIL(code == 400 || code == 404 || code == 405 ? SHOAL_UNIMPLEMENTED
                                                              : SHOAL_UNAVAILABLE,
                    "%s gave %ld: %.300s", route, code, printable(body->items));
    json_error_t error;
    *reply = json_loadb(body->items, body->count, JSON_ALLOW_NUL, &error);
    return *reply ? SHOAL_OK
                  : FAIL(SHOAL_DATA_LOSS, "%s gave no JSON: %s", route, printable(error.text));
}

// A NULL request is a GET. UNIMPLEMENTED if the server will not take this route or request.
static shoal_status ask(server *other, const char *route, const json_t *request, json_t **reply) {
    char *url = memory_format("%s%s", other->base, route);
    char *text = request ? json_dumps(request, JSON_COMPACT) : NULL;
    byte_array body = {0};
    bytes_append_text(&body, "");
    curl_easy_setopt(other->curl, CURLOPT_URL, url);
    curl_easy_setopt(other->curl, CURLOPT_WRITEDATA, &body);
    if (text)
        curl_easy_setopt(other->curl, CURLOPT_POSTFIELDS, text);
    else
        curl_easy_setopt(other->curl, CURLOPT_HTTPGET, 1L);
    shoal_status status = curl_easy_perform(other->curl) == CURLE_OK
                              ? read_reply(other, route, &body, reply)
                              : FAIL(SHOAL_UNAVAILABLE, "--url: %s", other->error);
    free(body.items);
    free(text);
    free(url);
    return status;
}

static shoal_status find_model(server *other, json_t *recording) {
    json_t *reply = NULL;
    shoal_status status = ask(other, "/models", NULL, &reply);
    if (status == SHOAL_UNIMPLEMENTED)
        return FAIL(status, "%s; does --url end with /v1?", status_message());
    TRY(status);
    const json_t *models = json_object_get(reply, "data");
    const char *name = caption(json_array_get(models, 0), "id");
    if (name && json_array_size(models) == 1)
        json_object_set_new(recording, "model", json_string(name));
    else
        status = FAIL(SHOAL_INVALID_ARGUMENT, "the server has %zu models: give --remote-model",
                      json_array_size(models));
    json_decref(reply);
    return status;
}

// At temperature 1 it is no matter whether a server scores before its sampler or after.
static json_t *make_request(const settings *values, const json_t *recording, json_t *prompt) {
    json_t *request =
        json_pack("{ss sI si si si}", "model", caption(recording, "model"), "max_tokens",
                  (json_int_t)values->answer_tokens, "temperature", 1, "top_p", 1, "seed", 1);
    json_object_update_new(request,
                           caption(prompt, "prompt")
                               ? json_pack("{ss si}", "prompt", caption(prompt, "prompt"),
                                           "logprobs", RECORDED_ALTERNATIVES)
                               : json_pack("{sO sb si s{ss} s{sb sb}}", "messages",
                                           json_object_get(prompt, "messages"), "logprobs", true,
                                           "top_logprobs", RECORDED_ALTERNATIVES, "thinking",
                                           "type", "disabled", "chat_template_kwargs", "thinking",
                                           false, "enable_thinking", false));
    return request;
}

// From {TEXT: LOGPROB} or [{"token", "logprob"}].
static json_t *read_alternatives(json_t *given) {
    json_t *top = json_object(), *value;
    const char *text;
    size_t index;
    json_object_foreach(given, text, value) {
        if (json_is_number(value) && json_object_size(top) < WIRE_MAX_TOP_LOGPROBS)
            json_object_set(top, text, value);
    }
    json_array_foreach(given, index, value) {
        json_t *logprob = json_object_get(value, "logprob");
        if (json_is_number(logprob) && index < WIRE_MAX_TOP_LOGPROBS && caption(value, "token"))
            json_object_set(top, caption(value, "token"), logprob);
    }
    return top;
}

// The chat route lists objects under `content`, as some servers' other route does too; OpenAI's
// other route has a list for each field. NULL past the end.
static json_t *read_token(const json_t *logprobs, size_t index) {
    static const char *const keys[][2] = {
        {"token", "tokens"}, {"logprob", "token_logprobs"}, {"top_logprobs", "top_logprobs"}};
    const json_t *entry = json_array_get(json_object_get(logprobs, "content"), index);
    json_t *parts[COUNT_OF(keys)];
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        parts[i] = entry ? json_object_get(entry, keys[i][0])
                         : json_array_get(json_object_get(logprobs, keys[i][1]), index);
    if (!json_is_string(parts[0]) || !json_is_number(parts[1]))
        return NULL;
    return json_pack("[s O o]", json_string_value(parts[0]), parts[1], read_alternatives(parts[2]));
}

static shoal_status record_case(server *other, const settings *values, json_t *recording,
                                json_t *prompt) {
    const char *route = caption(prompt, "prompt") ? "/completions" : "/chat/completions";
    json_t *request = make_request(values, recording, prompt), *reply = NULL;
    shoal_status status = ask(other, route, request, &reply);
    json_decref(request);
    TRY(status);
    const json_t *choice = json_array_get(json_object_get(reply, "choices"), 0);
    json_t *tokens = json_array();
    while (json_array_append_new(tokens, read_token(json_object_get(choice, "logprobs"),
                                                    json_array_size(tokens))) == 0) {
    }
    json_object_set(prompt, "prompt_tokens",
                    json_object_get(json_object_get(reply, "usage"), "prompt_tokens"));
    json_object_set_new(prompt, "tokens", tokens);
    json_decref(reply);
    if (!json_array_size(tokens))
        return FAIL(SHOAL_UNIMPLEMENTED, "%s gave no log-probabilities", route);
    json_array_append(json_object_get(recording, "cases"), prompt);
    return SHOAL_OK;
}

static shoal_status record_cases(server *other, const settings *values, json_t *recording) {
    if (!values->remote_model)
        TRY(find_model(other, recording));
    json_t *prompts = verify_prompts((size_t)values->long_tokens / FILLER_LINE_TOKENS);
    shoal_status status = SHOAL_OK;
    for (size_t i = 0; i < json_array_size(prompts) && status == SHOAL_OK; i++) {
        json_t *prompt = json_array_get(prompts, i);
        status = record_case(other, values, recording, prompt);
        if (status == SHOAL_UNIMPLEMENTED) {
            log_warning("the prompt '%s' is left out: %s", caption(prompt, "name"),
                        status_message());
            status = SHOAL_OK;
        }
    }
    json_decref(prompts);
    if (status == SHOAL_OK && !json_array_size(json_object_get(recording, "cases")))
        return FAIL(SHOAL_FAILED_PRECONDITION, "the server gave no log-probabilities at all");
    return status;
}

static shoal_status record_from(const settings *values, json_t *recording) {
    size_t size = strlen(values->url);
    while (size && values->url[size - 1] == '/')
        size--;
    server other = {.curl = curl_easy_init()};
    if (!other.curl)
        return FAIL(SHOAL_INTERNAL, "cannot start libcurl");
    other.base = memory_format("%.*s", (int)size, values->url);
    struct curl_slist *headers = curl_slist_append(NULL, "Content-Type: application/json");
    const char *given = getenv("OPENAI_API_KEY");
    char *key = memory_format("%.*s", given ? (int)strcspn(given, "\r\n") : 0, given ? given : "");
    if (*key) {
        curl_easy_setopt(other.curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(other.curl, CURLOPT_XOAUTH2_BEARER, key);
    }
    double seconds = values->timeout > 0 ? values->timeout : USUAL_TIMEOUT_SECONDS;
    curl_easy_setopt(other.curl, CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(other.curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(other.curl, CURLOPT_ERRORBUFFER, other.error);
    curl_easy_setopt(other.curl, CURLOPT_WRITEFUNCTION, take_bytes);
    curl_easy_setopt(other.curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(other.curl, CURLOPT_TIMEOUT_MS, (long)(1e3 * seconds) + 1);
    shoal_status status = record_cases(&other, values, recording);
    curl_easy_cleanup(other.curl);
    curl_slist_free_all(headers);
    free(other.base);
    free(key);
    return status;
}

// The file appears whole, so a failure leaves an earlier recording as it was.
static shoal_status record(const settings *values) {
    if (!values->url || !values->reference)
        return FAIL(SHOAL_INVALID_ARGUMENT, "record needs --url URL and --reference FILE");
    json_t *recording =
        json_pack("{si so* sI sb s[]}", "version", RECORDING_VERSION, "model",
                  values->remote_model ? json_of_text(values->remote_model) : NULL, "recorded",
                  (json_int_t)time(NULL), "float32", values->float32, "cases");
    char *folder = memory_format("%s", values->reference);
    char *name = memory_format("%s", values->reference);
    const char *parent = dirname(folder);
    shoal_status status =
        access(parent, W_OK) == 0
            ? record_from(values, recording)
            : FAIL(SHOAL_INVALID_ARGUMENT, "cannot write in %s: %s", parent, strerror(errno));
    size_t count = json_array_size(json_object_get(recording, "cases"));
    if (status == SHOAL_OK)
        status = json_file_write(parent, basename(name), json_incref(recording));
    if (status == SHOAL_OK && values->json)
        json_print(json_pack("{sI}", "cases", (json_int_t)count));
    else if (status == SHOAL_OK)
        printf("Recorded %zu prompts in %s\n", count, values->reference);
    json_decref(recording);
    free(folder);
    free(name);
    return status;
}

int main(int argc, char **argv) {
    settings values = settings_defaults;
    if (settings_parse(FOR_VERIFY, argc, argv, &values) != SHOAL_OK)
        return command_report("verify", EXIT_USAGE);
    settings_start_log(&values, "verify");
    return command_end("verify", record(&values));
}
