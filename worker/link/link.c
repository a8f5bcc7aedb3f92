#include "worker/link/link.h"

#include "common/clock.h"
#include "common/log.h"
#include "worker/link/line.h"
#include "worker/link/messages.h"

#include <pthread.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

enum {
    LEAVE_LINGER_MS = 200
};

// What the engine last told the link's thread.
typedef struct team_report {
    bool ready, closing;
    engine_limits limits;
    scheduler_load load;
    tier_counts tiers;
    uint64_t loaded, to_load;
} team_report;

typedef struct finished_profile {
    uint64_t id; // 0 if there is none
    byte_array reply;
} finished_profile;

typedef struct video_report {
    uint64_t epoch;
    byte_array encoded;
} video_report;

typedef ARRAY(video_report) report_list;

typedef ARRAY(handover_news) handover_list;

struct coordinator_link {
    team_identity team;
    double timeout;
    pthread_t thread;

    pthread_mutex_t lock; // guards this group
    pthread_cond_t arrived;
    team_report report;
    float *own_seconds;       // [pp][tp], the last stage first
    Worker__ExpertLoad picks; // owns its array, which is NULL while there are no news
    event_list events;
    handover_list handovers;
    command_list commands;
    finished_profile profile;
    report_list video_reports;
    bool answered, ended;
    shoal_status end_status;
    char end_message[STATUS_MESSAGE_BYTES];

    // The thread's own, while it runs.
    line coordinator; // others wake it when there is something to send
    wire_arena arena;
    event_list sending;
    uint64_t epoch;
    bool registered, registered_ready;
    double next_heartbeat;
};

#define SWAP(type, a, b)                                                                           \
    do {                                                                                           \
        type held = (a);                                                                           \
        (a) = (b);                                                                                 \
        (b) = held;                                                                                \
    } while (0)

// The first cause stands.
static void end_with(coordinator_link *link, shoal_status status) {
    pthread_mutex_lock(&link->lock);
    if (!link->ended) {
        link->ended = true;
        link->end_status = status;
        snprintf(link->end_message, sizeof link->end_message, "%s", status_message());
    }
    pthread_cond_signal(&link->arrived);
    pthread_mutex_unlock(&link->lock);
}

static void send_message(coordinator_link *link, Worker__FromTeam *message) {
    message->version = WIRE_WORKER_VERSION;
    message->epoch = link->epoch;
    shoal_status status = wire_send(link->coordinator.socket, NULL, &message->base);
    if (status != SHOAL_OK)
        end_with(link, FAIL(status, "cannot reach the coordinator: %s", status_message()));
}

#define SEND(link, field, CASE, body)                                                              \
    do {                                                                                           \
        Worker__FromTeam message = WORKER__FROM_TEAM__INIT;                                        \
        message.body_case = WORKER__FROM_TEAM__BODY_##CASE;                                        \
        message.field = (body);                                                                    \
        send_message(link, &message);                                                              \
    } while (0)

static void send_picks(coordinator_link *link) {
    Worker__ExpertLoad picks = WORKER__EXPERT_LOAD__INIT;
    pthread_mutex_lock(&link->lock);
    SWAP(Worker__ExpertLoad, link->picks, picks);
    pthread_mutex_unlock(&link->lock);
    if (picks.picks)
        SEND(link, expert_load, EXPERT_LOAD, &picks);
    free(picks.picks);
}

static void send_heartbeat(coordinator_link *link, const team_report *report) {
    if (!report->ready && report->to_load) {
        Worker__Progress progress = WORKER__PROGRESS__INIT;
        progress.done = report->loaded;
        progress.total = report->to_load;
        SEND(link, progress, PROGRESS, &progress);
    }
    send_picks(link);
    Worker__Heartbeat beat = heartbeat_message(report->load, report->tiers);
    beat.leaving = *link->team.asked_to_leave;
    beat.n_own_seconds = (size_t)link->team.layout.tp * link->team.layout.pp;
    beat.own_seconds = wire_arena_take(&link->arena, beat.n_own_seconds, sizeof(float));
    pthread_mutex_lock(&link->lock);
    memcpy(beat.own_seconds, link->own_seconds, beat.n_own_seconds * sizeof(float));
    pthread_mutex_unlock(&link->lock);
    SEND(link, heartbeat, HEARTBEAT, &beat);
    link->next_heartbeat = clock_seconds() + WIRE_HEARTBEAT_SECONDS;
}

