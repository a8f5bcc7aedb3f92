// Device-side building blocks: reductions, wide loads and stores, and PTX named once.
#pragma once

#include "cuda/launch.cuh"

#include <cuda_bf16.h>
#include <cuda_fp8.h>

constexpr unsigned ALL_LANES = 0xffffffffu;

// True in one lane of a converged warp. The compiler then keeps operands in uniform registers,
// where a test of the lane's number would make it loop over the lanes.
__device__ __forceinline__ bool is_elected() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

// Over aligned runs of `Lanes` lanes; every lane gets the result.
template <int Lanes = WARP>
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
    for (int step = Lanes / 2; step > 0; step /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

template <int Lanes = WARP>
__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
    for (int step = Lanes / 2; step > 0; step /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// Over a one-dimensional block of whole warps; every thread calls it and gets the result.
__device__ __forceinline__ float block_sum(float value) {
    __shared__ float of_warp[WARP];
    value = warp_sum(value);
    __syncthreads();
    if (threadIdx.x % WARP == 0)
        of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    unsigned lane = threadIdx.x % WARP;
    return warp_sum(lane < blockDim.x / WARP ? of_warp[lane] : 0.0f);
}

// Unsigned keys in the order of the floats; NaN is 0, below them all.
__device__ __forceinline__ uint32_t ordered_key(float value) {
    uint32_t bits = __float_as_uint(value + 0.0f);
    return value != value ? 0 : bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ __forceinline__ float2 unpack_bf16(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

__device__ __forceinline__ uint32_t multiply_bf16(uint32_t pair, uint32_t factors) {
    uint32_t result;
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(pair), "r"(factors));
    return result;
}

__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t result; // unlike __byte_perm, a selector of 8 or more spreads its byte's sign
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
    return result;
}

// Saturating.
__device__ __forceinline__ uint16_t pack_e4m3(float low, float high) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

__device__ __forceinline__ float2 unpack_e4m3(uint16_t pair) {
    return __half22float2(__half2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3)));
}

__device__ __forceinline__ float4 unpack_bf16(uint2 pairs) {
    float2 low = unpack_bf16(pairs.x), high = unpack_bf16(pairs.y);
    return {low.x, low.y, high.x, high.y};
}

// Four elements; `column` and the width are multiples of 4.
__device__ __forceinline__ float4 load4(tensor source, size_t row, size_t column) {
    size_t index = (row * source.width + column) / 4;
    if (source.type == ELEMENT_F32)
        return static_cast<const float4 *>(source.data)[index];
    return unpack_bf16(static_cast<const uint2 *>(source.data)[index]);
}

__device__ __forceinline__ void store4(tensor target, size_t row, size_t column, float4 value) {
    size_t index = (row * target.width + column) / 4;
    if (target.type == ELEMENT_F32)
        static_cast<float4 *>(target.data)[index] = value;
    else
        static_cast<uint2 *>(target.data)[index] = {pack_bf16(value.x, value.y),
                                                    pack_bf16(value.z, value.w)};
}

__device__ __forceinline__ float4 operator*(float factor, float4 v) {
    return {factor * v.x, factor * v.y, factor * v.z, factor * v.w};
}

__device__ __forceinline__ float4 operator*(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Over the lanes that are `Stride` apart; every lane gets the result.
template <int Stride>
__device__ __forceinline__ float4 sum_across(float4 v) {
#pragma unroll
    for (int step = Stride; step < WARP; step *= 2)
        v = v + float4{__shfl_xor_sync(ALL_LANES, v.x, step), __shfl_xor_sync(ALL_LANES, v.y, step),
                       __shfl_xor_sync(ALL_LANES, v.z, step),
                       __shfl_xor_sync(ALL_LANES, v.w, step)};
    return v;
}

__device__ __forceinline__ float dot(float4 a, float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// Four floats, from a 16-byte boundary.
__device__ __forceinline__ float4 &floats4(float *first) {
    return *reinterpret_cast<float4 *>(first);
}

__device__ __forceinline__ const float4 &floats4(const float *first) {
    return *reinterpret_cast<const float4 *>(first);
}

__device__ __forceinline__ float4 sigmoid4(float4 v) {
    // Without .ftz each of the two would take four instructions.
    auto of = [](float x) {
        x *= -(float)M_LOG2E;
        asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
        return x;
    };
    return {of(v.x), of(v.y), of(v.z), of(v.w)};
}

__device__ __forceinline__ float4 silu4(float4 v) {
    return v * sigmoid4(v);
}

// Four channels, each with a kernel of its own over the four inputs.
__device__ __forceinline__ float4 convolve4(const float4 *kernels, const float4 *x) {
    return {dot(kernels[0], {x[0].x, x[1].x, x[2].x, x[3].x}),
            dot(kernels[1], {x[0].y, x[1].y, x[2].y, x[3].y}),
            dot(kernels[2], {x[0].z, x[1].z, x[2].z, x[3].z}),
            dot(kernels[3], {x[0].w, x[1].w, x[2].w, x[3].w})};
}

// The values as a tensor of this type would hold them.
__device__ __forceinline__ float4 round_to(element_type type, float4 v) {
    return type == ELEMENT_F32 ? v : unpack_bf16(uint2{pack_bf16(v.x, v.y), pack_bf16(v.z, v.w)});
}

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint64_t nanoseconds_now() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// A hint, and so safe before a kernel's wait.
__device__ __forceinline__ void prefetch_l2(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// cp.async of 4, 8 or 16 bytes, from global to shared memory.
template <int Bytes>
__device__ __forceinline__ void copy_async(uint32_t to, const void *from) {
    if constexpr (Bytes == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(Bytes)
                     : "memory");
}

__device__ __forceinline__ void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Until at most `Pending` of this thread's committed groups are unfinished.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// sums (16 x 8) += a (16 x 16) b (16 x 8), in mma.m16n8k16's fragments.
__device__ __forceinline__ void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma_f16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                        uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices of 16-bit elements. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool Transposed>
__device__ __forceinline__ void load_fragments(uint32_t (&to)[4], uint32_t from) {
    if constexpr (Transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(from)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(from)
                     : "memory");
}
