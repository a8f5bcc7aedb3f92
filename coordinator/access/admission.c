#include "coordinator/access/admission.h"

#include "common/clock.h"
#include "common/numbers.h"

#include <inttypes.h>
#include <math.h>

#define LONGEST_RETRY_SECONDS 86400.0

// Half of each of the queue's limits is dealt out evenly, so that no key can shut another out.
static holdings kept_for_others(const account_list *list, const account *payer, holdings limit) {
    int64_t keys = 0;
    for (size_t i = 0; i < list->count; i++)
        keys += !list->items[i]->key.revoked;
    int64_t parts = 2 * MAX(keys, 1);
    holdings kept = {0};
    for (size_t i = 0; i < list->count; i++) {
        const account *other = list->items[i];
        if (other == payer || other->key.revoked)
            continue;
        kept.requests += MAX(limit.requests / parts - other->open.requests, 0);
        kept.tokens += MAX(limit.tokens / parts - other->open.tokens, 0);
    }
    return kept;
}

static shoal_status check_room(const char *what, const char *flag, int64_t open, int64_t wanted,
                               int64_t kept, int64_t limit) {
    if (open + wanted + kept <= limit)
        return SHOAL_OK;
    char others[64] = "";
    if (kept)
        snprintf(others, sizeof others, ", of which %" PRId64 " are kept for other keys", kept);
    if (wanted + kept > limit && (wanted > limit || !open))
        return FAIL(SHOAL_INVALID_ARGUMENT, "%" PRId64 " %s are more than %s allows: %" PRId64 "%s",
                    wanted, what, flag, limit, others);
    return FAIL(SHOAL_RESOURCE_EXHAUSTED, "%" PRId64 " %s are open, and the limit is %" PRId64 "%s",
                open, what, limit, others);
}

// The last quarter of the queue is kept for requests that somebody waits for.
static shoal_status check_background_room(holdings open, holdings wanted, holdings limit) {
    if (open.requests && (4 * (open.requests + wanted.requests) > 3 * limit.requests ||
                          4 * (open.tokens + wanted.tokens) > 3 * limit.tokens))
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "the queue is too full for a background request");
    return SHOAL_OK;
}

static shoal_status check_queue(const service *shared, const account *payer, holdings wanted,
                                bool background) {
    const account_list *list = accounts_list(shared->keys);
    holdings limit = {shared->options->max_open_requests, shared->options->max_open_tokens};
    holdings kept = kept_for_others(list, payer, limit);
    holdings open = {0};
    for (size_t i = 0; i < list->count; i++) {
        open.requests += list->items[i]->open.requests;
        open.tokens += list->items[i]->open.tokens;
    }
    TRY(check_room("requests", "--max-open-requests", open.requests, wanted.requests, kept.requests,
                   limit.requests));
    TRY(check_room("tokens of prompts and their schemas or echoes", "--max-open-tokens",
                   open.tokens, wanted.tokens, kept.tokens, limit.tokens));
    return background ? check_background_room(open, wanted, limit) : SHOAL_OK;
}

shoal_status admit_generations(const service *shared, account *payer, generation *const *runs,
                               size_t count, router_callback on_news, int *retry_seconds) {
    holdings wanted = {.requests = (int64_t)count};
    for (size_t i = 0; i < count; i++) {
        wanted.tokens += generation_held_tokens(runs[i]);
        runs[i]->payer = payer;
    }
    double wait = 0;
    shoal_status status = account_check(payer, wanted.requests, clock_seconds(), &wait);
    if (status == SHOAL_OK)
        status = check_queue(shared, payer, wanted, count && runs[0]->background);
    if (status == SHOAL_OK)
        status = router_admit(shared->routes, runs, count, on_news);
    for (size_t i = 0; i < count; i++) {
        if (status == SHOAL_OK)
            generation_charge(runs[i]);
        else
            runs[i]->payer = NULL;
    }
    if (status == SHOAL_RESOURCE_EXHAUSTED)
        payer->usage.refused += wanted.requests;
    *retry_seconds = (int)fmin(fmax(ceil(wait), USUAL_RETRY_SECONDS), LONGEST_RETRY_SECONDS);
    return status;
}

shoal_status check_generations(const service *shared, const generation_array *runs) {
    uint32_t given = (uint32_t)shared->options->check_context;
    uint32_t context = given ? given : shared->model->max_context;
    if (!context)
        return FAIL(SHOAL_UNAVAILABLE, "the model is loading");
    for (size_t i = 0; i < runs->count; i++)
        TRY(generation_check_context(runs->items[i], context));
    return SHOAL_OK;
}
