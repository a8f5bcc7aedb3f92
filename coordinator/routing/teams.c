#include "coordinator/routing/teams.h"

#include "common/clock.h"
#include "common/log.h"
#include "common/numbers.h"
#include "coordinator/loop/mailbox.h"
#include "coordinator/loop/timer.h"
#include "coordinator/routing/registration.h"
#include "coordinator/routing/token_texts.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct teams {
    const served_model *model;
    const settings *options;
    statistics *seen;
    teams_listener listener;
    video_listener video;
    mailbox *box;
    struct event *beat;
    team_array list;
    team_array of_text, of_video; // its two parts
    longest_contexts longest;
    peer_memo places; // in the list
    roll_call roll;
    Worker__Vocabulary token_texts;
};

static shoal_status send_to(teams *all, const wire_peer *peer, uint64_t epoch,
                            Worker__ToTeam__BodyCase kind, void *body) {
    Worker__ToTeam message = WORKER__TO_TEAM__INIT;
    message.version = WIRE_WORKER_VERSION;
    message.epoch = epoch;
    message.body_case = kind;
    message.submit = body; // a union of pointers to messages
    return mailbox_send(all->box, peer, &message.base);
}

static shoal_status send_heartbeat(teams *all, const wire_peer *peer, uint64_t epoch) {
    Worker__CoordinatorHeartbeat beat = WORKER__COORDINATOR_HEARTBEAT__INIT;
    return send_to(all, peer, epoch, WORKER__TO_TEAM__BODY_HEARTBEAT, &beat);
}

static void send_shutdown(teams *all, const wire_peer *peer, uint64_t epoch, shoal_status status) {
    char cause[STATUS_MESSAGE_BYTES] = "";
    if (status != SHOAL_OK)
        snprintf(cause, sizeof cause, "the coordinator refused this worker: %s", status_message());
    Worker__Shutdown shutdown = WORKER__SHUTDOWN__INIT;
    shutdown.status = status;
    shutdown.message = cause;
    send_to(all, peer, epoch, WORKER__TO_TEAM__BODY_SHUTDOWN, &shutdown);
}

static void send_verdict(teams *all, const wire_peer *peer, uint64_t epoch, const char *cause) {
    Worker__Shutdown shutdown = WORKER__SHUTDOWN__INIT;
    shutdown.status = SHOAL_ABORTED;
    shutdown.message = (char *)cause;
    send_to(all, peer, epoch, WORKER__TO_TEAM__BODY_SHUTDOWN, &shutdown);
}

shoal_status teams_submit(teams *all, team *to, Worker__Submit *submit) {
    if (submit->grammar.len && !to->has_token_texts) {
        TRY(send_to(all, &to->peer, to->epoch, WORKER__TO_TEAM__BODY_VOCABULARY,
                    token_texts_of(all->model, &all->token_texts)));
        to->has_token_texts = true;
    }
    return send_to(all, &to->peer, to->epoch, WORKER__TO_TEAM__BODY_SUBMIT, submit);
}

shoal_status teams_order_profile(teams *all, const team *to, Worker__ProfileOrder *order) {
    return send_to(all, &to->peer, to->epoch, WORKER__TO_TEAM__BODY_PROFILE, order);
}

shoal_status teams_send_video_job(teams *all, const team *to, Worker__VideoJob *job) {
    return send_to(all, &to->peer, to->epoch, WORKER__TO_TEAM__BODY_VIDEO_JOB, job);
}

void teams_send_video_taken(teams *all, const team *to, Worker__VideoTaken *taken) {
    send_to(all, &to->peer, to->epoch, WORKER__TO_TEAM__BODY_VIDEO_TAKEN, taken);
}

void teams_cancel(teams *all, const team *to, uint64_t request_id) {
    Worker__Cancel cancel = WORKER__CANCEL__INIT;
    cancel.request_id = request_id;
    send_to(all, &to->peer, to->epoch, WORKER__TO_TEAM__BODY_CANCEL, &cancel);
}

