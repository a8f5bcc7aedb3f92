// Text that is printed for a shell to read.
#pragma once

// `text` as one word of a POSIX shell, in quotes where it needs them. The caller frees it.
char *shell_quote(const char *text);
