#include "client/cli/commands.h"
#include "client/cli/process.h"

// Only the worker knows models.
static shoal_status synthesise(const settings *values) {
    const char *words[] = {"synth", values->arguments[0], values->arguments[1], NULL};
    return process_become("shoal-worker", words, values, FOR_SYNTH);
}

const command synth_command = {
    .name = "synth",
    .summary = "Write a checkpoint of seeded random weights.",
    .user = FOR_SYNTH,
    .usage =
        "usage: shoal synth CONFIG FOLDER [flags]\n\n"
        "Writes a checkpoint with random weights, in the format of the model's release, to a new\n"
        "or empty FOLDER. CONFIG is a config.json, or a folder that holds one.\n\n"
        "  shoal synth ~/models/DeepSeek-V4-Flash small --set n_routed_experts=16",
    .most_arguments = 2,
    .run = synthesise,
};
