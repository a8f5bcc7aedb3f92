// The plans that are on their way through a team's stages.
//
// The leader is in the last stage. It sends each plan to every rank of the stages before, and holds
// it until the older ones have been through; then its own team runs it. Nothing comes back but the
// rows, and now and then a stage's figures.
#pragma once

#include "worker/comm/world.h"
#include "worker/engine/layout.h"
#include "worker/engine/plan.h"
#include "worker/experts/load.h"

typedef struct pipeline pipeline;

typedef struct pipeline_shape {
    group_layout layout;
    size_t plan_bytes;   // of the largest plan
    int layers, experts; // of the whole model
    double timeout;      // seconds
} pipeline_shape;

// On every rank.
pipeline *pipeline_open(const world *job, pipeline_shape shape);
// Takes NULL.
void pipeline_close(pipeline *self);

// For the leader.

int pipeline_held(const pipeline *self);
// Where the next plan is to be written, while fewer are held than there are stages.
plan_header *pipeline_next_plan(pipeline *self);
// Sends that plan without waiting, and holds it. `began` is when the work on it did.
void pipeline_send(pipeline *self, double began);
// Keeps the plans moving, while the leader waits for something else.
void pipeline_tend(pipeline *self);
// Waits until the stages have the oldest plan. Only then may the leader wait for its rows.
shoal_status pipeline_deliver_oldest(pipeline *self, const plan_header **plan);
double pipeline_oldest_began(pipeline *self);

// What an earlier stage has to tell. It lasts until the next plan is sent.
typedef struct stage_news {
    const float *own_seconds; // [tp], as pace_follow gives them
    pick_counts picks;        // since its last news; NULL counts in a dense model
} stage_news;

// Lets go of the oldest plan. If *has_news, `news` is filled in for every stage but the last.
shoal_status pipeline_retire(pipeline *self, stage_news *news, bool *has_news);

// For the ranks of earlier stages.

shoal_status pipeline_listen(pipeline *self, plan_header *plan);
// On a team's first rank, these are kept for its next news.
void pipeline_note_pace(pipeline *self, const float *own_seconds);
void pipeline_note_picks(pipeline *self, pick_counts picks);
// After obeying a plan: sends the news, if it asks for them.
shoal_status pipeline_answer(pipeline *self, const plan_header *plan);
