// Some CPU cores. Work is done when its call returns.
#include "common/clock.h"
#include "cpu/cpu.h"
#include "cpu/free_memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
    HUGE_PAGE_BYTES = 2 << 20
};

static void close_cpu(device *dev) {
    pool_stop(as_cpu(dev)->pool);
    free(dev);
}

static size_t free_bytes(device *dev) {
    (void)dev;
    return host_free_bytes("");
}

static void *allocate(device *dev, size_t bytes) {
    if (bytes < HUGE_PAGE_BYTES)
        return aligned_alloc(DEVICE_ALIGNMENT, bytes);
    // Linux would grant more than it has, and kill the process later without a word.
    if (bytes > free_bytes(dev))
        return NULL;
    bytes = ROUND_UP(bytes, HUGE_PAGE_BYTES);
    void *memory = aligned_alloc(HUGE_PAGE_BYTES, bytes);
    if (memory)
        madvise(memory, bytes, MADV_HUGEPAGE); // a hint, which may be refused
    return memory;
}

static void release(device *dev, void *memory) {
    (void)dev;
    free(memory);
}

static void copy(device *dev, void *to, const void *from, size_t bytes) {
    (void)dev;
    memmove(to, from, bytes);
}

static void set_bytes(device *dev, void *to, int value, size_t bytes) {
    (void)dev;
    memset(to, value, bytes);
}

static void set_mark(device *dev, int mark) {
    (void)dev;
    (void)mark;
}

static bool reached(device *dev, int mark) {
    (void)dev;
    (void)mark;
    return true;
}

#define OPERATION_ENTRY(name) .run_##name = cpu_##name,

static void stamp(device *dev, const stamp_args *args) {
    (void)dev;
    stamp_apply(args, (uint64_t)(1e9 * clock_seconds()));
}

static const backend table = {.close = close_cpu,
                              .free_bytes = free_bytes,
                              .allocate = allocate,
                              .allocate_host = allocate,
                              .release = release,
                              .release_host = release,
                              .copy = copy,
                              .copy_aside = copy,
                              .set_bytes = set_bytes,
                              .mark = set_mark,
                              .reached = reached,
                              .read_through = cpu_read_through,
                              .stamp = stamp,
                              OPERATIONS(OPERATION_ENTRY)};

const vector_forms *widest_forms(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi"))
        return amx_start() ? &amx_forms : &vnni_forms;
    if (__builtin_cpu_supports("avx512bw"))
        return &avx512_forms;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &avx2_forms; // every such processor has F16C too
#endif
    return &portable_forms;
}

shoal_status device_open_cpu(int threads, device **opened) {
    if (threads < 1)
        return FAIL(SHOAL_INVALID_ARGUMENT, "a CPU device needs at least 1 thread, not %d",
                    threads);
    thread_pool *pool;
    TRY(pool_start(threads, &pool));
    cpu_device *self = NEW(cpu_device, 1);
    *self = (cpu_device){.base = {.backend = &table, .kind = DEVICE_CPU},
                         .threads = threads,
                         .pool = pool,
                         .forms = widest_forms()};
    snprintf(self->base.name, sizeof self->base.name, "%d thread%s, %s", threads,
             threads == 1 ? "" : "s", self->forms->name);
    *opened = &self->base;
    return SHOAL_OK;
}
