// A span is some adjacent rows, which with their heads of one KV head are up to 128 queries. One
// kernel lists the blocks that its rows see, and the other multiplies them all on wgmma and masks
// the logits. Were the rows' picks all different, that would take about as long as a row at a time.
#include "together.cuh"

#include "cuda/attention/instructions.cuh"
#include "cuda/attention/panel.cuh"

namespace {

constexpr int DIM = TOGETHER_DIM, PANELS = DIM / 64, TILE = 64, SLOTS = 5;
constexpr int ATTENDERS = 2 * WARPGROUP, THREADS = ATTENDERS + WARPGROUP;
constexpr int QUERIES = 128, MOST_SPAN = 16; // a token's viewers are 16 bits
constexpr int LIST_THREADS = 256, WINDOW_BLOCKS = 4096;
constexpr int QUERIES_BARRIER = 1; // + warpgroup

struct seen_block {
    int block;
    unsigned viewers; // a bit for each row of the span
};

// A list for each sequence in each span, under its first row there.
struct block_lists {
    int span, group;
    seen_block *blocks; // [rows][pick_count + 1]
    int *lengths;       // [rows]
};

// The rows of one sequence in a span.
struct run {
    int index, place, count; // of the first: in the batch, and in the span
    batch_row first;

    __device__ seen_block *list(const block_attention_args &args, const block_lists &lists) const {
        return lists.blocks + (size_t)index * (args.pick_count + 1);
    }
};

__device__ __forceinline__ int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

// Later rows come first, as they take longest.
__device__ int first_of_span(const block_lists &lists) {
    return (gridDim.y - 1 - blockIdx.y) * lists.span;
}

template <typename Visit>
__device__ __forceinline__ void for_each_run(const batch &rows, const block_lists &lists,
                                             Visit visit) {
    int begin = first_of_span(lists), end = min(begin + lists.span, rows.count);
#pragma unroll 1
    for (int index = begin, count; index < end; index += count) {
        batch_row first = load_row(rows, index);
        count = uniform(min(first.ahead + 1, end - index));
        if (uniform(first.position) >= 0)
            visit(run{index, index - begin, count, first});
    }
}

__device__ void mark_viewers(const block_attention_args &args, const run &rows, int window,
                             unsigned *viewers) {
    for (int row = threadIdx.x / WARP; row < rows.count; row += LIST_THREADS / WARP) {
        int position = rows.first.position + row;
        int seen = CEIL_DIV(seen_tokens(position, args.pick_count), BLOCK_TOKENS);
        const int32_t *picks = args.picks + (size_t)(rows.index + row) * args.pick_count;
#pragma unroll 4
        for (int i = threadIdx.x % WARP; i < seen; i += WARP) {
            int first = seen_position(position, picks, args.pick_count, i * BLOCK_TOKENS);
            if (unsigned at = first / BLOCK_TOKENS - window; at < WINDOW_BLOCKS)
                atomicOr(viewers + at, 1u << (rows.place + row));
        }
    }
}

// Appends the window's blocks that have viewers, in rising order, and gives their number.
__device__ int append_seen(const unsigned *viewers, int window, seen_block *list) {
    constexpr int WARPS = LIST_THREADS / WARP, EACH = WINDOW_BLOCKS / WARPS;
    __shared__ int of_warp[WARPS];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, first = warp * EACH + lane, own = 0;
    for (int at = first; at < first + EACH; at += WARP)
        own += __popc(__ballot_sync(ALL_LANES, viewers[at]));
    if (lane == 0)
        of_warp[warp] = own;
    __syncthreads();
    list += __reduce_add_sync(ALL_LANES, lane < warp ? of_warp[lane] : 0);
    for (int at = first; at < first + EACH; at += WARP) {
        unsigned found = __ballot_sync(ALL_LANES, viewers[at]);
        if (viewers[at])
            list[__popc(found & ((1u << lane) - 1))] = {window + at, viewers[at]};
        list += __popc(found);
    }
    return __reduce_add_sync(ALL_LANES, lane < WARPS ? of_warp[lane] : 0);
}

// Grid: 1, then spans.
__global__ void __launch_bounds__(LIST_THREADS)
    list_seen_blocks(const __grid_constant__ block_attention_args args, block_lists lists) {
    __shared__ unsigned viewers[WINDOW_BLOCKS];
    start_next();
    wait_for_inputs();
    for_each_run(args.batch, lists, [&](const run &rows) {
        int length = 0, last = (rows.first.position + rows.count - 1) / BLOCK_TOKENS;
        for (int window = 0; window <= last; window += WINDOW_BLOCKS) {
            __syncthreads();
            for (int i = threadIdx.x; i < WINDOW_BLOCKS; i += LIST_THREADS)
                viewers[i] = 0;
            __syncthreads();
            mark_viewers(args, rows, window, viewers);
            __syncthreads();
            length += append_seen(viewers, window, rows.list(args, lists) + length);
        }
        if (threadIdx.x == 0)
            lists.lengths[rows.index] = length;
    });
}

// The slots hold a tile's keys and its values in turn.
struct workspace {
    panel queries[ATTENDERS / WARPGROUP][PANELS], tiles[SLOTS][PANELS];
    alignas(4) uint16_t viewers[SLOTS][TILE];
    mbarrier filled[SLOTS], emptied[SLOTS];
};

struct listed_token {
    int line;
    unsigned viewers;
};

__device__ listed_token find_token(const block_attention_args &args, const run &rows,
                                   const seen_block *list, int length, int token) {
    if (token >= length * BLOCK_TOKENS)
        return {};
    seen_block seen = list[token / BLOCK_TOKENS];
    int position = seen.block * BLOCK_TOKENS + token % BLOCK_TOKENS;
    int earlier_rows = max(position - rows.first.position, 0);
    unsigned viewers = seen.viewers & ~0u << (rows.place + earlier_rows);
    return {viewers
                ? token_line(&args.batch, &args.cache, rows.index, rows.first, blockIdx.x, position)
                : 0,
            viewers};
}

// A warp copies 16 tokens, each of which one lane has found. Those that nobody sees become zeros,
// as the cache may hold NaN there.
__device__ void copy_tile(panel (&to)[PANELS], const uint4 *pieces, listed_token own) {
    int lane = threadIdx.x % WARP, first = threadIdx.x % WARPGROUP / WARP * 16;
    int own_line = own.viewers ? own.line : -1;
#pragma unroll 8
    for (int i = 0; i < 16; i++) {
        int line = __shfl_sync(ALL_LANES, own_line, i);
        copy_async_or_zero(shared_address(&to[lane / 8].chunk(first + i, lane % 8)),
                           pieces + (size_t)max(line, 0) * (2 * DIM / 8) + lane, line >= 0);
    }
}

// These waits are the whole block's deadline.
__device__ void run_copier(const block_attention_args &args, const block_lists &lists,
                           workspace &space) {
    int lane = threadIdx.x % WARP, token = threadIdx.x % WARPGROUP / WARP * 16 + lane % 16;
    ring_cursor<SLOTS> cursor;
    for_each_run(args.batch, lists, [&](const run &rows) {
        const seen_block *list = rows.list(args, lists);
        int length = lists.lengths[rows.index];
        listed_token own = find_token(args, rows, list, length, token);
#pragma unroll 1
        for (int first = 0; first < length * BLOCK_TOKENS; first += TILE) {
#pragma unroll 1
            for (int half = 0; half < 2; half++, cursor.advance()) {
                space.emptied[cursor.slot].wait(cursor.parity ^ 1);
                copy_tile(space.tiles[cursor.slot],
                          static_cast<const uint4 *>(args.cache.tokens) + half * DIM / 8, own);
                if (lane < 16)
                    space.viewers[cursor.slot][token] = own.viewers;
                space.filled[cursor.slot].arrive_after_copies();
                space.filled[cursor.slot].arrive();
            }
            own = find_token(args, rows, list, length, first + TILE + token);
        }
    });
    for (int i = 0; i < SLOTS; i++, cursor.advance())
        space.emptied[cursor.slot].wait(cursor.parity ^ 1);
}

// sums = a b, or += if `adding`, in BF16, with both from columns().
__device__ __forceinline__ void multiply_bf16_panels(panel_sums &sums, uint64_t a, uint64_t b,
                                                     bool adding) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %34, 0; "
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" OPERANDS_32
                 "}, %32, %33, p, 1, 1, 0, 0; }"
                 : SUMS_32(sums)
                 : "l"(a), "l"(b), "r"((int)adding));
}

