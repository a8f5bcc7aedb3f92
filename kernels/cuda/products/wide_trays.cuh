// A long tile's outputs can leave through trays in shared memory, in whole lines, while the next
// tile is multiplied. A warp alone has only 16 to 64 bytes of each token, which are slow to store.
#pragma once

#include "cuda/products/wide_store.cuh"

namespace wide {

template <typename Size>
__device__ __forceinline__ int tray_offset(int slot) {
    return Size::RING_BYTES - (TRAYS - slot) * TRAY_BYTES;
}

// Each token has `Lines` lines, and this thread's value(sum of row 0, of row 1, token) is at
// `byte`.
template <int Lines, typename Size, int Count, typename Value>
__device__ __forceinline__ void fill_lines(pipeline<Size> &line, int tokens, int byte,
                                           uint8_t *rings, ring_cursor<TRAYS> &trays,
                                           const float (&sums)[Count], Value value) {
    constexpr int TOKENS = TRAY_BOXES / Lines * BOX_TOKENS;
    int own = threadIdx.x % 4 * 2;
    int place = byte / LINE_BYTES * BOX_BYTES + (chunk_offset(own, 0) ^ byte % LINE_BYTES);
#pragma unroll
    for (int first = 0; first < 2 * Count; first += TOKENS) {
        if (first >= tokens)
            return;
        uint8_t *tray = rings + tray_offset<Size>(trays.slot);
        line.tray_free[trays.slot].wait_watched(trays.parity ^ 1);
#pragma unroll
        for (int token = 0; token < TOKENS; token += 8) {
            if (token % BOX_TOKENS == 0 && first + token >= tokens)
                break;
#pragma unroll
            for (int e = 0; e < 2; e++) {
                int i = (first + token) / 2 + e;
                auto made = value(sums[i], sums[i + 2], first + token + own + e);
                *reinterpret_cast<decltype(made) *>(tray + (place ^ chunk_offset(e, 0)) +
                                                    token / BOX_TOKENS * Lines * BOX_BYTES +
                                                    token % BOX_TOKENS * LINE_BYTES) = made;
            }
        }
        publish_shared();
        line.tray_full[trays.slot].arrive();
        trays.advance();
    }
}

template <typename Size, int Count>
__device__ __forceinline__ void fill_trays(const work &all, pipeline<Size> &line, const tile &part,
                                           const job &task, const float *pick_weights,
                                           uint8_t *rings, ring_cursor<TRAYS> &trays,
                                           const float (&sums)[Count]) {
    int tokens = uniform(part.tokens), row = own_row(all.gated, 0);
    if (all.gated)
        fill_lines<1>(line, tokens, 2 * row, rings, trays, sums,
                      [&](float gate, float up, int token) {
                          return hidden_value(gate, up, all.limit, pick_weights[token]);
                      });
    else if (task.output.type == ELEMENT_BF16)
        fill_lines<2>(line, tokens, 2 * (row & ~1), rings, trays, sums,
                      [&](float a, float b, int) { return bf16_pair(a, b, row & 1); });
    else
        fill_lines<4>(line, tokens, 4 * (row & ~1), rings, trays, sums,
                      [&](float a, float b, int) { return f32_pair(a, b, row & 1); });
}

// The box that starts at a tile's `token`. A routed job's map has BOX_TOKENS rows and starts as
// many before its output, so that the rows of a party's last box that are another's can fall past
// its end.
__device__ __forceinline__ box output_box(const work_with_trays &all, const tile &part, int token,
                                          size_t row_bytes, int line) {
    if (part.job < all.dense_jobs)
        return {&all.output_maps[part.job], nullptr, part.first_token + token, line};
    int wanted = min(part.tokens - token, BOX_TOKENS);
    return {&all.output_maps[part.job],
            reinterpret_cast<const void *>((part.first_token + token + wanted) * row_bytes),
            BOX_TOKENS - wanted, line};
}

template <typename Size>
__device__ __forceinline__ void empty_trays(const work_with_trays &all, pipeline<Size> &line,
                                            const uint8_t *rings) {
    ring_cursor<TRAYS> trays;
    for_each_tile(all, line, [&](const tile &part, const job &task, auto) {
        if (!task.by_tray)
            return;
        int size = element_bytes(task.output.type), lines = all.gated ? 1 : size;
        int row_bytes = task.output.width * size, first_line = part.first_row * size / LINE_BYTES;
        for (int first = 0, tokens = uniform(part.tokens); first < tokens;
             first += TRAY_BOXES / lines * BOX_TOKENS, trays.advance()) {
            line.tray_full[trays.slot].wait_watched(trays.parity);
            if (threadIdx.x % WARP == 0) {
#pragma unroll 1
                for (int i = 0; i < TRAY_BOXES; i++) {
                    int token = first + (i >> lines / 2) * BOX_TOKENS,
                        at = first_line + (i & lines - 1);
                    if (token < tokens && at * LINE_BYTES < row_bytes)
                        store_box(output_box(all, part, token, row_bytes, at),
                                  rings + tray_offset<Size>(trays.slot) + i * BOX_BYTES);
                }
                finish_storing();
                line.tray_free[trays.slot].arrive();
            }
            __syncwarp();
        }
    });
}

} // namespace wide
