// Turns a reply into a line's result, and counts it.
#include "client/cli/batch_send.h"
#include "common/json_fields.h"
#include "common/json_file.h"

#include <event2/buffer.h>
#include <event2/http.h>
#include <inttypes.h>
#include <string.h>

enum {
    MOST_FAULTS = 100
};

static void note_fault(json_t *faults, const batch_line *line, const batch_result *result) {
    size_t place = json_array_size(faults);
    while (place && figure(json_array_get(faults, place - 1), "line") > (double)line->number)
        place--;
    json_array_insert_new(faults, place,
                          json_pack("{sI sO? ss? so}", "line", (json_int_t)line->number,
                                    "custom_id", line->custom_id, "code", result->error_code,
                                    "message", json_of_text(result->error)));
    json_array_remove(faults, MOST_FAULTS);
}

// *parsed, which may be NULL, holds the result's texts.
static batch_result read_reply(struct evhttp_request *reply, json_t **parsed) {
    const struct evkeyvalq *headers = evhttp_request_get_input_headers(reply);
    struct evbuffer *body = evhttp_request_get_input_buffer(reply);
    const char *type = evhttp_find_header(headers, "Content-Type");
    batch_result result = {.http_code = evhttp_request_get_response_code(reply),
                           .request_id = evhttp_find_header(headers, "x-request-id")};
    if (type && strstr(type, "application/json")) {
        result.body_size = evbuffer_get_length(body);
        result.body = (const char *)evbuffer_pullup(body, -1);
        *parsed = json_loadb(result.body, result.body_size, JSON_ALLOW_NUL, NULL);
    }
    if (result.http_code == HTTP_OK && result.body)
        return result;
    const json_t *error = json_object_get(*parsed, "error");
    result.error_code = caption(error, caption(error, "code") ? "code" : "type");
    result.error = caption(error, "message");
    if (result.http_code == HTTP_ENTITYTOOLARGE) {
        result.error_code = "line_too_long";
        result.error = "the request is larger than the cluster's --max-body";
    }
    if (!result.error)
        result.error = result.http_code == HTTP_OK ? "the route's answer is not JSON"
                                                   : evhttp_request_get_response_code_line(reply);
    return result;
}

// Routes name the counts in one of two ways.
static void count_tokens(batch_pass *pass, const json_t *usage) {
    pass->prompt_tokens +=
        (int64_t)(figure(usage, "prompt_tokens") + figure(usage, "input_tokens") +
                  figure(usage, "cache_read_input_tokens"));
    pass->completion_tokens +=
        (int64_t)(figure(usage, "completion_tokens") + figure(usage, "output_tokens"));
}

shoal_status batch_record(batch_pass *pass, const batch_line *line, struct evhttp_request *reply) {
    json_t *parsed = NULL;
    batch_result result = {.error_code = line->fault_code, .error = line->fault};
    if (reply)
        result = read_reply(reply, &parsed);
    else if (!line->fault)
        result = (batch_result){.error_code = "connection_failed",
                                .error = "the connection failed whenever this line was sent"};
    shoal_status status = pass->output ? batch_output_add(pass->output, line, &result) : SHOAL_OK;
    if (status == SHOAL_OK) {
        pass->answered++;
        count_tokens(pass, json_object_get(parsed, "usage"));
    }
    if (status == SHOAL_OK && result.error) {
        snprintf(pass->shown.note, sizeof pass->shown.note, "%" PRId64 " failed", ++pass->failed);
        note_fault(pass->faults, line, &result);
    }
    json_decref(parsed);
    progress_show(&pass->shown, pass->answered);
    return status;
}
