// The subcommands of `shoal`, each in the file of its name.
#pragma once

#include "common/settings.h"

typedef struct command {
    const char *name;
    const char *summary;
    settings_user user;
    const char *usage; // with examples; it heads --help
    int most_arguments;
    bool takes_tail;
    shoal_status (*run)(const settings *values);
    // Instead of all from `user` on: gets its words as they were typed, its name first.
    shoal_status (*run_unparsed)(int argc, char **argv);
} command;

extern const command serve_command, generate_command, chat_command, status_command, env_command,
    keys_command, doctor_command, profile_command, bench_command, check_command, synth_command,
    settings_command;
