// JSON as Python's json.dumps(ensure_ascii=False) prints it, which is how models saw it in
// training: keys in their order, ", " and ": ", and the shortest digits that give a number back.
#pragma once

#include "coordinator/text/text_view.h"

// `indent` is spaces per level, or 0 for one line.
void python_json_append(byte_array *text, const json_t *value, int indent);

void python_json_append_string(byte_array *text, text_view string);
