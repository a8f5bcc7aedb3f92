// Whether a team that registers fits the cluster: its model, and the teams that it has already.
#pragma once

#include "coordinator/routing/teams.h"

// `before` is the same team's earlier registration, or NULL. `video` judges a group that makes
// video.
shoal_status registration_check(const Worker__Register *facts, const Worker__Register *before,
                                const served_model *model, const team_array *known,
                                video_listener video);

// Logs a group of the other role with which no state can be exchanged. It still serves, so that a
// cluster can change over group by group.
void registration_warn_of_format(const Worker__Register *own, const team_array *known);
