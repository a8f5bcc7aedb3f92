#include "client/cli/commands.h"

static shoal_status print_settings(int argc, char **argv) {
    if (argc > 1)
        return FAIL(SHOAL_INVALID_ARGUMENT, "takes no arguments, not even '%s'", argv[1]);
    settings_write_markdown(stdout);
    return SHOAL_OK;
}

const command settings_command = {
    .name = "settings",
    .summary = "Print every setting of every program, as Markdown.",
    .run_unparsed = print_settings,
};
