// How a group's ranks form teams.
#pragma once

#include "common/status.h"

typedef struct group_layout {
    int tp, dp; // rank r is rank r % tp of team r / tp
} group_layout;

// Fills in what `asked` leaves at 0. A team has at most `max_team` ranks.
shoal_status layout_choose(int ranks, group_layout asked, int max_team, group_layout *chosen);
