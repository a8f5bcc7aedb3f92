// The part of a device that no back end changes: dispatch, failures, scratch and arenas.
#include "backend.h"

#include "common/clock.h"
#include "cpu/free_memory.h"
#include "kernels/journal.h"
#include "kernels/paper.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GIB(bytes) ((double)(bytes) / (1 << 30))

enum {
    LARGE_HOST_BYTES = 256 << 20
};

struct device_graph {
    void *handle;
    journal work;
};

#define DEFINE_OPERATION(name)                                                                     \
    void op_##name(device *dev, const name##_args *args) {                                         \
        journal_begin(dev, WORK_##name, #name, args, sizeof *args);                                \
        dev->backend->run_##name(dev, args);                                                       \
        journal_end(dev);                                                                          \
    }
OPERATIONS(DEFINE_OPERATION)

#ifndef SHOAL_HAS_CUDA
int device_gpu_count(void) {
    status_set_message("this build has no CUDA back end");
    return 0;
}

void device_gpu_bus_id(int ordinal, char *id, size_t room) {
    (void)ordinal;
    memset(id, 0, room);
}

shoal_status device_open_gpu(int ordinal, device **opened) {
    (void)opened;
    return FAIL(SHOAL_FAILED_PRECONDITION, "cannot use GPU %d: this build has no CUDA back end",
                ordinal);
}
#endif

void device_close(device *dev) {
    if (!dev)
        return;
    device_release(dev, dev->scratch);
    dev->backend->close(dev);
}

void device_fail(device *dev, shoal_status code, const char *format, ...) {
    if (dev->failure != SHOAL_OK)
        return;
    dev->failure = code;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(dev->failure_message, sizeof dev->failure_message, format, arguments);
    va_end(arguments);
}

static shoal_status first_failure(const device *dev) {
    return dev->failure == SHOAL_OK ? SHOAL_OK : FAIL(dev->failure, "%s", dev->failure_message);
}

size_t device_free_bytes(device *dev) {
    return dev->backend->free_bytes(dev);
}

size_t device_free_host_bytes(void) {
    return host_free_bytes("");
}

shoal_status device_allocate(device *dev, size_t bytes, void **memory) {
    *memory = dev->backend->allocate(dev, ROUND_UP(MAX(bytes, 1), DEVICE_ALIGNMENT));
    if (!*memory)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED,
                    "too little memory on %s: %.2f GiB wanted, %.2f GiB free", dev->name,
                    GIB(bytes), GIB(device_free_bytes(dev)));
    return SHOAL_OK;
}

shoal_status device_allocate_host(device *dev, size_t bytes, void **memory) {
    // Pinning more than there is would have the process killed.
    bool fits = bytes < LARGE_HOST_BYTES || bytes <= device_host_room(dev);
    *memory =
        fits ? dev->backend->allocate_host(dev, ROUND_UP(MAX(bytes, 1), DEVICE_ALIGNMENT)) : NULL;
    if (!*memory)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "too little host memory for a buffer of %.2f GiB",
                    GIB(bytes));
    return SHOAL_OK;
}

void device_release(device *dev, void *memory) {
    if (memory)
        dev->backend->release(dev, memory);
}

void device_release_host(device *dev, void *memory) {
    if (memory)
        dev->backend->release_host(dev, memory);
}

void device_copy(device *dev, void *to, const void *from, size_t bytes) {
    if (bytes && !dev->measuring)
        dev->backend->copy(dev, to, from, bytes);
}

void device_set_bytes(device *dev, void *to, int value, size_t bytes) {
    if (bytes && !dev->measuring)
        dev->backend->set_bytes(dev, to, value, bytes);
}

void device_fork(device *dev) {
    if (dev->backend->fork)
        dev->backend->fork(dev);
}

void device_copy_aside(device *dev, void *to, const void *from, size_t bytes) {
    dev->backend->copy_aside(dev, to, from, bytes);
}

void device_join(device *dev) {
    if (dev->backend->join)
        dev->backend->join(dev);
}

void device_mark(device *dev, int mark) {
    dev->backend->mark(dev, mark);
}

shoal_status device_poll(device *dev, int mark, bool *done) {
    *done = dev->backend->reached(dev, mark);
    return first_failure(dev);
}

shoal_status device_finish(device *dev, double seconds) {
    double deadline = clock_seconds() + seconds;
    device_mark(dev, DEVICE_MARKS - 1);
    for (;;) {
        bool done;
        TRY(device_poll(dev, DEVICE_MARKS - 1, &done));
        if (done)
            return SHOAL_OK;
        if (clock_seconds() > deadline)
            return FAIL(SHOAL_DEADLINE_EXCEEDED, "%s did not finish its work in %g s", dev->name,
                        seconds);
        clock_sleep(20e-6);
    }
}

