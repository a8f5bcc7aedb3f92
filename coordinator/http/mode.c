#include "coordinator/http/mode.h"

#include "common/numbers.h"
#include "coordinator/access/admission.h"
#include "coordinator/http/errors.h"
#include "coordinator/http/json_out.h"

#include <stdlib.h>
#include <strings.h>

shoal_status mode_read(const struct evkeyvalq *headers, request_mode *mode) {
    static const char *const names[] = {"interactive", "background", "check"};
    const char *name = evhttp_find_header(headers, "x-shoal-mode");
    if (!name)
        return SHOAL_OK;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (strcasecmp(name, names[i]) == 0) {
            *mode = (request_mode)i;
            return SHOAL_OK;
        }
    }
    return FAIL(SHOAL_INVALID_ARGUMENT, "x-shoal-mode must be interactive, background or check");
}

void mode_apply(request_mode mode, const generation_array *runs) {
    for (size_t i = 0; i < runs->count; i++)
        runs->items[i]->background |= mode == MODE_BACKGROUND;
}

void mode_reply_checked(const service *shared, const generation_array *runs, exchange *talk) {
    shoal_status status = check_generations(shared, runs);
    if (status != SHOAL_OK) {
        reply_error(talk, status, NULL);
        return;
    }
    byte_array reply = {0};
    PUT(&reply, "{\"object\":\"check\",\"usage\":{\"prompt_tokens\":");
    put_integer(&reply, generations_usage(runs->items, runs->count).prompt_tokens);
    PUT(&reply, "}}");
    exchange_reply(talk, HTTP_OK, &reply);
    free(reply.items);
}
