// The delta net a position at a time, in float32, for every shape: convolution, update, norm and
// gate in one kernel. A cluster of two blocks has one head's S in its registers, so that a block
// fits beside a narrow product. In decode it loads S and replays the log before its inputs are
// ready, and writes S back only when the log is full.
#include "delta_net.cuh"

#include "cuda/attention/instructions.cuh"
#include "cuda/cluster.cuh"

namespace {

constexpr int DIM = DELTA_MOST_DIM, HALVES = 2, WARPS = 4, THREADS = WARPS * WARP;
constexpr int PASS_ROWS = WARPS;

// As in the log, with zeros up to the largest head.
struct alignas(16) update {
    float key[DIM], change[DIM];
    float decay, rate;
    int tap, unused;
};

struct workspace {
    update updates[DELTA_LOG]; // the log's, and then a pass's, with the values for `change`
    float queries[PASS_ROWS][DIM], factors[PASS_ROWS][DIM];
    float changes[PASS_ROWS][DIM], outputs[PASS_ROWS][DIM]; // of both blocks, in the first
};

__device__ int own_head() {
    return blockIdx.x / HALVES;
}

__device__ bool is_first_half() {
    return blockIdx.x % HALVES == 0;
}

// A warp has 16 columns, so its sums need no other. A thread has four of them, for the
// (lane / 4)-th four keys of every 32.
struct held_state {
    float4 lines[DIM / 8] = {};

    __device__ static int column() {
        return (blockIdx.x % HALVES * WARPS + threadIdx.x / WARP) * 16 + threadIdx.x % 4 * 4;
    }

    __device__ static int key(int line) {
        return line / 4 * 32 + threadIdx.x % WARP / 4 * 4 + line % 4;
    }

    // visit(line, its place) for the lines that a head of this shape has.
    template <typename Visit>
    __device__ static void each_line(delta_shape shape, delta_state state, Visit visit) {
        float *first = state.matrix + key(0) * shape.value_dim + column();
#pragma unroll
        for (int i = 0; i < DIM / 8; i++)
            if ((shape.key_dim == DIM || key(i) < shape.key_dim) &&
                (shape.value_dim == DIM || column() < shape.value_dim))
                visit(i, &floats4(first + (i / 4 * 32 + i % 4) * shape.value_dim));
    }

    __device__ void load(delta_shape shape, delta_state state) {
        each_line(shape, state, [&](int i, const float4 *from) { lines[i] = __ldcg(from); });
    }

    __device__ void store(delta_shape shape, delta_state state) const {
        each_line(shape, state, [&](int i, float4 *to) { *to = lines[i]; });
    }

    // The thread's columns of S^T vector.
    __device__ float4 read_out(const float *vector) const {
        float4 sum = {};
#pragma unroll
        for (int i = 0; i < DIM / 8; i += 4) {
            float4 x = floats4(vector + key(i));
            sum = sum +
                  (x.x * lines[i] + x.y * lines[i + 1] + x.z * lines[i + 2] + x.w * lines[i + 3]);
        }
        return sum_across<4>(sum);
    }