static void send_profile(coordinator_link *link, byte_array reply, uint64_t id) {
    const size_t envelope_bytes = 256;
    Worker__ProfileReport report = WORKER__PROFILE_REPORT__INIT;
    report.id = id;
    if (reply.count + envelope_bytes > WIRE_MAX_MESSAGE_BYTES)
        report.error = "the profile is past the limit of a message; ask for fewer steps";
    else
        report.reply = (ProtobufCBinaryData){reply.count, (uint8_t *)reply.items};
    SEND(link, profile, PROFILE, &report);
    free(reply.items);
}

static void send_video_reports(coordinator_link *link) {
    report_list due = {0};
    pthread_mutex_lock(&link->lock);
    SWAP(report_list, link->video_reports, due);
    pthread_mutex_unlock(&link->lock);
    for (size_t i = 0; i < due.count; i++) {
        byte_array *bytes = &due.items[i].encoded;
        if (due.items[i].epoch == link->epoch)
            SEND(link, video, VIDEO,
                 wire_unpack(&link->arena, &worker__video_report__descriptor, bytes->items,
                             bytes->count));
        free(bytes->items);
    }
    free(due.items);
}

static void free_handovers(handover_list list) {
    for (size_t i = 0; i < list.count; i++)
        free(list.items[i].offer.items);
    free(list.items);
}

// An offer follows its request's last output. The end of a pull comes before the first, since the
// coordinator passes over news of a request that has ended.
static void send_handovers(coordinator_link *link, handover_list list, bool offers) {
    for (size_t i = 0; i < list.count; i++)
        if (list.items[i].epoch == link->epoch &&
            (list.items[i].stage == HANDOVER_OFFERED) == offers)
            SEND(link, handover, HANDOVER, handover_message(&link->arena, &list.items[i]));
}

// False once the link is being closed.
static bool send_what_is_due(coordinator_link *link) {
    pthread_mutex_lock(&link->lock);
    team_report report = link->report;
    SWAP(event_list, link->events, link->sending);
    handover_list handovers = link->handovers;
    link->handovers = (handover_list){0};
    finished_profile profile = link->profile;
    link->profile = (finished_profile){0};
    pthread_mutex_unlock(&link->lock);

    if (!link->registered || report.ready != link->registered_ready) {
        SEND(link, registration, REGISTRATION,
             registration_message(&link->arena, &link->team, report.ready ? &report.limits : NULL));
        link->registered = true;
        link->registered_ready = report.ready;
        link->next_heartbeat = 0;
    }
    send_handovers(link, handovers, false);
    if (link->sending.count)
        SEND(link, outputs, OUTPUTS, outputs_message(&link->arena, &link->sending, link->epoch));
    link->sending.count = 0;
    send_video_reports(link);
    send_handovers(link, handovers, true);
    free_handovers(handovers);
    if (profile.id)
        send_profile(link, profile.reply, profile.id);
    if (clock_seconds() >= link->next_heartbeat)
        send_heartbeat(link, &report);
    wire_arena_clear(&link->arena);
    return !report.closing;
}

static void pass_on(coordinator_link *link, link_command command) {
    pthread_mutex_lock(&link->lock);
    ARRAY_PUSH(&link->commands, command);
    pthread_cond_signal(&link->arrived);
    pthread_mutex_unlock(&link->lock);
}

static void begin_epoch(coordinator_link *link) {
    randombytes_buf(&link->epoch, sizeof link->epoch);
    link->epoch |= 1;
    link->registered = false;
}

static void obey(coordinator_link *link, const Worker__ToTeam *message) {
    link_command command;
    if (command_from_message(message, &command)) {
        pass_on(link, command);
    } else if (message->body_case == WORKER__TO_TEAM__BODY_SHUTDOWN) {
        end_with(link,
                 FAIL((shoal_status)message->shutdown->status, "%s", message->shutdown->message));
    } else if (message->body_case == WORKER__TO_TEAM__BODY_REGISTER_AGAIN) {
        if (link->ended) // it answers a heartbeat that crossed the Shutdown
            return;
        log_warning("the coordinator has lost this team: dropping its requests and registering");
        pass_on(link, (link_command){.kind = COMMAND_CANCEL_ALL});
        begin_epoch(link);
    }
}

static void note_answer(coordinator_link *link) {
    if (link->answered) // only this thread writes it
        return;
    pthread_mutex_lock(&link->lock);
    link->answered = true;
    pthread_cond_signal(&link->arrived);
    pthread_mutex_unlock(&link->lock);
}

