// Results that commands keep, print and save as JSON.
#pragma once

#include "common/json_file.h"
#include "common/median.h"
#include "common/settings.h"

// Results are opened before they are measured, so that a bad path loses none. NULL gives NULL.
shoal_status result_file_open(const char *path, FILE **file);
// Takes NULL.
shoal_status result_file_close(FILE *file, const char *path);

// Writes the figures to `saved`, if there is one, and prints them as JSON or else by `print`.
void figures_show(json_t *figures, const settings *values, FILE *saved,
                  void (*print)(const json_t *figures, const settings *values));
