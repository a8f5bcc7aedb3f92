// Places a plan's weights. Their memory is cut into windows, and reader i takes windows i,
// i + READERS and so on. For a GPU it reads each into a pinned buffer of its own, which the loading
// thread uploads while the others go on reading; for host memory it reads into place.
#include "worker/weights/loader.h"

#include "common/clock.h"
#include "kernels/operations.h"
#include "kernels/paper.h"
#include "worker/weights/host_weights.h"
#include "worker/weights/parts.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    READERS = 12,
    LEAST_WINDOW_BYTES = 1 << 20,
    MOST_WINDOW_BYTES = 16 << 20,
    REPORT_SECONDS = 3,
    STALL_SECONDS = 600,
    FILL_BATCH_BYTES = 1 << 28, // between looks at the clock
};

typedef struct progress_meter {
    load_observer *observer;
    void *context;
    size_t total_bytes;
    double started, reported;
} progress_meter;

static void report(progress_meter *meter, size_t done_bytes) {
    double now = clock_seconds();
    bool finished = done_bytes == meter->total_bytes;
    if (!meter->observer || (!finished && now - meter->reported < REPORT_SECONDS))
        return;
    meter->reported = now;
    load_progress progress = {.done_bytes = done_bytes, .total_bytes = meter->total_bytes};
    double seconds = MAX(now - meter->started, 1e-6);
    double rate = progress.bytes_per_second = (double)done_bytes / seconds;
    progress.seconds_left = (double)(meter->total_bytes - done_bytes) / MAX(rate, 1);
    double unit = meter->total_bytes < 1000000000 ? 1e6 : 1e9, total = meter->total_bytes / unit;
    const char *unit_name = unit == 1e6 ? "MB" : "GB";
    if (finished)
        snprintf(progress.text, sizeof progress.text, "%.1f %s in %.3f s, %.2f GB/s", total,
                 unit_name, seconds, rate / 1e9);
    else
        snprintf(progress.text, sizeof progress.text, "%.1f of %.1f %s, %.2f GB/s, %.0f s left",
                 done_bytes / unit, total, unit_name, rate / 1e9, progress.seconds_left);
    meter->observer(meter->context, &progress);
}

static size_t covered_bytes(const weight_plan *plan) {
    const weight_extent *all = plan->extents.items;
    size_t count = plan->extents.count;
    return count ? all[count - 1].offset + all[count - 1].bytes : 0;
}

static void keep_on_device(weight_plan *plan, size_t end) {
    size_t offset = covered_bytes(plan);
    if (end > offset)
        ARRAY_PUSH(&plan->extents, (weight_extent){offset, end - offset, NULL, false});
}

void weights_divert(weight_plan *plan, size_t offset, size_t bytes, void *place) {
    keep_on_device(plan, offset);
    ARRAY_PUSH(&plan->extents, (weight_extent){offset, bytes, place, true});
    plan->diverted_bytes += bytes;
}

static char *place_of(const weight_plan *plan, size_t offset) {
    const weight_extent *all = plan->extents.items;
    size_t low = 0, high = plan->extents.count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(all[middle].offset <= offset ? &low : &high) = middle;
    }
    return all[low].place + (offset - all[low].offset);
}

static shoal_status allocate(weight_plan *plan, device *dev) {
    TRY(device_allocate(dev, weights_bytes(plan), &plan->memory.base));
    plan->dev = dev;
    keep_on_device(plan, plan->memory.bytes);
    char *next = plan->memory.base;
    for (size_t i = 0; i < plan->extents.count; i++) {
        weight_extent *extent = &plan->extents.items[i];
        if (!extent->diverted) {
            extent->place = next;
            next += extent->bytes;
        }
    }
    for (size_t i = 0; i < plan->memory.entries.count; i++) {
        arena_entry entry = plan->memory.entries.items[i];
        char *place = place_of(plan, entry.offset);
        memcpy(entry.pointer, &place, sizeof place);
    }
    return SHOAL_OK;
}

static shoal_status fill_parts(const weight_plan *plan, progress_meter *meter) {
    size_t finished_bytes = 0;
    for (size_t i = 0; i < plan->parts.count; i++) {
        const weight_part *part = &plan->parts.items[i];
        if (part->offset - finished_bytes >= FILL_BATCH_BYTES) {
            TRY(device_finish(plan->dev, STALL_SECONDS));
            report(meter, finished_bytes = part->offset);
        }
        fill_random_args args = {plan->tensors.items[part->tensor].pattern, part->block,
                                 place_of(plan, part->offset)};
        args.pattern.kind = part->placed;
        args.pattern.added = part->added;
        op_fill_random(plan->dev, &args);
    }
    return device_finish(plan->dev, STALL_SECONDS);
}

typedef ARRAY(weight_extent) window_list;

// Network file systems like long reads. But memory is pinned some twenty times slower than it is
// uploaded, so a small model has small buffers.
static size_t window_bytes(const weight_plan *plan) {
    size_t share = ROUND_UP(plan->memory.bytes / 1024 + 1, LEAST_WINDOW_BYTES);
    return plan->dev->kind == DEVICE_CPU ? MOST_WINDOW_BYTES : MIN(share, MOST_WINDOW_BYTES);
}

