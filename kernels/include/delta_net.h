// The gated delta net: linear attention whose state, a matrix for each head, sums up the prefix.
#pragma once

#include "batch.h"
#include "gated_streams.h"

enum {
    DELTA_KERNEL = 4, // positions of the convolution
    DELTA_INPUT_SLOTS = DELTA_KERNEL - 1 + RING_SLACK,
    DELTA_MOST_DIM = 128,
    // A longer log is written back less often, but is more to read and to replay in every step.
    DELTA_LOG = RING_SLACK + 4,
};

typedef struct delta_shape {
    int key_heads;
    int group;              // value heads to a key head
    int key_dim, value_dim; // multiples of 8, up to DELTA_MOST_DIM
} delta_shape;

// The queries, keys and values each pass a causal convolution and silu. For value head h, with the
// q and k of key head h / group scaled to unit length, and S first 0:
//   a = exp(-exp(decay_logs[h]) * softplus(decays[h] + decay_bias[h]));  b = sigmoid(rates[h])
//   S <- a S;  d = b (v - S^T k);  S <- S + k d^T;  o = S^T q / sqrt(key_dim)
//   output = gain * rms(o) * sigmoid(gates), or silu of them
// A run may start at any of the RING_SLACK positions before the end of the last, or at its end.
typedef struct delta_net_args {
    batch batch;
    const batch_row *taps; // as in forward_args; each ends a page, of a multiple of 64 positions
    delta_shape shape;
    tensor queries, keys, values, gates;                   // of one type
    tensor decays, rates;                                  // F32
    const float *query_kernel, *key_kernel, *value_kernel; // [channels][DELTA_KERNEL], oldest first
    const float *decay_logs, *decay_bias, *gain;
    float epsilon;
    bool silu_gates;
    bool tiled; // the output has head h at h % group * key_heads + h / group
    // What the convolution has seen, in the queries' type: [slots][DELTA_INPUT_SLOTS][key_heads][q,
    // k, then the group's v]. A position is at its remainder.
    void *inputs;
    float *states; // [slots][value heads][delta_state_floats]
    tensor output;
} delta_net_args;

// An update cannot be undone, so a head's S lags: it is that before position `settled`, and the
// updates since then wait in a log, at their remainders by DELTA_LOG. While `settled` is 0, S is 0
// and not stored. In order: `settled`, padded to 16 bytes; the log; S as [key_dim][value_dim].
// An update is k, d, and then a, padded likewise.
HOST_DEVICE int delta_update_floats(delta_shape shape) {
    return shape.key_dim + shape.value_dim + 4;
}

HOST_DEVICE size_t delta_state_floats(delta_shape shape) {
    return 4 + DELTA_LOG * delta_update_floats(shape) + shape.key_dim * shape.value_dim;
}

typedef struct delta_state {
    int32_t *settled;
    float *log, *matrix;
} delta_state;

HOST_DEVICE delta_state delta_state_of(const delta_net_args *args, int slot, int head) {
    delta_shape shape = args->shape;
    float *start = args->states + ((size_t)slot * shape.key_heads * shape.group + head) *
                                      delta_state_floats(shape);
    delta_state state = {(int32_t *)start, start + 4,
                         start + 4 + DELTA_LOG * delta_update_floats(shape)};
    return state;
}

// What is settled for a run from `start`. A slot's state means nothing at position 0.
HOST_DEVICE int delta_settled_before(int stored, int start) {
    return MAX(MIN(MAX(stored, start - DELTA_LOG), start), 0);
}

// And after it.
HOST_DEVICE int delta_settled_after(int settled, int start, int end) {
    return end - start > RING_SLACK || end - settled > DELTA_LOG ? end - RING_SLACK : settled;
}

HOST_DEVICE int delta_head_inputs(delta_shape shape) {
    return 2 * shape.key_dim + shape.group * shape.value_dim;
}

// One head's queries, keys or values, before the convolution.
typedef struct delta_channels {
    tensor rows, ring;
    int column, ring_column;
    int count;
    const float *kernel; // of the first
} delta_channels;

typedef enum delta_part {
    DELTA_QUERIES,
    DELTA_KEYS,
    DELTA_VALUES
} delta_part;

// Those that value head `head` uses.
HOST_DEVICE delta_channels delta_channels_of(const delta_net_args *args, delta_part part,
                                             int head) {
    delta_shape shape = args->shape;
    bool is_value = part == DELTA_VALUES;
    int key_head = head / shape.group;
    delta_channels own;
    own.rows = is_value ? args->values : part == DELTA_KEYS ? args->keys : args->queries;
    own.ring = own.rows;
    own.ring.data = args->inputs;
    own.ring.width = shape.key_heads * delta_head_inputs(shape);
    own.count = is_value ? shape.value_dim : shape.key_dim;
    own.column = (is_value ? head : key_head) * own.count;
    own.ring_column = key_head * delta_head_inputs(shape) + (int)part * shape.key_dim +
                      (is_value ? head % shape.group * shape.value_dim : 0);
    own.kernel = is_value             ? args->value_kernel
                 : part == DELTA_KEYS ? args->key_kernel
                                      : args->query_kernel;
    own.kernel += (size_t)own.column * DELTA_KERNEL;
    return own;
}

HOST_DEVICE size_t delta_input_place(int slot, int position) {
    return (size_t)slot * DELTA_INPUT_SLOTS + position % DELTA_INPUT_SLOTS;
}

// Of the decays or the rates.
HOST_DEVICE float delta_scalar(tensor scalars, int row, int head) {
    return ((const float *)scalars.data)[(size_t)row * scalars.width + head];
}

// log a.
HOST_DEVICE float delta_log_decay(const delta_net_args *args, int row, int head) {
    float raw = delta_scalar(args->decays, row, head) + args->decay_bias[head];
    return -expf(args->decay_logs[head]) * (raw > 20 ? raw : log1pf(expf(raw)));
}

HOST_DEVICE float delta_gate(const delta_net_args *args, float raw) {
    return args->silu_gates ? gate_silu(raw) : sigmoid(raw);
}

HOST_DEVICE int delta_output_column(const delta_net_args *args, int head) {
    delta_shape shape = args->shape;
    return (args->tiled ? head % shape.group * shape.key_heads + head / shape.group : head) *
           shape.value_dim;
}

#define DELTA_LENGTH_EPSILON 1e-6f // under the root of a query's or key's length