static void free_team(team *gone) {
    prefix_hints_close(&gone->prefixes);
    free(gone->own_seconds.items);
    wire_arena_free(&gone->arena);
    free(gone);
}

// Whenever a team comes, goes, becomes ready or begins to leave.
static void survey(teams *all) {
    all->of_text.count = all->of_video.count = 0;
    all->longest = (longest_contexts){0};
    for (size_t i = 0; i < all->list.count; i++) {
        team *member = all->list.items[i];
        team_array *kind = member->facts->video ? &all->of_video : &all->of_text;
        ARRAY_PUSH(kind, member);
        uint32_t *longest =
            team_only_prefills(member) ? &all->longest.of_prefill : &all->longest.of_others;
        if (!member->facts->video && team_takes_requests(member))
            *longest = MAX(*longest, member->facts->max_context);
    }
}

// The status message says why.
static void drop(teams *all, size_t index, bool died) {
    team *lost = all->list.items[index];
    all->list.count--;
    memmove(all->list.items + index, all->list.items + index + 1,
            (all->list.count - index) * sizeof(team *));
    survey(all);
    char *cause = memory_format("%s", status_message());
    all->listener.on_lost(all->listener.context, lost, died);
    status_set_message("%s", cause);
    if (lost->facts->video)
        all->video.on_lost(all->video.context, lost, died);
    free(cause);
    free_team(lost);
}

static void dismiss(teams *all, const team *member, log_level level, const char *cause) {
    size_t index = 0;
    while (all->list.items[index] != member)
        index++;
    status_set_message("team %u of group %s on %s is gone: %s", member->facts->team_index,
                       member->facts->group_id, member->facts->ranks[0]->host, cause);
    log_write(level, "%s", status_message());
    drop(all, index, false);
}

// Sending is how a closed connection shows.
static void call_roll(teams *all) {
    for (size_t i = 0; i < all->roll.ranks.count; i++) {
        watched_rank *rank = &all->roll.ranks.items[i];
        rank->closed = send_heartbeat(all, &rank->peer, WIRE_PULSE_EPOCH) == SHOAL_UNAVAILABLE;
    }
}

// Gives up the team's whole group, whose ranks are told to exit. `symptom` is what the team showed;
// the roll call may know better.
static void lose_group(teams *all, const team *member, const char *symptom) {
    char *id = memory_format("%s", member->facts->group_id);
    call_roll(all);
    shoal_status blame = roll_call_blame(&all->roll, id);
    char *cause = blame != SHOAL_OK ? memory_format("%s", status_message())
                                    : memory_format("team %u on %s: %s", member->facts->team_index,
                                                    member->facts->ranks[0]->host, symptom);
    log_warning("group %s is gone: %s", id, cause);
    all->seen->lost_groups++;
    for (size_t i = 0; i < all->roll.ranks.count; i++)
        if (strcmp(all->roll.ranks.items[i].group_id, id) == 0)
            send_verdict(all, &all->roll.ranks.items[i].peer, WIRE_PULSE_EPOCH, cause);
    roll_call_strike(&all->roll, id, cause);
    for (size_t i = all->list.count; i-- > 0;)
        if (strcmp(all->list.items[i]->facts->group_id, id) == 0) {
            status_set_message("group %s is gone: %s", id, cause);
            drop(all, i, blame != SHOAL_CANCELLED);
        }
    free(cause);
    free(id);
}

static bool same_group(const Worker__Register *a, const Worker__Register *b) {
    return strcmp(a->group_id, b->group_id) == 0;
}

bool teams_group_is_ready(const teams *all, const team *member) {
    uint32_t ready = 0;
    for (size_t i = 0; i < all->list.count; i++) {
        const Worker__Register *facts = all->list.items[i]->facts;
        ready += facts->ready && same_group(facts, member->facts);
    }
    return ready >= member->facts->dp;
}

