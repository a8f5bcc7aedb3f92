#include "client/cli/shell.h"

#include "common/memory.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

static bool is_plain(const char *text) {
    for (const char *at = text; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr("+-./:=@_", *at))
            return false;
    return *text != '\0';
}

char *shell_quote(const char *text) {
    if (is_plain(text))
        return memory_format("%s", text);
    byte_array word = {0};
    bytes_append_text(&word, "'");
    for (; *text; text++) {
        if (*text == '\'')
            bytes_append_text(&word, "'\\''");
        else
            bytes_append(&word, text, 1);
    }
    bytes_append_text(&word, "'");
    return word.items;
}
