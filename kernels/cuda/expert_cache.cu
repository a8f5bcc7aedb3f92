// The cache of experts. Most layers miss nothing, and then each kernel makes one trip to L2.
#include "cuda/primitives.cuh"

constexpr int LEAST_CLAIM_THREADS = 256;

static __device__ void add_count(uint64_t &counter, uint64_t more) {
    atomicAdd(reinterpret_cast<unsigned long long *>(&counter), more);
}

// The slots in order of their stamps; ties go to the lower slot. Each thread keeps the two coldest
// of its share, so that one search serves many misses. The bits that a stamp has left last for ten
// years.
struct cold_slots {
    static constexpr uint64_t NONE = UINT64_MAX, UNKNOWN = 0;
    uint64_t first, second; // 1 + (stamp, slot)

    __device__ void search(const expert_cache &cache, uint64_t arrived) {
        constexpr int BATCH = 6;
        first = second = NONE;
        for (int base = threadIdx.x; base < cache.slot_count; base += BATCH * blockDim.x) {
            uint64_t stamps[BATCH], tickets[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                int slot = min(base + i * (int)blockDim.x, cache.slot_count - 1);
                stamps[i] = cache.stamps[slot];
                tickets[i] = cache.tickets[slot];
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                int slot = base + i * blockDim.x;
                uint64_t rank = slot < cache.slot_count && tickets[i] <= arrived
                                    ? 1 + (stamps[i] << INDEX_BITS | slot)
                                    : NONE;
                second = min(second, max(first, rank));
                first = min(first, rank);
            }
        }
    }

    // Every thread calls it and gets the result. The slot is stamped before the next call.
    __device__ int take(const expert_cache &cache, uint64_t arrived) {
        __shared__ uint64_t of_warp[WARP];
        auto least_in_warp = [](uint64_t rank) {
            uint32_t high = __reduce_min_sync(ALL_LANES, (uint32_t)(rank >> 32));
            return (uint64_t)high << 32 |
                   __reduce_min_sync(ALL_LANES, rank >> 32 == high ? (uint32_t)rank : UINT32_MAX);
        };
        if (__syncthreads_or(first == UNKNOWN))
            search(cache, arrived);
        unsigned lane = threadIdx.x % WARP;
        uint64_t least = least_in_warp(first);
        if (lane == 0)
            of_warp[threadIdx.x / WARP] = least;
        __syncthreads();
        least = least_in_warp(lane < blockDim.x / WARP ? of_warp[lane] : NONE);
        if (first == least) {
            first = second;
            second = UNKNOWN;
        }
        return (least - 1) & ((1 << INDEX_BITS) - 1);
    }
};

// A thread's expert.
struct candidate {
    int id, key, place, home;
    int turn; // among the misses, the last picked first; -1 if it is not one
};

static __device__ void write_order(const claim_experts_args &args, const candidate &own, int jobs) {
    const tensor &input = args.work.input;
    if (own.turn >= 0 && own.turn < jobs)
        args.lane.mailbox->jobs[own.turn] = job_for(&args, own.id, own.home);
    if (threadIdx.x == 0)
        describe_order(&args, jobs);
    for (int i = threadIdx.x; i < args.work.count * input.width / 8; i += blockDim.x)
        reinterpret_cast<uint4 *>(args.lane.input)[i] = static_cast<const uint4 *>(input.data)[i];
}

static __device__ void post_order(const claim_experts_args &args, uint64_t number) {
    __syncthreads();
    if (threadIdx.x == 0)
        asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(&args.lane.mailbox->posted), "l"(number)
                     : "memory");
}