static void receive_what_waits(coordinator_link *link) {
    shoal_status status;
    do {
        Worker__ToTeam *message;
        status = wire_receive(link->coordinator.socket, NULL, &link->arena,
                              &worker__to_team__descriptor, &message);
        if (status == SHOAL_OK && message->epoch == link->epoch) {
            link->coordinator.last_heard = clock_seconds();
            obey(link, message);
            note_answer(link);
        } else if (status != SHOAL_OK && status != SHOAL_NOT_FOUND) {
            end_with(link, FAIL(status, "cannot read the coordinator: %s", status_message()));
        }
        wire_arena_clear(&link->arena);
    } while (status == SHOAL_OK);
    if (clock_seconds() - link->coordinator.last_heard > link->timeout)
        end_with(link, FAIL(SHOAL_UNAVAILABLE, "the coordinator at %s has not answered for %g s",
                            link->coordinator.access.endpoint, link->timeout));
}

static void *run_link(void *argument) {
    coordinator_link *link = argument;
    while (send_what_is_due(link)) {
        line_wait(&link->coordinator, link->next_heartbeat);
        receive_what_waits(link);
    }
    return NULL;
}

static shoal_status find_coordinator(line *coordinator, double timeout) {
    double deadline = clock_seconds() + timeout;
    shoal_status status;
    while ((status = line_look(coordinator)) == SHOAL_UNAVAILABLE && clock_seconds() < deadline)
        clock_sleep(0.02);
    if (status == SHOAL_UNAVAILABLE)
        return FAIL(status, "waited %g s for a coordinator: %s", timeout, status_message());
    return status;
}

void link_command_clear(link_command *command) {
    request_clear(&command->asked);
    token_texts_clear(&command->texts);
    free(command->video.job.items);
    command->video.job = (byte_array){0};
}

static void free_link(coordinator_link *link, int linger_ms) {
    line_close(&link->coordinator, linger_ms);
    for (size_t i = 0; i < link->commands.count; i++)
        link_command_clear(&link->commands.items[i]);
    free(link->commands.items);
    free(link->own_seconds);
    free(link->picks.picks);
    free(link->events.items);
    free_handovers(link->handovers);
    free(link->profile.reply.items);
    free(link->sending.items);
    wire_arena_free(&link->arena);
    pthread_cond_destroy(&link->arrived);
    pthread_mutex_destroy(&link->lock);
    free(link);
}

static shoal_status start(coordinator_link *link, const char *run_dir_path) {
    TRY(line_open(&link->coordinator, run_dir_path));
    TRY(find_coordinator(&link->coordinator, link->timeout));
    begin_epoch(link);
    link->coordinator.last_heard = clock_seconds();
    int error = pthread_create(&link->thread, NULL, run_link, link);
    return error ? FAIL(SHOAL_INTERNAL, "cannot start a thread: %s", strerror(error)) : SHOAL_OK;
}

// The link's thread ends the wait, by the timeout at the latest.
static shoal_status await_answer(coordinator_link *link) {
    pthread_mutex_lock(&link->lock);
    while (!link->answered && !link->ended)
        pthread_cond_wait(&link->arrived, &link->lock);
    bool answered = link->answered;
    pthread_mutex_unlock(&link->lock);
    shoal_status status = SHOAL_OK;
    if (link_has_ended(link, &status) && !answered)
        return FAIL(status, "%s; give it an --interface that this host can reach",
                    status_message());
    return status;
}

shoal_status link_open(const char *run_dir_path, const team_identity *team, double timeout,
                       coordinator_link **opened) {
    coordinator_link *link = NEW(coordinator_link, 1);
    link->team = *team;
    link->own_seconds = NEW(float, (size_t)team->layout.tp * team->layout.pp);
    worker__expert_load__init(&link->picks);
    link->timeout = timeout;
    pthread_mutex_init(&link->lock, NULL);
    pthread_cond_init(&link->arrived, NULL);
    shoal_status status = start(link, run_dir_path);
    if (status != SHOAL_OK) {
        free_link(link, 0);
        return status;
    }
    *opened = link;
    return await_answer(link);
}

static void unlock_and_wake(coordinator_link *link) {
    pthread_mutex_unlock(&link->lock);
    eventfd_write(link->coordinator.wake, 1);
}

