// The experts' results for a few rows, which are mailed to the warps that add them up.
//
// A row's terms are its picks and then its shared expert. They are added up as they arrive, while
// the product's other blocks still run.
#pragma once

#include "cuda/mail.cuh"

constexpr int TERM_RUN = 8; // lanes that take four columns each of one term

static __device__ __forceinline__ bool is_valid(const experts_args &args, int id) {
    return (unsigned)id < (unsigned)args.expert_count;
}

// The experts' cache rewrites the table between products, so L1 may hold an older copy.
template <typename T>
static __device__ __forceinline__ T *address_in(T *const &entry) {
    return reinterpret_cast<T *>(__ldcg(reinterpret_cast<const uintptr_t *>(&entry)));
}

// Or else the shared expert's result is the output.
static inline bool has_terms(const experts_args &args) {
    return args.pick_count || !args.shared.gate.rows || args.shared_weights;
}

static inline bool terms_fit(const experts_args &args) {
    return sizeof(float) * args.count * (args.pick_count + 1) * args.input.width <= LETTERBOX_BYTES;
}

// By pair, and by row.
HOST_DEVICE tensor routed_terms(const experts_args &args, float *letters) {
    return {letters, ELEMENT_F32, args.input.width};
}

HOST_DEVICE tensor shared_terms(const experts_args &args, float *letters) {
    return routed_terms(args, letters + args.count * args.pick_count * args.input.width);
}

// Of a row.
HOST_DEVICE int term_runs(const experts_args &args) {
    return CEIL_DIV(args.input.width, 4 * TERM_RUN);
}

// By a warp, once the operations before this one have ended.
static __device__ __forceinline__ void add_terms(const experts_args &args, float *letters, int row,
                                                 int run) {
    constexpr int AT_ONCE = WARP / TERM_RUN, EACH = 3;
    int lane = threadIdx.x % WARP, picks = args.pick_count;
    int piece = run * TERM_RUN + lane % TERM_RUN, pieces = args.input.width / 4;
    int id = lane < picks ? __ldcg(args.picks + row * picks + lane) : -1;
    unsigned terms = __ballot_sync(
        ALL_LANES, lane == picks ? args.shared.gate.rows > 0
                                 : is_valid(args, id) && address_in(args.table[id].gate.data));
    float shared_weight = args.shared_weights ? __ldcg(args.shared_weights + row) : 1;
    float4 sum = {};
#pragma unroll 1
    for (int base = 0; terms >> base; base += EACH * AT_ONCE) {
        float4 own[EACH] = {};
        mail::collect(own, [&](int i) {
            int term = base + i * AT_ONCE + lane / TERM_RUN;
            int index = term < picks ? row * picks + term : args.count * picks + row;
            return terms >> term & 1 && piece < pieces
                       ? reinterpret_cast<float4 *>(letters) + index * pieces + piece
                       : nullptr;
        });
#pragma unroll
        for (int i = 0; i < EACH; i++)
            if (terms >> picks & 1 && base + i * AT_ONCE + lane / TERM_RUN == picks)
                own[i] = shared_weight * own[i];
        sum = sum + (own[0] + own[1] + own[2]);
    }
    sum = sum_across<TERM_RUN>(sum);
    if (lane < TERM_RUN && piece < pieces)
        store4(args.output, row, 4 * piece, sum);
}
