// Runs the cases in a child process. A fault spoils a CUDA context for good, so after one the
// parent starts a new child at the next case.
#include "trial.h"

#include "cpu/cpu.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    EXIT_USAGE = 2,
    EXIT_SKIPPED = 77,
    CASE_SECONDS = 120
};

static const char usage[] =
    "usage: kernel_cases [--time] [--cpu [--narrower]...] [--racecheck] [--list] [--quiet]\n"
    "                    [PART...] [^PART...]\n"
    "Checks the GPU's operations against the CPU's, eagerly and in a graph. It runs the cases\n"
    "whose names have any PART and no ^PART.\n"
    "  --time      time them instead, beside the floor that memory bandwidth sets\n"
    "  --cpu       use the CPU in the GPU's place, and its portable forms as the twin\n"
    "  --narrower  with --cpu, leave the widest instruction set unused; it can be repeated\n"
    "  --racecheck have every lane arrive where one would for its warp, as that tool needs\n"
    "  --list      print their names\n"
    "  --quiet     leave out the checks that pass\n";

typedef struct options {
    bool time, cpu, racecheck, list, quiet;
    int narrower;
    ARRAY(const char *) wanted, unwanted;
} options;

// In memory that the parent shares with each child.
typedef struct progress {
    size_t next; // the case that is running, or will run next
    bool running;
    int passed, failed;
    double bandwidth;
} progress;

static ARRAY(kernel_case) cases;

void add_case(case_builder *build, int uses, const void *shape, size_t shape_bytes,
              const char *format, ...) {
    char name[128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    void *kept = memcpy(memory_zeroed(shape_bytes, 1), shape, shape_bytes);
    ARRAY_PUSH(&cases, (kernel_case){memory_format("%s", name), uses, build, kept});
}

static bool has_any(const char *name, const char *const *parts, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strstr(name, parts[i]))
            return true;
    return false;
}

static bool is_chosen(const options *given, const kernel_case *source) {
    return source->uses & (given->time ? TIMED : CHECKED) &&
           (!given->wanted.count ||
            has_any(source->name, given->wanted.items, given->wanted.count)) &&
           !has_any(source->name, given->unwanted.items, given->unwanted.count);
}

static const vector_forms *chosen_forms(const options *given) {
    const vector_forms *forms = widest_forms();
    for (int i = 0; i < given->narrower && forms->narrower; i++)
        forms = forms->narrower;
    return forms;
}

static shoal_status open_devices(const options *given, progress *state, device **tested,
                                 device **twin) {
    cpu_set_t cores;
    int threads = sched_getaffinity(0, sizeof cores, &cores) ? 1 : MIN(CPU_COUNT(&cores), 16);
    TRY(device_open_cpu(threads, twin));
    TRY(given->cpu ? device_open_cpu(threads, tested) : device_open_gpu(0, tested));
    (*tested)->lanes_arrive_singly = given->racecheck;
    if (given->cpu) {
        const vector_forms *forms = ((cpu_device *)*tested)->forms = chosen_forms(given);
        snprintf((*tested)->name, sizeof(*tested)->name, "%d threads, %s", threads, forms->name);
        ((cpu_device *)*twin)->forms = &portable_forms;
    }
    if (given->time && state->bandwidth == 0) {
        TRY(measure_bandwidth(*tested, &state->bandwidth));
        printf("%s: %.0f GB/s; random inputs\n", (*tested)->name, 1e-9 * state->bandwidth);
    }
    return SHOAL_OK;
}

static int run_child(const options *given, progress *state) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(CASE_SECONDS);
    if (!given->cpu && !device_gpu_count()) {
        puts("skipped: no GPU");
        return EXIT_SKIPPED;
    }
    if (given->narrower && chosen_forms(given) == &portable_forms) {
        puts("skipped: no narrower instruction set");
        return EXIT_SKIPPED;
    }
    device *tested, *twin;
    if (open_devices(given, state, &tested, &twin) != SHOAL_OK) {
        fprintf(stderr, "%s\n", status_message());
        return EXIT_FAILURE;
    }
    for (bool sound = true; sound && state->next < cases.count; state->next++) {
        const kernel_case *source = &cases.items[state->next];
        if (!is_chosen(given, source))
            continue;
        state->running = true;
        alarm(CASE_SECONDS);
        byte_array report = {0};
        report_text(&report, given->time ? "%-44s" : "%s", source->name);
        shoal_status status = given->time ? time_case(source, tested, state->bandwidth, &report)
                                          : check_case(source, tested, twin, &report);
        if (status != SHOAL_OK)
            printf("FAIL %s: %s\n", report.items, status_message());
        else if (given->time || !given->quiet)
            printf("%s%s\n", given->time ? "" : "ok   ", report.items);
        free(report.items);
        *(status == SHOAL_OK ? &state->passed : &state->failed) += 1;
        state->running = false;
        sound = status != SHOAL_DEADLINE_EXCEEDED && tested->failure == SHOAL_OK &&
                twin->failure == SHOAL_OK;
    }
    device_close(tested);
    device_close(twin);
    return EXIT_SUCCESS;
}

static int supervise(const options *given, progress *state) {
    while (state->next < cases.count) {
        int ending = 0;
        pid_t child = fork();
        if (child == 0)
            exit(run_child(given, state));
        if (child < 0 || waitpid(child, &ending, 0) < 0) {
            perror("running the cases");
            return EXIT_FAILURE;
        }
        if (state->running) {
            printf("FAIL %s: %s\n", cases.items[state->next++].name,
                   WIFSIGNALED(ending) ? strsignal(WTERMSIG(ending)) : "the process ended");
            state->failed++;
            state->running = false;
        } else if (ending) {
            return WIFEXITED(ending) ? WEXITSTATUS(ending) : EXIT_FAILURE;
        }
    }
    printf("%d passed, %d failed\n", state->passed, state->failed);
    return state->failed || !state->passed ? EXIT_FAILURE : EXIT_SUCCESS;
}

static bool parse(options *given, const char *word) {
    if (strcmp(word, "--time") == 0)
        given->time = true;
    else if (strcmp(word, "--cpu") == 0)
        given->cpu = true;
    else if (strcmp(word, "--narrower") == 0)
        given->narrower++;
    else if (strcmp(word, "--racecheck") == 0)
        given->racecheck = true;
    else if (strcmp(word, "--list") == 0)
        given->list = true;
    else if (strcmp(word, "--quiet") == 0)
        given->quiet = true;
    else if (word[0] == '^')
        ARRAY_PUSH(&given->unwanted, word + 1);
    else if (word[0] != '-')
        ARRAY_PUSH(&given->wanted, word);
    else
        return false;
    return true;
}

int main(int argc, char **argv) {
    static options given;
    for (int i = 1; i < argc; i++) {
        if (!parse(&given, argv[i])) {
            fputs(usage, stderr);
            return EXIT_USAGE;
        }
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (given.list) {
        for (size_t i = 0; i < cases.count; i++)
            if (is_chosen(&given, &cases.items[i]))
                puts(cases.items[i].name);
        return EXIT_SUCCESS;
    }
    progress *state =
        mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (state == MAP_FAILED) {
        perror("sharing memory");
        return EXIT_FAILURE;
    }
    return supervise(&given, state);
}
