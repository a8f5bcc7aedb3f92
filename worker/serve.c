// The step loop. A leader schedules, hands each plan to its team and runs it; the others obey.
#include "rank.h"

#include "common/clock.h"
#include "worker/comm/activity.h"
#include "worker/comm/patience.h"
#include "worker/engine/lockstep.h"
#include "worker/handover/clerk.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// An idle leader speaks this often, so that its team's wait for a plan can have a deadline.
#define IDLE_SECONDS 1.0
// How long a device may stand still for a mask, and how often a late one is looked for.
#define MASK_SECONDS 0.0005
#define USAGE_SECONDS 60.0

typedef struct leader {
    rank *self;
    masker *masks;
    scheduler *queue;
    lockstep *teams;
    clerk *handovers; // NULL without a role
    command_list commands;
    event_list events;
    uint64_t audited_steps;
} leader;

static shoal_status poll_step(rank *self, bool *done, step_outcome *outcome) {
    TRY(runner_poll(self->steps, done, outcome));
    if (*done)
        courier_note_steps(self->handovers.carrier, runner_finished_steps(self->steps));
    if (*done && (!self->line || rank_leads(self))) {
        if (self->line)
            outcome->launched = pipeline_oldest_began(self->line);
        step_times_note(&self->times, outcome->plan.header, outcome->launched, clock_seconds());
        activity.step_limit = step_times_limit(&self->times);
    }
    return SHOAL_OK;
}

static shoal_status wait_for_step(rank *self, step_outcome *outcome) {
    for (patience wait = patience_for(self->options.step_timeout, STEP_SPIN);;) {
        bool done;
        TRY(poll_step(self, &done, outcome));
        activity_await(done ? NULL : "the wait for its device");
        if (done)
            return SHOAL_OK;
        if (self->line && rank_leads(self))
            pipeline_tend(self->line);
        if (!patience_pause(&wait))
            return FAIL(SHOAL_DEADLINE_EXCEEDED, "%s did not finish a step in %g s",
                        self->dev->name, wait.limit);
    }
}

static shoal_status wait_for_steps(rank *self, int may_remain) {
    step_outcome ignored;
    while (runner_in_flight(self->steps) > may_remain)
        TRY(wait_for_step(self, &ignored));
    return SHOAL_OK;
}

static void take_picks(rank *self, pick_counts news) {
    if (!news.counts)
        return;
    if (self->link)
        link_report_picks(self->link, news);
    else
        pipeline_note_picks(self->line, news);
    if (self->job.rank == 0)
        usage_add(self->usage, news);
}

// Not after a profiled step, which would be charged with the copy, nor after the last plan.
static shoal_status follow_picks(rank *self, const plan_header *plan) {
    if (plan->profiled || plan->kind == PLAN_STOP)
        return SHOAL_OK;
    pick_counts news;
    TRY(expert_load_follow(self->load, activity.steps, &news));
    take_picks(self, news);
    return SHOAL_OK;
}

static shoal_status obey(rank *self, plan_header *plan) {
    if (activity.abandoned)
        return FAIL(SHOAL_ABORTED, "the group was given up");
    activity.plans++;
    activity.steps += plan_is_step(plan);
    if (self->line && !rank_leads(self))
        activity.step_limit = plan->hang_seconds;
    TRY(profiler_obey(self->profile, plan));
    const float *own_seconds;
    TRY(pace_follow(self->timing, plan, &own_seconds));
    if (own_seconds && self->link)
        link_report_pace(self->link, self->seat.stage, own_seconds);
    else if (own_seconds && self->line)
        pipeline_note_pace(self->line, own_seconds);
    return follow_picks(self, plan);
}

static shoal_status make_drafts(rank *self, step_outcome *outcome) {
    activity_await("the wait for its drafts");
    TRY(runner_make_drafts(self->steps, self->options.step_timeout, outcome));
    activity_await(NULL);
    profiler_pass_over(self->profile);
    return SHOAL_OK;
}

static shoal_status listen_for_masks(void *team, uint32_t *masks, size_t bytes) {
    return comm_listen(team, masks, bytes);
}

