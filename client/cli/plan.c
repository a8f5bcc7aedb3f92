#include "client/cli/commands.h"
#include "client/cli/model_folder.h"
#include "client/cli/process.h"

#include <stdlib.h>

// Only the worker knows models; this only finds the folder.
static shoal_status plan(const settings *values) {
    const char *model = values->argument_count ? values->arguments[0] : values->model;
    if (!model)
        return FAIL(SHOAL_INVALID_ARGUMENT, "name a model: shoal plan MODEL");
    char *folder;
    TRY(model_folder_find_config(model, &folder));
    settings forwarded = *values;
    forwarded.given[SETTING_model] = NULL;
    const char *words[] = {"plan", folder, NULL};
    shoal_status status = process_become("shoal-worker", words, &forwarded, FOR_PLAN);
    free(folder);
    return status;
}

const command plan_command = {
    .name = "plan",
    .summary = "List the layouts that fit some hardware, with their memory and predicted speed.",
    .user = FOR_PLAN,
    .usage =
        "usage: shoal plan MODEL [flags]\n\n"
        "Tries every layout of a group on paper, with the workers' flags that you would serve it\n"
        "with. MODEL is a folder or a hub name; only its config.json is needed, or fetched.\n\n"
        "  shoal plan deepseek-ai/DeepSeek-V4-Flash --hardware h200 --ranks 16 --input-tokens 8K\n"
        "  shoal plan HuggingFaceTB/SmolLM2-135M-Instruct --hardware cpu --ranks 2",
    .most_arguments = 1,
    .run = plan,
};
