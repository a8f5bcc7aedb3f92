#include "worker/engine/pipeline.h"

#include "common/clock.h"
#include "worker/comm/patience.h"
#include "worker/comm/peers.h"

#include <stdlib.h>
#include <string.h>

#define NEWS_SECONDS 1.0

// A stage may be waiting for the leader to take the rows of an older plan. So each plan has its own
// messages, which are awaited only once it is the oldest.
typedef struct held_plan {
    plan_header *plan;
    peers messages;
    double began;
} held_plan;

struct pipeline {
    pipeline_shape shape;
    rank_seat seat;
    // News are a float for each rank of a stage's team, and then the picks.
    size_t news_bytes;
    char *news; // the leader's are [stages - 1]; another's are being gathered, and being sent
    // The leader's:
    held_plan held[MOST_STAGES];
    uint64_t sent, retired;
    peers questions; // for news
    bool awaits_news;
    double next_news;
    // An earlier stage's:
    peers plans, answers;
    bool is_busy;
};

static void open_messages(const pipeline *self, const world *job, double timeout, peers *opened) {
    peers_open(opened, job->rank, (rank_set){0, 1, layout_ranks(self->shape.layout)}, timeout);
    opened->tag = PIPELINE_TAG;
}

static bool leads(const pipeline *self) {
    return self->seat.member == 0 && self->seat.stage == self->shape.layout.pp - 1;
}

static size_t pick_cells(const pipeline *self) {
    return (size_t)self->shape.layers * self->shape.experts;
}

pipeline *pipeline_open(const world *job, pipeline_shape shape) {
    pipeline *self = NEW(pipeline, 1);
    *self = (pipeline){.shape = shape, .seat = layout_seat(shape.layout, job->rank)};
    self->news_bytes = shape.layout.tp * sizeof(float) + pick_cells(self) * sizeof(uint32_t);
    self->news = memory_zeroed(leads(self) ? (size_t)shape.layout.pp - 1 : 2, self->news_bytes);
    for (int i = 0; leads(self) && i < shape.layout.pp; i++) {
        self->held[i].plan = memory_zeroed(1, shape.plan_bytes);
        open_messages(self, job, shape.timeout, &self->held[i].messages);
    }
    open_messages(self, job, LISTENER_PATIENCE * shape.timeout, &self->plans);
    open_messages(self, job, shape.timeout, &self->questions);
    open_messages(self, job, shape.timeout, &self->answers);
    return self;
}

void pipeline_close(pipeline *self) {
    if (!self)
        return;
    for (int i = 0; i < MOST_STAGES; i++) {
        free(self->held[i].plan);
        peers_close(&self->held[i].messages);
    }
    peers_close(&self->plans);
    peers_close(&self->questions);
    peers_close(&self->answers);
    free(self->news);
    free(self);
}

static int job_rank_of(const pipeline *self, int stage, int member) {
    return layout_job_rank(self->shape.layout, (rank_seat){member, self->seat.team, stage});
}

static float *pace_in(const pipeline *self, int index) {
    return (float *)(self->news + index * self->news_bytes);
}

static uint32_t *picks_in(const pipeline *self, int index) {
    return (uint32_t *)(pace_in(self, index) + self->shape.layout.tp);
}

int pipeline_held(const pipeline *self) {
    return (int)(self->sent - self->retired);
}

plan_header *pipeline_next_plan(pipeline *self) {
    return self->held[self->sent % self->shape.layout.pp].plan;
}

void pipeline_send(pipeline *self, double began) {
    group_layout layout = self->shape.layout;
    held_plan *next = &self->held[self->sent++ % layout.pp];
    plan_header *plan = next->plan;
    next->began = began;
    plan->wants_news = !self->awaits_news && (began >= self->next_news || plan->kind == PLAN_STOP);
    if (plan->wants_news) {
        self->awaits_news = true;
        self->next_news = began + NEWS_SECONDS;
    }
    for (int stage = 0; stage < layout.pp - 1; stage++) {
        for (int member = 0; member < layout.tp; member++)
            peers_send(&next->messages, job_rank_of(self, stage, member), plan, plan_bytes(plan));
        if (plan->wants_news)
            peers_receive(&self->questions, job_rank_of(self, stage, 0), pace_in(self, stage),
                          self->news_bytes);
    }
}

static held_plan *oldest(pipeline *self) {
    return &self->held[self->retired % self->shape.layout.pp];
}

double pipeline_oldest_began(pipeline *self) {
    return oldest(self)->began;
}

shoal_status pipeline_deliver_oldest(pipeline *self, const plan_header **plan) {
    *plan = oldest(self)->plan;
    return peers_wait(&oldest(self)->messages, STEP_SPIN, "the handing out of a step");
}

void pipeline_tend(pipeline *self) {
    for (int i = 0; i < self->shape.layout.pp; i++)
        peers_poll(&self->held[i].messages);
}

shoal_status pipeline_retire(pipeline *self, stage_news *news, bool *has_news) {
    const pipeline_shape *shape = &self->shape;
    // While steps run, a stage may send no more of its news until its next rows have been taken.
    if (!plan_is_step(oldest(self)->plan))
        TRY(peers_wait(&self->questions, BRIEF_SPIN, "the sending of a stage's figures"));
    self->retired++;
    *has_news = self->awaits_news && peers_poll(&self->questions);
    self->awaits_news &= !*has_news;
    for (int stage = 0; *has_news && stage < shape->layout.pp - 1; stage++)
        news[stage] = (stage_news){
            pace_in(self, stage),
            {shape->layers, shape->experts, shape->experts ? picks_in(self, stage) : NULL}};
    return SHOAL_OK;
}

// After a step, the next plan comes as soon as the later stages have run theirs.
shoal_status pipeline_listen(pipeline *self, plan_header *plan) {
    peers_receive(&self->plans, job_rank_of(self, self->shape.layout.pp - 1, 0), plan,
                  self->shape.plan_bytes);
    TRY(peers_wait(&self->plans, self->is_busy ? STEP_SPIN : BRIEF_SPIN,
                   "the handing out of a step"));
    self->is_busy = plan_is_step(plan);
    return SHOAL_OK;
}

void pipeline_note_pace(pipeline *self, const float *own_seconds) {
    memcpy(pace_in(self, 0), own_seconds, self->shape.layout.tp * sizeof *own_seconds);
}

void pipeline_note_picks(pipeline *self, pick_counts picks) {
    for (size_t i = 0; i < pick_cells(self); i++)
        picks_in(self, 0)[i] += picks.counts[i];
}

// The leader asks again only when it has the last news, so the first wait is over at once.
shoal_status pipeline_answer(pipeline *self, const plan_header *plan) {
    static const char what[] = "the sending of a stage's figures";
    if (plan->wants_news && self->seat.member == 0) {
        TRY(peers_wait(&self->answers, BRIEF_SPIN, what));
        memcpy(pace_in(self, 1), pace_in(self, 0), self->news_bytes);
        memset(picks_in(self, 0), 0, pick_cells(self) * sizeof(uint32_t));
        peers_send(&self->answers, job_rank_of(self, self->shape.layout.pp - 1, 0),
                   pace_in(self, 1), self->news_bytes);
    }
    return plan->kind == PLAN_STOP ? peers_wait(&self->answers, BRIEF_SPIN, what) : SHOAL_OK;
}
