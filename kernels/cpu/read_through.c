// Reading memory as fast as the device's threads can, to measure its bandwidth.
#include "cpu/cpu.h"

enum {
    TASK_BYTES = 1 << 20,
    LINE_BYTES = 64,
    RUNS = 8, // read side by side: one run alone leaves the prefetchers short of work
};

typedef struct region {
    const volatile char *memory;
    size_t bytes;
} region;

// One byte brings its whole cache line.
static void read_task(const void *context, int task, int thread) {
    (void)thread;
    const region *all = context;
    size_t first = (size_t)task * TASK_BYTES;
    size_t run = MIN(all->bytes - first, TASK_BYTES) / RUNS;
    for (size_t offset = 0; offset < run; offset += LINE_BYTES)
        for (size_t index = 0; index < RUNS; index++)
            (void)all->memory[first + index * run + offset];
}

void cpu_read_through(device *dev, const void *memory, size_t bytes) {
    run_tasks(dev, (int)CEIL_DIV(bytes, TASK_BYTES), read_task, &(region){memory, bytes});
}
