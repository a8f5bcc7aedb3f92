// Polling with a deadline. A short wait spins, since a sleep would cost more than the wait itself;
// a long one sleeps for a small share of the time that has passed, so that idle ranks use no CPU.
//
//   for (patience wait = patience_for(seconds, BRIEF_SPIN); !done();)
//       if (!patience_pause(&wait)) return FAIL(...);
#pragma once

#include <stdbool.h>

#define BRIEF_SPIN 0.002 // seconds, for what may be a long time coming
#define STEP_SPIN 0.02   // for what a step is waiting on
#define LONGEST_SLEEP 0.002

typedef struct patience {
    double start, limit, spin;
} patience;

patience patience_for(double seconds, double spin_seconds);

// False once the time is up, or the group has been abandoned.
bool patience_pause(const patience *wait);