static shoal_status follow(rank *self) {
    runner_take_masks_from(self->steps, (mask_source){listen_for_masks, self->links.team});
    plan_header most = plan_capacity(&self->limits);
    bool is_early = !is_last_stage(self->network);
    for (;;) {
        plan_header *plan = runner_next_plan(self->steps);
        TRY(is_early ? pipeline_listen(self->line, plan)
                     : comm_listen(self->links.team, plan, plan_bytes(&most)));
        step_outcome unused;
        TRY(plan->drafts_only ? make_drafts(self, &unused) : obey(self, plan));
        if (is_early)
            TRY(pipeline_answer(self->line, plan));
        if (plan->kind == PLAN_STOP)
            return wait_for_steps(self, 0);
        // A CPU has finished already, and a handover may be waiting to hear of it.
        bool waits_for_all = plan->kind == PLAN_IDLE || self->dev->kind == DEVICE_CPU;
        TRY(wait_for_steps(self, waits_for_all ? 0 : STEPS_IN_FLIGHT - 1));
    }
}

// Hands a plan to the team, and launches it if it is a step.
static shoal_status issue(rank *self, plan_header *plan) {
    TRY(comm_announce(self->links.team, plan, plan_bytes(plan)));
    TRY(obey(self, plan));
    uint64_t id;
    byte_array profile;
    if (profiler_take_report(self->profile, &id, &profile))
        link_send_profile(self->link, id, profile);
    if (plan->kind == PLAN_IDLE) // a file system may be slow
        usage_save(self->usage, USAGE_SECONDS);
    return SHOAL_OK;
}

static plan_header *next_plan(rank *self) {
    return self->line ? pipeline_next_plan(self->line) : runner_next_plan(self->steps);
}

static plan_header *copy_for_runner(rank *self, const plan_header *plan) {
    return memcpy(runner_next_plan(self->steps), plan, plan_bytes(plan));
}

// Starts the next plan on its way through the stages, with its drafts.
static shoal_status send_ahead(rank *self, plan_header *plan) {
    double began = clock_seconds();
    if (plan->proposals && self->limits.drafts.source == DRAFTS_FROM_MODEL) {
        plan_header *copy = copy_for_runner(self, plan);
        copy->drafts_only = true;
        TRY(comm_announce(self->links.team, copy, plan_bytes(copy)));
        step_outcome drafted;
        TRY(make_drafts(self, &drafted));
        TRY(recorder_write_drafts(self->records, &drafted));
        memcpy(plan_at(plan, plan).rows, drafted.plan.rows, plan->rows * sizeof(planned_row));
    }
    plan->hang_seconds = (float)step_times_limit(&self->times);
    pipeline_send(self->line, began);
    return SHOAL_OK;
}

static shoal_status issue_oldest(rank *self) {
    const plan_header *plan;
    TRY(pipeline_deliver_oldest(self->line, &plan));
    return issue(self, copy_for_runner(self, plan));
}

static shoal_status retire_oldest(rank *self) {
    stage_news news[MOST_STAGES];
    bool has_news;
    TRY(pipeline_retire(self->line, news, &has_news));
    for (int stage = 0; has_news && stage < self->layout.pp - 1; stage++) {
        link_report_pace(self->link, stage, news[stage].own_seconds);
        take_picks(self, news[stage].picks);
    }
    return SHOAL_OK;
}

// With no step under way.
static shoal_status announce(rank *self, plan_kind kind) {
    plan_header *plan = next_plan(self);
    *plan = (plan_header){.kind = kind};
    profiler_mark(self->profile, plan);
    if (!self->line)
        return issue(self, plan);
    TRY(send_ahead(self, plan));
    TRY(issue_oldest(self));
    return retire_oldest(self);
}

static void report(leader *lead) {
    if (lead->self->tiers)
        link_report_tiers(lead->self->link, tiers_counts(lead->self->tiers));
    link_send(lead->self->link, &lead->events, scheduler_measure(lead->queue));
}

static void take_command(leader *lead, link_command *command) {
    switch (command->kind) {
    case COMMAND_SUBMIT:
        if (clerk_screen(lead->handovers, &command->asked))
            scheduler_submit(lead->queue, &command->asked, &lead->events);
        break;
    case COMMAND_CANCEL:
        clerk_note_cancel(lead->handovers, &command->asked.id);
        scheduler_cancel(lead->queue, command->asked.id);
        break;
    case COMMAND_CANCEL_ALL:
        clerk_note_cancel(lead->handovers, NULL);
        scheduler_cancel_all(lead->queue);
        break;
    case COMMAND_VOCABULARY:
        masker_learn(lead->masks, &command->texts);
        break;
    case COMMAND_PROFILE:
        profiler_order(lead->self->profile, command->profile);
        break;
    default:
        link_command_clear(command);
        break;
    }
}

