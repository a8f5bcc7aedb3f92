#include "worker/engine/request.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum {
    MOST_STOP_TOKENS = 1024
};

#define REFUSE(...) FAIL(SHOAL_INVALID_ARGUMENT, __VA_ARGS__)

static shoal_status check_ids(const token_list *ids, int vocab_size, const char *what) {
    for (size_t i = 0; i < ids->count; i++)
        if (ids->items[i] < 0 || ids->items[i] >= vocab_size)
            return REFUSE("%s %d is outside the vocabulary of %d", what, ids->items[i], vocab_size);
    return SHOAL_OK;
}

shoal_status request_check(const request *asked, int vocab_size, int max_context) {
    int64_t generated = (int64_t)asked->tokens.count - asked->prompt_length;
    if (asked->prompt_length < 1)
        return REFUSE("the prompt is empty");
    if (generated > 0 && generated >= asked->max_tokens)
        return REFUSE("%" PRId64 " tokens have been generated already, and max_tokens is %" PRId64,
                      generated, asked->max_tokens);
    if (asked->prompt_length + asked->max_tokens > max_context)
        return FAIL(SHOAL_OUT_OF_RANGE,
                    "a prompt of %" PRId64 " tokens and an answer of %" PRId64
                    " are past the context limit of %d",
                    asked->prompt_length, asked->max_tokens, max_context);
    if (!isfinite(asked->temperature) || asked->temperature < 0)
        return REFUSE("temperature %g is not a finite number from 0 up", asked->temperature);
    if (!(asked->top_p > 0 && asked->top_p <= 1))
        return REFUSE("top_p %g is not above 0 and at most 1", asked->top_p);
    if (asked->top_count > MIN(SAMPLE_MAX_TOP, vocab_size))
        return REFUSE("top_logprobs %" PRId64 " is past the limit of %d", asked->top_count,
                      MIN(SAMPLE_MAX_TOP, vocab_size));
    if (asked->stop_tokens.count > MOST_STOP_TOKENS)
        return REFUSE("%zu stop tokens are past the limit of %d", asked->stop_tokens.count,
                      MOST_STOP_TOKENS);
    TRY(check_ids(&asked->stop_tokens, vocab_size, "stop token"));
    return check_ids(&asked->tokens, vocab_size, "token");
}

void request_clear(request *asked) {
    free(asked->tokens.items);
    free(asked->stop_tokens.items);
    *asked = (request){0};
}
