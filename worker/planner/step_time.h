// The cost model: from the work that a rank on paper was given, to the time that it would take.
// docs/planning.md states it.
#pragma once

#include "worker/comm/paper.h"
#include "worker/models/model.h"
#include "worker/planner/hardware.h"
#include "worker/profile/cost.h"

typedef struct paper_step {
    const model *network;
    const paper_links *links;
    const peers *rail; // or NULL
    step_rows rows;
    int parts;       // 2 if it runs in halves
    int busy_teams;  // that have such a step; the others only serve its experts
    bool is_graph;   // every message on the rail has room for all the rows
    double hit_rate; // 1 without tiers
    bool has_lane;
    double streamed_bytes; // of experts, which cross from the host beside the arithmetic
} paper_step;

// In seconds.
typedef struct step_time {
    double computing;
    double missing;            // experts that are not on the device
    double exchanging;         // within the stage, less what the arithmetic hides
    double sending, receiving; // between stages
} step_time;

// For the busiest rank of the step's stage. `own` is from hardware_of_rank.
step_time step_time_of(const paper_step *step, const hardware *own);