static window_list cut_windows(const weight_plan *plan) {
    window_list windows = {0};
    size_t step = window_bytes(plan);
    for (size_t i = 0; i < plan->extents.count; i++) {
        weight_extent whole = plan->extents.items[i];
        for (size_t at = 0; at < whole.bytes; at += step)
            ARRAY_PUSH(&windows, (weight_extent){whole.offset + at, MIN(whole.bytes - at, step),
                                                 whole.place + at, whole.diverted});
    }
    return windows;
}

typedef struct reader {
    const weight_plan *plan;
    pthread_t thread;
    window_list windows; // of all the readers
    size_t first_window;
    char *staging;            // or NULL
    sem_t may_read, has_read; // the reader and the loading thread take turns
    atomic_bool stopping;
    shoal_status status;
    char message[STATUS_MESSAGE_BYTES];
} reader;

static bool is_staged(const reader *self, weight_extent window) {
    return self->staging && !window.diverted;
}

static void *read_windows(void *argument) {
    reader *self = argument;
    for (size_t i = self->first_window; i < self->windows.count; i += READERS) {
        while (sem_wait(&self->may_read) != 0) // interrupted
            continue;
        if (self->stopping)
            break;
        weight_extent window = self->windows.items[i];
        self->status = parts_read(self->plan, window.offset, window.bytes,
                                  is_staged(self, window) ? self->staging : window.place);
        snprintf(self->message, sizeof self->message, "%s", status_message());
        sem_post(&self->has_read);
    }
    return NULL;
}

static shoal_status start_reader(const weight_plan *plan, window_list windows, size_t first_window,
                                 char *all_staging, reader *self) {
    char *staging = all_staging ? all_staging + first_window * window_bytes(plan) : NULL;
    *self = (reader){
        .plan = plan, .windows = windows, .first_window = first_window, .staging = staging};
    sem_init(&self->may_read, 0, 1);
    sem_init(&self->has_read, 0, 0);
    int error = pthread_create(&self->thread, NULL, read_windows, self);
    if (error)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "cannot start a thread to read weights: %s",
                    strerror(error));
    return SHOAL_OK;
}

static struct timespec from_now(int seconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += seconds;
    return deadline;
}

// False if the reader is stuck in the file system; it is then left with all that it uses.
static bool stop_reader(reader *self) {
    self->stopping = true;
    sem_post(&self->may_read);
    struct timespec deadline = from_now(REPORT_SECONDS);
    if (pthread_timedjoin_np(self->thread, NULL, &deadline) != 0)
        return false;
    sem_destroy(&self->may_read);
    sem_destroy(&self->has_read);
    return true;
}

static shoal_status await_window(reader *self, size_t offset, progress_meter *meter) {
    for (double start = clock_seconds(); clock_seconds() - start < STALL_SECONDS;) {
        struct timespec deadline = from_now(1);
        if (sem_timedwait(&self->has_read, &deadline) == 0)
            return self->status == SHOAL_OK ? SHOAL_OK : FAIL(self->status, "%s", self->message);
        report(meter, offset);
    }
    return FAIL(SHOAL_DEADLINE_EXCEEDED, "reading %s has made no progress for %d s",
                self->plan->source->folder, STALL_SECONDS);
}

static shoal_status collect_windows(const weight_plan *plan, window_list windows, reader *readers,
                                    progress_meter *meter) {
    for (size_t i = 0; i < windows.count; i++) {
        weight_extent window = windows.items[i];
        reader *next = &readers[i % READERS];
        report(meter, window.offset);
        TRY(await_window(next, window.offset, meter));
        if (is_staged(next, window)) {
            device_copy(plan->dev, window.place, next->staging, window.bytes);
            TRY(device_finish(plan->dev, STALL_SECONDS));
        }
        sem_post(&next->may_read);
    }
    return SHOAL_OK;
}

static shoal_status read_parts(weight_plan *plan, progress_meter *meter) {
    void *staging = NULL;
    if (plan->dev->kind != DEVICE_CPU)
        TRY(device_allocate_host(plan->dev, READERS * window_bytes(plan), &staging));
    window_list windows = cut_windows(plan);
    reader *readers = NEW(reader, READERS);
    size_t wanted = MIN(windows.count, READERS), started = 0;
    shoal_status status = SHOAL_OK;
    while (started < wanted &&
           (status = start_reader(plan, windows, started, staging, &readers[started])) == SHOAL_OK)
        started++;
    if (status == SHOAL_OK)
        status = collect_windows(plan, windows, readers, meter);
    for (size_t i = 0; i < started; i++)
        plan->abandoned |= !stop_reader(&readers[i]);
    if (!plan->abandoned) {
        device_release_host(plan->dev, staging);
        free(readers);
        free(windows.items);
    }
    return status;
}

shoal_status weights_load(weight_plan *plan, device *dev, load_observer *observer, void *context) {
    TRY(weights_check(plan));
    TRY(allocate(plan, dev));
    if (device_is_paper(dev))
        return SHOAL_OK;
    progress_meter meter = {observer, context, plan->memory.bytes, clock_seconds(),
                            clock_seconds()};
    TRY(plan->source ? read_parts(plan, &meter) : fill_parts(plan, &meter));
    report(&meter, meter.total_bytes);
    return host_weights_load(plan);
}
