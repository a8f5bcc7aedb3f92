#include "client/cli/launch.h"

#include "client/cli/process.h"
#include "common/numbers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// mpirun takes its options with one dash or two.
static bool user_gave(const settings *values, const char *option) {
    for (int index = 0; index < values->tail_count; index++) {
        const char *word = values->tail[index];
        if (word[0] == '-' && strcmp(word + strspn(word, "-"), option) == 0)
            return true;
    }
    return false;
}

shoal_status launch_check(const settings *values) {
    if (user_gave(values, "np") || user_gave(values, "n") || user_gave(values, "c"))
        return FAIL(SHOAL_INVALID_ARGUMENT, "give the number of ranks as --ranks, not to mpirun");
    return SHOAL_OK;
}

// Ends `words` with the program and its flags, starts them, and frees them.
static shoal_status start(string_array *words, const char *program, const settings *values,
                          settings_user user, char *name, child *started) {
    char *path;
    shoal_status status = process_find_beside(program, &path);
    if (status == SHOAL_OK) {
        ARRAY_PUSH(words, path);
        settings_forward(values, user, words);
        status = child_start(started, name, words);
    } else {
        free(name);
    }
    string_array_free(words);
    return status;
}

shoal_status launch_coordinator(const settings *values, child *started) {
    string_array words = {0};
    return start(&words, "shoal-coordinator", values, FOR_COORDINATOR,
                 memory_format("the coordinator"), started);
}

// As variables, these give way to the user's own, and to --mca.
static void set_launcher_defaults(int group) {
    setenv("OMPI_ALLOW_RUN_AS_ROOT", "1", false);
    setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1", false);
    // Ranks that spin on a shared core make a collective take milliseconds.
    setenv("OMPI_MCA_mpi_yield_when_idle", "1", false);
    // By default a user's jobs share one scratch folder, and race to make and to remove it.
    const char *temporary = getenv("TMPDIR");
    char *scratch =
        memory_format("%s/shoal-mpi.%d.%d.%d", temporary && *temporary ? temporary : "/tmp",
                      getuid(), getpid(), group);
    setenv("OMPI_MCA_orte_top_session_dir", scratch, true);
    free(scratch);
}

shoal_status launch_group(const settings *values, int group, child *started) {
    set_launcher_defaults(group);
    int64_t ranks = values->ranks ? values->ranks : MAX(values->tp, 1) * MAX(values->dp, 1);
    string_array words = {0};
    words_append(&words, "mpirun", "-np", NULL);
    ARRAY_PUSH(&words, memory_format("%" PRId64, ranks));
    if (!user_gave(values, "nooversubscribe"))
        words_append(&words, "--oversubscribe", NULL);
    // mpirun would bind each of two ranks, with all its threads, to one core.
    if (!user_gave(values, "bind-to"))
        words_append(&words, "--bind-to", "none", NULL);
    for (int index = 0; index < values->tail_count; index++)
        words_append(&words, values->tail[index], NULL);
    char *name =
        values->groups > 1 ? memory_format("mpirun of group %d", group) : memory_format("mpirun");
    return start(&words, "shoal-worker", values, FOR_WORKER, name, started);
}