// Thread (g, t) = (lane / 4, lane % 4) has parts of its warp's queries g and g + 8.
struct running_softmax {
    float sums[2][DIM / 4] = {};                           // for each half of the values
    float peaks[2] = {NO_LOGIT, NO_LOGIT}, totals[2] = {}; // totals are the thread's own

    __device__ __forceinline__ void weigh(panel_sums &logits, float scale,
                                          uint4 (&weights)[TILE / 16]) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float highest = -INFINITY, added = 0;
#pragma unroll
            for (int k = 0; k < TILE / 4; k++)
                highest = fmaxf(highest, logits[k / 2 * 4 + 2 * i + k % 2]);
            float peak = fmaxf(peaks[i], scale * warp_max<4>(highest));
            float kept = fast_exp2(peaks[i] - peak);
            peaks[i] = peak;
#pragma unroll
            for (int k = 0; k < TILE / 4; k++) {
                float &logit = logits[k / 2 * 4 + 2 * i + k % 2];
                added += logit = fast_exp2(fmaf(logit, scale, -peak));
            }
            totals[i] = totals[i] * kept + added;
#pragma unroll
            for (int k = 0; k < DIM / 4; k++)
                sums[k / 32][k % 32 / 2 * 4 + 2 * i + k % 2] *= kept;
        }