void link_close(coordinator_link *link, shoal_status status) {
    if (!link)
        return;
    pthread_mutex_lock(&link->lock);
    link->report.closing = true;
    unlock_and_wake(link);
    pthread_join(link->thread, NULL);
    if (!link->ended) {
        Worker__Leave leave = WORKER__LEAVE__INIT;
        leave.status = status;
        leave.message = status == SHOAL_OK ? "" : (char *)status_message();
        SEND(link, leave, LEAVE, &leave);
    }
    free_link(link, link->ended ? 0 : LEAVE_LINGER_MS);
}

void link_report_progress(coordinator_link *link, uint64_t done, uint64_t total) {
    pthread_mutex_lock(&link->lock);
    link->report.loaded = done;
    link->report.to_load = total;
    pthread_mutex_unlock(&link->lock);
}

void link_report_ready(coordinator_link *link, const engine_limits *limits) {
    pthread_mutex_lock(&link->lock);
    link->report.ready = true;
    link->report.limits = *limits;
    link->report.load.free_pages = limits->cache.pages;
    unlock_and_wake(link);
}

void link_report_pace(coordinator_link *link, int stage, const float *own_seconds) {
    group_layout layout = link->team.layout;
    pthread_mutex_lock(&link->lock);
    memcpy(link->own_seconds + (layout.pp - 1 - stage) * layout.tp, own_seconds,
           layout.tp * sizeof *own_seconds);
    pthread_mutex_unlock(&link->lock);
}

void link_report_tiers(coordinator_link *link, tier_counts counts) {
    pthread_mutex_lock(&link->lock);
    link->report.tiers = counts;
    pthread_mutex_unlock(&link->lock);
}

void link_report_picks(coordinator_link *link, pick_counts news) {
    Worker__ExpertLoad *sum = &link->picks;
    pthread_mutex_lock(&link->lock);
    sum->experts = (uint32_t)news.experts;
    sum->n_picks = (size_t)news.layers * news.experts;
    if (!sum->picks)
        sum->picks = NEW(uint32_t, sum->n_picks);
    for (size_t i = 0; i < sum->n_picks; i++)
        sum->picks[i] += news.counts[i];
    pthread_mutex_unlock(&link->lock);
}

void link_send(coordinator_link *link, event_list *events, scheduler_load load) {
    pthread_mutex_lock(&link->lock);
    link->report.load = load;
    for (size_t i = 0; i < events->count; i++)
        ARRAY_PUSH(&link->events, events->items[i]);
    pthread_mutex_unlock(&link->lock);
    if (events->count)
        eventfd_write(link->coordinator.wake, 1);
    events->count = 0;
}

void link_send_profile(coordinator_link *link, uint64_t id, byte_array reply) {
    pthread_mutex_lock(&link->lock);
    free(link->profile.reply.items); // of an order that this one replaced
    link->profile = (finished_profile){id, reply};
    unlock_and_wake(link);
}

void link_send_video(coordinator_link *link, uint64_t epoch, const Worker__VideoReport *report) {
    video_report packed = {.epoch = epoch};
    wire_pack(&report->base, &packed.encoded);
    pthread_mutex_lock(&link->lock);
    ARRAY_PUSH(&link->video_reports, packed);
    unlock_and_wake(link);
}

void link_send_handover(coordinator_link *link, handover_news news) {
    pthread_mutex_lock(&link->lock);
    ARRAY_PUSH(&link->handovers, news);
    unlock_and_wake(link);
}

void link_wake(coordinator_link *link) {
    pass_on(link, (link_command){.kind = COMMAND_WAKE});
}

void link_receive(coordinator_link *link, double seconds, command_list *commands) {
    pthread_mutex_lock(&link->lock);
    if (seconds > 0 && !link->commands.count && !link->ended) {
        double until = clock_seconds() + seconds;
        struct timespec deadline = {(time_t)until, (long)((until - (double)(time_t)until) * 1e9)};
        pthread_cond_clockwait(&link->arrived, &link->lock, CLOCK_MONOTONIC, &deadline);
    }
    SWAP(command_list, link->commands, *commands);
    pthread_mutex_unlock(&link->lock);
}

bool link_has_ended(coordinator_link *link, shoal_status *status) {
    pthread_mutex_lock(&link->lock);
    bool ended = link->ended;
    if (ended)
        *status = FAIL(link->end_status, "%s", link->end_message);
    pthread_mutex_unlock(&link->lock);
    return ended;
}
