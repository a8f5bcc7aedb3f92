// wgmma on 16-bit elements, with operands in panels.
#pragma once

#include "cuda/warpgroup.cuh"

// 64 rows of 64 elements in shared memory, in wgmma's 128-byte swizzle.
struct alignas(1024) panel {
    uint4 chunks[64][8];

    // Columns 8 * index onwards.
    __device__ uint4 &chunk(int row, int index) {
        return chunks[row][index ^ (row & 7)];
    }

    // The descriptor of a step of 16 in a sum over the columns.
    __device__ uint64_t columns(int step) const {
        return describe_swizzled(shared_address(this)) + (32 * step >> 4);
    }

    // And in a sum over the rows, of this panel and those after it.
    __device__ uint64_t rows(int step) const {
        return describe_swizzled(shared_address(this), sizeof(panel)) + (16 * 128 * step >> 4);
    }
};

// columns(step) of a later panel, from columns(0) of this one. wgmma takes its descriptors from
// uniform registers, and a 32-bit sum stays there.
__device__ __forceinline__ uint64_t advance(uint64_t columns, int panels, int step) {
    uint32_t low = (uint32_t)columns + (panels * (int)sizeof(panel) + 32 * step) / 16;
    return columns & 0xffffffff00000000 | low;
}

// Thread (g, t) = (lane / 4, lane % 4) of warp w holds, in [4 * j + 2 * i + e], the element at row
// 16 * w + 8 * i + g and column 8 * j + 2 * t + e.
using panel_sums = float[32];

#define TEN_OPERANDS(n)                                                                            \
    "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n         \
    "8, %" #n "9, "
#define THIRTY_OPERANDS TEN_OPERANDS() TEN_OPERANDS(1) TEN_OPERANDS(2)
#define SIXTY_OPERANDS THIRTY_OPERANDS TEN_OPERANDS(3) TEN_OPERANDS(4) TEN_OPERANDS(5)
#define PANEL_SUMS(s, i) SIXTEEN_SUMS(s, i), SIXTEEN_SUMS(s, i + 16)

// sums = a b, or += if `adding`, in BF16. `a` is in mma's fragments and `b` is from columns(), of
// one panel or of two that are adjacent.
__device__ __forceinline__ void multiply_fragments(panel_sums &sums, uint4 a, uint64_t b,
                                                   bool adding) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %37, 0; "
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" THIRTY_OPERANDS
                 "%30, %31}, {%32, %33, %34, %35}, %36, p, 1, 1, 0; }"
                 : PANEL_SUMS(sums, 0)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"((int)adding));
}

__device__ __forceinline__ void multiply_fragments(float (&sums)[64], uint4 a, uint64_t b,
                                                   bool adding) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %69, 0; "
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" SIXTY_OPERANDS
                 "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, p, 1, 1, 0; }"
                 : PANEL_SUMS(sums, 0), PANEL_SUMS(sums, 32)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"((int)adding));
}

// The same in F16, with both from columns().
__device__ __forceinline__ void multiply_panels(panel_sums &sums, uint64_t a, uint64_t b,
                                                bool adding) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %34, 0; "
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" THIRTY_OPERANDS
                 "%30, %31}, %32, %33, p, 1, 1, 0, 0; }"
                 : PANEL_SUMS(sums, 0)
                 : "l"(a), "l"(b), "r"((int)adding));
}

// sums += a b in F16, where `a` is in mma's fragments and `b` from rows() of two panels.
__device__ __forceinline__ void multiply_two_panels(float (&sums)[64], uint4 a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" SIXTY_OPERANDS
                 "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : PANEL_SUMS(sums, 0), PANEL_SUMS(sums, 32)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}
