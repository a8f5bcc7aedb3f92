// Reading memory as fast as the GPU can, to measure its bandwidth.
#include "cuda/launch.cuh"

constexpr int THREADS = 256;
constexpr int LOADS = 8; // of 16 bytes, in flight in each thread

// The compiler drops a load that nothing depends on, so the words decide a store to this.
static __device__ unsigned coincidences;

static __global__ void read_through_kernel(const uint4 *words, size_t count) {
    start_next();
    size_t first = (size_t)blockIdx.x * THREADS * LOADS + threadIdx.x;
    unsigned folded = 0;
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        uint4 word = __ldcs(words + min(first + i * THREADS, count - 1));
        folded ^= word.x ^ word.y ^ word.z ^ word.w;
    }
    wait_for_inputs();
    if (folded == 0x9e3779b9)
        atomicAdd(&coincidences, 1);
}

void cuda_read_through(device *dev, const void *memory, size_t bytes) {
    size_t count = bytes / sizeof(uint4);
    launch(dev, read_through_kernel, {(unsigned)CEIL_DIV(count, THREADS * LOADS), THREADS},
           static_cast<const uint4 *>(memory), count);
}