static bool take_commands(leader *lead, double seconds) {
    link_receive(lead->self->link, seconds, &lead->commands);
    if (!lead->commands.count)
        return false;
    for (size_t i = 0; i < lead->commands.count; i++)
        take_command(lead, &lead->commands.items[i]);
    lead->commands.count = 0;
    report(lead);
    return true;
}

static int open_steps(const rank *self) {
    return self->line ? pipeline_held(self->line) : runner_in_flight(self->steps);
}

static bool tend_handovers(const leader *lead) {
    uint64_t finished = runner_finished_steps(lead->self->steps);
    return clerk_tend(lead->handovers, finished + (uint64_t)open_steps(lead->self), finished);
}

// Until a command comes, or another team's leader has a step.
static shoal_status rest(leader *lead) {
    if (tend_handovers(lead))
        return SHOAL_OK;
    if (scheduler_awaits_a_mask(lead->queue)) {
        take_commands(lead, MASK_SECONDS);
        return SHOAL_OK;
    }
    double seconds = MIN(IDLE_SECONDS, lead->self->options.step_timeout / 4);
    double end = clock_seconds() + seconds, nap = MIN(seconds, lockstep_nap(lead->teams));
    shoal_status reason;
    do {
        if (take_commands(lead, nap) || link_has_ended(lead->self->link, &reason))
            return SHOAL_OK;
    } while (!lockstep_is_wanted(lead->teams) && clock_seconds() < end);
    // Another leader may end each rest just before this one would, and a step must not wait for the
    // audit of a large cache.
    uint64_t steps = scheduler_measure(lead->queue).steps;
    if (steps == lead->audited_steps || clock_seconds() < end - seconds / 2)
        return SHOAL_OK;
    lead->audited_steps = steps;
    return scheduler_audit(lead->queue);
}

static shoal_status complete(leader *lead, const step_outcome *outcome) {
    TRY(recorder_write(lead->self->records, outcome));
    const plan_header *header = outcome->plan.header;
    if (!header->scheduled)
        return SHOAL_OK;
    scheduler_note_time(lead->queue, header, lead->self->times.latest);
    scheduler_complete(
        lead->queue,
        (step_results){outcome->results, outcome->results + header->outputs, outcome->accepted},
        &lead->events);
    report(lead);
    return SHOAL_OK;
}

// The last stage launches a step only now: the drafts of a newer one must not queue behind it.
static shoal_status complete_oldest(leader *lead) {
    rank *self = lead->self;
    if (self->line)
        TRY(issue_oldest(self));
    step_outcome outcome;
    TRY(wait_for_step(self, &outcome));
    TRY(complete(lead, &outcome));
    return self->line ? retire_oldest(self) : SHOAL_OK;
}

// While the device has other work, and a moment longer.
static shoal_status wait_for_masks(leader *lead) {
    double deadline = INFINITY;
    patience wait = patience_for(lead->self->options.step_timeout, STEP_SPIN);
    const planned_row *rows = NULL;
    do
        TRY(runner_drafted_rows(lead->self->steps, &rows));
    while (!rows && patience_pause(&wait));
    while (rows && !scheduler_has_masks(lead->queue, rows) && clock_seconds() < deadline &&
           patience_pause(&wait)) {
        bool stands_still;
        TRY(runner_lacks_only_masks(lead->self->steps, &stands_still));
        if (stands_still)
            deadline = fmin(deadline, clock_seconds() + MASK_SECONDS);
    }
    return SHOAL_OK;
}

// A mask follows from the token of the step before, and is made while the forward pass runs.
static shoal_status make_masks(void *context, uint32_t *masks, size_t bytes) {
    leader *lead = context;
    while (runner_in_flight(lead->self->steps) > 1)
        TRY(complete_oldest(lead));
    TRY(wait_for_masks(lead));
    scheduler_write_masks(lead->queue, masks);
    return comm_announce(lead->self->links.team, masks, bytes);
}

