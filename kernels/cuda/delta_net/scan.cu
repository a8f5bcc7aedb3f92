// Takes a head through a run's chunks. Two warpgroups have half of its state each, and multiply on
// wgmma. A third norms, gates and stores the outputs, and one more warp fetches the chunks.
#include "chunks.cuh"

#include "cuda/attention/instructions.cuh"
#include "cuda/attention/panel.cuh"

namespace {

constexpr int DIM = DELTA_MOST_DIM, STAGES = 3, STEPS = CHUNK / 16;
constexpr int MULTIPLIERS = 2 * WARPGROUP, THREADS = MULTIPLIERS + 2 * WARPGROUP;
constexpr int WARP_ROWS = CHUNK / (WARPGROUP / WARP); // of outputs

// In the order of their kinds. Rows past the chunk's are zeros.
struct chunk_stage {
    panel queries[2], keys[2], values[2], solvers, mixers;
};

// g, and g_last / g. Past the chunk's rows, g is the last one's.
struct chunk_decays {
    alignas(8) float since_start[CHUNK], until_end[CHUNK];
};

using chunk_outputs = float[CHUNK][DIM + 4];

struct workspace {
    chunk_stage stages[STAGES];
    alignas(16) chunk_outputs outputs;
    chunk_decays decays[STAGES];
    mbarrier filled[STAGES], emptied[STAGES], outputs_full, outputs_free;
};

// A run's chunks in turn.
struct chunk_cursor {
    int index;
    batch_row row;

    __device__ bool is_left() const {
        return row.ahead >= RING_SLACK;
    }

    __device__ void advance() {
        int count = chunk_rows(row);
        index += count;
        row = later_row(row, count);
    }
};

template <typename Visit>
__device__ __forceinline__ void for_each_run(const batch &rows, Visit visit) {
    for_each_row(
        rows, row_range::dealt(rows),
        [](batch_row row) { return !row.back && row.ahead >= RING_SLACK; },
        [&](int index, batch_row row) __attribute__((always_inline)) {
            // So that the compiler knows all lanes to take the same chunks.
            row.position = __shfl_sync(ALL_LANES, row.position, 0);
            row.ahead = __shfl_sync(ALL_LANES, row.ahead, 0);
            visit(chunk_cursor{index, row});
        });
}

// Sixteen columns of sums, as the left operand of the next product.
__device__ __forceinline__ void as_operand(uint4 &a, const float *s) {
    a = {pack_bf16(s[0], s[1]), pack_bf16(s[2], s[3]), pack_bf16(s[4], s[5]),
         pack_bf16(s[6], s[7])};
    pin(a);
}

// Every product is transposed, so that S^T is a left operand and stays in registers. A warp has 16
// of its rows, which are columns of the values.
struct transposed_state {
    float sums[DIM / 2];

    // Of the i-th sum of any product.
    __device__ static int column(int i) {
        return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    }

    __device__ static int value(int i) {
        return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + i / 2 % 2 * 8;
    }

    template <typename Visit>
    __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
        for (int i = 0; i < DIM / 2; i++)
            visit(sums[i], column(i), value(i));
    }

    __device__ __forceinline__ void load(delta_shape shape, delta_state state, int start) {
        int settled = __shfl_sync(ALL_LANES, delta_settled_before(*state.settled, start), 0);
        each([&](float &own, int k, int v) { own = settled ? state.matrix[k * DIM + v] : 0; });
#pragma unroll 1
        for (int position = settled; position < start; position++) {
            const float *update = state.log + position % DELTA_LOG * delta_update_floats(shape);
            each([&](float &own, int k, int v) {
                own = update[2 * DIM] * own + update[k] * update[DIM + v];
            });
        }
    }

    __device__ __forceinline__ void store(delta_state state) {
        each([&](float &own, int k, int v) { state.matrix[k * DIM + v] = own; });
    }

    // Q S and K S.
    __device__ __forceinline__ void recall(const chunk_stage &stage, panel_sums &results,
                                           panel_sums &recalled) {
        uint4 a[DIM / 16];
#pragma unroll
        for (int i = 0; i < DIM / 16; i++)
            as_operand(a[i], sums + 8 * i);
        pin(results);
        pin(recalled);
        begin_multiplying();
#pragma unroll
        for (int i = 0; i < DIM / 16; i++) {
            multiply_fragments(results, a[i], advance(stage.queries[0].columns(), i / 4, i % 4),
                               i > 0);
            multiply_fragments(recalled, a[i], advance(stage.keys[0].columns(), i / 4, i % 4),
                               i > 0);
        }
        finish_multiplying();
        pin(results);
        pin(recalled);
    }

