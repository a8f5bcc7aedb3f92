// Inside the scheduler: the step that is being planned, written one run of rows at a time.
#pragma once

#include "worker/engine/plan.h"
#include "worker/engine/sequence.h"

enum {
    NO_SAMPLE = -1
};

typedef struct step_draft {
    const engine_limits *limits;
    step_plan plan; // with every array at its full size
    int used_taps;
} step_draft;

// `limits` outlives the draft.
step_draft draft_open(const engine_limits *limits);
void draft_close(step_draft *draft);

void draft_begin(step_draft *draft);
int draft_rows_left(const step_draft *draft);

// Gives a sequence that has just been admitted the state of its cached prefix.
void draft_resume(step_draft *draft, sequence *item, cache_hit hit);

// Adds the sequence's next rows and their snapshots, at most up to position `end`, for which it has
// pages. Gives the output that will hold its next token, or NO_SAMPLE.
int draft_add_run(step_draft *draft, cache *accounts, sequence *item, int end);

// False, with nothing written, if the step has no rows.
bool draft_write(step_draft *draft, void *plan);
