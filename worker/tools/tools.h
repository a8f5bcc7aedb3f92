// The subcommands of shoal-worker that need neither MPI nor a GPU. Each parses its own settings
// (argv[0] is the subcommand's name), reports its own failure, and returns the exit status.
#pragma once

int tool_check(int argc, char **argv);
int tool_synth(int argc, char **argv);