#pragma unroll
        for (int i = 0; i < TILE / 16; i++) {
            auto pair = [&](int j) {
                return pack_bf16(logits[8 * i + 2 * j], logits[8 * i + 2 * j + 1]);
            };
            weights[i] = {pair(0), pair(1), pair(2), pair(3)};
            pin(weights[i]);
        }
    }

    __device__ __forceinline__ void add_values(const uint4 (&weights)[TILE / 16], uint64_t values) {
        pin(sums[0]);
        pin(sums[1]);
        begin_multiplying();
#pragma unroll
        for (int i = 0; i < 2 * TILE / 16; i++)
            multiply_fragments<OVER_ROWS>(sums[i % 2], weights[i / 2],
                                          advance_rows(advance(values, i % 2 * 2, 0), i / 2), true);
        finish_multiplying();
        pin(sums[0]);
        pin(sums[1]);
    }

    // Of query g + 8 i. The pointers are to this thread's first pair.
    __device__ __forceinline__ void store(int i, float scale, const uint32_t *gates,
                                          uint32_t *to) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t pairs[DIM / 16];
#pragma unroll
            for (int j = 0; j < DIM / 16; j++)
                pairs[j] = gates[half * DIM / 4 + 4 * j];
#pragma unroll
            for (int j = 0; j < DIM / 16; j++) {
                float2 gate = unpack_bf16(pairs[j]);
                const float *own = &sums[half][4 * j + 2 * i];
                to[half * DIM / 4 + 4 * j] =
                    pack_bf16(__fdividef(scale * own[0], 1 + __expf(-gate.x)),
                              __fdividef(scale * own[1], 1 + __expf(-gate.y)));
            }
        }
    }
};

struct attender {
    const block_attention_args &args;
    const block_lists &lists;
    workspace &space;
    int warpgroup;
    ring_cursor<SLOTS> cursor;

    // Where a query's head starts in rows of `each` elements a head, in pairs.
    __device__ uint32_t *head_of(tensor rows, int each, int query) const {
        size_t row = min(first_of_span(lists) + query / lists.group, args.batch.count - 1);
        int head = blockIdx.x * lists.group + query % lists.group;
        return static_cast<uint32_t *>(rows.data) + (row * rows.width + head * each) / 2;
    }

    __device__ void load_queries() {
        int lane = threadIdx.x % WARP, first = threadIdx.x / WARP * 16;
#pragma unroll 1
        for (int query = first; query < first + 16; query++)
            copy_async<16>(
                shared_address(&space.queries[warpgroup][lane / 8].chunk(query % 64, lane % 8)),
                head_of(args.queries, 2 * DIM, query) + 4 * lane);
        commit_copies();
        wait_for_copies<0>();
        publish_shared();
        wait_at(QUERIES_BARRIER + warpgroup, WARPGROUP);
    }

    __device__ __forceinline__ int next_slot() {
        int slot = uniform(cursor.slot);
        space.filled[slot].wait_watched(cursor.parity);
        cursor.advance();
        publish_shared();
        return slot;
    }

