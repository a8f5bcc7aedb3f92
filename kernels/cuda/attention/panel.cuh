// wgmma.m64n64k16 on BF16, with operands in panels.
#pragma once

#include "cuda/warpgroup.cuh"

// 64 rows of 64 elements in shared memory, in wgmma's 128-byte swizzle.
struct alignas(1024) panel {
    uint4 chunks[64][8];

    // Columns 8 * index onwards.
    __device__ uint4 &chunk(int row, int index) {
        return chunks[row][index ^ (row & 7)];
    }

    // The descriptor of a step of 16 in a sum over the columns, or over the rows.
    __device__ uint64_t columns(int step) const {
        return describe(32 * step);
    }

    __device__ uint64_t rows(int step) const {
        return describe(16 * 128 * step);
    }

    __device__ uint64_t describe(uint32_t offset) const {
        return describe_swizzled(shared_address(this)) + (offset >> 4);
    }
};

// Thread (g, t) = (lane / 4, lane % 4) of warp w holds, in [4 * j + 2 * i + e], the element at row
// 16 * w + 8 * i + g and column 8 * j + 2 * t + e.
using panel_sums = float[32];

#define PANEL_SUMS                                                                                 \
    "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "  \
    "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}"
#define ALL_SUMS(s) SIXTEEN_SUMS(s, 0), SIXTEEN_SUMS(s, 16)

// sums += a b, where `a` is in mma's fragments and `b` is from rows() if OverRows, else columns().
template <bool OverRows>
__device__ __forceinline__ void multiply_panel(panel_sums &sums, uint4 a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 " PANEL_SUMS
                 ", {%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
                 : ALL_SUMS(sums)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(OverRows ? 1 : 0));
}

// Both are from columns().
__device__ __forceinline__ void multiply_panels(panel_sums &sums, uint64_t a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 " PANEL_SUMS
                 ", %32, %33, 1, 1, 1, 0, 0;"
                 : ALL_SUMS(sums)
                 : "l"(a), "l"(b));
}
