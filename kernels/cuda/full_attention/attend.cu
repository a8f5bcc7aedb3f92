// A block attends for one tile of queries. One thread copies keys and values through a ring. Two
// warpgroups have 64 queries each, and take turns: one multiplies while the other makes its
// weights.
//
// Alone, the blocks would read about as fast as L2 can deliver. So a pair of them shares each tile:
// either fetches half of it, for both.
#include "arithmetic.cuh"
#include "cuda/cluster.cuh"

using namespace full;

namespace {

constexpr int ATTENDERS = 2 * WARPGROUP, THREADS = ATTENDERS + WARPGROUP, PAIR = 2;
constexpr int TURN = 1; // a named barrier; + warpgroup

// The slots hold keys and values in turn, from the last tile to the first.
template <typename Form>
struct ring {
    alignas(1024) uint8_t queries[Form::TILE_BYTES], tiles[Form::SLOTS][Form::TILE_BYTES];
    alignas(16) float key_scales[Form::SLOTS][KEY_GROUPS];
    mbarrier queries_in, filled[Form::SLOTS], emptied[Form::SLOTS];
};

__device__ __forceinline__ size_t own_head(const full_attention_args &args) {
    return (size_t)blockIdx.z * args.heads + blockIdx.y;
}

// The second block of the last pair may have no tile, and then repeats its neighbour's.
__device__ __forceinline__ size_t own_tile(const full_attention_args &args, const operands &given) {
    return own_head(args) * given.tiles + min((int)blockIdx.x, given.tiles - 1);
}

__device__ __forceinline__ void copy_to_pair(void *to, const void *from, uint32_t bytes,
                                             mbarrier &done) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(shared_address(&done)), "h"((uint16_t)((1 << PAIR) - 1))
                 : "memory");
}

// These waits are the whole block's deadline. The last keep it until its neighbour has arrived at
// its barriers for the last time.
template <typename Form>
__device__ void run_copier(const full_attention_args &args, const operands &given,
                           ring<Form> &space) {
    constexpr int BYTES = Form::TILE_BYTES, SCALE_BYTES = sizeof space.key_scales[0];
    space.queries_in.arrive_expecting(BYTES);
    copy_bulk_kept(space.queries, given.queries + own_tile(args, given) * BYTES, BYTES,
                   space.queries_in);
    int share = blockIdx.x % PAIR * (BYTES / PAIR);
    ring_cursor<Form::SLOTS> cursor;
#pragma unroll 1
    for (int i = 2 * given.tiles - 1; i >= 0; i--, cursor.advance()) {
        size_t tile = own_head(args) * given.tiles + i / 2;
        bool of_keys = i % 2, with_scales = Form::SCALED && of_keys;
        mbarrier &filled = space.filled[cursor.slot];
        space.emptied[cursor.slot].wait(cursor.parity ^ 1);
        filled.arrive_expecting(BYTES + (with_scales ? SCALE_BYTES : 0));
        copy_to_pair(space.tiles[cursor.slot] + share,
                     (of_keys ? given.keys : given.values) + tile * BYTES + share, BYTES / PAIR,
                     filled);
        if (with_scales)
            copy_bulk_kept(space.key_scales[cursor.slot], given.key_scales + tile * KEY_GROUPS,
                           SCALE_BYTES, filled);
    }
#pragma unroll 1
    for (int i = 0; i < Form::SLOTS; i++, cursor.advance())
        space.emptied[cursor.slot].wait(cursor.parity ^ 1);
}

template <typename Form>
struct attender {
    ring<Form> &space;
    int warpgroup;
    ring_cursor<Form::SLOTS> cursor;
    Form form;

    __device__ __forceinline__ int next_slot() {
        int slot = cursor.slot;
        space.filled[slot].wait_watched(cursor.parity);
        cursor.advance();
        return slot;
    }

