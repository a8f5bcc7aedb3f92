// One-shot collectives over peer memory: a thread stores its values in every peer's tray, and polls
// its own trays until no word is empty. That takes one trip over the link, and no fence.
#pragma once

#include "cuda/primitives.cuh"

namespace peer {

// Looks at the clock only now and then, and at the host's memory only in a very long wait. Every
// waiting warp reads that word over the bus in its turn, which would make this rank the late one.
class deadline {
    static constexpr uint64_t QUIET_NANOSECONDS = 20000000;

  public:
    __device__ explicit deadline(const peer_circle &circle) : circle(circle) {}

    __device__ __forceinline__ bool has_passed(int late_peer) {
        if (++looks % 256)
            return false;
        uint64_t now = nanoseconds_now();
        if (!began)
            began = last_asked = now;
        if (now - last_asked < QUIET_NANOSECONDS)
            return false;
        volatile int32_t *trouble = circle.trouble;
        if (!*trouble) {
            if (now - began < circle.seconds * 1e9) {
                last_asked = now;
                return false;
            }
            *trouble = 1 + late_peer;
            __threadfence_system();
        }
        if (!circle.on_trial)
            __trap();
        return true;
    }

  private:
    const peer_circle &circle;
    unsigned looks = 0;
    uint64_t began = 0, last_asked = 0;
};

// The blocks' shares come to PEER_TURN. So a counter shows the next turn only once all have added.
__device__ __forceinline__ uint32_t share_of_turn(unsigned block, unsigned blocks) {
    return block ? 1 : PEER_TURN - (blocks - 1);
}

__device__ __forceinline__ void post(uint32_t *tray, size_t index, uint4 words) {
    asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(tray + 4 * index),
                 "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
}

__device__ __forceinline__ uint4 look(const uint32_t *tray, size_t index) {
    uint4 words;
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(tray + 4 * index)
                 : "memory");
    return words;
}

__device__ __forceinline__ uint4 sendable(uint4 words) {
    constexpr uint32_t MOST = PEER_EMPTY - 1;
    return {min(words.x, MOST), min(words.y, MOST), min(words.z, MOST), min(words.w, MOST)};
}

__device__ __forceinline__ float4 as_floats(uint4 words) {
    return {__uint_as_float(words.x), __uint_as_float(words.y), __uint_as_float(words.z),
            __uint_as_float(words.w)};
}

// Every thread of a grid of one-dimensional blocks calls it, after the kernel's wait. The block has
// `count` runs of four of `own`, the i-th at place(i). use(place, terms) gets each with the peers',
// by rank. Blocks wait for the peers' blocks, so all of a grid must fit on the GPU at once.
// `circle` is a __grid_constant__.
template <typename Place, typename Use>
__device__ __forceinline__ void collect(const peer_circle &circle, const float *own, int count,
                                        Place place, Use use) {
    uint32_t *counter = &circle.windows[circle.own]->turns.collectives;
    uint32_t turns = *static_cast<volatile uint32_t *>(counter);
    auto own_run = [&](size_t at) { return sendable(reinterpret_cast<const uint4 *>(own)[at]); };
    auto is_peer = [&](int rank) { return rank < circle.count && rank != circle.own; };
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        uint4 words = own_run(place(i));
#pragma unroll
        for (int rank = 0; rank < MAX_PEERS; rank++)
            if (is_peer(rank))
                post(peer_tray(&circle, turns, rank, circle.own), place(i), words);
    }
    deadline limit(circle);
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        size_t at = place(i);
        uint4 mine = own_run(at), terms[MAX_PEERS];
        int late;
        do {
#pragma unroll
            for (int rank = 0; rank < MAX_PEERS; rank++)
                terms[rank] =
                    is_peer(rank) ? look(peer_tray(&circle, turns, circle.own, rank), at) : mine;
            late = -1;
#pragma unroll
            for (int rank = MAX_PEERS - 1; rank >= 0; rank--)
                if (uint4 w = terms[rank]; max(max(w.x, w.y), max(w.z, w.w)) == PEER_EMPTY)
                    late = rank;
        } while (late >= 0 && !limit.has_passed(late));
        use(at, terms);
#pragma unroll
        for (int rank = 0; rank < MAX_PEERS; rank++)
            if (is_peer(rank))
                post(peer_tray(&circle, turns, circle.own, rank), at,
                     {PEER_EMPTY, PEER_EMPTY, PEER_EMPTY, PEER_EMPTY});
    }
    __syncthreads();
    if (threadIdx.x == 0)
        atomicAdd(counter,
                  share_of_turn(blockIdx.y * gridDim.x + blockIdx.x, gridDim.x * gridDim.y));
}

// An all-reduce in place, of which the whole block may then read its part.
template <typename Place>
__device__ __forceinline__ void add_up(const peer_circle &circle, float *values, int count,
                                       Place place) {
    collect(circle, values, count, place, [&](size_t at, const uint4(&terms)[MAX_PEERS]) {
        float4 sum = as_floats(terms[0]);
#pragma unroll
        for (int rank = 1; rank < MAX_PEERS; rank++)
            if (rank < circle.count)
                sum = sum + as_floats(terms[rank]);
        reinterpret_cast<float4 *>(values)[at] = sum;
    });
}

} // namespace peer