static __device__ void settle_misses(const claim_experts_args &args, candidate own, cold_slots cold,
                                     int misses, int jobs, uint64_t now, uint64_t arrived,
                                     uint64_t ticket) {
    const expert_cache &cache = args.cache;
    cache_ledger &ledger = *cache.ledger;
    bool has_moved = false;
    for (int i = 0; i < misses; i++) {
        bool requested = i < jobs, homeless = __syncthreads_or(own.turn == i && own.place < 0);
        // While the link has work that is awaited, it gets no other.
        if (!homeless || (requested && (jobs < misses || i >= cache.most_kept ||
                                        ticket - arrived >= args.lane.most_pending)))
            continue;
        int slot = cold.take(cache, arrived);
        ticket += requested;
        if (own.turn != i)
            continue;
        has_moved = true;
        own.place = slot;
        cache.stamps[slot] = now;
        if (requested) {
            cache.tickets[slot] = ticket;
            *static_cast<volatile uint64_t *>(args.lane.requests + ticket % REQUEST_RING) =
                request_of(ticket, {own.home, slot});
        }
    }
    if (has_moved) {
        if (int evicted = cache.owners[own.place]; evicted >= 0)
            cache.places[evicted] = PLACE_HOME;
        cache.owners[own.place] = own.key;
        cache.places[own.key] = own.place;
    }
    expert *table = const_cast<expert *>(args.work.table);
    if (own.turn >= jobs) {
        table[own.id] = record_expert(&cache.record, cache.slots, own.place);
        ledger.fetches[own.turn - jobs] = {own.home, own.place};
        if (own.turn - jobs >= cache.most_kept)
            cache.stamps[own.place] = STAMP_PASSING;
    } else if (own.turn >= 0) {
        table[own.id].gate.data = nullptr;
    }
    if (threadIdx.x == 0) {
        ledger.counts.admitted = ticket;
        add_count(ledger.counts.computed, jobs);
        add_count(ledger.counts.fetched, misses - jobs);
    }
}

// A thread for each expert of the layer.
static __global__ void __launch_bounds__(MAX_EXPERTS)
    claim_kernel(const __grid_constant__ claim_experts_args args) {
    __shared__ int last_pair[MAX_EXPERTS], missed_at[MAX_EXPERTS], listed;
    __shared__ uint64_t arrived; // read once, as it may rise at any time
    start_next();
    const expert_cache &cache = args.cache;
    const experts_args &work = args.work;
    cache_ledger &ledger = *cache.ledger;
    // A product has run since the last claim.
    int id = threadIdx.x;
    candidate own = {id, args.first_key + id, PLACE_ELSEWHERE, -1, -1};
    if (id < work.expert_count) {
        own.place = __ldcg(cache.places + own.key);
        own.home = cache.home_of[own.key];
    }
    uint64_t awaited = own.place >= 0 ? __ldcg(cache.tickets + own.place) : 0;
    uint64_t now = __ldcg(&ledger.clock) + 1, order = __ldcg(&ledger.orders) + 1;
    uint64_t ticket = __ldcg(&ledger.counts.admitted);
    last_pair[id] = -1;
    if (id == 0) {
        listed = 0;
        arrived = __ldcv(&ledger.arrived);
    }
    __syncthreads();
    wait_for_inputs();

    bool has_lane = args.lane.mailbox && !ledger.counts.lane_timeouts;
#pragma unroll 4
    for (int pair = id; pair < work.count * work.pick_count; pair += blockDim.x)
        if (unsigned pick = work.picks[pair]; pick < (unsigned)work.expert_count)
            atomicMax(&last_pair[pick], pair);
    __syncthreads();
    bool wanted = last_pair[id] >= 0 && own.place != PLACE_ELSEWHERE;
    bool missed = wanted && (own.place == PLACE_HOME || awaited > arrived);
    if (wanted && own.place >= 0) {
        cache.stamps[own.place] = now;
        const_cast<expert *>(work.table)[id] = record_expert(&cache.record, cache.slots, own.place);
    }
    if (wanted && !missed)
        add_count(ledger.counts.hits, 1);
    if (missed)
        missed_at[atomicAdd(&listed, 1)] = last_pair[id];
    int misses = __syncthreads_count(missed);
    int jobs = has_lane ? lane_share(args.lane.link_cost, misses) : 0;
    if (id == 0) {
        ledger.clock = now;
        ledger.orders = order - !jobs;
        ledger.lane_jobs = jobs;
        ledger.fetch_count = misses - jobs;
    }
    if (!misses)
        return;

    own.turn = missed ? 0 : -1;
    for (int i = 0; missed && i < misses; i++)
        own.turn += missed_at[i] > last_pair[id];
    // The order crosses the link during the search.
    if (jobs)
        write_order(args, own, jobs);
    cold_slots cold;
    cold.search(cache, arrived);
    if (jobs)
        post_order(args, order);
    settle_misses(args, own, cold, misses, jobs, now, arrived, ticket);
}

