#include "client/cli/process.h"

#include "common/clock.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static const double REAP_SECONDS = 30; // a killed rank takes seconds to give back pinned memory

void words_append(string_array *words, ...) {
    va_list list;
    va_start(list, words);
    for (const char *word; (word = va_arg(list, const char *));)
        ARRAY_PUSH(words, memory_format("%s", word));
    va_end(list);
}

const char *process_temporary_folder(void) {
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/tmp";
}

shoal_status process_find_beside(const char *name, char **path) {
    char *self = realpath("/proc/self/exe", NULL);
    if (!self)
        return FAIL(SHOAL_INTERNAL, "cannot read /proc/self/exe: %s", strerror(errno));
    char *found = memory_format("%s/%s", dirname(self), name);
    free(self);
    if (access(found, X_OK) != 0) {
        status_set_message("cannot run %s: %s", found, strerror(errno));
        free(found);
        return SHOAL_NOT_FOUND;
    }
    *path = found;
    return SHOAL_OK;
}

// Runs between fork and exec. A failure's errno goes to `failure`, which an exec closes.
static _Noreturn void become(char *const *argv, int output, int errors, pid_t parent, int failure) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGPIPE, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (getppid() == parent && dup2(nothing, STDIN_FILENO) >= 0 &&
        dup2(output, STDOUT_FILENO) >= 0 && dup2(errors, STDERR_FILENO) >= 0)
        execvp(argv[0], argv);
    int error = errno;
    _exit(write(failure, &error, sizeof error) < 0 ? 126 : 127);
}

shoal_status process_start(const string_array *words, int output, int errors, pid_t *pid) {
    int failure[2];
    if (pipe2(failure, O_CLOEXEC) != 0)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "cannot make a pipe: %s", strerror(errno));
    char **argv = NEW(char *, words->count + 1);
    memcpy(argv, words->items, words->count * sizeof *argv);

    pid_t parent = getpid(), child = fork();
    if (child == 0)
        become(argv, output, errors, parent, failure[1]);
    int error = child < 0 ? errno : 0;
    close(failure[1]);
    if (child > 0 && read(failure[0], &error, sizeof error) > 0)
        waitpid(child, NULL, 0);
    close(failure[0]);
    free(argv);
    if (error)
        return FAIL(error == ENOENT ? SHOAL_NOT_FOUND : SHOAL_FAILED_PRECONDITION,
                    "cannot run %s: %s", words->items[0], strerror(error));
    *pid = child;
    return SHOAL_OK;
}

shoal_status process_become(const char *name, const char *const *words, const settings *values,
                            settings_user user) {
    char *program;
    TRY(process_find_beside(name, &program));
    string_array argv = {0};
    ARRAY_PUSH(&argv, program);
    for (; *words; words++)
        words_append(&argv, *words, NULL);
    settings_forward(values, user, &argv);
    ARRAY_PUSH(&argv, NULL);
    execv(program, argv.items);
    status_set_message("cannot run %s: %s", program, strerror(errno));
    string_array_free(&argv);
    return SHOAL_FAILED_PRECONDITION;
}

void process_adopt_orphans(void) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
}

// 0 if the process is gone.
static pid_t parent_of(pid_t pid) {
    char text[256];
    snprintf(text, sizeof text, "/proc/%d/stat", pid);
    FILE *file = fopen(text, "re");
    if (!file)
        return 0;
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    // The line is "PID (NAME) S PARENT ...", and NAME may hold brackets.
    const char *name_end = strrchr(text, ')');
    return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

// A child's id cannot be reused before it is reaped, so this never hits a stranger. A session
// of 0 is any.
static void kill_children(pid_t session) {
    DIR *processes = opendir("/proc");
    if (!processes)
        return;
    for (const struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && parent_of(pid) == getpid() && (!session || getsid(pid) == session))
            kill(pid, SIGKILL);
    }
    closedir(processes);
}

void process_kill_session(pid_t leader) {
    kill_children(leader);
}

void process_kill_descendants(void) {
    double deadline = clock_seconds() + REAP_SECONDS;
    for (pid_t reaped; (reaped = waitpid(-1, NULL, WNOHANG)) >= 0;) {
        if (reaped > 0)
            continue;
        if (clock_seconds() > deadline) {
            log_warning("some processes are still there %g s after SIGKILL", REAP_SECONDS);
            return;
        }
        kill_children(0);
        clock_sleep(0.01);
    }
}

char *process_describe_end(int wait_status) {
    if (WIFEXITED(wait_status))
        return memory_format("exited with status %d", WEXITSTATUS(wait_status));
    int number = WTERMSIG(wait_status);
    return memory_format("was ended by signal %d (%s)", number, strsignal(number));
}
