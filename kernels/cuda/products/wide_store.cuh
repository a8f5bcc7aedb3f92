// A tile's sums, on their way to the output.
#pragma once

#include "cuda/products/wide_weights.cuh"

namespace wide {

// Adds up a cluster's sums, each warp's in one of its blocks, and tells whether that is this one.
// A cluster has one tile, so the rings are free to receive them.
template <int Count>
__device__ __forceinline__ bool gather_sums(int split, int tokens, mailbox &arrivals,
                                            uint8_t *rings, float (&sums)[Count]) {
    int warp = uniform(threadIdx.x / WARP), own = blockIdx.x % split, home = warp % split;
    int runs = CEIL_DIV(tokens, 8), senders = split - 1;
    if (threadIdx.x == 0)
        arrivals.open(CEIL_DIV(MULTIPLIER_WARPS - own, split) * senders * runs * WARP *
                      sizeof(float4));
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); // the mailbox has its own fence
    wait_for_cluster();
    float4 *inbox = reinterpret_cast<float4 *>(rings) + warp / split * senders * runs * WARP +
                    threadIdx.x % WARP;
    if (own != home) {
        inbox += (own - (own > home)) * runs * WARP;
#pragma unroll
        for (int i = 0; i < Count; i += 4)
            if (i / 4 < runs)
                arrivals.send(home, inbox + i / 4 * WARP,
                              {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
        return false;
    }
    arrivals.barrier.wait_watched(0);
#pragma unroll 1
    for (int sender = 0; sender < senders; sender++, inbox += runs * WARP)
#pragma unroll
        for (int i = 0; i < Count; i += 4)
            if (i / 4 < runs) {
                float4 part = inbox[i / 4 * WARP];
                sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z;
                sums[i + 3] += part.w;
            }
    return true;
}

// Calls use(the output of `column`, the sum of row 0, of row 1, token) for this thread's tokens.
template <typename Element, int Count, typename Use>
__device__ __forceinline__ void for_each_token(const tile &part, tensor output, int column,
                                               const float (&sums)[Count], Use use) {
    int first = threadIdx.x % 4 * 2, tokens = part.tokens;
    Element *to = static_cast<Element *>(output.data) +
                  (size_t)(part.first_token + first) * output.width + column;
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
        if (i % 16 == 0 && 2 * i >= tokens)
            return;
#pragma unroll
        for (int e = 0; e < 2; e++)
            if (int token = 2 * i + first + e; token < tokens)
                use(to + (uint32_t)((2 * i + e) * output.width), sums[i + e], sums[i + 2 + e],
                    token);
    }
}

__device__ __forceinline__ uint16_t hidden_value(float gate, float up, float limit, float weight) {
    float2 x = clamp_gate_and_up(gate, up, limit);
    return pack_bf16(__fdividef(x.x, 1 + __expf(-x.x)) * x.y * weight, 0);
}

// A thread's two outputs, in the order of their columns.
__device__ __forceinline__ float2 f32_pair(float first, float second, bool swapped) {
    return swapped ? float2{second, first} : float2{first, second};
}

__device__ __forceinline__ uint32_t bf16_pair(float first, float second, bool swapped) {
    return permute_bytes(pack_bf16(first, second), 0, swapped ? 0x1032 : 0x3210);
}

template <int Count>
__device__ __forceinline__ void store_gated(const tile &part, const job &task, float limit,
                                            const float *pick_weights, const float (&sums)[Count]) {
    for_each_token<uint16_t>(part, task.output, part.first_row + own_row(true, 0), sums,
                             [&](uint16_t *to, float gate, float up, int token) {
                                 *to = hidden_value(gate, up, limit, pick_weights[token]);
                             });
}

template <int Count>
__device__ __forceinline__ void store_products(const tile &part, const job &task,
                                               float (&sums)[Count]) {
    int column = part.first_row + (own_row(false, 0) & ~1), left = task.weight.rows - column;
    bool swapped = own_row(false, 0) & 1, f32 = task.output.type == ELEMENT_F32;
    if (left <= 0)
        return;
    if (task.paired && f32) {
        for_each_token<float>(part, task.output, column, sums,
                              [&](float *to, float a, float b, int) {
                                  *reinterpret_cast<float2 *>(to) = f32_pair(a, b, swapped);
                              });
    } else if (task.paired) {
        for_each_token<uint16_t>(part, task.output, column, sums,
                                 [&](uint16_t *to, float a, float b, int) {
                                     *reinterpret_cast<uint32_t *>(to) = bf16_pair(a, b, swapped);
                                 });
    } else if (f32) {
        for_each_token<float>(part, task.output, column, sums,
                              [&](float *to, float a, float b, int) {
                                  to[0] = swapped ? b : a;
                                  if (left > 1)
                                      to[1] = swapped ? a : b;
                              });
    } else {
        for_each_token<uint16_t>(part, task.output, column, sums,
                                 [&](uint16_t *to, float a, float b, int) {
                                     uint32_t pair = bf16_pair(a, b, swapped);
                                     to[0] = pair;
                                     if (left > 1)
                                         to[1] = pair >> 16;
                                 });
    }
}

} // namespace wide
