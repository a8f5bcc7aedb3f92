// Ranks that differ would misread each other's messages, or compute nonsense together. Every rank
// makes these calls and gets the same result; a failure names a rank that differs from most.
#pragma once

#include "common/settings.h"
#include "kernels/device.h"
#include "worker/comm/world.h"

typedef struct trait {
    char name[32];
    char value[64];
} trait;

// The value is cut to fit, with a hash of the whole at its end.
trait trait_of(const char *name, const char *value);
trait trait_of_hash(const char *name, uint64_t hash);
trait trait_of_device(const device *dev);

// Every rank brings the same number of traits.
shoal_status agreement_on(const world *job, const trait *traits, int count);

// The version, and then every setting of `user` but those that may differ from host to host.
shoal_status agreement_on_program(const world *job, const settings *options, settings_user user);
