// What every wgmma kernel needs, apart from the instruction of its own shape.
#pragma once

#include "cuda/primitives.cuh"

constexpr int WARPGROUP = 4 * WARP;

// The same in all lanes, and the compiler knows it.
__device__ __forceinline__ int warpgroup_index() {
    return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
}

// Describes rows of 128 bytes in shared memory, in which 16-byte chunk c of row r is at c ^ r % 8.
// The rows start on a multiple of 1024; adding bytes / 16 to the result moves its start. An operand
// that is summed over its rows may be several such blocks wide, `block_bytes` apart.
__device__ __forceinline__ uint64_t describe_swizzled(uint32_t address, uint32_t block_bytes = 0) {
    constexpr uint64_t SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = 1024 >> 4;
    return SWIZZLE_128 | EIGHT_ROWS << 32 | (block_bytes >> 4) << 16 | (address & 0x3ffff) >> 4;
}

// For wgmma's operand lists.
#define FOUR_SUMS(s, i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define SIXTEEN_SUMS(s, i)                                                                         \
    FOUR_SUMS(s, i), FOUR_SUMS(s, i + 4), FOUR_SUMS(s, i + 8), FOUR_SUMS(s, i + 12)

// Keeps the compiler from moving arithmetic on these registers across the calls below.
template <int Count>
__device__ __forceinline__ void pin(float (&sums)[Count]) {
#pragma unroll
    for (float &sum : sums)
        asm volatile("" : "+f"(sum)::"memory");
}

__device__ __forceinline__ void pin(uint4 &a) {
    asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

__device__ __forceinline__ void begin_multiplying() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until at most `Pending` of the warp's committed groups are unfinished.
template <int Pending>
__device__ __forceinline__ void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

__device__ __forceinline__ void finish_multiplying() {
    commit_products();
    wait_for_products<0>();
}

// Called by each thread that stored what wgmma or a bulk copy will read, before the barrier that
// hands it over.
__device__ __forceinline__ void publish_shared() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A warpgroup's registers for each thread, out of those that its block started with.
template <int Count>
__device__ __forceinline__ void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ __forceinline__ void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