    // U takes the place of K S, and Q S is decayed.
    __device__ __forceinline__ void solve(const chunk_stage &stage, const chunk_decays &decays,
                                          panel_sums &results, panel_sums &changes) {
        int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
        uint4 a[STEPS];
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint32_t values[4];
            const panel &own = stage.values[warp / 4];
            int row = 16 * step + lane % 8 + lane / 16 * 8, piece = warp % 4 * 2 + lane / 8 % 2;
            load_fragments<true>(values, shared_address(&own.chunks[row][piece ^ lane % 8]));
            float missing[8];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float2 pair = unpack_bf16(values[i / 2]);
                float kept = decays.since_start[column(8 * step + i)];
                missing[i] = (i % 2 ? pair.y : pair.x) - kept * changes[8 * step + i];
                results[8 * step + i] *= kept;
            }
            as_operand(a[step], missing);
        }
        pin(changes);
        begin_multiplying();
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            multiply_fragments(changes, a[step], advance(stage.solvers.columns(), 0, step),
                               step > 0);
        finish_multiplying();
        pin(changes);
    }

    __device__ __forceinline__ void apply(const chunk_stage &stage, const chunk_decays &decays,
                                          panel_sums &results, panel_sums &changes) {
        uint4 whole[STEPS], decayed[STEPS];
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            as_operand(whole[step], changes + 8 * step);
#pragma unroll
            for (int i = 8 * step; i < 8 * step + 8; i++)
                changes[i] *= decays.until_end[column(i)];
            as_operand(decayed[step], changes + 8 * step);
        }
        float decay = decays.since_start[CHUNK - 1];
        each([&](float &own, int, int) { own *= decay; });
        pin(results);
        pin(sums);
        begin_multiplying();
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            multiply_fragments(results, whole[step], advance(stage.mixers.columns(), 0, step),
                               true);
            multiply_fragments<OVER_ROWS>(sums, decayed[step],
                                          advance_rows(stage.keys[0].rows(), step), true);
        }
        finish_multiplying();
        pin(results);
        pin(sums);
    }
};

__device__ __forceinline__ void run_multiplier(const delta_net_args &args, workspace &space) {
    ring_cursor<STAGES> stage;
    int turn = 0;
    for_each_run(
        args.batch, [&](chunk_cursor chunk) __attribute__((always_inline)) {
            transposed_state state;
            state.load(args.shape, delta_state_of(&args, chunk.row.slot, blockIdx.x),
                       chunk.row.position);
#pragma unroll 1
            for (; chunk.is_left(); stage.advance(), turn ^= 1) {
                chunk.advance();
                int tap = tapping_slot(args, chunk.index - 1),
                    slot = __shfl_sync(ALL_LANES, stage.slot, 0);
                space.filled[slot].wait_watched(stage.parity);
                panel_sums results = {}, changes = {};
                state.recall(space.stages[slot], results, changes);
                state.solve(space.stages[slot], space.decays[slot], results, changes);
                state.apply(space.stages[slot], space.decays[slot], results, changes);
                publish_shared(); // or else the next copy can overtake this warp's loads
                space.emptied[slot].arrive();
                space.outputs_free.wait_watched(turn ^ 1);
#pragma unroll
                for (int i = 0; i < CHUNK / 2; i++)
                    space.outputs[state.column(i)][state.value(i)] = results[i];
                space.outputs_full.arrive();
#pragma unroll 1
                for (int i = 0; i < 2; i++)
                    if (int to = __shfl_sync(ALL_LANES,
                                             i                 ? tap
                                             : chunk.is_left() ? -1
                                                               : chunk.row.slot,
                                             0);
                        to >= 0)
                        state.store(delta_state_of(&args, to, blockIdx.x));
            }
        });
}

// By a warp.
__device__ void fetch_chunk(const delta_net_args &args, const prepared_rows &from,
                            chunk_cursor chunk, workspace &space, int slot) {
    constexpr int PANELS = sizeof(chunk_stage) / sizeof(panel), LINE_PIECES = LINE_BYTES / 16;
    int lane = threadIdx.x % WARP, count = chunk_rows(chunk.row), head = blockIdx.x;
    panel *panels = space.stages[slot].queries;
    const float *logs = from.logs + (size_t)head * from.rows + chunk.index;
    float last = logs[count - 1];
    const float own[] = {logs[min(lane, count - 1)], logs[min(WARP + lane, count - 1)]};
    if (lane < PANELS)
        copy_bulk_kept(
            panels + lane,
            lane < from.KINDS
                ? from.lines(from.of_key_heads, head / args.shape.group, lane, chunk.index)
                : from.lines(from.of_value_heads, head, lane - from.KINDS, chunk.index),
            count * LINE_BYTES, space.filled[slot]);
    for (int i = count * PANELS * LINE_PIECES + lane; i < CHUNK * PANELS * LINE_PIECES; i += WARP)
        panels[i / LINE_PIECES % PANELS].chunks[i / LINE_PIECES / PANELS][i % LINE_PIECES] =
            uint4{};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        space.decays[slot].since_start[i * WARP + lane] = __expf(own[i]);
        space.decays[slot].until_end[i * WARP + lane] = __expf(fminf(last - own[i], 0));
    }
    publish_shared();
    space.filled[slot].arrive_expecting(lane < PANELS ? count * LINE_BYTES : 0);
}

