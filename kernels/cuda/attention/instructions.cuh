// The PTX that only attention uses.
#pragma once

#include "cuda/products/boxes.cuh"

__device__ __forceinline__ float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

__device__ __forceinline__ float fast_log2(float value) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

__device__ __forceinline__ float fast_inverse(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// __ldcg, under a predicate instead of behind a branch.
__device__ __forceinline__ int load_if(bool wanted, const int32_t *from, int otherwise) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.cg.s32 %0, [%1]; }"
                 : "+r"(otherwise)
                 : "l"(from), "r"((int)wanted)
                 : "memory");
    return otherwise;
}

// Two pairs of E4M3 codes, as F16.
__device__ __forceinline__ void widen_codes(uint32_t word, uint32_t &low, uint32_t &high) {
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, "
        "h; }"
        : "=r"(low), "=r"(high)
        : "r"(word));
}

// Has the compiler work a value out here, before a wait, instead of where it is used.
template <typename T>
__device__ __forceinline__ void settle(T *&pointer) {
    asm volatile("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
}

__device__ __forceinline__ void settle(int &value) {
    asm volatile("" : "+r"(value));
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
