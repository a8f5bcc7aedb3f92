// How a process becomes a rank of a job, whether to serve or for the doctor.
#pragma once

#include "worker/host/placement.h"

// Starts MPI and the log, tries the link to every other rank, and compares versions and settings.
// `parsed` is how reading the settings went. If any rank fails, all do, and one has logged the
// cause. Either way the caller ends with world_leave.
shoal_status arrive(const settings *options, settings_user user, shoal_status parsed, world *job,
                    placement *place);
