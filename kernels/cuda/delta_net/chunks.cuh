// The delta net's leading rows, a chunk at a time on tensor cores. With a chunk's rows in Q, K and
// V, g the running products of its decays, G_ij = g_i / g_j for j <= i, and b its rates:
//   T = (I + the strictly lower part of diag(b) (K K^T * G))^-1 diag(b);   M = Q K^T * G
//   U = T (V - diag(g) K S);   O = diag(g) Q S + M U;   S <- g_last S + K^T diag(g_last / g) U
// The first line needs no state, so one kernel does it for all chunks at once. The second kernel
// takes each head through its chunks. Chunks end at multiples of CHUNK positions, and so at taps.
#pragma once

#include "delta_net.cuh"

constexpr int CHUNK = 64;

// From the first kernel to the second, in lines of 64 BF16. A head's lines of one kind are
// adjacent, and swizzled by their place in the chunk, so that one bulk copy makes a panel of them.
struct prepared_rows {
    enum { // a key head's kinds, and a value head's; the first three take two each
        QUERIES = 0,
        KEYS = 2,
        VALUES = 0,
        SOLVERS = 2,
        MIXERS,
        KINDS
    };
    uint16_t *of_key_heads,
        *of_value_heads; // [heads][KINDS][rows]; a solver is a row of T, a mixer of M
    float *logs;         // [value heads][rows]: log g
    int rows;

    __device__ uint16_t *lines(uint16_t *all, int head, int kind, int index) const {
        return all + ((size_t)(head * KINDS + kind) * rows + index) * CHUNK;
    }

    // In the chunk that has these lines. Columns from CHUNK on are of the next kind.
    __device__ uint16_t *at(uint16_t *first, int row, int column) const {
        return first + ((size_t)(column / CHUNK) * rows + row) * CHUNK +
               (column % CHUNK ^ row % 8 * 8);
    }
};

__device__ __forceinline__ int chunk_rows(batch_row first) {
    return min(CHUNK - first.position % CHUNK, first.ahead + 1 - RING_SLACK);
}

void scan_chunks(device *dev, const delta_net_args &args, const prepared_rows &prepared);
