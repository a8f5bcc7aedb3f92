// Tensor maps, and copies of boxes through them. A box is 128 bytes of each of some rows, and lands
// swizzled as describe_swizzled expects.
#pragma once

#include "cuda/barrier.cuh"

#include <cuda.h>

constexpr int LINE_BYTES = 128;

// One map serves every matrix of this shape: its third and fourth dimensions span all addresses
// from `base` on. So a kernel can copy from a matrix that it finds in a table. Rows past the last
// are read as zeros and not written, but that can fault unless `base` is in device memory.
CUtensorMap map_of_shape(device *dev, int rows, size_t row_bytes, int box_rows,
                         const void *base = nullptr);

struct box {
    const CUtensorMap *map;
    const void *matrix; // from the map's base; a multiple of 16
    int row, line;
};

#define BOX_OPERANDS(from)                                                                         \
    "l"(from.map), "r"(from.line * LINE_BYTES), "r"(from.row),                                     \
        "r"((uint32_t)(uintptr_t)from.matrix >> 4), "r"((uint32_t)((uintptr_t)from.matrix >> 32))

__device__ __forceinline__ void copy_box(uint32_t to, const box &from, mbarrier &done,
                                         uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%5], [%0, {%1, %2, %3, %4}], [%6], %7;" ::BOX_OPERANDS(from),
                 "r"(to), "r"(shared_address(&done)), "l"(policy)
                 : "memory");
}

// The reverse of copy_box. The thread's finish_storing() waits until the source may change.
__device__ __forceinline__ void store_box(const box &to, const void *from) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::
            BOX_OPERANDS(to),
        "r"(shared_address(from))
        : "memory");
}

__device__ __forceinline__ void finish_storing() {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

__device__ __forceinline__ uint64_t evict_normal_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}