// A CPU has finished by the time that the launch returns, so there its tokens leave at once.
static shoal_status launch(leader *lead, plan_header *plan) {
    rank *self = lead->self;
    profiler_mark(self->profile, plan);
    if (self->line)
        return send_ahead(self, plan);
    // Exact sizes, or streamed experts, make the launch last as long as the step, which earlier
    // tokens should not await.
    if ((self->links.rail || self->tiers) && plan->kind == PLAN_EAGER &&
        runner_in_flight(self->steps))
        TRY(complete_oldest(lead));
    TRY(issue(self, plan));
    step_outcome outcome;
    bool done;
    TRY(poll_step(self, &done, &outcome));
    return done ? complete(lead, &outcome) : SHOAL_OK;
}

// Launches a step if there is one, and waits only when there is nothing else to do.
static shoal_status advance(leader *lead, bool *stops) {
    rank *self = lead->self;
    take_commands(lead, 0);
    tend_handovers(lead);
    int in_flight = open_steps(self);
    if (in_flight == limits_open_steps(&self->limits))
        return complete_oldest(lead);

    plan_header *plan = next_plan(self);
    scheduler_limit_prompts(lead->queue, step_times_prompt_rows(&self->times),
                            lockstep_others_work(lead->teams));
    shoal_status reason;
    if (link_has_ended(self->link, &reason))
        *plan = (plan_header){.kind = PLAN_STOP};
    else if (!scheduler_plan(lead->queue, plan))
        *plan = (plan_header){.kind = PLAN_IDLE};
    bool may_rest;
    TRY(lockstep_agree(lead->teams, plan, in_flight > 0, &may_rest));

    *stops = plan->kind == PLAN_STOP;
    if (plan_is_step(plan))
        return launch(lead, plan);
    if (may_rest) {
        TRY(announce(self, PLAN_IDLE));
        return rest(lead);
    }
    return in_flight && !*stops ? complete_oldest(lead) : SHOAL_OK;
}

static shoal_status lead_team(rank *self) {
    leader lead = {.self = self};
    TRY(masker_open(self->limits.vocab_size, &lead.masks));
    lead.queue = scheduler_open(&self->limits, lead.masks);
    scheduler_follow_script(lead.queue, &self->script);
    lead.teams = lockstep_open(self->links.rail, &self->limits);
    courier *carrier = self->handovers.carrier;
    if (carrier)
        lead.handovers = clerk_open(
            (clerk_parts){lead.queue, &self->limits, carrier, &self->handovers.here, self->link});
    runner_take_masks_from(self->steps, (mask_source){make_masks, &lead});
    shoal_status status = SHOAL_OK;
    for (bool stops = false; status == SHOAL_OK && !stops;)
        status = advance(&lead, &stops);
    // The earlier stages have begun these.
    while (status == SHOAL_OK && self->line && pipeline_held(self->line))
        status = complete_oldest(&lead);
    clerk_close(lead.handovers);
    lockstep_close(lead.teams);
    scheduler_close(lead.queue);
    masker_close(lead.masks);
    free(lead.commands.items);
    free(lead.events.items);
    TRY(status);
    TRY(wait_for_steps(self, 0));
    usage_save(self->usage, 0);
    return announce(self, PLAN_STOP);
}

static shoal_status run_steps(rank *self) {
    // A token waits for a step in every stage.
    double budget = self->options.step_budget / self->layout.pp;
    // Fewer rows would hardly shorten a step that brings experts from the host.
    budget += budget > 0 ? tiers_pass_seconds(self->tiers) : 0;
    self->times = (step_times){.max_rows = self->limits.max_rows,
                               .budget = budget,
                               .least_limit = self->options.hang_timeout};
    courier_note_steps(self->handovers.carrier, runner_finished_steps(self->steps));
    return rank_leads(self) ? lead_team(self) : follow(self);
}

shoal_status rank_serve(rank *self) {
    shoal_status status = self->video ? rank_run_video_jobs(self) : run_steps(self);
    if (status != SHOAL_OK) {
        world_log_failure(); // before the coordinator, once it has heard, ends the group
        watchdog_report_failure(self->dog, status);
        comm_abort(self->links.team);
        comm_abort(self->links.rail);
        comm_abort(self->links.column);
        link_close(self->link, status);
        world_abort();
    }
    if (self->link)
        link_has_ended(self->link, &status);
    return status;
}
