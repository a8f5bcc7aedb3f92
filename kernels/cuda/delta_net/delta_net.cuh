// The delta net's two forms, and what they share. A run's last RING_SLACK rows always go through
// the stepping kernel, which logs their updates. Those before them, its leading rows, are settled.
#pragma once

#include "cuda/attention/attention.cuh"

static inline bool is_tuned(const delta_net_args &args) {
    return args.queries.type == ELEMENT_BF16 && args.output.type == ELEMENT_BF16 &&
           args.shape.key_dim == DELTA_MOST_DIM && args.shape.value_dim == DELTA_MOST_DIM;
}

// The leading rows, on tensor cores.
bool can_chunk(const delta_net_args &args);
void run_chunks(device *dev, const delta_net_args &args);

// The rows that a block looks at.
struct row_range {
    int first, end, stride;

    // Sequences start at few rows, which are often adjacent, so the grid's y takes rows in turn.
    __device__ static row_range dealt(const batch &rows) {
        return {(int)blockIdx.y, rows.count, (int)gridDim.y};
    }
};

// visit(index, row) for each row that is_wanted(row). The block stays together, since every warp
// finds the same rows.
template <typename Test, typename Visit>
__device__ __forceinline__ void for_each_row(const batch &rows, row_range range, Test is_wanted,
                                             Visit visit) {
    for (int first = range.first; first < range.end; first += WARP * range.stride) {
        int own = first + threadIdx.x % WARP * range.stride;
        batch_row row = own < range.end ? load_row(rows, own) : batch_row{-1, 0, 0, 0};
#pragma unroll 1
        for (unsigned found = __ballot_sync(ALL_LANES, row.position >= 0 && is_wanted(row)); found;
             found &= found - 1) {
            int index = first + (__ffs(found) - 1) * range.stride;
            visit(index, load_row(rows, index));
        }
    }
}

__device__ __forceinline__ batch_row later_row(batch_row row, int steps) {
    return {row.position + steps, row.slot, row.back + steps, row.ahead - steps};
}

// `Tuned` stands for BF16 and heads of DELTA_MOST_DIM. A load that branches on its type or place
// ends before the next begins, so with these constant, a thread's loads are all in flight at once.
template <bool Tuned>
__device__ __forceinline__ delta_shape shape_of(const delta_net_args &args) {
    return Tuned
               ? delta_shape{args.shape.key_heads, args.shape.group, DELTA_MOST_DIM, DELTA_MOST_DIM}
               : args.shape;
}

template <bool Tuned>
__device__ __forceinline__ tensor typed(tensor rows) {
    return {rows.data, Tuned ? ELEMENT_BF16 : rows.type, rows.width};
}

// A warp's lanes have four channels each. Those past the head's give zeros.
template <bool Tuned>
struct convolver {
    static constexpr int BEFORE = DELTA_KERNEL - 1;
    delta_channels part;
    bool is_inside;
    int column;
    float4 kernels[4];

    __device__ convolver(const delta_net_args &args, delta_part which, int head)
        : part(delta_channels_of(&args, which, head)),
          is_inside(Tuned || 4 * (threadIdx.x % WARP) < part.count),
          column(is_inside ? 4 * (threadIdx.x % WARP) : 0) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            kernels[i] = floats4(part.kernel + (column + i) * DELTA_KERNEL);
    }

    // From BEFORE positions before the row's on. Those after `count` rows repeat the last.
    template <int Length>
    __device__ __forceinline__ void load(int index, batch_row row, int count,
                                         float4 (&inputs)[Length]) const {
#pragma unroll
        for (int i = 0; i < Length; i++) {
            int back = max(min(BEFORE - i, row.position), 1 - count);
            bool is_kept = i < BEFORE && back > row.back;
            tensor from = {is_kept ? part.ring.data : part.rows.data, typed<Tuned>(part.rows).type,
                           is_kept ? part.ring.width : part.rows.width};
            inputs[i] = load4(
                from, is_kept ? delta_input_place(row.slot, row.position - back) : index - back,
                (is_kept ? part.ring_column : part.column) + column);
        }
#pragma unroll
        for (int i = 0; i < Length; i++)
            if (!is_inside || (i < BEFORE && BEFORE - i > row.position))
                inputs[i] = {};
    }

    // Of four inputs, the oldest first.
    __device__ float4 result(const float4 *x) const {
        return silu4(convolve4(kernels, x));
    }

    __device__ void keep(int slot, int position, float4 input) const {
        if (is_inside)
            store4(typed<Tuned>(part.ring), delta_input_place(slot, position),
                   part.ring_column + column, input);
    }
};

static_assert(DELTA_KERNEL == 4 && DELTA_MOST_DIM == 4 * WARP);

// By a warp, like the next two.
__device__ __forceinline__ float4 with_length(float4 values, float length) {
    return length * rsqrtf(warp_sum(dot(values, values)) + DELTA_LENGTH_EPSILON) * values;
}

// Enters a row of the step in the ring that `row` names. A group's first head does for q and k.
__device__ __forceinline__ void keep_inputs(const delta_net_args &args, int head, int index,
                                            batch_row row) {
    if (row.position < 0 || row.ahead >= DELTA_INPUT_SLOTS)
        return;
    int column = 4 * (threadIdx.x % WARP);
#pragma unroll
    for (int i = 0; i <= DELTA_VALUES; i++) {
        delta_channels part = delta_channels_of(&args, (delta_part)i, head);
        if (column < part.count && (i == DELTA_VALUES || head % args.shape.group == 0))
            store4(part.ring, delta_input_place(row.slot, row.position), part.ring_column + column,
                   load4(part.rows, index, part.column + column));
    }
}

// A lane's part of a value head's results.
template <bool Tuned>
struct head_output {
    int head, column;
    bool is_inside;
    tensor output; // from the lane's first column on

    __device__ head_output(const delta_net_args &args, int head)
        : head(head), column(4 * (threadIdx.x % WARP)),
          is_inside(Tuned || column < args.shape.value_dim), output(typed<Tuned>(args.output)) {
        output.data = static_cast<char *>(output.data) +
                      (delta_output_column(&args, head) + column) * element_bytes(output.type);
    }

    __device__ float4 gain(const delta_net_args &args) const {
        return floats4(args.gain + (is_inside ? column : 0));
    }

    __device__ float4 gates(const delta_net_args &args, int index) const {
        return load4(typed<Tuned>(args.gates), index,
                     head * shape_of<Tuned>(args).value_dim + (is_inside ? column : 0));
    }

    // The gain times the activated gates.
    __device__ static float4 factors(const delta_net_args &args, float4 gain, float4 gates) {
        return gain * sigmoid4(gates) * (args.silu_gates ? gates : float4{1, 1, 1, 1});
    }

    // By a warp. `values` are zeros past the head's.
    __device__ void store(const delta_net_args &args, int index, float4 values,
                          float4 factors) const {
        float mean = warp_sum(dot(values, values)) * (1.0f / shape_of<Tuned>(args).value_dim);
        if (is_inside)
            store4(output, index, 0, factors * (rsqrtf(mean + args.epsilon) * values));
    }
};

// The slot that is to have the state as it is after this row, or -1.
__device__ __forceinline__ int tapping_slot(const delta_net_args &args, int index) {
    return args.taps && args.taps[index].position >= 0 && !args.taps[index].ahead
               ? args.taps[index].slot
               : -1;
}
