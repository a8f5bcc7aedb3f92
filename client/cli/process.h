// Starts other programs, and ends them.
#pragma once

#include "common/settings.h"

#include <sys/types.h>

// Appends a copy of each word, up to a NULL.
void words_append(string_array *words, ...) __attribute__((sentinel));

// $TMPDIR, or else /tmp.
const char *process_temporary_folder(void);

// The path of the program `name` in this program's folder. The caller frees *path.
shoal_status process_find_beside(const char *name, char **path);

// Starts words[0], found on PATH, in a session of its own, so that Ctrl-C does not reach it. It
// writes to `output` and `errors`, and gets SIGTERM when this process dies. NOT_FOUND if there is
// no such program.
shoal_status process_start(const string_array *words, int output, int errors, pid_t *pid);

// Becomes the program `name` in this one's folder. It gets `words`, up to a NULL, and then those of
// the settings that `user` takes. Returns only on failure.
shoal_status process_become(const char *name, const char *const *words, const settings *values,
                            settings_user user);

// Makes this process the parent of any descendant that loses its own.
void process_adopt_orphans(void);

// Kills the children that are in the session which process_start gave to `leader`.
void process_kill_session(pid_t leader);

// Kills and reaps every descendant. Needs process_adopt_orphans.
void process_kill_descendants(void);

// "exited with status 1" or "was ended by signal 9 (Killed)". The caller frees it.
char *process_describe_end(int wait_status);
