#include "coordinator/routing/router.h"

#include "common/numbers.h"

#include <stdlib.h>
#include <string.h>

enum {
    // A request id is a serial number above the index of its seat: found at once, never reused.
    SEAT_BITS = 24,
    // In choosing a team, this many prompt tokens still to be read weigh as much as one request.
    TOKENS_PER_REQUEST = 256,
};

typedef struct seat {
    generation *run; // NULL if vacant
    team *owner;     // NULL once it is over
    size_t unread_prompt_tokens;
    router_callback on_news;
    bool has_news;
} seat;

struct router {
    teams *all;
    size_t most_open;
    router_callback on_group_ready;
    ARRAY(seat) seats;
    ARRAY(uint32_t) vacant;
    ARRAY(uint64_t) news; // request ids, so that one released meanwhile is simply not found
    block_names blocks;   // of the generation at hand
    router_totals totals;
    profiles profile;
    bool was_ready, draining;
};

static uint32_t seat_index(uint64_t request_id) {
    return (uint32_t)(request_id & ((1U << SEAT_BITS) - 1));
}

static seat *find_seat(const router *routes, uint64_t request_id) {
    uint32_t index = seat_index(request_id);
    seat *found = index < routes->seats.count ? &routes->seats.items[index] : NULL;
    return found && found->run && found->run->request_id == request_id ? found : NULL;
}

static void note_prompt_read(seat *taken) {
    taken->owner->unread_prompt_tokens -= taken->unread_prompt_tokens;
    taken->unread_prompt_tokens = 0;
}

static void leave_team(seat *taken) {
    note_prompt_read(taken);
    taken->owner->open_requests--;
    taken->owner = NULL;
}

static void note_news(router *routes, seat *taken) {
    if (!taken->has_news)
        ARRAY_PUSH(&routes->news, taken->run->request_id);
    taken->has_news = true;
}

// Once for all the steps that arrived together, so a coordinator that falls behind writes less.
static void announce_news(void *context) {
    router *routes = context;
    for (size_t i = 0; i < routes->news.count; i++) {
        seat *taken = find_seat(routes, routes->news.items[i]);
        if (!taken)
            continue;
        taken->has_news = false;
        taken->on_news.call(taken->on_news.context);
    }
    routes->news.count = 0;
}

static void name_blocks(router *routes, const generation *run) {
    block_names_of(run->prompt.items, run->prompt.count, run->ids.items, run->ids.count,
                   &routes->blocks);
}

static void on_outputs(void *context, team *from, const Worker__Outputs *outputs) {
    router *routes = context;
    for (size_t i = 0; i < outputs->n_outputs; i++) {
        const Worker__Output *output = outputs->outputs[i];
        seat *taken = find_seat(routes, output->request_id);
        if (!taken || taken->owner != from)
            continue;
        generation *run = taken->run;
        size_t had_tokens = run->ids.count;
        uint32_t had_cached = run->cached_tokens;
        generation_accept(run, output);
        routes->totals.generated_tokens += run->ids.count - had_tokens;
        routes->totals.cached_tokens += run->cached_tokens - had_cached;
        note_prompt_read(taken);
        note_news(routes, taken);
        if (!generation_is_over(run))
            continue;
        if (output->finish == WORKER__FINISH__FINISH_NONE)
            teams_cancel(routes->all, from, run->request_id);
        // A conversation's next turn begins with this answer.
        name_blocks(routes, run);
        prefix_hints_note(&from->prefixes, &routes->blocks);
        leave_team(taken);
    }
}

// Those of one team, or with NULL those of every team.
static void fail_running(router *routes, const team *only) {
    for (size_t i = 0; i < routes->seats.count; i++) {
        seat *taken = &routes->seats.items[i];
        if (!taken->owner || (only && taken->owner != only))
            continue;
        generation_fail(taken->run, SHOAL_UNAVAILABLE);
        leave_team(taken);
        note_news(routes, taken);
    }
}

