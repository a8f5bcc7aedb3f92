// Barriers within a block, and the bulk copies that complete on them.
#pragma once

#include "cuda/primitives.cuh"

// Named barriers: `threads` counts those that arrive and those that wait.
__device__ __forceinline__ void arrive_at(int barrier, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ void wait_at(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

struct mbarrier {
    uint64_t state;

    // Follow with publish_barriers() and a barrier of the block.
    __device__ __forceinline__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }

    __device__ __forceinline__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    // One arrival for the whole warp, or one for each lane where racecheck is to follow them.
    __device__ __forceinline__ void arrive_as_warp(bool singly) {
        __syncwarp();
        if (is_elected() | singly)
            arrive();
    }

    // The phase also waits for this many bytes of bulk copies.
    __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    // Arrives once this thread's earlier copy_async calls are done.
    __device__ __forceinline__ void arrive_after_copies() {
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
            : "memory");
    }

    // Whether the phase of this parity is over. On a new barrier, parity 1 is.
    __device__ __forceinline__ bool has_passed(int parity) {
        uint32_t passed;
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; "
                     "selp.u32 %0, 1, 0, p; }"
                     : "=r"(passed)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
        return passed;
    }

    // Only for what the block itself will do: after seconds the kernel fails rather than hang. The
    // kernel before may be waiting for a peer, under a longer deadline, so that time does not
    // count.
    __device__ __forceinline__ void wait(int parity) {
        for (uint32_t tries = 0;; tries++) {
            uint32_t passed;
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2, "
                         "1000; selp.u32 %0, 1, 0, p; }"
                         : "=r"(passed)
                         : "r"(shared_address(this)), "r"(parity)
                         : "memory");
            if (passed)
                return;
            if (tries == 1u << 23)
                wait_for_inputs();
            if (tries == 1u << 24)
                __trap();
        }
    }

    // For a warp whose progress another awaits with wait(). The compiler takes all that follows a
    // way out of the loop as divergent, and so keeps wgmma's addresses out of uniform registers.
    __device__ __forceinline__ void wait_watched(int parity) {
        asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; "
                     "@!p bra again; }" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
};

__device__ __forceinline__ void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Walks a ring of barriers.
template <int Slots>
struct ring_cursor {
    int slot = 0, parity = 0;

    __device__ __forceinline__ void advance() {
        if (++slot == Slots) {
            slot = 0;
            parity ^= 1;
        }
    }
};

// As ring_cursor, for a ring whose length the host chose.
struct stage_cursor {
    int slot = 0, parity = 0;

    __device__ __forceinline__ void advance(int slots) {
        if (++slot == slots) {
            slot = 0;
            parity ^= 1;
        }
    }

    // Until the slot before this one is free again: a warp outlives its copies.
    __device__ __forceinline__ void wait_for_last(mbarrier *slot_free, int slots) const {
        slot_free[(slot ? slot : slots) - 1].wait_watched(parity ^ !slot);
    }
};

// For data that is read once, so that it does not push activations and code out of L2.
__device__ __forceinline__ uint64_t evict_first_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// Addresses and size are multiples of 16.
__device__ __forceinline__ void copy_bulk(uint32_t to, const void *from, uint32_t bytes,
                                          mbarrier &done, uint64_t policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(policy)
                 : "memory");
}

// A hint to L2. Address and size are multiples of 16.
__device__ __forceinline__ void prefetch_bulk(const void *from, uint32_t bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}
