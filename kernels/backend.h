// What a back end provides, and what it may call. A back end's device begins with a `device`.
#pragma once

#include "kernels/operations.h"
#include "stamp.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct backend {
    void (*close)(device *dev);
    size_t (*free_bytes)(device *dev);
    // Both give NULL when there is too little memory.
    void *(*allocate)(device *dev, size_t bytes);
    void *(*allocate_host)(device *dev, size_t bytes);
    void (*release)(device *dev, void *memory);
    void (*release_host)(device *dev, void *memory);
    void (*copy)(device *dev, void *to, const void *from, size_t bytes);
    void (*copy_aside)(device *dev, void *to, const void *from, size_t bytes);
    void (*fork)(device *dev); // this and the next are NULL where a copy is done when it returns
    void (*join)(device *dev);
    void (*set_bytes)(device *dev, void *to, int value, size_t bytes);
    void (*mark)(device *dev, int mark);
    bool (*reached)(device *dev, int mark);
    void (*read_through)(device *dev, const void *memory, size_t bytes);
    void (*stamp)(device *dev, const stamp_args *args);
    // NULL in a back end without graphs.
    void (*capture_begin)(device *dev);
    void *(*capture_end)(device *dev);
    void (*graph_launch)(device *dev, void *graph);
    void (*graph_release)(device *dev, void *graph);
#define OPERATION_FIELD(name) void (*run_##name)(device * dev, const name##_args *args);
    OPERATIONS(OPERATION_FIELD)
#undef OPERATION_FIELD
} backend;

#define DECLARE_FORMS(name)                                                                        \
    void cpu_##name(device *dev, const name##_args *args);                                         \
    void cuda_##name(device *dev, const name##_args *args);
OPERATIONS(DECLARE_FORMS)
#undef DECLARE_FORMS

void cpu_read_through(device *dev, const void *memory, size_t bytes);
void cuda_read_through(device *dev, const void *memory, size_t bytes);
void cuda_stamp(device *dev, const stamp_args *args);

// Keeps the device's first failure.
void device_fail(device *dev, shoal_status code, const char *format, ...) PRINTF_LIKE(3);

// Points the listed pointers into the device's scratch, which is the operation's until it ends.
// False, and the operation returns, while measuring or if too little was planned:
//   if (!SCRATCH(dev, {&sums, rows * sizeof(float)}, {&order, rows * sizeof(int)})) return;
typedef struct scratch_part {
    void *pointer;
    size_t bytes;
} scratch_part;

bool device_scratch(device *dev, const scratch_part *parts, size_t count);

#ifdef __cplusplus
}

template <size_t Count>
static inline bool scratch_of(device *dev, const scratch_part (&parts)[Count]) {
    return device_scratch(dev, parts, Count);
}
#define SCRATCH(dev, ...) scratch_of(dev, {__VA_ARGS__})
#else
#define SCRATCH(dev, ...)                                                                          \
    device_scratch(dev, (scratch_part[]){__VA_ARGS__}, COUNT_OF(((scratch_part[]){__VA_ARGS__})))
#endif
