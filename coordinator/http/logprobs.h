// The `logprobs` object of a choice, for a generation's unread tokens.
#pragma once

#include "coordinator/http/completion.h"

// /v1/completions' form: tokens, token_logprobs, top_logprobs and text_offset.
void put_text_logprobs(byte_array *out, const completion *request, const generation *run,
                       choice_cursor *cursor);

// /v1/chat/completions' form: a list under `content`.
void put_chat_logprobs(byte_array *out, const completion *request, const generation *run);