shoal_status device_capture_begin(device *dev) {
    if (!dev->backend->capture_begin)
        return FAIL(SHOAL_UNIMPLEMENTED, "%s has no graphs", dev->name);
    dev->journal = NEW(journal, 1);
    dev->backend->capture_begin(dev);
    return first_failure(dev);
}

shoal_status device_capture_end(device *dev, device_graph **graph) {
    *graph = NEW(device_graph, 1);
    **graph = (device_graph){dev->backend->capture_end(dev), *dev->journal};
    free(dev->journal);
    dev->journal = NULL;
    return first_failure(dev);
}

void device_graph_launch(device *dev, device_graph *graph) {
    dev->backend->graph_launch(dev, graph->handle);
    if (dev->journal)
        journal_append(dev->journal, &graph->work);
}

void device_graph_release(device *dev, device_graph *graph) {
    if (!graph)
        return;
    dev->backend->graph_release(dev, graph->handle);
    free(graph->work.entries.items);
    free(graph);
}

// device_finish sleeps between its looks, which would blur the time.
static shoal_status time_reading(device *dev, const void *memory, size_t bytes, size_t passes,
                                 double timeout, double *seconds) {
    double start = clock_seconds();
    for (size_t pass = 0; pass < passes; pass++)
        dev->backend->read_through(dev, memory, bytes);
    device_mark(dev, DEVICE_MARKS - 1);
    for (bool done = false; !done && clock_seconds() < start + timeout;)
        TRY(device_poll(dev, DEVICE_MARKS - 1, &done));
    *seconds = clock_seconds() - start;
    return device_finish(dev, 0);
}

shoal_status device_measure_bandwidth(device *dev, const void *memory, size_t bytes, double timeout,
                                      double *bytes_per_second) {
    const int rounds = 4;
    const size_t most_passes = 64, round_bytes = (size_t)1 << (dev->kind == DEVICE_CUDA ? 35 : 29);
    bytes = MIN(bytes, round_bytes);
    size_t passes = MIN(round_bytes / MAX(bytes, 1), most_passes);
    *bytes_per_second = 0;
    for (int round = 0; round < rounds; round++) {
        double seconds;
        TRY(time_reading(dev, memory, bytes, passes, timeout, &seconds));
        *bytes_per_second = MAX(*bytes_per_second, (double)(bytes * passes) / seconds);
    }
    return SHOAL_OK;
}

static void set_pointer(void *pointer, void *base, size_t offset) {
    void *address = (char *)base + offset;
    memcpy(pointer, &address, sizeof address);
}

bool device_scratch(device *dev, const scratch_part *parts, size_t count) {
    size_t total = dev->scratch_held;
    for (size_t i = 0; i < count; i++)
        total += ROUND_UP(parts[i].bytes, DEVICE_ALIGNMENT);
    if (dev->measuring) {
        dev->scratch_wanted = MAX(dev->scratch_wanted, total);
        return false;
    }
    if (total > dev->scratch_bytes) {
        device_fail(dev, SHOAL_INTERNAL,
                    "an operation needs %zu bytes of scratch, and %zu were planned", total,
                    dev->scratch_bytes);
        return false;
    }
    for (size_t i = 0, offset = dev->scratch_held; i < count; i++) {
        set_pointer(parts[i].pointer, dev->scratch, offset);
        offset += ROUND_UP(parts[i].bytes, DEVICE_ALIGNMENT);
    }
    return true;
}

shoal_status device_reserve_scratch(device *dev) {
    dev->measuring = false;
    TRY(first_failure(dev));
    if (dev->scratch && dev->scratch_wanted <= dev->scratch_bytes)
        return SHOAL_OK;
    device_release(dev, dev->scratch);
    dev->scratch_bytes = 0;
    TRY(device_allocate(dev, dev->scratch_wanted, &dev->scratch));
    dev->scratch_bytes = dev->scratch_wanted;
    return SHOAL_OK;
}

void arena_add(device_arena *arena, void *pointer, size_t bytes) {
    ARRAY_PUSH(&arena->entries, (arena_entry){pointer, arena->bytes});
    arena->bytes += ROUND_UP(bytes, DEVICE_ALIGNMENT);
}

shoal_status arena_commit(device_arena *arena, device *dev) {
    TRY(device_allocate(dev, arena->bytes, &arena->base));
    for (size_t i = 0; i < arena->entries.count; i++)
        set_pointer(arena->entries.items[i].pointer, arena->base, arena->entries.items[i].offset);
    return SHOAL_OK;
}

void arena_release(device_arena *arena, device *dev) {
    device_release(dev, arena->base);
    free(arena->entries.items);
    *arena = (device_arena){0};
}
