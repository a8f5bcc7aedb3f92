#include "client/cli/commands.h"
#include "client/cli/process.h"

// Only the worker knows models, so it does all of this, the help included.
const command synth_command = {
    .name = "synth",
    .summary = "Write a checkpoint of seeded random weights.",
    .run_unparsed = process_become_worker,
};