static team *insert(teams *all, const Worker__Register *facts) {
    size_t place = all->list.count;
    for (size_t i = 0; i < all->list.count; i++) {
        const Worker__Register *other = all->list.items[i]->facts;
        if (!same_group(other, facts))
            continue;
        place = other->team_index > facts->team_index ? i : i + 1;
        if (place == i)
            break;
    }
    ARRAY_RESERVE(&all->list, all->list.count + 1);
    memmove(all->list.items + place + 1, all->list.items + place,
            (all->list.count - place) * sizeof(team *));
    all->list.count++;
    return all->list.items[place] = NEW(team, 1);
}

// `member` is NULL unless the team has registered in this epoch.
static void enrol(teams *all, team *member, const wire_peer *peer, uint64_t epoch,
                  const Worker__Register *facts) {
    shoal_status status = registration_check(facts, member ? member->facts : NULL, all->model,
                                             &all->list, all->video);
    if (status != SHOAL_OK) {
        log_warning("refused a worker: %s", status_message());
        send_shutdown(all, peer, epoch, status);
        if (member)
            dismiss(all, member, LOG_DEBUG, "it was refused");
        return;
    }
    for (size_t i = all->list.count; i-- > 0;) {
        team *other = all->list.items[i];
        bool same_seat =
            same_group(other->facts, facts) && other->facts->team_index == facts->team_index;
        if (other != member && (same_seat || wire_same_peer(&other->peer, peer)))
            dismiss(all, other, LOG_WARNING, "it registered again");
    }
    bool became_ready = facts->ready && !(member && member->facts->ready);
    if (!member) {
        member = insert(all, facts);
        member->peer = *peer;
        member->epoch = epoch;
    }
    wire_arena_clear(&member->arena);
    member->facts = wire_copy(&member->arena, &facts->base);
    member->silent_beats = 0;
    survey(all);
    send_heartbeat(all, peer, epoch);
    if (facts->video)
        all->video.on_registered(all->video.context, member);
    if (!became_ready)
        return;
    member->progress = 1;
    member->heartbeat.free_pages = facts->total_pages;
    if (facts->reuses_prefixes)
        prefix_hints_open(&member->prefixes,
                          ((uint64_t)facts->total_pages + facts->host_pages) * facts->page_tokens);
    log_info("team %u of group %s takes requests: %zu %s rank%s, a context of %u tokens",
             facts->team_index, facts->group_id, facts->n_ranks, facts->device,
             facts->n_ranks == 1 ? "" : "s", facts->max_context);
    if (!teams_group_is_ready(all, member))
        return;
    registration_warn_of_format(facts, &all->list);
    all->listener.on_group_ready(all->listener.context, member);
}

static bool is_at(const teams *all, size_t index, const wire_peer *peer, uint64_t epoch) {
    return index < all->list.count && all->list.items[index]->epoch == epoch &&
           wire_same_peer(&all->list.items[index]->peer, peer);
}

static team *find(teams *all, const wire_peer *peer, uint64_t epoch) {
    uint32_t *place = peer_memo_of(&all->places, peer);
    if (!is_at(all, *place, peer, epoch))
        for (*place = 0; *place < all->list.count && !is_at(all, *place, peer, epoch);)
            ++*place;
    return *place < all->list.count ? all->list.items[*place] : NULL;
}

static void mark_leaving(teams *all, const team *member) {
    if (!member->leaving)
        log_info("group %s is leaving: it takes no new requests", member->facts->group_id);
    for (size_t i = 0; i < all->list.count; i++)
        all->list.items[i]->leaving |= same_group(all->list.items[i]->facts, member->facts);
    survey(all);
}

static size_t group_requests(const teams *all, const team *member) {
    size_t open = 0;
    for (size_t i = 0; i < all->list.count; i++)
        if (team_is_with(all->list.items[i], member))
            open += team_requests(all->list.items[i]);
    return open;
}

// What it points to lies in the mailbox.
static void keep_heartbeat(team *member, const Worker__Heartbeat *beat) {
    member->own_seconds.count = 0;
    for (size_t i = 0; i < beat->n_own_seconds; i++)
        ARRAY_PUSH(&member->own_seconds, beat->own_seconds[i]);
    member->heartbeat = *beat;
    member->heartbeat.base = (ProtobufCMessage){0};
    member->heartbeat.own_seconds = member->own_seconds.items;
}