    // The roundings are spelt out, so that a replay gives the bits that the step gave.
    __device__ void apply(const float *keys, float4 change, float decay) {
#pragma unroll
        for (int i = 0; i < DIM / 8; i += 4) {
            float4 four = floats4(keys + key(i));
            const float each[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int j = 0; j < 4; j++) {
                float4 &line = lines[i + j];
                line = {fmaf(each[j], change.x, __fmul_rn(decay, line.x)),
                        fmaf(each[j], change.y, __fmul_rn(decay, line.y)),
                        fmaf(each[j], change.z, __fmul_rn(decay, line.z)),
                        fmaf(each[j], change.w, __fmul_rn(decay, line.w))};
            }
        }
    }
};

__device__ float *logged_at(delta_shape shape, delta_state state, int position) {
    return state.log + position % DELTA_LOG * delta_update_floats(shape);
}

// A warp takes every WARPS-th update, from `settled` up to `start`.
__device__ void read_log(delta_shape shape, delta_state state, int settled, int start,
                         update *updates) {
    int column = 4 * (threadIdx.x % WARP);
#pragma unroll 1
    for (int position = settled + threadIdx.x / WARP; position < start; position += WARPS) {
        const float *logged = logged_at(shape, state, position);
        update &to = updates[position - settled];
        auto copy = [&](float *quads, int first, int count) {
            copy_async_or_zero(shared_address(quads + column),
                               logged + first + (column < count ? column : 0), column < count);
        };
        copy(to.key, 0, shape.key_dim);
        copy(to.change, shape.key_dim, shape.value_dim);
        if (column == 0)
            copy_async<16>(shared_address(&to.decay), logged + shape.key_dim + shape.value_dim);
    }
    commit_copies();
}

// By a warp, like the next three.
__device__ void log_update(delta_shape shape, const update &from, const float *change,
                           float *logged) {
    int column = 4 * (threadIdx.x % WARP);
    if (column < shape.key_dim)
        floats4(logged + column) = floats4(from.key + column);
    if (column < shape.value_dim)
        floats4(logged + shape.key_dim + column) = floats4(change + column);
    if (column == 0)
        logged[shape.key_dim + shape.value_dim] = from.decay;
}

// A pass's queries, keys or values. The ring takes them at places that no block of this kernel
// reads; a group's first head does that for q and k.
template <bool Tuned>
__device__ void prepare_part(const delta_net_args &args, workspace &space, delta_part part,
                             int index, batch_row row, int count, bool logs) {
    constexpr int BEFORE = convolver<Tuned>::BEFORE;
    convolver<Tuned> filter(args, part, own_head());
    float4 inputs[BEFORE + PASS_ROWS];
    filter.load(index, row, count, inputs);
    bool keeps =
        logs && !is_first_half() && (part == DELTA_VALUES || own_head() % args.shape.group == 0);
#pragma unroll
    for (int i = -BEFORE; i < PASS_ROWS; i++)
        if (keeps && i < count && -i <= row.back)
            filter.keep(row.slot, row.position + i, inputs[BEFORE + i]);
    float length = part == DELTA_KEYS ? 1 : rsqrtf((float)shape_of<Tuned>(args).key_dim);
#pragma unroll
    for (int i = 0; i < PASS_ROWS; i++) {
        float4 x = filter.result(inputs + i), scaled = with_length(x, length);
        float *to = part == DELTA_QUERIES ? space.queries[i]
                    : part == DELTA_KEYS  ? space.updates[i].key
                                          : space.updates[i].change;
        floats4(to + 4 * (threadIdx.x % WARP)) = part == DELTA_VALUES ? x : scaled;
    }
}

template <bool Tuned>
__device__ void prepare_gates(const delta_net_args &args, workspace &space, int index, int count) {
    head_output<Tuned> output(args, own_head());
    int lane = threadIdx.x % WARP, own = index + min(lane, count - 1);
    float4 gain = output.gain(args), gates[PASS_ROWS];
#pragma unroll
    for (int i = 0; i < PASS_ROWS; i++)
        gates[i] = output.gates(args, index + min(i, count - 1));
    float rate = delta_scalar(args.rates, own, own_head());
    float log_decay = delta_log_decay(&args, own, own_head());
    int tap = tapping_slot(args, own);
    if (lane < count) {
        space.updates[lane].decay = expf(log_decay);
        space.updates[lane].rate = sigmoid(rate);
        space.updates[lane].tap = tap;
    }
#pragma unroll
    for (int i = 0; i < PASS_ROWS; i++)
        floats4(space.factors[i] + 4 * lane) = output.factors(args, gain, gates[i]);
}

__device__ void prefetch_constants(const delta_net_args &args, batch_row row) {
    int column = 4 * (threadIdx.x % WARP), warp = threadIdx.x / WARP;
    if (warp > DELTA_VALUES) {
        prefetch_l2(args.gain + min(column, args.shape.value_dim - 1));
        prefetch_l2((column ? args.decay_logs : args.decay_bias) + own_head());
        return;
    }
    delta_channels part = delta_channels_of(&args, (delta_part)warp, own_head());
    column = min(column, part.count - 1);
    prefetch_l2(part.kernel + column * DELTA_KERNEL);
#pragma unroll 1
    for (int back = 1; back <= min(DELTA_KERNEL - 1, row.position); back++) {
        size_t at = delta_input_place(row.slot, row.position - back) * part.ring.width;
        prefetch_l2(static_cast<const char *>(part.ring.data) +
                    (at + part.ring_column + column) * element_bytes(part.ring.type));
    }
}

// Up to PASS_ROWS rows, from this one on. The cluster has synchronised since its last use of
// `space`.
template <bool Tuned>
__device__ void run_pass(const delta_net_args &args, workspace &space, held_state &held, int index,
                         batch_row row, int count, bool logs) {
    int head = own_head(), warp = threadIdx.x / WARP, column = held_state::column();
    delta_shape shape = shape_of<Tuned>(args);
    if (warp <= DELTA_VALUES)
        prepare_part<Tuned>(args, space, (delta_part)warp, index, row, count, logs);
    else
        prepare_gates<Tuned>(args, space, index, count);
    __syncthreads();
    workspace &first = *in_block(&space, 0);
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        const update &own = space.updates[i];
        float4 values = floats4(own.change + column);
        float4 change = own.rate * (values + -own.decay * held.read_out(own.key));
        held.apply(own.key, change, own.decay);
        float4 output = held.read_out(space.queries[i]);
        if (threadIdx.x % WARP < 4) {
            floats4(first.changes[i] + column) = change;
            floats4(first.outputs[i] + column) = output;
        }
        if (own.tap >= 0) {
            delta_state tapped = delta_state_of(&args, own.tap, head);
            held.store(shape, tapped);
            if (threadIdx.x == 0 && is_first_half())
                *tapped.settled = row.position + i + 1;
        }
    }
    sync_cluster();
    if (warp >= count)
        return;
    if (!is_first_half()) {
        if (args.taps)
            keep_inputs(args, head, index + warp, args.taps[index + warp]);
        return;
    }
    int quad = 4 * (threadIdx.x % WARP);
    head_output<Tuned>(args, head)
        .store(args, index + warp, floats4(space.outputs[warp] + quad),
               floats4(space.factors[warp] + quad));
    if (logs)
        log_update(shape, space.updates[warp], space.changes[warp],
                   logged_at(shape, delta_state_of(&args, row.slot, head), row.position + warp));
}