    // `own_bits` are those of the thread's two queries among a token's viewers.
    __device__ __forceinline__ void find_logits(panel_sums &logits, const unsigned (&own_bits)[2]) {
        int slot = next_slot();
        uint64_t queries = space.queries[warpgroup][0].columns(),
                 keys = space.tiles[slot][0].columns();
        pin(logits);
        begin_multiplying();
#pragma unroll
        for (int i = 0; i < DIM / 16; i++)
            multiply_bf16_panels(logits, advance(queries, i / 4, i % 4),
                                 advance(keys, i / 4, i % 4), i > 0);
        commit_products();
        uint32_t viewers[TILE / 8];
#pragma unroll
        for (int j = 0; j < TILE / 8; j++)
            viewers[j] =
                reinterpret_cast<const uint32_t *>(space.viewers[slot])[4 * j + threadIdx.x % 4];
        wait_for_products<0>();
        pin(logits);
        space.emptied[slot].arrive();
#pragma unroll
        for (int k = 0; k < TILE / 2; k++)
            logits[k] = viewers[k / 4] & own_bits[k / 2 % 2] << k % 2 * 16 ? logits[k] : -INFINITY;
    }

    __device__ __forceinline__ void attend(const run &rows) {
        int query = threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4;
        auto bit_of = [&](int own) {
            unsigned row = own / lists.group - rows.place;
            return row < rows.count ? 1u << (rows.place + row) : 0;
        };
        const unsigned own_bits[] = {bit_of(query), bit_of(query + 8)};
        running_softmax running;
        panel_sums logits = {};
#pragma unroll 1
        for (int left = uniform(lists.lengths[rows.index]); left > 0; left -= TILE / BLOCK_TOKENS) {
            find_logits(logits, own_bits);
            uint4 weights[TILE / 16];
            running.weigh(logits, LOG2_E * args.scale, weights);
            int slot = next_slot();
            running.add_values(weights, space.tiles[slot][0].rows());
            space.emptied[slot].arrive();
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float total = warp_sum<4>(running.totals[i]);
            if (own_bits[i])
                running.store(i, total == 0 ? 0 : __fdividef(1, total),
                              head_of(args.queries, 2 * DIM, query + 8 * i) + DIM / 2 +
                                  threadIdx.x % 4,
                              head_of(args.output, DIM, query + 8 * i) + threadIdx.x % 4);
            __syncwarp();
        }
    }
};

// Grid: KV heads, then spans.
__global__ void __launch_bounds__(THREADS, 1)
    attend_spans(const __grid_constant__ block_attention_args args,
                 const __grid_constant__ block_lists lists) {
    extern __shared__ panel panels[];
    workspace &space = *reinterpret_cast<workspace *>(panels);
    start_next();
    if (threadIdx.x < SLOTS) {
        space.filled[threadIdx.x].init(2 * WARPGROUP); // each thread's copies, and its store
        space.emptied[threadIdx.x].init(ATTENDERS);
        publish_barriers();
    }
    __syncthreads();
    wait_for_inputs();
    if (int warpgroup = warpgroup_index(); warpgroup < 2) {
        raise_registers<224>();
        attender own = {args, lists, space, warpgroup};
        own.load_queries();
        for_each_run(
            args.batch,
            lists, [&](const run &rows) __attribute__((always_inline)) { own.attend(rows); });
    } else {
        lower_registers<56>();
        run_copier(args, lists, space);
    }
}

int span_for(int group) {
    return MIN(QUERIES / group, MOST_SPAN);
}

} // namespace

// With fewer spans most SMs would stand idle.
bool pays_together(const device *dev, const block_attention_args &args, int group) {
    return !args.cache.draft_tokens && args.batch.max_run >= 4 * MOST_SPAN &&
           args.output.type == ELEMENT_BF16 &&
           2 * args.batch.count * args.cache.kv_heads >= span_for(group) * multiprocessors(dev);
}

void attend_together(device *dev, const block_attention_args &args, int group) {
    size_t rows = args.batch.count;
    block_lists lists = {span_for(group), group, nullptr, nullptr};
    if (!SCRATCH(dev, {&lists.blocks, rows * (args.pick_count + 1) * sizeof(seen_block)},
                 {&lists.lengths, rows * sizeof(int)}))
        return;
    int spans = CEIL_DIV(args.batch.count, lists.span);
    launch(dev, list_seen_blocks, {dim3(1, spans), LIST_THREADS}, args, lists);
    launch(dev, attend_spans, {dim3(args.cache.kv_heads, spans), THREADS, sizeof(workspace)}, args,
           lists);
}