static void on_team_lost(void *context, team *lost) {
    router *routes = context;
    fail_running(routes, lost);
    profiles_lose_team(&routes->profile, lost);
}

static void on_profile(void *context, team *from, const Worker__ProfileReport *report) {
    profiles_accept(&((router *)context)->profile, from, report);
}

static void on_whole_group(void *context) {
    router *routes = context;
    routes->was_ready = true;
    routes->on_group_ready.call(routes->on_group_ready.context);
}

router *router_new(struct event_base *loop, void *socket, const served_model *model,
                   const settings *options, router_callback on_group_ready) {
    router *routes = NEW(router, 1);
    routes->most_open = (size_t)MIN(options->max_open_requests, 1 << SEAT_BITS);
    routes->on_group_ready = on_group_ready;
    teams_listener listener = {on_outputs,     on_profile,    on_team_lost,
                               on_whole_group, announce_news, routes};
    routes->all = teams_new(loop, socket, model, options->team_timeout, listener);
    return routes;
}

void router_free(router *routes) {
    teams_free(routes->all);
    free(routes->seats.items);
    free(routes->vacant.items);
    free(routes->news.items);
    free(routes->blocks.items);
    free(routes);
}

static size_t load_of(const team *member) {
    return member->open_requests * TOKENS_PER_REQUEST + member->unread_prompt_tokens;
}

// Among the teams with room for the whole completion (or failing that, with the most room): the one
// with the least to do, counting the part of this prompt that it has not cached. Ties go to the
// team that has been sent least to cache, so that new conversations spread over all the caches.
static team *choose_team(const router *routes, const generation *run) {
    size_t wanted = MIN(run->prompt.count + run->max_tokens, router_max_context(routes));
    const team_array *list = teams_list(routes->all);
    team *best = NULL;
    size_t least = 0;
    for (size_t i = 0; i < list->count; i++) {
        team *member = list->items[i];
        if (!team_takes_requests(member) || member->facts->max_context < wanted)
            continue;
        size_t work = load_of(member) + run->prompt.count -
                      prefix_hints_match(&member->prefixes, &routes->blocks);
        if (!best || work < least ||
            (work == least && member->prefixes.stored < best->prefixes.stored)) {
            best = member;
            least = work;
        }
    }
    return best;
}

static void dispatch(router *routes, seat *taken) {
    generation *run = taken->run;
    name_blocks(routes, run);
    team *chosen = choose_team(routes, run);
    generation_fit_context(run, chosen->facts->max_context);
    if (generation_is_over(run))
        return;
    Worker__Submit submit = generation_submission(run);
    shoal_status status = teams_submit(routes->all, chosen, &submit);
    if (status != SHOAL_OK) {
        generation_fail(run,
                        FAIL(status, "cannot reach team %u of group %s: %s",
                             chosen->facts->team_index, chosen->facts->group_id, status_message()));
        return;
    }
    taken->owner = chosen;
    taken->unread_prompt_tokens =
        run->prompt.count + run->ids.count - prefix_hints_match(&chosen->prefixes, &routes->blocks);
    prefix_hints_note(&chosen->prefixes, &routes->blocks);
    chosen->unread_prompt_tokens += taken->unread_prompt_tokens;
    chosen->open_requests++;
    chosen->routed_requests++;
}

static shoal_status check_admission(const router *routes, generation *const *runs, size_t count) {
    switch (router_get_state(routes)) {
    case ROUTER_LOADING:
        return FAIL(SHOAL_UNAVAILABLE, "the model is loading (%.0f%%)",
                    100 * router_progress(routes));
    case ROUTER_UNAVAILABLE:
        return FAIL(SHOAL_UNAVAILABLE, "no workers are left to serve the model");
    case ROUTER_DRAINING:
        return FAIL(SHOAL_UNAVAILABLE, "the cluster is shutting down");
    case ROUTER_READY:
        break;
    }
    uint32_t max_context = router_max_context(routes);
    for (size_t i = 0; i < count; i++)
        TRY(generation_check_context(runs[i], max_context));
    if (count > routes->most_open)
        return FAIL(SHOAL_INVALID_ARGUMENT, "%zu prompts are more than --max-open-requests (%zu)",
                    count, routes->most_open);
    if (router_open_requests(routes) + count > routes->most_open)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "%zu requests are open, and the limit is %zu",
                    router_open_requests(routes), routes->most_open);
    return SHOAL_OK;
}

