#include "coordinator/routing/status_reply.h"

#include "common/median.h"
#include "common/numbers.h"

#include <string.h>

// Uneven shards alone stay below this.
static const double SLOW_RATIO = 1.5;

static char *state_name(bool ready) {
    return (char *)router_state_name(ready ? ROUTER_READY : ROUTER_LOADING);
}

Shoal__Model *describe_model(const service *shared, wire_arena *arena) {
    Shoal__Model *model = wire_new(arena, &shoal__model__descriptor);
    model->name = shared->model->name;
    model->type = shared->model->type;
    model->max_context = router_max_context(shared->routes);
    model->vocab_size = (uint32_t)shared->model->vocab_size;
    model->has_tokenizer = shared->model->tok != NULL;
    return model;
}

static Shoal__TeamStatus *describe_team(const team *member, wire_arena *arena) {
    Shoal__TeamStatus *status = wire_new(arena, &shoal__team_status__descriptor);
    status->index = member->facts->team_index;
    status->state = state_name(member->facts->ready);
    status->progress = member->progress;
    status->step = member->heartbeat.step;
    status->running = member->heartbeat.running;
    status->waiting = member->heartbeat.waiting;
    status->max_sequences = member->facts->max_sequences;
    status->page_tokens = member->facts->page_tokens;
    status->total_pages = member->facts->total_pages;
    status->free_pages = member->heartbeat.free_pages;
    status->preemptions = member->heartbeat.preemptions;
    status->drafted = member->heartbeat.drafted;
    status->accepted = member->heartbeat.accepted;
    status->requests = member->routed_requests;
    return status;
}

static Shoal__RankStatus *describe_rank(const team *member, size_t index, wire_arena *arena) {
    const Worker__Rank *rank = member->facts->ranks[index];
    Shoal__RankStatus *status = wire_new(arena, &shoal__rank_status__descriptor);
    status->rank = rank->rank;
    status->team = member->facts->team_index;
    status->stage = rank->stage;
    status->host = rank->host;
    status->pid = rank->pid;
    status->device = rank->device;
    if (index < member->own_seconds.count)
        status->own_seconds = member->own_seconds.items[index];
    return status;
}

// Stages have different work.
static void compare_ranks(Shoal__GroupStatus *group, uint32_t stage, wire_arena *arena) {
    double *times = wire_arena_take(arena, group->n_ranks, sizeof *times);
    size_t count = 0;
    for (size_t i = 0; i < group->n_ranks; i++)
        if (group->ranks[i]->own_seconds > 0 && group->ranks[i]->stage == stage)
            times[count++] = group->ranks[i]->own_seconds;
    double middle = upper_median(times, count);
    for (size_t i = 0; count > 1 && i < group->n_ranks; i++) {
        Shoal__RankStatus *rank = group->ranks[i];
        if (rank->stage != stage)
            continue;
        // Without a rank from the upper half, the middle of the sorted times is one place lower.
        double usual = rank->own_seconds >= middle ? times[count / 2 - 1] : middle;
        rank->slowdown = (float)(rank->own_seconds / usual);
        rank->slow = rank->slowdown >= SLOW_RATIO;
    }
}

static Shoal__GroupStatus *describe_group(const teams *all, team *const *members, size_t count,
                                          wire_arena *arena) {
    const Worker__Register *facts = members[0]->facts;
    Shoal__GroupStatus *group = wire_new(arena, &shoal__group_status__descriptor);
    group->id = facts->group_id;
    group->state = state_name(facts->ready && teams_group_is_ready(all, members[0]));
    if (members[0]->leaving)
        group->state = "leaving";
    group->tp = facts->tp;
    group->dp = facts->dp;
    group->pp = facts->pp;
    group->device = facts->device;
    group->precision = facts->precision;
    group->makes_video = facts->video != NULL;
    group->role = (char *)team_role_name(members[0]);
    size_t ranks = 0;
    for (size_t i = 0; i < count; i++)
        ranks += members[i]->facts->n_ranks;
    group->teams = wire_arena_take(arena, count, sizeof *group->teams);
    group->ranks = wire_arena_take(arena, ranks, sizeof *group->ranks);
    for (size_t i = 0; i < count; i++) {
        group->teams[group->n_teams++] = describe_team(members[i], arena);
        for (size_t rank = 0; rank < members[i]->facts->n_ranks; rank++)
            group->ranks[group->n_ranks++] = describe_rank(members[i], rank, arena);
    }
    for (uint32_t stage = 0; stage < MIN(MAX(group->pp, 1), group->n_ranks); stage++)
        compare_ranks(group, stage, arena);
    return group;
}

static void describe_losses(const roll_call *roll, Shoal__StatusReply *reply, wire_arena *arena) {
    reply->lost_groups = wire_arena_take(arena, roll->verdicts.count, sizeof *reply->lost_groups);
    for (size_t i = 0; i < roll->verdicts.count; i++) {
        Shoal__LostGroup *lost = wire_new(arena, &shoal__lost_group__descriptor);
        lost->id = roll->verdicts.items[i].group_id;
        lost->cause = roll->verdicts.items[i].cause;
        reply->lost_groups[reply->n_lost_groups++] = lost;
    }
}

Shoal__StatusReply *describe_cluster(const service *shared, wire_arena *arena) {
    Shoal__StatusReply *reply = wire_new(arena, &shoal__status_reply__descriptor);
    router_totals totals = router_get_totals(shared->routes);
    reply->version = SHOAL_VERSION;
    reply->held_requests = (uint32_t)router_held_requests(shared->routes);
    reply->moved_requests = totals.moves;
    const handover_totals *handovers = &router_statistics(shared->routes)->handovers;
    reply->handovers = handovers->durations.count;
    reply->failed_handovers = handovers->failures;
    describe_losses(teams_roll_call(router_teams(shared->routes)), reply, arena);
    reply->state = (char *)router_state_name(router_get_state(shared->routes));
    reply->uptime_seconds = difftime(time(NULL), shared->started);
    reply->model = describe_model(shared, arena);
    reply->open_requests = (uint32_t)router_open_requests(shared->routes);
    reply->requests = totals.requests;
    reply->prompt_tokens = totals.prompt_tokens;
    reply->cached_tokens = totals.cached_tokens;
    reply->generated_tokens = router_statistics(shared->routes)->generated_tokens;

    const teams *all = router_teams(shared->routes);
    const team_array *list = teams_of_any_kind(all);
    reply->groups = wire_arena_take(arena, list->count, sizeof *reply->groups);
    for (size_t first = 0, end = 0; first < list->count; first = end) {
        const char *id = list->items[first]->facts->group_id;
        while (end < list->count && strcmp(list->items[end]->facts->group_id, id) == 0)
            end++;
        reply->groups[reply->n_groups++] =
            describe_group(all, list->items + first, end - first, arena);
    }
    return reply;
}
