// A place to compute: some CPU cores, or one GPU with one stream. One thread drives a device.
//
// Work runs in the order given, and on a GPU after the call has returned. Calls that return nothing
// keep their first failure, which the next device_poll or device_finish reports.
#pragma once

#include "common/memory.h"
#include "common/status.h"

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum device_kind {
    DEVICE_CPU,
    DEVICE_CUDA
} device_kind;

enum {
    DEVICE_ALIGNMENT = 256,
    DEVICE_MARKS = 16
};

typedef struct device_graph device_graph;

typedef struct device {
    const struct backend *backend;
    device_kind kind;
    char name[128];          // for the log: "NVIDIA H100", "8 threads, AVX2"
    void *stream;            // cudaStream_t, for NCCL; NULL on the CPU
    double peak_flops;       // dense BF16, by the data sheet; FP8 is twice this. 0 on the CPU
    struct journal *journal; // or NULL; see journal.h
    struct stopwatch *watch; // or NULL; see stopwatch.h
    // While set, operations and collectives do nothing but note the scratch they would need.
    bool measuring;
    void *scratch;
    size_t scratch_bytes, scratch_wanted;
    size_t scratch_held; // at its start, by an operation that is running another
    // The latest matrix whose product with BF16 rows had no tuned kernel, as "FP8 576 x 100".
    char untuned_matrix[40];
    // Where one lane arrives at a barrier for its warp, all do. That is slower, but
    // compute-sanitizer's racecheck follows no order through another thread.
    bool lanes_arrive_singly;
    shoal_status failure;
    char failure_message[STATUS_MESSAGE_BYTES];
} device;

// 0 without CUDA, a driver or a GPU; status_message() then says which.
int device_gpu_count(void);
// Its place on the PCI bus, such as "0000:3B:00.0"; empty if there is no such GPU.
void device_gpu_bus_id(int ordinal, char *id, size_t room);
shoal_status device_open_cpu(int threads, device **opened);
shoal_status device_open_gpu(int ordinal, device **opened);
void device_close(device *dev);

// Bytes that could be allocated now. On the CPU, other ranks of the host see the same bytes.
size_t device_free_bytes(device *dev);
size_t device_free_host_bytes(void);
// Contents are unspecified.
shoal_status device_allocate(device *dev, size_t bytes, void **memory);
void device_release(device *dev, void *memory);
// Host memory that copies can use without blocking (pinned, for a GPU).
shoal_status device_allocate_host(device *dev, size_t bytes, void **memory);
void device_release_host(device *dev, void *memory);

// Either side may be the host's. Ordinary host memory may block the call, and can be reused when it
// returns if it was the source; device_allocate_host's does not block, and is in use until done.
void device_copy(device *dev, void *to, const void *from, size_t bytes);
void device_set_bytes(device *dev, void *to, int value, size_t bytes);

// Copies between device_allocate_host's memory and the device's that run beside its work, in an
// order of their own. Those after a fork wait for the work before it, and work after a join waits
// for the copies before it. Not for graphs.
void device_fork(device *dev);
void device_copy_aside(device *dev, void *to, const void *from, size_t bytes);
void device_join(device *dev);

// device_poll tells whether the work before the latest device_mark of this number is done.
void device_mark(device *dev, int mark);
shoal_status device_poll(device *dev, int mark, bool *done);
// Waits for all work, for at most `seconds`. It uses the last mark.
shoal_status device_finish(device *dev, double seconds);

// The best rate of a few reads of this memory, on a device with no other work.
shoal_status device_measure_bandwidth(device *dev, const void *memory, size_t bytes, double timeout,
                                      double *bytes_per_second);

// Graphs, on a GPU only: work between begin and end is recorded instead of run. A capture keeps a
// journal of its own, so none may be set. *graph is to be released even on failure.
shoal_status device_capture_begin(device *dev);
shoal_status device_capture_end(device *dev, device_graph **graph);
void device_graph_launch(device *dev, device_graph *graph);
void device_graph_release(device *dev, device_graph *graph);

// Scratch is planned at start: set `measuring`, run the forward pass for every row count up to
// DEVICE_SMALL_ROWS and for the largest batch, then call this, which clears `measuring`. Above
// DEVICE_SMALL_ROWS, an operation's need does not fall as any number in the batch grows.
enum {
    DEVICE_SMALL_ROWS = 128
};
shoal_status device_reserve_scratch(device *dev);

// Many buffers in one allocation: list them, read `bytes`, then commit. All zero is empty.
typedef struct arena_entry {
    void *pointer; // the address of the pointer that commit sets
    size_t offset;
} arena_entry;

typedef struct device_arena {
    ARRAY(arena_entry) entries;
    size_t bytes;
    void *base;
} device_arena;

// `pointer` is the address of any object pointer, and stays valid until commit.
void arena_add(device_arena *arena, void *pointer, size_t bytes);
shoal_status arena_commit(device_arena *arena, device *dev);
// `dev` may be NULL for an arena that was never committed.
void arena_release(device_arena *arena, device *dev);

#ifdef __cplusplus
}
#endif
