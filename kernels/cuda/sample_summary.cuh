// What sampling needs to know about a set of logits, and how two such summaries merge. Every sum
// has a fixed order, so that ranks with the same logits reach the same token.
#pragma once

#include "cuda/primitives.cuh"

// Orders (value, token) pairs: the larger value first, then the lower id. 0 is below them all.
using standing = uint64_t;

__device__ __forceinline__ standing standing_of(float value, int token) {
    return static_cast<standing>(ordered_key(value)) << 32 | ~static_cast<uint32_t>(token);
}

__device__ __forceinline__ uint32_t key_of(standing of) {
    return static_cast<uint32_t>(of >> 32);
}

__device__ __forceinline__ int token_of(standing of) {
    return static_cast<int>(~static_cast<uint32_t>(of));
}

// NaN comes back as -infinity.
__device__ __forceinline__ float value_of(standing of) {
    uint32_t key = key_of(of);
    return key ? __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key) : -INFINITY;
}

__device__ __forceinline__ standing warp_best(standing own) {
    uint32_t key = __reduce_max_sync(ALL_LANES, key_of(own));
    uint32_t rest = __reduce_max_sync(ALL_LANES, key_of(own) == key ? uint32_t(own) : 0u);
    return static_cast<standing>(key) << 32 | rest;
}

// Every thread gets the result. Successive calls count their `round`, which saves a barrier.
__device__ __forceinline__ standing block_best(standing own, int round) {
    __shared__ standing of_warp[2][WARP];
    unsigned lane = threadIdx.x % WARP;
    own = warp_best(own);
    if (lane == 0)
        of_warp[round % 2][threadIdx.x / WARP] = own;
    __syncthreads();
    return warp_best(lane < blockDim.x / WARP ? of_warp[round % 2][lane] : 0);
}

// All zero is the summary of nothing.
struct summary {
    standing best;  // by logit
    standing drawn; // by noisy logit
    float total;    // of exp(logit - best); NaN if any logit is NaN or +infinity
    float tempered; // the same, at the request's temperature
};

// `coldness` is 1 / temperature.
__device__ __forceinline__ float relative_mass(float value, float peak, float coldness) {
    return value == peak ? 1.0f : __expf((value - peak) * coldness);
}

// Restates the sums against a logit that is at least as good.
__device__ __forceinline__ summary rebased(summary part, standing best, float coldness) {
    float from = value_of(part.best), to = value_of(best);
    return {best, part.drawn, part.total * relative_mass(from, to, 1),
            part.tempered * relative_mass(from, to, coldness)};
}

__device__ __forceinline__ summary merge(summary a, summary b, float coldness) {
    standing best = max(a.best, b.best);
    a = rebased(a, best, coldness);
    b = rebased(b, best, coldness);
    return {best, max(a.drawn, b.drawn), a.total + b.total, a.tempered + b.tempered};
}

__device__ __forceinline__ summary warp_merge(summary own, float coldness) {
    own = rebased(own, warp_best(own.best), coldness);
    return {own.best, warp_best(own.drawn), warp_sum(own.total), warp_sum(own.tempered)};
}

// Every thread gets the result. A barrier must come between two calls.
__device__ __forceinline__ summary block_merge(summary own, float coldness) {
    __shared__ summary of_warp[WARP];
    unsigned lane = threadIdx.x % WARP;
    own = warp_merge(own, coldness);
    if (lane == 0)
        of_warp[threadIdx.x / WARP] = own;
    __syncthreads();
    return warp_merge(lane < blockDim.x / WARP ? of_warp[lane] : summary{}, coldness);
}
