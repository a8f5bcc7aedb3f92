// How long each rank of a team takes over its own part of a decode step. All ranks end a step
// together, so only this tells which of them the others wait for.
#pragma once

#include "worker/comm/comm.h"
#include "worker/engine/plan.h"

typedef struct pace pace;

// Comes before any step is captured. *opened is set, and is to be closed, even on failure.
shoal_status pace_open(device *dev, comm *team, pace **opened);
// Takes NULL.
void pace_close(pace *self);

// Every rank of the team calls it after obeying each plan; now and then they trade figures. *news
// then points to each rank's recent mean, in seconds, and is otherwise NULL. Takes NULL.
shoal_status pace_follow(pace *self, const plan_header *plan, const float **news);