__device__ void run_fetcher(const delta_net_args &args, const prepared_rows &from,
                            workspace &space) {
    ring_cursor<STAGES> stage;
    for_each_run(args.batch, [&](chunk_cursor chunk) {
#pragma unroll 1
        for (; chunk.is_left(); chunk.advance(), stage.advance()) {
            space.emptied[stage.slot].wait(stage.parity ^ 1);
            fetch_chunk(args, from, chunk, space, stage.slot);
#pragma unroll 1
            for (int i = threadIdx.x % WARP; i < 2 * chunk_rows(chunk.row); i += WARP)
                prefetch_l2(static_cast<const uint16_t *>(args.gates.data) +
                            (size_t)(chunk.index + i / 2) * args.gates.width + blockIdx.x * DIM +
                            i % 2 * DIM / 2);
        }
    });
}

// Its waits are the whole block's deadline. Outputs show that both multipliers have read the
// state's old position. Rows past a chunk's repeat its last, so that no row needs a branch.
__device__ void run_storer(const delta_net_args &args, workspace &space) {
    constexpr int AT_ONCE = 2;
    int first = threadIdx.x % WARPGROUP / WARP * WARP_ROWS, turn = 0;
    head_output<true> output(args, blockIdx.x);
    settle(output.output.data);
    float4 gain = output.gain(args);
    const uint2 *all_gates =
        static_cast<const uint2 *>(args.gates.data) + (blockIdx.x * DIM + output.column) / 4;
    auto gates_at = [&](int index, int count, int i) {
        return all_gates[(unsigned)(index + min(first + i, count - 1)) *
                         ((unsigned)args.gates.width / 4)];
    };
    for_each_run(args.batch, [&](chunk_cursor chunk) {
        uint2 gates[WARP_ROWS]; // they are loaded a chunk ahead
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            gates[i] = gates_at(chunk.index, chunk_rows(chunk.row), i);
#pragma unroll 1
        for (; chunk.is_left(); turn ^= 1) {
            int index = chunk.index, count = chunk_rows(chunk.row);
            chunk.advance();
            int tap = tapping_slot(args, chunk.index - 1),
                next_count = max(chunk_rows(chunk.row), 1);
            space.outputs_full.wait(turn);
#pragma unroll
            for (int group = 0; group < WARP_ROWS; group += AT_ONCE) {
                float4 values[AT_ONCE], factors[AT_ONCE];
#pragma unroll
                for (int i = 0; i < AT_ONCE; i++) {
                    values[i] =
                        floats4(&space.outputs[min(first + group + i, count - 1)][output.column]);
                    factors[i] = output.factors(args, gain, unpack_bf16(gates[group + i]));
                    gates[group + i] = gates_at(chunk.index, next_count, group + i);
                }
#pragma unroll
                for (int i = 0; i < AT_ONCE; i++)
                    output.store(args, index + min(first + group + i, count - 1), values[i],
                                 factors[i]);
            }
            space.outputs_free.arrive();
            if (threadIdx.x == MULTIPLIERS && tap >= 0)
                *delta_state_of(&args, tap, blockIdx.x).settled = chunk.row.position;
        }
        if (threadIdx.x == MULTIPLIERS)
            *delta_state_of(&args, chunk.row.slot, blockIdx.x).settled = chunk.row.position;
    });
}

// Grid: value heads, then blocks that share the rows.
__global__ void __launch_bounds__(THREADS, 1)
    scan_heads(const __grid_constant__ delta_net_args args,
               const __grid_constant__ prepared_rows from) {
    extern __shared__ panel panels[];
    workspace &space = *reinterpret_cast<workspace *>(panels);
    start_next();
    if (threadIdx.x == 0) {
        for (int i = 0; i < STAGES; i++) {
            space.filled[i].init(WARP);
            space.emptied[i].init(MULTIPLIERS);
        }
        space.outputs_full.init(MULTIPLIERS);
        space.outputs_free.init(WARPGROUP);
        publish_barriers();
    }
    __syncthreads();
    wait_for_inputs();
    if (int role = warpgroup_index(); role < 2) {
        raise_registers<200>();
        run_multiplier(args, space);
    } else if (role == 2) {
        lower_registers<80>();
        run_storer(args, space);
    } else {
        lower_registers<32>();
        if (threadIdx.x % WARPGROUP < WARP)
            run_fetcher(args, from, space);
    }
}

static_assert(sizeof(chunk_stage) == 2 * prepared_rows::KINDS * sizeof(panel));

} // namespace

void scan_chunks(device *dev, const delta_net_args &args, const prepared_rows &prepared) {
    // An odd number, since runs often start at multiples of a power of two.
    int heads = args.shape.key_heads * args.shape.group,
        sharers = 2 * multiprocessors(dev) / heads | 1;
    launch(dev, scan_heads, {dim3(heads, sharers), THREADS, sizeof(workspace)}, args, prepared);
}
