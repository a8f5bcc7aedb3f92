// The PTX that only attention uses.
#pragma once

#include "cuda/barrier.cuh"

__device__ __forceinline__ float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// NaN stays NaN.
__device__ __forceinline__ float relu(float value) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
    return value;
}

template <typename To, typename From>
__device__ __forceinline__ To same_bits(From value) {
    static_assert(sizeof(To) == sizeof(From));
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}

__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
    return same_bits<uint32_t>(__floats2half2_rn(low, high));
}

__device__ __forceinline__ float2 unpack_f16(uint32_t pair) {
    return __half22float2(same_bits<__half2>(pair));
}

__device__ __forceinline__ void prefetch_to_l2(const void *from, uint32_t bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// copy_bulk for what other blocks read too, and so should stay in L2.
__device__ __forceinline__ void copy_bulk_kept(void *to, const void *from, uint32_t bytes,
                                               mbarrier &done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&done))
                 : "memory");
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

// The reverse of load_fragments.
__device__ __forceinline__ void store_fragments(uint32_t to, uint4 pairs) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                 "r"(pairs.x), "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)
                 : "memory");
}
