// Asks a cluster for an answer and prints it, for `generate` and `chat`.
#pragma once

#include "common/settings.h"

#include <shoal/client.h>

// Owns its messages.
typedef ARRAY(Shoal__ChatMessage *) conversation;

// Empty but for --system.
conversation conversation_start(const settings *values);
void conversation_add(conversation *turns, const char *role, const byte_array *content);
void conversation_drop_last(conversation *turns);
void conversation_free(conversation *turns);

// Text as an editor saved it, made what the user meant: without a byte-order mark, the CR of each
// CRLF, or the line ends that close it.
void tidy_typed_text(byte_array *text);

// Prints the answer as it comes (reasoning on standard error), or all at once with --json. Ctrl-C
// cancels it, which gives CANCELLED.
shoal_status answer_text(shoal_channel *channel, const settings *values, const byte_array *text);

// Likewise; and on success the answer joins the conversation.
shoal_status answer_conversation(shoal_channel *channel, const settings *values,
                                 conversation *turns);
