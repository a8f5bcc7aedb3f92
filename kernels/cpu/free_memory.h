// How much more memory this process may use.
#pragma once

#include <stddef.h>

// The least of what the system has available and what each enclosing cgroup has left. Cached files
// count as free. `root` holds proc/ and sys/, and is "" except in tests.
size_t host_free_bytes(const char *root);
