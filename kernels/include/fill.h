// Seeded random weights, made where they will be used.
#pragma once

#include "tensor.h"

typedef struct fill_random_args {
    void *data;
} fill_random_args;
