#include "cuda/peer.cuh"

constexpr int THREADS = 128, MOST_BLOCKS = 128;

// Each block has an equal run, but for the last.
static __global__ void __launch_bounds__(THREADS, 4)
    collect_kernel(const __grid_constant__ peer_circle circle, float *values, int fours, int each,
                   bool gather) {
    start_next();
    wait_for_inputs();
    int first = blockIdx.x * each, count = min(each, fours - first);
    auto place = [&](int i) { return first + i; };
    if (!gather)
        return peer::add_up(circle, values, count, place);
    peer::collect(circle, values + 4 * (size_t)circle.own * fours, count, place,
                  [&](size_t at, const uint4(&terms)[MAX_PEERS]) {
#pragma unroll
                      for (int rank = 0; rank < MAX_PEERS; rank++)
                          if (rank < circle.count)
                              reinterpret_cast<uint4 *>(values)[(size_t)rank * fours + at] =
                                  terms[rank];
                  });
}

void cuda_peer_collect(device *dev, const peer_collect_args *args) {
    int fours = (int)(args->count / 4), each = ROUND_UP(CEIL_DIV(fours, MOST_BLOCKS), THREADS);
    launch(dev, collect_kernel, {CEIL_DIV(fours, each), THREADS}, *args->circle, args->values,
           fours, each, args->gather);
}

// Grid: parts of a parcel, then the other ranks.
static __global__ void __launch_bounds__(THREADS)
    deliver_kernel(const __grid_constant__ peer_circle circle,
                   const __grid_constant__ peer_deliver_args args) {
    start_next();
    int rank = (circle.own + 1 + blockIdx.y) % circle.count;
    auto *to = static_cast<uint4 *>(args.parcels[rank].to);
    auto *from = static_cast<const uint4 *>(args.parcels[rank].from);
    size_t count = args.parcels[rank].bytes / sizeof(uint4);
    wait_for_inputs();
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS)
        to[i] = from[i];
    __syncthreads();
    if (threadIdx.x == 0)
        asm volatile("red.release.sys.global.add.u32 [%0], %1;" ::"l"(
                         &circle.windows[rank]->turns.delivered[circle.own]),
                     "r"(peer::share_of_turn(blockIdx.x, gridDim.x))
                     : "memory");
}

void cuda_peer_deliver(device *dev, const peer_deliver_args *args) {
    int others = args->circle->count - 1;
    size_t largest = 1;
    for (int rank = 0; rank <= others; rank++)
        largest = MAX(largest, args->parcels[rank].bytes);
    unsigned parts =
        MIN(CEIL_DIV(largest, THREADS * sizeof(uint4)), (size_t)(2 * MOST_BLOCKS / MAX(others, 1)));
    launch(dev, deliver_kernel, {dim3(parts, others), THREADS}, *args->circle, *args);
}

// A lane for each rank.
static __global__ void __launch_bounds__(WARP)
    await_kernel(const __grid_constant__ peer_circle circle) {
    start_next();
    wait_for_inputs();
    auto &turns = circle.windows[circle.own]->turns;
    uint32_t due = __ldcg(&turns.awaited) + PEER_TURN;
    peer::deadline limit(circle);
    for (int rank = threadIdx.x; rank < circle.count && rank != circle.own;) {
        uint32_t delivered;
        asm volatile("ld.acquire.sys.global.u32 %0, [%1];"
                     : "=r"(delivered)
                     : "l"(&turns.delivered[rank])
                     : "memory");
        if ((int32_t)(delivered - due) >= 0 || limit.has_passed(rank))
            break;
    }
    __syncwarp();
    if (threadIdx.x == 0)
        turns.awaited = due;
}

void cuda_peer_await(device *dev, const peer_await_args *args) {
    launch(dev, await_kernel, {1, WARP}, *args->circle);
}
