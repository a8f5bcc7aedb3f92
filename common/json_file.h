// Reads and writes JSON files: a checkpoint's, a run directory's, and those that users name.
#pragma once

#include "common/status.h"

#include <jansson.h>

// Parses a file or a pipe, which must hold an object; a leading byte-order mark is passed over.
// NOT_FOUND if there is no such file. The caller releases *object with json_decref.
shoal_status json_path_read(const char *path, json_t **object);
// The same for FOLDER/NAME.
shoal_status json_file_read(const char *folder, const char *name, json_t **object);

// Takes over `object`. The file has mode 0600 and appears by rename, so a crash or a full disk
// leaves the old one whole. Only one process may write a given file at a time.
shoal_status json_file_write(const char *folder, const char *name, json_t *object);

// A JSON string of any bytes. If they are not UTF-8, all but ASCII become '?'.
json_t *json_of_text(const char *text);

// Prints `value` and a line end on standard output, and releases it.
void json_print(json_t *value);
