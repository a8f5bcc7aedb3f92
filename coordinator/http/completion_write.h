// OpenAI's reply objects. Each function appends to request->out, and marks what it wrote as read.
#pragma once

#include "coordinator/http/completion.h"

// Draws the reply's id, and fills request->head and request->cursors.
void completion_begin(completion *request);

// The reply of a request that does not stream, once every choice has finished.
void completion_write_whole(completion *request);

// An event for each choice that has news. Returns whether every choice has now ended.
bool completion_write_events(completion *request);

// The usage, if it was asked for, and [DONE].
void completion_write_last_events(completion *request);
