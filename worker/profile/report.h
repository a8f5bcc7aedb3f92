// A recording, as the RankProfile of proto/shoal.proto.
#pragma once

#include "proto/shoal.pb-c.h"
#include "proto/wire.h"
#include "worker/profile/recording.h"

// Fills in the names, steps, operations and spans, in the arena. report->bandwidth has been set.
// `timeout` bounds each wait for the device, in seconds.
shoal_status report_recording(const recording *source, double timeout, wire_arena *arena,
                              Shoal__RankProfile *report);