static void take_report(teams *all, team *member, const Worker__FromTeam *message) {
    member->silent_beats = 0;
    switch (message->body_case) {
    case WORKER__FROM_TEAM__BODY_OUTPUTS:
        all->listener.on_outputs(all->listener.context, member, message->outputs);
        break;
    case WORKER__FROM_TEAM__BODY_PROFILE:
        all->listener.on_profile(all->listener.context, member, message->profile);
        break;
    case WORKER__FROM_TEAM__BODY_VIDEO:
        all->video.on_report(all->video.context, member, message->video);
        break;
    case WORKER__FROM_TEAM__BODY_HANDOVER:
        all->listener.on_handover(all->listener.context, member, message->handover);
        break;
    case WORKER__FROM_TEAM__BODY_EXPERT_LOAD:
        expert_use_add(&all->seen->experts, message->expert_load, clock_seconds());
        break;
    case WORKER__FROM_TEAM__BODY_HEARTBEAT:
        statistics_note_heartbeat(all->seen, &member->heartbeat, message->heartbeat);
        keep_heartbeat(member, message->heartbeat);
        if (message->heartbeat->leaving)
            mark_leaving(all, member);
        break;
    case WORKER__FROM_TEAM__BODY_PROGRESS:
        if (message->progress->total && !member->facts->ready)
            member->progress =
                MIN(1, (double)message->progress->done / (double)message->progress->total);
        break;
    case WORKER__FROM_TEAM__BODY_LEAVE:
        if (!message->leave->status) {
            dismiss(all, member, LOG_INFO, "it left");
            break;
        }
        roll_call_note_leave(&all->roll, member->facts->group_id, member->facts->ranks[0]->rank,
                             message->leave);
        lose_group(all, member, message->leave->message);
        break;
    default:
        break;
    }
}

static void take_pulse(teams *all, const wire_peer *peer, const Worker__Pulse *pulse) {
    const char *cause = roll_call_verdict(&all->roll, pulse->group_id);
    if (cause)
        send_verdict(all, peer, WIRE_PULSE_EPOCH, cause);
    else if (roll_call_note(&all->roll, peer, pulse))
        send_heartbeat(all, peer, WIRE_PULSE_EPOCH);
}

static void on_message(void *context, const wire_peer *peer, void *received) {
    teams *all = context;
    const Worker__FromTeam *message = received;
    if (!message) {
        log_warning("passed over a worker's message: %s", status_message());
        return;
    }
    if (message->version != WIRE_WORKER_VERSION) {
        status_set_message("it speaks protocol version %u, and the coordinator %d",
                           message->version, WIRE_WORKER_VERSION);
        log_warning("refused a worker: %s", status_message());
        send_shutdown(all, peer, message->epoch, SHOAL_FAILED_PRECONDITION);
        return;
    }
    if (message->body_case == WORKER__FROM_TEAM__BODY_PULSE) {
        take_pulse(all, peer, message->pulse);
        return;
    }
    team *member = find(all, peer, message->epoch);
    if (message->body_case == WORKER__FROM_TEAM__BODY_REGISTRATION) {
        const char *cause = roll_call_verdict(&all->roll, message->registration->group_id);
        if (cause)
            send_verdict(all, peer, message->epoch, cause);
        else
            enrol(all, member, peer, message->epoch, message->registration);
    } else if (member) {
        take_report(all, member, message);
    } else {
        Worker__RegisterAgain again = WORKER__REGISTER_AGAIN__INIT;
        send_to(all, peer, message->epoch, WORKER__TO_TEAM__BODY_REGISTER_AGAIN, &again);
    }
}

static void on_batch_end(void *context) {
    const teams *all = context;
    all->listener.on_settled(all->listener.context);
}

static const team *a_team_of(const teams *all, const char *group_id) {
    for (size_t i = 0; i < all->list.count; i++)
        if (strcmp(all->list.items[i]->facts->group_id, group_id) == 0)
            return all->list.items[i];
    return NULL;
}

