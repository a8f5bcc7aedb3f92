// Wide sparse attention's loader: it finds, gathers and unpacks the entries.
#pragma once

#include "sparse_wide_job.cuh"

namespace sparse_wide {

// How many of a row's tiles are the block's.
__device__ inline int own_tiles(const entry_list &list) {
    return (unsigned)(CEIL_DIV(list.length, TILE) + gridDim.z - 1 - blockIdx.z) / gridDim.z;
}

// Finds the warp's entries of the block's tiles from `first` on, with the loads of each kind side
// by side. An empty place gets the row's own entry, to be masked.
__device__ inline void look_up(const entry_list &list, workspace &space, int first) {
    constexpr int EACH = LOOKED_UP / 2;
    int lane = threadIdx.x % WARP,
        own = lane / WARP_LINES * TILE + own_warp() * WARP_LINES + lane % WARP_LINES;
    int place = ((first + lane / WARP_LINES) * gridDim.z + blockIdx.z) * TILE + own % TILE;
    int indices[EACH], pages[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++)
        indices[i] = list.index_at(place + 2 * TILE * i * gridDim.z);
#pragma unroll
    for (int i = 0; i < EACH; i++)
        pages[i] = list.page_of(indices[i]);
    const char *in_window = list.in_window(place);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const char *entry = list.holds(indices[i]) ? list.in_page(pages[i], indices[i])
                            : i                    ? nullptr
                                                   : in_window;
        (&space.found[2 * i][0])[own] = entry ? entry : list.own_entry();
        uint32_t bits = __ballot_sync(ALL_LANES, entry != nullptr);
        if (lane < 2)
            space.found_present[2 * i + lane][own_warp()] = bits >> lane * WARP_LINES;
    }
    __syncwarp();
}

// A quarter of an entry: a slice of each panel. Entries straddle sectors, so they are read through
// L1, which joins the requests for one line. It has room for only half a tile's.
struct entry_quarter {
    uint4 pieces[PANELS + 1];
    uint32_t scales[2];

    __device__ void load(const char *from, int half) {
        auto *entry = reinterpret_cast<const packed_entry *>(from);
        int quarter = threadIdx.x % 4;
        scales[half] = __ldca(reinterpret_cast<const uint32_t *>(entry->scales) + half);
#pragma unroll
        for (int i = HALF * half; i < HALF + (HALF + 1) * half; i++)
            pieces[i] = __ldca(i < CODED_GROUPS
                                   ? reinterpret_cast<const uint4 *>(entry->codes) + 4 * i + quarter
                                   : reinterpret_cast<const uint4 *>(entry->rotated) + 2 * quarter +
                                         i - CODED_GROUPS);
    }

    __device__ slice unpack(int i) const {
        return i < CODED_GROUPS
                   ? slice_of_codes(pieces[i], scales[i / HALF] >> 8 * (i % HALF) & 0xff)
                   : slice_of_bf16(pieces[i], pieces[i + 1]);
    }
};

// Passes on `count` tiles that have been looked up. `sent` counts all that the block has had.
__device__ inline void send_tiles(workspace &space, int count, bool ends_row, unsigned &sent) {
    entry_quarter quarters[2];
    auto load = [&](int tile, int half) {
        quarters[0].load(space.found[tile][own_line()], half);
        quarters[1].load(space.found[tile][own_line() + 8], half);
    };
    load(0, 0);
    load(0, 1);
    for (int tile = 0; tile < count; tile++, sent++) {
        int buffer = sent % 2;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (sent >= 2)
                wait_at(EMPTIED + 2 * half + buffer, 2 * WARPGROUP);
            if (half && threadIdx.x % WARP == 0)
                space.present[buffer][own_warp()] = space.found_present[tile][own_warp()];
            if (half && threadIdx.x % WARPGROUP == 0)
                space.last[buffer] = ends_row && tile + 1 == count;
#pragma unroll
            for (int i = 2 * HALF * half; i < 2 * HALF * (half + 1); i++)
                store_slice(space.entries[buffer][i / 2], own_line() + i % 2 * 8,
                            quarters[i % 2].unpack(i / 2));
            arrive_at(FILLED + 2 * half + buffer, 2 * WARPGROUP);
            if (tile + 1 < count)
                load(tile + 1, half);
        }
    }
}

__device__ inline void run_loader(const sparse_attention_args &args, workspace &space) {
    unsigned sent = 0;
    for (int row_index = blockIdx.x; row_index < args.batch.count; row_index += gridDim.x)
        for (int first = 0, left = 1; left > 0; first += LOOKED_UP) {
            entry_list list(args, row_index);
            int tiles = __shfl_sync(ALL_LANES, own_tiles(list) - first, 0);
            look_up(list, space, first);
            left = tiles - LOOKED_UP;
            send_tiles(space, min(tiles, LOOKED_UP), left <= 0, sent);
        }
    for (int i = 0; i<4; i += sent> 1 ? 1 : 2)
        wait_at(EMPTIED + i, 2 * WARPGROUP);
}

} // namespace sparse_wide
