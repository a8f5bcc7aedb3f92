// The names of files.
#pragma once

#include <stdbool.h>

// Whether FOLDER/NAME exists.
bool path_holds(const char *folder, const char *name);

// `path` from the root, with no link followed, so it need not exist. The caller frees it.
char *path_absolute(const char *path);
