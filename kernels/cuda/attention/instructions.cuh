// The PTX that only attention uses.
#pragma once

#include "cuda/primitives.cuh"

__device__ __forceinline__ float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// NaN stays NaN.
__device__ __forceinline__ float relu(float value) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
    return value;
}

// prmt: unlike __byte_perm, a selector with its top bit set spreads the byte's sign.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t word, uint32_t selectors) {
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selectors));
    return word;
}

__device__ __forceinline__ void prefetch_to_l2(const void *from, uint32_t bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// copy_async<16>, or sixteen zeros.
__device__ __forceinline__ void copy_async_or_zero(uint32_t to, const void *from, bool copy) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(copy ? 16 : 0)
                 : "memory");
}

// Of an 8 x 8 matrix of 16-bit elements, held by a warp as an mma fragment.
__device__ __forceinline__ uint32_t transpose_fragment(uint32_t pair) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}