// Each of these three deals with one group at the most, and returns whether it did.

static bool miss_a_rank(teams *all) {
    for (size_t i = 0; i < all->roll.ranks.count; i++) {
        const watched_rank *rank = &all->roll.ranks.items[i];
        if (!roll_call_misses(rank, all->options->team_timeout))
            continue;
        const team *member = a_team_of(all, rank->group_id);
        if (member)
            lose_group(all, member, "a rank has fallen silent");
        else // it has left, or never registered
            roll_call_strike(&all->roll, rank->group_id, NULL);
        return true;
    }
    return false;
}

static bool miss_a_team(teams *all) {
    for (size_t i = 0; i < all->list.count; i++) {
        const team *member = all->list.items[i];
        char symptom[64] = "its connection closed";
        if (member->silent_beats * WIRE_HEARTBEAT_SECONDS > all->options->team_timeout)
            snprintf(symptom, sizeof symptom, "it has been silent for %g s",
                     all->options->team_timeout);
        else if (!member->closed)
            continue;
        lose_group(all, member, symptom);
        return true;
    }
    return false;
}

// A group's teams step together, so none may go while another has a request.
static bool let_a_group_go(teams *all) {
    for (size_t i = 0; i < all->list.count; i++) {
        const team *member = all->list.items[i];
        bool is_late = member->leaving_beats * WIRE_HEARTBEAT_SECONDS > all->options->leave_timeout;
        if (!member->leaving || (group_requests(all, member) && !is_late))
            continue;
        char *id = memory_format("%s", member->facts->group_id);
        while ((member = a_team_of(all, id))) {
            send_shutdown(all, &member->peer, member->epoch, SHOAL_OK);
            dismiss(all, member, LOG_INFO, "it has left");
        }
        free(id);
        return true;
    }
    return false;
}

static void on_beat(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor;
    (void)what;
    teams *all = context;
    call_roll(all);
    mailbox_read_now(all->box); // a connection shows as closed before its last words are read
    for (size_t i = 0; i < all->roll.ranks.count; i++)
        all->roll.ranks.items[i].silent_beats++;
    for (size_t i = 0; i < all->list.count; i++) {
        team *member = all->list.items[i];
        member->closed = send_heartbeat(all, &member->peer, member->epoch) == SHOAL_UNAVAILABLE;
        member->silent_beats++;
        member->leaving_beats += member->leaving;
    }
    while (miss_a_rank(all) || miss_a_team(all) || let_a_group_go(all)) {
    }
    on_batch_end(all);
}

teams *teams_new(struct event_base *loop, void *socket, const served_model *model,
                 const settings *options, statistics *seen, teams_listener listener) {
    teams *all = NEW(teams, 1);
    all->model = model;
    all->options = options;
    all->seen = seen;
    all->listener = listener;
    all->box = mailbox_new(
        loop, socket,
        (mailbox_reader){&worker__from_team__descriptor, on_message, on_batch_end, all});
    all->beat = timer_every(loop, WIRE_HEARTBEAT_SECONDS, on_beat, all);
    return all;
}

void teams_free(teams *all) {
    for (size_t i = 0; i < all->list.count; i++) {
        team *member = all->list.items[i];
        send_shutdown(all, &member->peer, member->epoch, SHOAL_OK);
        free_team(member);
    }
    roll_call_free(&all->roll);
    event_free(all->beat);
    mailbox_free(all->box);
    free(all->list.items);
    free(all->of_text.items);
    free(all->of_video.items);
    token_texts_free(&all->token_texts);
    free(all);
}

void teams_listen_to_video(teams *all, video_listener listener) {
    all->video = listener;
}

const team_array *teams_list(const teams *all) {
    return &all->of_text;
}

const team_array *teams_of_video(const teams *all) {
    return &all->of_video;
}

const team_array *teams_of_any_kind(const teams *all) {
    return &all->list;
}

longest_contexts teams_longest_contexts(const teams *all) {
    return all->longest;
}

const roll_call *teams_roll_call(const teams *all) {
    return &all->roll;
}
