#include "client/cli/commands.h"
#include "client/cli/remote.h"
#include "common/json_file.h"
#include "proto/message_json.h"

#include <inttypes.h>
#include <string.h>

static void print_team(const Shoal__GroupStatus *group, const Shoal__TeamStatus *team) {
    printf("  team %u: %s, ", team->index, team->state);
    if (group->makes_video && team->progress == 1)
        puts(team->running ? "making a video" : "waiting for a video job");
    else if (team->total_pages == 0)
        printf("%.0f%% loaded\n", 100 * team->progress);
    else
        printf("%u running, %u waiting, %u of %u pages free (%u tokens each)\n", team->running,
               team->waiting, team->free_pages, team->total_pages, team->page_tokens);
    for (size_t index = 0; index < group->n_ranks; index++) {
        const Shoal__RankStatus *rank = group->ranks[index];
        if (rank->team != team->index)
            continue;
        printf("    rank %u: ", rank->rank);
        if (group->pp > 1)
            printf("stage %u, ", rank->stage);
        printf("%s, pid %u, %s\n", rank->host, rank->pid, rank->device);
    }
}

static void print_video(const Shoal__VideoStatus *video) {
    printf("video: %s, %u running, %u queued, %.2f of %.2f GB on disk\n",
           video->model ? video->model->name : "no model yet", video->running, video->queued,
           (double)video->disk_bytes / 1e9, (double)video->disk_limit / 1e9);
}

static void print_status(const Shoal__StatusReply *status) {
    printf("Shoal %s: %s, up for %.0f s\n", status->version, status->state, status->uptime_seconds);
    if (status->model && *status->model->type && !status->model->video)
        printf("model: %s (%s), context of %u tokens\n", status->model->name, status->model->type,
               status->model->max_context);
    if (status->video)
        print_video(status->video);
    printf("requests: %u open, %" PRIu64 " in all\n", status->open_requests, status->requests);
    if (status->held_requests || status->moved_requests)
        printf("failover: %u requests wait for a group, %" PRIu64 " have been moved\n",
               status->held_requests, status->moved_requests);
    if (status->handovers || status->failed_handovers)
        printf("handovers: %" PRIu64 " done, %" PRIu64 " failed and computed again\n",
               status->handovers, status->failed_handovers);
    printf("tokens: %" PRIu64 " in prompts (%" PRIu64 " from the cache), %" PRIu64 " generated\n",
           status->prompt_tokens, status->cached_tokens, status->generated_tokens);
    for (size_t index = 0; index < status->n_groups; index++) {
        const Shoal__GroupStatus *group = status->groups[index];
        printf("group %s: %s, tp %u, dp %u, ", group->id, group->state, group->tp, group->dp);
        if (group->pp > 1)
            printf("pp %u, ", group->pp);
        printf("%s, %s precision\n", group->device, group->precision);
        if (*group->role && strcmp(group->role, "both") != 0)
            printf("  role: %s\n", group->role);
        for (size_t team = 0; team < group->n_teams; team++)
            print_team(group, group->teams[team]);
        for (size_t number = 0; number < group->n_ranks; number++) {
            const Shoal__RankStatus *rank = group->ranks[number];
            if (rank->slow)
                printf("  rank %u on %s is slow: its own work takes %.1f times that of its peers\n",
                       rank->rank, rank->host, rank->slowdown);
        }
    }
    for (size_t index = 0; index < status->n_lost_groups; index++)
        printf("group %s is gone: %s\n", status->lost_groups[index]->id,
               status->lost_groups[index]->cause);
}

static shoal_status show_status(const settings *values) {
    shoal_channel *channel;
    TRY(remote_open(values->run_dir, &channel));
    shoal_call *call = shoal_call_new(channel, values->timeout);
    const Shoal__StatusReply *reply;
    if (shoal_get_status(call, &(Shoal__StatusRequest)SHOAL__STATUS_REQUEST__INIT, &reply) ==
        SHOAL_OK) {
        if (values->json)
            json_print(message_json(&reply->base));
        else
            print_status(reply);
    }
    shoal_channel_close(channel);
    return remote_finish(call);
}

const command status_command = {
    .name = "status",
    .summary = "Show a running cluster's groups, ranks and load.",
    .user = FOR_STATUS,
    .usage = "usage: shoal status [flags]\n\n"
             "Shows a running cluster's model, groups, teams, ranks and load.\n\n"
             "  shoal status --json | jq .open_requests",
    .run = show_status,
};
