// Unicode normalisation form C, as the tokenizers library computes it.
#pragma once

#include "coordinator/text/text_view.h"

// Appends the normal form of `text`, which is valid UTF-8, in O(n log n) whatever it holds.
void nfc_append(text_view text, byte_array *normal);
