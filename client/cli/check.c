#include "client/cli/commands.h"
#include "client/cli/model_folder.h"
#include "client/cli/process.h"

#include <stdlib.h>

// Only the worker knows models; this only finds the folder.
static shoal_status check(const settings *values) {
    const char *model = values->argument_count ? values->arguments[0] : values->model;
    if (!model)
        return FAIL(SHOAL_INVALID_ARGUMENT, "name a model: shoal check MODEL");
    char *folder;
    TRY(model_folder_find(model, &folder));
    settings forwarded = *values;
    forwarded.given[SETTING_model] = NULL;
    const char *words[] = {"check", folder, NULL};
    shoal_status status = process_become("shoal-worker", words, &forwarded, FOR_CHECK);
    free(folder);
    return status;
}

const command check_command = {
    .name = "check",
    .summary = "Check a checkpoint from its headers, without a GPU.",
    .user = FOR_CHECK,
    .usage =
        "usage: shoal check MODEL [flags]\n\n"
        "Checks that a download is whole and that Shoal can serve it, from its headers alone.\n"
        "MODEL is a checkpoint's folder or a hub name.\n\n"
        "  shoal check ~/models/DeepSeek-V4-Flash --ranks 8",
    .most_arguments = 1,
    .run = check,
};
