#include "common/capture.h"

#include "common/clock.h"
#include "common/memory.h"
#include "common/numbers.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static const double POLL_SECONDS = 0.005;

// Without the blanks at its end.
static char *text_of(int file) {
    size_t size = (size_t)MAX(lseek(file, 0, SEEK_END), 0);
    char *text = NEW(char, size + 1);
    for (ssize_t end = pread(file, text, size, 0);
         end > 0 && isspace((unsigned char)text[end - 1]);)
        text[--end] = '\0';
    return text;
}

// In a process group of its own, so that Ctrl-C does not cut it short. Gives 0 or an errno.
static int spawn(const char *const *argv, int output, int errors, pid_t *pid) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, errors, STDERR_FILENO);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
    int error = posix_spawnp(pid, argv[0], &files, &attributes, (char *const *)argv, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return error;
}

static shoal_status run(const char *const *argv, double seconds, int output, int errors) {
    pid_t pid;
    int error = output < 0 || errors < 0 ? errno : spawn(argv, output, errors, &pid);
    if (error || output < 0 || errors < 0)
        return FAIL(SHOAL_FAILED_PRECONDITION, "cannot run %s: %s", argv[0], strerror(error));
    int wait_status = 0;
    for (double deadline = clock_seconds() + seconds; waitpid(pid, &wait_status, WNOHANG) == 0;) {
        if (clock_seconds() > deadline) {
            kill(pid, SIGKILL);
            waitpid(pid, NULL, 0);
            return FAIL(SHOAL_DEADLINE_EXCEEDED, "%s did not answer in %g s", argv[0], seconds);
        }
        clock_sleep(POLL_SECONDS);
    }
    if (wait_status == 0)
        return SHOAL_OK;
    char *complaint = text_of(errors);
    status_set_message("%s failed%s%s", argv[0], *complaint ? ": " : "", complaint);
    free(complaint);
    return SHOAL_UNAVAILABLE;
}

shoal_status capture_output(const char *const *argv, double seconds, char **output) {
    int files[] = {memfd_create("output", MFD_CLOEXEC), memfd_create("errors", MFD_CLOEXEC)};
    shoal_status status = run(argv, seconds, files[0], files[1]);
    if (status == SHOAL_OK)
        *output = text_of(files[0]);
    close(files[0]);
    close(files[1]);
    return status;
}