void cuda_claim_experts(device *dev, const claim_experts_args *args) {
    int threads = MAX(ROUND_UP(args->work.expert_count, WARP), LEAST_CLAIM_THREADS);
    launch(dev, claim_kernel, {1, threads}, *args);
}

// Half a megabyte is in flight, several times what the link's latency needs.
constexpr int FETCH_BLOCKS = 32, FETCH_THREADS = 256, FETCH_PIECES = 4;

static __global__ void __launch_bounds__(FETCH_THREADS) fetch_kernel(expert_cache cache) {
    start_next();
    wait_for_inputs();
    int count = cache.ledger->fetch_count;
    if (!count)
        return;
    uint64_t start = nanoseconds_now();
    size_t bytes = cache.record.bytes, pieces = bytes / sizeof(uint4);
    for (int i = 0; i < count; i++) {
        cache_move move = cache.ledger->fetches[i];
        auto from = reinterpret_cast<const uint4 *>(cache.homes + move.home * bytes);
        auto to = reinterpret_cast<uint4 *>(cache.slots + move.slot * bytes);
        for (size_t first = blockIdx.x * FETCH_PIECES * FETCH_THREADS + threadIdx.x; first < pieces;
             first += FETCH_BLOCKS * FETCH_PIECES * FETCH_THREADS) {
            uint4 held[FETCH_PIECES];
#pragma unroll
            for (int k = 0; k < FETCH_PIECES; k++)
                if (first + k * FETCH_THREADS < pieces)
                    held[k] = __ldcg(from + first + k * FETCH_THREADS);
#pragma unroll
            for (int k = 0; k < FETCH_PIECES; k++)
                if (first + k * FETCH_THREADS < pieces)
                    to[first + k * FETCH_THREADS] = held[k];
        }
    }
    if (threadIdx.x == 0) // the blocks' mean
        add_count(cache.ledger->counts.fetch_nanoseconds,
                  (nanoseconds_now() - start) / FETCH_BLOCKS);
}

void cuda_fetch_experts(device *dev, const fetch_experts_args *args) {
    launch(dev, fetch_kernel, {FETCH_BLOCKS, FETCH_THREADS}, args->cache);
}

constexpr int AWAIT_THREADS = 256;

static __device__ bool await_order(const await_lane_args &args, uint64_t number) {
    for (uint64_t start = nanoseconds_now(), done;;) {
        asm volatile("ld.acquire.sys.u64 %0, [%1];"
                     : "=l"(done)
                     : "l"(&args.lane.mailbox->done)
                     : "memory");
        if (done == number || nanoseconds_now() - start > 1e9 * args.lane.timeout)
            return done == number;
    }
}

// Grid: rows, then runs of 4 * AWAIT_THREADS columns.
static __global__ void __launch_bounds__(AWAIT_THREADS) await_kernel(await_lane_args args) {
    start_next();
    cache_ledger &ledger = *args.ledger;
    // The experts' products have run since the claim.
    int jobs = __ldcg(&ledger.lane_jobs);
    uint64_t order = __ldcg(&ledger.orders);
    wait_for_inputs();
    if (!jobs)
        return;
    uint64_t start = nanoseconds_now();
    bool late = __syncthreads_or(threadIdx.x == 0 && !await_order(args, order));
    int row = blockIdx.x, column = 4 * (blockIdx.y * AWAIT_THREADS + threadIdx.x);
    if (!late && column < args.output.width) {
        float4 term = __ldcv(
            reinterpret_cast<const float4 *>(args.lane.output + row * args.output.width + column));
        store4(args.output, row, column, load4(args.output, row, column) + term);
    }
    if (threadIdx.x == 0 && late)
        ledger.counts.lane_timeouts = 1;
    if (threadIdx.x == 0 && row == 0 && blockIdx.y == 0)
        add_count(ledger.counts.lane_nanoseconds, nanoseconds_now() - start);
}

void cuda_await_lane(device *dev, const await_lane_args *args) {
    launch(dev, await_kernel,
           {dim3(args->count, CEIL_DIV(args->output.width, 4 * AWAIT_THREADS)), AWAIT_THREADS},
           *args);
}
