#include "kernels/paper.h"

#include "cpu/cpu.h"

#include <stdlib.h>
#include <sys/mman.h>

typedef struct mapping {
    void *start;
    size_t bytes;
    bool is_pinned;
} mapping;

typedef struct paper {
    cpu_device cpu; // for the operations that measure; it has no threads
    paper_device facts;
    ARRAY(mapping) mappings;
} paper;

static void close_paper(device *dev) {
    free(((paper *)dev)->mappings.items);
    free(dev);
}

static size_t free_bytes(device *dev) {
    return ((paper *)dev)->facts.free_bytes;
}

// Pages that are never written take no memory.
static void *map(device *dev, size_t bytes, bool is_pinned) {
    void *start = mmap(NULL, bytes, is_pinned ? PROT_READ | PROT_WRITE : PROT_READ,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    ARRAY_PUSH(&((paper *)dev)->mappings, (mapping){start, bytes, is_pinned});
    return start;
}

static void *allocate(device *dev, size_t bytes) {
    return map(dev, bytes, false);
}

static void *allocate_host(device *dev, size_t bytes) {
    return map(dev, bytes, true);
}

static void release(device *dev, void *memory) {
    paper *self = (paper *)dev;
    for (size_t i = 0; i < self->mappings.count; i++) {
        if (self->mappings.items[i].start != memory)
            continue;
        munmap(memory, self->mappings.items[i].bytes);
        self->mappings.items[i] = self->mappings.items[--self->mappings.count];
        return;
    }
}

static void copy(device *dev, void *to, const void *from, size_t bytes) {
    (void)dev, (void)to, (void)from, (void)bytes;
}

static void set_bytes(device *dev, void *to, int value, size_t bytes) {
    (void)dev, (void)to, (void)value, (void)bytes;
}

static void set_mark(device *dev, int mark) {
    (void)dev, (void)mark;
}

static bool reached(device *dev, int mark) {
    (void)dev, (void)mark;
    return true;
}

#define DEFINE_FORM(name)                                                                          \
    static void paper_##name(device *dev, const name##_args *args) {                               \
        if (dev->measuring && dev->kind == DEVICE_CPU)                                             \
            cpu_##name(dev, args);                                                                 \
    }
OPERATIONS(DEFINE_FORM)

#define OPERATION_ENTRY(name) .run_##name = paper_##name,

static const backend table = {.close = close_paper,
                              .free_bytes = free_bytes,
                              .allocate = allocate,
                              .allocate_host = allocate_host,
                              .release = release,
                              .release_host = release,
                              .copy = copy,
                              .copy_aside = copy,
                              .set_bytes = set_bytes,
                              .mark = set_mark,
                              .reached = reached,
                              OPERATIONS(OPERATION_ENTRY)};

device *device_open_paper(paper_device facts) {
    paper *self = NEW(paper, 1);
    self->facts = facts;
    self->cpu = (cpu_device){.base = {.backend = &table, .kind = facts.kind, .name = "paper"},
                             .threads = facts.threads,
                             .forms = widest_forms()};
    return &self->cpu.base;
}

bool device_is_paper(const device *dev) {
    return dev->backend == &table;
}

size_t paper_pinned_bytes(const device *dev) {
    const paper *self = (const paper *)dev;
    size_t bytes = 0;
    for (size_t i = 0; i < self->mappings.count; i++)
        bytes += self->mappings.items[i].is_pinned ? self->mappings.items[i].bytes : 0;
    return bytes;
}

size_t device_host_room(const device *dev) {
    return device_is_paper(dev) ? ((const paper *)dev)->facts.free_host_bytes
                                : device_free_host_bytes();
}
