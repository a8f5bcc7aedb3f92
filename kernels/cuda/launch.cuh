// Launching kernels, and the rules of the chain that they form.
//
// Every kernel is a programmatic dependent launch: it may start while those before it still run.
//  * Every kernel calls wait_for_inputs() in every block, before it writes any global memory
//    (scratch included) and before it reads what an earlier kernel wrote. A block with nothing to
//    do may leave at once, and so make room, as long as another block waits.
//  * A product (the kernels that stream weights in linear and experts) calls start_next() after
//    that wait. Every other kernel calls it first of all, so that the next product's weights are on
//    their way while the small kernels run.
//  * So before its wait, a kernel may read fixed weights, which routed experts and their table are
//    not, and what was written before the latest product began: with __ldcg, as L1 may be stale.
//  * Mail (mail.cuh) needs no wait, and nor does a store that follows from it.
//  * Pointers to what earlier kernels wrote are never __restrict__ or read with __ldg: the compiler
//    would be free to move such a load above the wait.
//
// A narrow product leaves 30 KiB of an SM's shared memory and half of its registers. Small kernels
// keep within that where they can, or else the next product starts late on their SMs.
#pragma once

#include "backend.h"

#include <cuda_runtime.h>

constexpr int WARP = 32;

struct gpu_device {
    device base;
    int ordinal;
    int multiprocessors;
    cudaEvent_t marks[DEVICE_MARKS];
    cudaStream_t aside;    // for copies
    cudaEvent_t crossing;  // from one stream to the other
    float *letterbox;      // see mail.cuh
    unsigned since_narrow; // kernels launched since the last narrow product
};

constexpr size_t LETTERBOX_BYTES = 4 << 20;

static inline float *letterbox(const device *dev) {
    return reinterpret_cast<const gpu_device *>(dev)->letterbox;
}

static inline int multiprocessors(const device *dev) {
    return reinterpret_cast<const gpu_device *>(dev)->multiprocessors;
}

struct launch_shape {
    dim3 grid;
    dim3 block;
    size_t shared_bytes = 0;
    unsigned cluster = 1; // blocks along x
};

// Does nothing while the device is measuring, or for an empty grid.
void launch_kernel(device *dev, const void *kernel, const launch_shape &shape, void **arguments);

// Has a thread of the host call this, after all earlier work and before the waits of all later. It
// may not use the device. Kernels read what it wrote with __ldcv.
void launch_on_host(device *dev, void (*function)(const void *), const void *argument);

template <typename T>
struct same_type {
    using type = T;
};

template <typename... Parameters>
static void launch(device *dev, void (*kernel)(Parameters...), const launch_shape &shape,
                   typename same_type<Parameters>::type... arguments) {
    void *addresses[] = {const_cast<void *>(static_cast<const void *>(&arguments))...};
    launch_kernel(dev, reinterpret_cast<const void *>(kernel), shape, addresses);
}

__device__ __forceinline__ void wait_for_inputs() {
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ __forceinline__ void start_next() {
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}