    // A lane for each block of the pair.
    __device__ __forceinline__ void release(int slot) {
        int lane = threadIdx.x % WARP;
        asm volatile("{ .reg .pred p; setp.lt.u32 p, %1, %2; "
                     "@p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
                         address_in_block(&space.emptied[slot], lane % PAIR)),
                     "r"(lane), "n"(PAIR)
                     : "memory");
    }

    __device__ __forceinline__ void end_turn() {
        arrive_at(TURN + 1 - warpgroup, ATTENDERS);
    }

    __device__ __forceinline__ void begin_turn() {
        wait_at(TURN + warpgroup, ATTENDERS);
    }

    __device__ __forceinline__ uint32_t tile_at(int slot) const {
        return shared_address(space.tiles[slot]);
    }

    // A turn is the start of both products. Each tile's values are added while the next is weighed.
    __device__ __forceinline__ void attend_in_bf16(uint64_t queries, int tiles, int last_keys) {
        int keys = next_slot();
        begin_turn();
        form.start_scores(queries, describe_swizzled(tile_at(keys)));
        end_turn();
        wait_for_products<0>();
        release(keys);
        form.template weigh<true>(last_keys);
        form.take_weights();
        int values = next_slot();
#pragma unroll 1
        while (--tiles) {
            keys = next_slot();
            begin_turn();
            form.start_scores(queries, describe_swizzled(tile_at(keys)));
            form.start_sums(tile_at(values));
            end_turn();
            wait_for_products<1>();
            release(keys);
            form.template weigh<false>(TILE);
            // Here, this wait also keeps the assembler from moving the next one above the weighing.
            int next_values = next_slot();
            wait_for_products<0>();
            release(values);
            values = next_values;
            pin(form.sums);
            form.take_weights();
        }
        form.start_sums(tile_at(values));
        wait_for_products<0>();
        release(values);
        pin(form.sums);
    }

    __device__ __forceinline__ float key_scale(int keys) const {
        return space.key_scales[keys][threadIdx.x % KEY_GROUPS];
    }

    // A turn is the weighing of a tile, which takes as long as both products. As each half is done,
    // its values start, and so do the next tile's scores, in the registers that it has freed.
    __device__ __forceinline__ void attend_in_8_bits(uint64_t queries, int tiles, int last_keys) {
        int keys = next_slot();
        float scale = key_scale(keys);
        form.start_scores(0, queries, describe_swizzled(tile_at(keys)));
        form.start_scores(1, queries, describe_swizzled(tile_at(keys)));
        wait_for_products<0>();
        release(keys);
        form.template find_peaks<true>(last_keys, scale);
        int values = next_slot();
        if (--tiles) {
            pass_on<true>(queries, values);
#pragma unroll 1
            while (--tiles)
                pass_on<false>(queries, values);
        }
        form.take_sums();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            form.template weigh<true>(half);
            form.start_sums(half, tile_at(values));
        }
        wait_for_products<0>();
        release(values);
        form.hold_kept();
        form.take_sums();
    }

    // From one tile's peaks to the next one's. `values` is its slot, and becomes the next one's.
    template <bool Ragged>
    __device__ __forceinline__ void pass_on(uint64_t queries, int &values) {
        int keys = next_slot();
        float scale = key_scale(keys);
        uint64_t described = describe_swizzled(tile_at(keys));
        begin_turn();
        form.take_sums();
        form.template weigh<Ragged>(0);
        form.start_scores(0, queries, described);
        form.start_sums(0, tile_at(values));
        form.template weigh<Ragged>(1);
        end_turn();
        form.start_scores(1, queries, described);
        form.start_sums(1, tile_at(values));
        wait_for_products<1>();
        release(keys);
        form.template find_peaks<false>(TILE, scale);
        int next_values = next_slot(); // as in BF16
        wait_for_products<0>();
        release(values);
        values = next_values;
    }

    __device__ __forceinline__ void attend(int tiles, int last_keys) {
        uint64_t queries =
            describe_swizzled(shared_address(space.queries) + warpgroup * BLOCK_BYTES / 2);
        if (warpgroup)
            end_turn();
        space.queries_in.wait_watched(0);
        if constexpr (Form::SCALED)
            attend_in_8_bits(queries, tiles, last_keys);
        else
            attend_in_bf16(queries, tiles, last_keys);
    }

    __device__ __forceinline__ void run(const full_attention_args &args, const operands &given) {
        int quarter = threadIdx.x % 4, query = threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4;
        if constexpr (Form::SCALED)
#pragma unroll
            for (int i = 0; i < 2; i++)
                form.query_scales[i] =
                    given.query_scales[own_tile(args, given) * TILE + query + 8 * i];
        attend(given.tiles, args.length - (given.tiles - 1) * TILE);

        const float2 *scales = reinterpret_cast<const float2 *>(given.value_scales) +
                               own_head(args) * Form::DIM / 2 + quarter;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float inverse = __fdividef(1, warp_sum<4>(form.state.totals[i]));
            int position = blockIdx.x * TILE + query + 8 * i;
            size_t row = (size_t)blockIdx.z * args.length + position;
            uint32_t *to = static_cast<uint32_t *>(args.output.data) +
                           head_start(args.output, row, blockIdx.y) / 2 + quarter;
            if (position < args.length)
#pragma unroll
                for (int j = 0; j < Form::DIM / 8; j++) {
                    float2 scale = Form::SCALED ? __ldcg(scales + 4 * j) : float2{1, 1};
                    to[4 * j] = pack_bf16(inverse * scale.x * form.sums[4 * j + 2 * i],
                                          inverse * scale.y * form.sums[4 * j + 2 * i + 1]);
                }
        }
    }
};

// Grid: tiles of queries, heads, sequences.
template <typename Form>
__global__ void __launch_bounds__(THREADS, 1)
    attend_fully(const __grid_constant__ full_attention_args args,
                 const __grid_constant__ operands given) {
    extern __shared__ panel panels[];
    auto &space = *reinterpret_cast<ring<Form> *>(panels);
    start_next();
    if (threadIdx.x < Form::SLOTS) {
        space.filled[threadIdx.x].init(1);
        space.emptied[threadIdx.x].init(PAIR * ATTENDERS / WARP);
        if (threadIdx.x == 0)
            space.queries_in.init(1);
        publish_barriers();
    }
    sync_cluster();
    wait_for_inputs();
    if (int warpgroup = warpgroup_index(); warpgroup < 2) {
        raise_registers<240>();
        attender<Form>{space, warpgroup}.run(args, given);
    } else {
        lower_registers<24>();
        if (threadIdx.x == ATTENDERS)
            run_copier(args, given, space);
    }
}

template <typename Form>
void launch_form(device *dev, const full_attention_args &args, const operands &given) {
    dim3 grid(ROUND_UP(given.tiles, PAIR), args.heads, args.sequences);
    launch(dev, attend_fully<Form>, {grid, THREADS, sizeof(ring<Form>), PAIR}, args, given);
}

} // namespace

void full::attend_tiles(device *dev, const full_attention_args &args, const operands &given) {
    (is_attention_quantised(&args) ? launch_form<in_8_bits>
     : args.head_dim == 64         ? launch_form<in_bf16<64>>
                                   : launch_form<in_bf16<128>>)(dev, args, given);
}
