// Numbers passed between running blocks, in one trip through L2. A kernel's end and a load, or a
// barrier, would take two or three.
//
// Between operations every word of the device's letterbox is EMPTY, a NaN that no arithmetic gives.
// A letter has one sender. Its receiver, or the last of several, polls it and empties it again.
// Both act only once the operations before theirs have ended, and no sender waits for a receiver.
#pragma once

#include "cuda/primitives.cuh"

namespace mail {

constexpr uint32_t EMPTY = 0xffffffff;
constexpr int MOST_POLLS = 1 << 24; // several seconds

__device__ __forceinline__ void post(float *to, float value) {
    asm volatile("st.relaxed.gpu.global.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}

__device__ __forceinline__ void post(float4 *to, float4 value) {
    asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(value.x),
                 "f"(value.y), "f"(value.z), "f"(value.w)
                 : "memory");
}

// A BF16, whose NaNs have no sign either.
__device__ __forceinline__ void post(uint16_t *to, uint16_t value) {
    asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" ::"l"(to), "h"(value) : "memory");
}

__device__ __forceinline__ void look(const float *from, float &value) {
    asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(value) : "l"(from) : "memory");
}

__device__ __forceinline__ void look(const float4 *from, float4 &value) {
    asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                 : "l"(from)
                 : "memory");
}

// Eight BF16 letters.
__device__ __forceinline__ void look(const uint4 *from, uint4 &value) {
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from)
                 : "memory");
}

__device__ __forceinline__ bool is_missing(uint4 value) {
    uint32_t most = __vmaxu2(__vimax3_u16x2(value.x, value.y, value.z), value.w);
    return max(most >> 16, most & 0xffff) == (EMPTY & 0xffff);
}

__device__ __forceinline__ bool is_missing(float value) {
    return __float_as_uint(value) == EMPTY;
}

__device__ __forceinline__ bool is_missing(float4 value) {
    return is_missing(value.x) | is_missing(value.y) | is_missing(value.z) | is_missing(value.w);
}

__device__ __forceinline__ void clear(float *word) {
    post(word, __uint_as_float(EMPTY));
}

__device__ __forceinline__ void clear(float4 *words) {
    float empty = __uint_as_float(EMPTY);
    post(words, {empty, empty, empty, empty});
}

// letters[i] = *place(i). Where that is null, the letter is left as it is.
template <typename Letter, int Count, typename Place>
__device__ __forceinline__ void await(Letter (&letters)[Count], Place place) {
    const Letter *from[Count];
#pragma unroll
    for (int i = 0; i < Count; i++)
        from[i] = place(i);
#pragma unroll 1
    for (int polls = 0;; polls++) {
        bool missing = false;
#pragma unroll
        for (int i = 0; i < Count; i++)
            if (from[i])
                look(from[i], letters[i]);
#pragma unroll
        for (int i = 0; i < Count; i++)
            missing |= is_missing(letters[i]);
        if (!missing)
            break;
        if (polls == MOST_POLLS)
            __trap();
    }
}

// The same for their only receiver, who empties them.
template <typename Letter, int Count, typename Place>
__device__ __forceinline__ void collect(Letter (&letters)[Count], Place place) {
    await(letters, place);
#pragma unroll
    for (int i = 0; i < Count; i++)
        if (Letter *from = place(i))
            clear(from);
}

} // namespace mail