// `count` rows, from this one on.
template <bool Tuned>
__device__ void run_head(const delta_net_args &args, workspace &space, int index, batch_row row,
                         int count, bool is_leading) {
    int start = row.position, end = start + count;
    delta_shape shape = shape_of<Tuned>(args);
    delta_state state = delta_state_of(&args, row.slot, own_head());
    int stored = __ldcg(state.settled);
    held_state held;
    held.load(shape, state);
    prefetch_constants(args, row);
    int settled = delta_settled_before(stored, start);
    int target = is_leading ? end : delta_settled_after(settled, start, end);
    __syncthreads();
    read_log(shape, state, settled, start, space.updates);
    if (!settled)
        held = {};
    wait_for_copies<0>();
    __syncthreads();
#pragma unroll 1
    for (int position = settled; position < start; position++) {
        const update &own = space.updates[position - settled];
        held.apply(own.key, floats4(own.change + held_state::column()), own.decay);
        if (position + 1 == target) {
            wait_for_inputs();
            held.store(shape, state);
        }
    }
#pragma unroll 1
    for (int done = 0; done < count; done += PASS_ROWS) {
        sync_cluster();
        wait_for_inputs();
        run_pass<Tuned>(args, space, held, index + done, later_row(row, done),
                        min(count - done, PASS_ROWS), !is_leading);
    }
    if (is_leading)
        held.store(shape, state);
    if (threadIdx.x == 0 && is_first_half())
        *state.settled = target;
}

// Grid: halves of value heads, then blocks that share the rows.
template <bool Tuned>
__global__ void __launch_bounds__(THREADS, Tuned ? 4 : 2)
    step_heads(const __grid_constant__ delta_net_args args, bool is_leading) {
    __shared__ workspace space;
    start_next();
    if (args.batch.max_run > RING_SLACK)
        wait_for_inputs();
    for_each_row(
        args.batch, row_range::dealt(args.batch),
        [&](batch_row row) {
            return is_leading
                       ? !row.back && row.ahead >= RING_SLACK
                       : row.ahead == RING_SLACK - 1 || (!row.back && row.ahead < RING_SLACK);
        },
        [&](int index, batch_row row) {
            run_head<Tuned>(args, space, index, row, row.ahead + 1 - (is_leading ? RING_SLACK : 0),
                            is_leading);
        });
    if (blockIdx.y == 0)
        wait_for_inputs();
}

} // namespace

void cuda_delta_net(device *dev, const delta_net_args *args) {
    bool has_leading_rows = args->batch.max_run > RING_SLACK;
    // Most of a prompt's rows start no work, and a block for each would take longer than the rest.
    constexpr int PROMPT_BLOCKS = 17;
    int blocks = has_leading_rows ? MIN(args->batch.count, PROMPT_BLOCKS) : args->batch.count;
    launch_shape shape = {dim3(HALVES * args->shape.key_heads * args->shape.group, blocks), THREADS,
                          0, HALVES};
    auto *kernel = is_tuned(*args) ? step_heads<true> : step_heads<false>;
    if (has_leading_rows && can_chunk(*args))
        run_chunks(dev, *args);
    else if (has_leading_rows)
        launch(dev, kernel, shape, *args, true);
    launch(dev, kernel, shape, *args, false);
}
