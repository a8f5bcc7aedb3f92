// The ranks of a circle, in one process. Processes take turns on one GPU, which hides races; these
// run side by side, each on its own stream.
#pragma once

#include "kernels/operations.h"

enum {
    RIG_WIDTH = 4096,
    RIG_ROWS = 16,
    RIG_FLOATS = RIG_ROWS * RIG_WIDTH, // of a tray
    LONGEST_DELAY = 4096,
};

typedef struct rig_rank {
    device *dev;
    peer_circle circle;
    device_arena memory;
    float *landings; // [2][ranks][RIG_FLOATS], for the peers' parcels
    mix_streams_args mix;
    linear_args delay;
} rig_rank;

typedef struct peer_rig {
    int count;
    rig_rank ranks[MAX_PEERS];
} peer_rig;

// Ends the program with the status message.
void must(shoal_status status);

// Comes before any other use of CUDA.
bool rig_has_gpu(void);
// Allocating waits for the whole GPU, so none may be done while a rank waits for another.
void rig_open(peer_rig *rig, int count, bool on_gpu);
// Waits for the rank's work, or ends the program with the rank that it was waiting for.
void rig_finish(const rig_rank *rank, const char *what);
void rig_close(peer_rig *rig);

// Ranks wait for one another's blocks, so the GPU must hold all of theirs at once: two on each of
// 132 multiprocessors. Between two delays, a rank may mix RIG_ROWS rows of this width, or collect
// as many floats.
static inline int rig_width(int ranks) {
    return ranks <= 2 ? RIG_WIDTH : ranks <= 4 ? RIG_WIDTH / 2 : RIG_WIDTH / 4;
}

mix_streams_args rig_mix(const rig_rank *rank, int rows, int width);

// A product of `cols` columns, up to LONGEST_DELAY, on one multiprocessor. As in a model, it keeps
// later kernels from starting early and crowding out those of the other ranks.
void rig_delay(const rig_rank *rank, int cols);
