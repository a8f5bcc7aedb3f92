#include "client/cli/answer.h"
#include "client/cli/commands.h"
#include "client/cli/remote.h"
#include "proto/wire.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static shoal_status read_standard_input(byte_array *text) {
    char block[1 << 16];
    for (size_t size; (size = fread(block, 1, sizeof block, stdin)) > 0;) {
        if (text->count + size > WIRE_MAX_MESSAGE_BYTES)
            return FAIL(SHOAL_RESOURCE_EXHAUSTED, "the prompt is past the limit of %d bytes",
                        WIRE_MAX_MESSAGE_BYTES);
        bytes_append(text, block, size);
    }
    if (ferror(stdin))
        return FAIL(SHOAL_INVALID_ARGUMENT, "cannot read standard input: %s", strerror(errno));
    return SHOAL_OK;
}

static shoal_status read_prompt(const settings *values, byte_array *prompt) {
    int flagless = values->argument_count, words = flagless + values->tail_count;
    bool dash = words == 1 && flagless == 1 && strcmp(values->arguments[0], "-") == 0;
    if (dash || (words == 0 && !isatty(STDIN_FILENO))) {
        TRY(read_standard_input(prompt));
        if (!values->raw)
            tidy_typed_text(prompt);
    }
    for (int index = 0; index < words && !dash; index++) {
        bytes_append_text(prompt, index > 0 ? " " : "");
        bytes_append_text(prompt, index < flagless ? values->arguments[index]
                                                   : values->tail[index - flagless]);
    }
    if (prompt->count == 0)
        return FAIL(SHOAL_INVALID_ARGUMENT, "give a prompt, as an argument or on standard input");
    return SHOAL_OK;
}

static shoal_status answer(const settings *values, const byte_array *prompt) {
    shoal_channel *channel;
    TRY(remote_open(values->run_dir, &channel));
    conversation turns = conversation_start(values);
    conversation_add(&turns, "user", prompt);
    shoal_status status = values->raw ? answer_text(channel, values, prompt)
                                      : answer_conversation(channel, values, &turns);
    conversation_free(&turns);
    shoal_channel_close(channel);
    return status;
}

static shoal_status generate(const settings *values) {
    if (values->raw && (values->system || values->thinking))
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "--system and --thinking belong to the chat encoding, which --raw leaves out");
    byte_array prompt = {0};
    shoal_status status = read_prompt(values, &prompt);
    if (status == SHOAL_OK)
        status = answer(values, &prompt);
    free(prompt.items);
    return status;
}

const command generate_command = {
    .name = "generate",
    .summary = "Answer one prompt.",
    .user = FOR_GENERATE,
    .usage =
        "usage: shoal generate [flags] [PROMPT]\n\n"
        "Prints a running cluster's answer as it comes. Without PROMPT, or with -, the prompt\n"
        "is standard input. A model's reasoning goes to standard error.\n\n"
        "  shoal generate \"Why do fish swim in shoals?\"\n"
        "  shoal generate --raw --max-tokens 20 \"The capital of France is\"",
    .most_arguments = SETTINGS_MOST_ARGUMENTS,
    .takes_tail = true,
    .run = generate,
};