shoal_status router_admit(router *routes, generation *const *runs, size_t count,
                          router_callback on_news) {
    TRY(check_admission(routes, runs, count));
    for (size_t i = 0; i < count; i++) {
        if (!routes->vacant.count) {
            ARRAY_PUSH(&routes->vacant, (uint32_t)routes->seats.count);
            ARRAY_PUSH(&routes->seats, (seat){0});
        }
        uint32_t index = routes->vacant.items[--routes->vacant.count];
        runs[i]->request_id = ++routes->totals.requests << SEAT_BITS | index;
        routes->totals.prompt_tokens += runs[i]->prompt.count;
        routes->seats.items[index] = (seat){.run = runs[i], .on_news = on_news};
        dispatch(routes, &routes->seats.items[index]);
    }
    return SHOAL_OK;
}

void router_release(router *routes, generation *run) {
    seat *taken = run ? find_seat(routes, run->request_id) : NULL;
    if (taken && taken->owner) {
        teams_cancel(routes->all, taken->owner, run->request_id);
        leave_team(taken);
    }
    if (taken) {
        *taken = (seat){0};
        ARRAY_PUSH(&routes->vacant, seat_index(run->request_id));
    }
    generation_free(run);
}

shoal_status router_start_profile(router *routes, const Shoal__ProfileRequest *request,
                                  profile_callback *on_done, void *context) {
    return profiles_start(&routes->profile, routes->all, request, on_done, context);
}

void router_abandon_profile(router *routes, const void *context) {
    profiles_abandon(&routes->profile, context);
}

void router_drain(router *routes) {
    routes->draining = true;
}

void router_abort(router *routes) {
    fail_running(routes, NULL);
    announce_news(routes);
}

router_state router_get_state(const router *routes) {
    if (routes->draining)
        return ROUTER_DRAINING;
    if (router_max_context(routes))
        return ROUTER_READY;
    const team_array *list = teams_list(routes->all);
    for (size_t i = 0; i < list->count; i++)
        if (!list->items[i]->leaving)
            return ROUTER_LOADING;
    return routes->was_ready ? ROUTER_UNAVAILABLE : ROUTER_LOADING;
}

const char *router_state_name(router_state state) {
    static const char *const names[] = {"loading", "ready", "unavailable", "draining"};
    return names[state];
}

double router_progress(const router *routes) {
    const team_array *list = teams_list(routes->all);
    double best = 0;
    double group = 0;
    for (size_t i = 0; i < list->count; i++) {
        const Worker__Register *facts = list->items[i]->facts;
        if (i && strcmp(facts->group_id, list->items[i - 1]->facts->group_id) != 0)
            group = 0;
        group += list->items[i]->progress / MAX(facts->dp, 1);
        best = MAX(best, group);
    }
    return MIN(best, 1);
}

uint32_t router_max_context(const router *routes) {
    const team_array *list = teams_list(routes->all);
    uint32_t longest = 0;
    for (size_t i = 0; i < list->count; i++)
        if (team_takes_requests(list->items[i]))
            longest = MAX(longest, list->items[i]->facts->max_context);
    return longest;
}

size_t router_open_requests(const router *routes) {
    return routes->seats.count - routes->vacant.count;
}

router_totals router_get_totals(const router *routes) {
    return routes->totals;
}

const teams *router_teams(const router *routes) {
    return routes->all;
}
