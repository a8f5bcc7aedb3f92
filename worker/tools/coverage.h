// Adds up the plans of a team's ranks, to show that together they map every tensor whole.
#pragma once

#include "worker/weights/parts.h"

typedef struct claim {
    const stored_tensor *stored;
    int rows, cols; // of the whole tensor, in cells
    cell_block block;
} claim;

// All zero is empty. It points into the plans' checkpoint, but not into the plans.
typedef ARRAY(claim) coverage;

void coverage_add(coverage *claims, const weight_plan *plan);

// Fails, naming a tensor, unless every byte of each declared tensor is in some rank's slice.
shoal_status coverage_check(coverage *claims);
