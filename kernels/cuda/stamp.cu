// The stopwatch's kernel.
#include "cuda/launch.cuh"

static __global__ void stamp_kernel(stamp_args args) {
    start_next();
    wait_for_inputs();
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    stamp_apply(&args, now);
}

void cuda_stamp(device *dev, const stamp_args *args) {
    launch(dev, stamp_kernel, {1, 1}, *args);
}
