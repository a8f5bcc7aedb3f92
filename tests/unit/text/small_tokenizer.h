// A tokenizer for tests: each byte's id is its value, and a few longer tokens follow.
#pragma once

#include "coordinator/text/tokenizer.h"

enum {
    TOKEN_AB = 256, // "ab", by a merge
    TOKEN_THINK,
    TOKEN_END_THINK,
    TOKEN_SPECIAL, // "<|end|>"
    TOKEN_COUNT,
};

// cmocka's group set-up and tear-down; the state is the tokenizer.
int small_tokenizer_start(void **state);
int small_tokenizer_stop(void **state);
