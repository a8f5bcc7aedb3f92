// Reads the JSON files of a checkpoint or a run directory.
#pragma once

#include "common/status.h"

#include <jansson.h>

// Parses FOLDER/NAME, which must hold an object; a leading byte-order mark is passed over.
// NOT_FOUND if there is no such file. The caller releases *object with json_decref.
shoal_status json_file_read(const char *folder, const char *name, json_t **object);
