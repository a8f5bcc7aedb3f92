// Runs the patterns of tokenizer.json, which were written for Oniguruma, on PCRE2.
#pragma once

#include "coordinator/text/text_view.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

// UNIMPLEMENTED for syntax that the two read differently and that is not translated here.
shoal_status pattern_compile(text_view source, bool literal, pcre2_code **code);

// What to match against in place of `text`, at the same offsets. PCRE2 10.42 knows Unicode 14, and
// the tokenizers library Unicode 16: each newer character (recent emoji, above all) is replaced, in
// a copy in `scratch`, by an old one of its category. Usually that leaves `text` itself.
const char *pattern_subject(text_view text, byte_array *scratch);
