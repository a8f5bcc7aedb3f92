// A layer's small packed experts for a few rows, in one kernel with a block on every SM. At some
// 40 MB in all, each start, look-up and sum that blocks repeat would cost as much as the weights.
//
// A block's work is a list of units, which one warp copies through a ring:
//  * Rising: 8 rows of an expert's gate and the same 8 of `up`. Each multiplying warp has one step
//    of the columns, and keeps those inputs in registers. One more warp adds up and activates.
//  * Falling, once every block has risen: the block's own FALLING_ROWS of several experts' `down`,
//    a crew of warps for each. They are added up in registers.
#include "cuda/packed/work.cuh"

#include "cuda/mail.cuh"
#include "cuda/warpgroup.cuh"

namespace packed {
namespace {

constexpr int WARPS = 20, MULTIPLIERS = WARPS * WARP;
constexpr int MOST_PAIRS = 2 * WARP; // a planning thread for each
constexpr int THREADS = MULTIPLIERS + MOST_PAIRS + 2 * WARP;
constexpr int HALF_ROWS = TILE_ROWS / 2, FALLING_ROWS = 3 * HALF_ROWS;
constexpr int SLOTS = 16, SHARE_SLOTS = 2;
// More than the latency needs only makes a queue, in which the block's other loads then wait.
constexpr unsigned FLYING_BYTES = 72 << 10;
// Both leave room for a block of the router, or of the cache's fetch.
constexpr int REGISTERS = 72, MOST_BYTES = 206 << 10;
constexpr size_t UPCOMING_BYTES = 14 << 20;

enum named_barrier {
    PLANNERS = 1,
    COPIERS,
    ADDERS
};
enum expert_kind {
    SHARED,
    ROUTED,
    KINDS
};
enum matrix_role {
    GATE,
    UP,
    DOWN,
    ROLES
};

// A part is some rows of one matrix: their codes, and then their scales.
struct part_shape {
    matrix_format format;
    unsigned row_bytes, scale_row_bytes;
    unsigned all_scale_bytes; // of FP8, which are so few that each part has them all
    unsigned scales_at, bytes, unit_bytes;
};

struct expert_shape {
    part_shape rising, falling;
    int tiles;        // rising units
    int steps, crews; // of `down`
};

struct layer_plan {
    experts_args args;
    expert_shape shapes[KINDS];
    uint16_t *hidden; // mail: by pair, and then the shared expert's by row
    int falling_blocks;
    bool lanes_arrive_singly;
    // Dynamic shared memory has the ring, the hidden values, and SHARE_SLOTS of shares.
    unsigned ring_bytes, hidden_bytes, share_quads; // the last is for a warp
    unsigned upcoming_bytes;                        // for each block
};

struct expert_job {
    const uint8_t *codes[ROLES], *scales[ROLES];
    float factors[ROLES];
    float weights[NARROW_INPUTS];
    int16_t places[NARROW_INPUTS]; // of each row's hidden values, in pieces; -1 if it has none
};

struct pipeline {
    expert_job jobs[1 + MOST_PAIRS]; // the first is the shared expert's
    int routed_jobs, first_warps_jobs;
    int ids[MOST_PAIRS];
    float weights[MOST_PAIRS];
    bool has_hidden[MOST_PAIRS];
    unsigned starts[SLOTS]; // in bytes that the ring has ever taken
    int first_rows[SLOTS];
    // A job's pointers are `located`, and the rest of it is `planned`.
    mbarrier located, planned;
    mbarrier landed[SLOTS], done[SLOTS], shares_free[SHARE_SLOTS];
};

// Each role walks the units in the same order, and so finds the same places.
struct unit_cursor {
    unsigned number = 0, lap = 0, offset = 0;

    __device__ unsigned slot() const {
        return number % SLOTS;
    }

    __device__ unsigned parity() const {
        return number / SLOTS % 2;
    }

    __device__ void place(unsigned bytes, unsigned ring_bytes) {
        if (offset + bytes > ring_bytes) {
            lap += ring_bytes;
            offset = 0;
        }
    }

    __device__ void advance(unsigned bytes) {
        number++;
        offset += bytes;
    }
};

__device__ int job_count(const layer_plan &plan, pipeline &line, int kind) {
    if (kind == SHARED)
        return plan.args.shared.gate.rows > 0;
    line.located.wait(0);
    return __shfl_sync(ALL_LANES, line.routed_jobs, 0);
}

// The blocks that have no unit of the shared expert are the first to get one more of the others.
__device__ int first_rising(int kind) {
    return kind == SHARED ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
}

// visit(job, first row) for the block's rising units of this kind.
template <typename Visit>
__device__ __forceinline__ void for_each_rising(const layer_plan &plan, pipeline &line, int kind,
                                                Visit visit) {
    int tiles = plan.shapes[kind].tiles, jobs = job_count(plan, line, kind);
#pragma unroll 1
    for (int job = 0, tile = first_rising(kind); job < jobs; job++, tile -= tiles)
#pragma unroll 1
        for (; tile < tiles; tile += gridDim.x)
            visit(line.jobs[kind + job], tile * HALF_ROWS);
}

__device__ void locate(expert_job &job, const expert &host) {
    const matrix *all[] = {&host.gate, &host.up, &host.down};
#pragma unroll
    for (int role = 0; role < ROLES; role++) {
        job.codes[role] = static_cast<const uint8_t *>(all[role]->data);
        job.scales[role] = all[role]->scales;
    }
}

__device__ void read_factors(expert_job &job, const expert &host) {
    const float factors[] = {factor_of(host.gate), factor_of(host.up), factor_of(host.down)};
    memcpy(job.factors, factors, sizeof factors);
}

// The first pair that names an expert leads its job. A row that names it twice adds the weights.
__device__ void run_planner(const layer_plan &plan, pipeline &line) {
    const experts_args &args = plan.args;
    int pair = threadIdx.x - MULTIPLIERS, pairs = args.count * args.pick_count;
    if (int id = blockIdx.x * MOST_PAIRS + pair; id < args.expert_count)
        prefetch_l2(args.table + id);
    wait_for_inputs();
    start_next();
    int id = pair < pairs ? __ldcg(args.picks + pair) : -1;
    float weight = pair < pairs ? __ldcg(args.weights + pair) : 0;
    expert host = {};
    if ((unsigned)id < (unsigned)args.expert_count)
        host = entry_of(args.table + id);
    line.ids[pair] = id;
    line.weights[pair] = weight;
    wait_at(PLANNERS, MOST_PAIRS);
    bool is_first = true;
#pragma unroll 8
    for (int earlier = 0; earlier < pairs; earlier++)
        is_first &= earlier >= pair || line.ids[earlier] != id;
    bool leads = is_first && host.gate.data;
    unsigned leaders = __ballot_sync(ALL_LANES, leads);
    if (pair == 0)
        line.first_warps_jobs = __popc(leaders);
    wait_at(PLANNERS, MOST_PAIRS);
    int before = pair < WARP ? 0 : line.first_warps_jobs;
    expert_job &job = line.jobs[1 + before + __popc(leaders & ((1u << pair % WARP) - 1))];
    if (leads)
        locate(job, host);
    if (pair == WARP)
        line.routed_jobs = before + __popc(leaders);
    line.located.arrive();

    bool is_last = true; // of its row's picks of that expert
    for (int later = pair + 1; later % args.pick_count && later < pairs; later++)
        is_last &= line.ids[later] != id;
    line.has_hidden[pair] = is_last && host.gate.data;
    if (leads) {
        read_factors(job, host);
#pragma unroll 1
        for (int row = 0; row < args.count; row++) {
            int place = -1;
            float sum = 0;
#pragma unroll 4
            for (int other = row * args.pick_count; other < (row + 1) * args.pick_count; other++) {
                place = line.ids[other] == id ? other * (args.routed_hidden / 8) : place;
                sum += line.ids[other] == id ? line.weights[other] : 0;
            }
            job.places[row] = place;
            job.weights[row] = sum;
        }
    }
    line.planned.arrive();
}

// Its waits are the whole block's deadline.
class fetcher {
  public:
    __device__ fetcher(const layer_plan &plan, pipeline &line, uint8_t *ring)
        : plan(plan), line(line), ring(shared_address(ring)) {}

    __device__ __forceinline__ void run() {
        int lane = threadIdx.x % WARP, first = blockIdx.x * FALLING_ROWS;
        int rows = min(FALLING_ROWS, plan.args.input.width - first);
#pragma unroll 1
        for (int kind = 0; kind < KINDS; kind++) {
            for_each_rising(plan, line, kind, [&](const expert_job &job, int first_row) {
                fetch(plan.shapes[kind].rising, lane < 2, job, lane % 2, first_row, HALF_ROWS);
            });
            // Memory has little else to do until the picks are known.
            unsigned row_bytes = plan.shapes[SHARED].falling.row_bytes;
            if (kind == SHARED && rows > 0 && row_bytes && is_elected())
                prefetch_bulk(line.jobs[0].codes[DOWN] + first * row_bytes, rows * row_bytes);
            arrived = kind == SHARED ? unit.number : arrived;
        }
#pragma unroll 1
        for (int kind = 0; rows > 0 && kind < KINDS; kind++) {
            const expert_shape &shape = plan.shapes[kind];
#pragma unroll 1
            for (int job = 0, jobs = job_count(plan, line, kind); job < jobs; job += shape.crews)
                fetch(shape.falling, lane < min(shape.crews, jobs - job),
                      line.jobs[kind + min(job + lane, jobs - 1)], DOWN, first, rows);
        }
        for (; arrived < unit.number; arrived++)
            await(line.landed, arrived);
        if (plan.upcoming_bytes && is_elected())
            prefetch_bulk(static_cast<const uint8_t *>(plan.args.upcoming.data) +
                              blockIdx.x * plan.upcoming_bytes,
                          plan.upcoming_bytes);
        for (; freed < unit.number; freed++)
            await(line.done, freed);
    }

  private:
    __device__ static void await(mbarrier *barriers, unsigned number) {
        barriers[number % SLOTS].wait(number / SLOTS % 2);
    }

    __device__ __forceinline__ void make_room(unsigned bytes) {
        unit.place(bytes, plan.ring_bytes);
        unsigned end = unit.lap + unit.offset + bytes;
        auto exceeds = [&](unsigned oldest, unsigned most) {
            return oldest < unit.number && end - line.starts[oldest % SLOTS] > most;
        };
        for (; unit.number - freed == SLOTS || exceeds(freed, plan.ring_bytes); freed++)
            await(line.done, freed);
        for (arrived = max(arrived, freed);
             arrived + 1 < unit.number && exceeds(arrived, FLYING_BYTES); arrived++)
            await(line.landed, arrived);
        __syncwarp();
    }

    // Each lane that `has_part` copies one.
    __device__ __forceinline__ void fetch(const part_shape &shape, bool has_part,
                                          const expert_job &job, int role, int first_row,
                                          int rows) {
        make_room(shape.unit_bytes);
        mbarrier &landed = line.landed[unit.slot()];
        unsigned lane = threadIdx.x % WARP, to = ring + unit.offset + lane * shape.bytes;
        unsigned code_bytes = rows * shape.row_bytes;
        unsigned scale_bytes =
            shape.all_scale_bytes ? shape.all_scale_bytes : rows * shape.scale_row_bytes;
        unsigned parts = __popc(__ballot_sync(ALL_LANES, has_part));
        if (lane == 0) {
            line.starts[unit.slot()] = unit.lap + unit.offset;
            line.first_rows[unit.slot()] = first_row;
            landed.arrive_expecting(parts * (code_bytes + scale_bytes));
        }
        if (has_part) {
            copy_bulk(to, job.codes[role] + first_row * shape.row_bytes, code_bytes, landed,
                      policy);
            if (scale_bytes)
                copy_bulk(to + shape.scales_at,
                          job.scales[role] + (shape.all_scale_bytes
                                                  ? 0
                                                  : NVFP4_HEAD + first_row * shape.scale_row_bytes),
                          scale_bytes, landed, policy);
        }
        __syncwarp();
        unit.advance(shape.unit_bytes);
    }

    const layer_plan &plan;
    pipeline &line;
    const uint32_t ring;
    const uint64_t policy = evict_first_policy();
    unit_cursor unit;
    unsigned arrived = 0, freed = 0; // units
};

// A lane's sums of mma, from one of the multiplying warps.
__device__ __forceinline__ float4 &share_of(const layer_plan &plan, uint8_t *memory, int slot,
                                            int warp, int weight_row, int input_pair) {
    return reinterpret_cast<float4 *>(memory + plan.ring_bytes +
                                      plan.hidden_bytes)[(slot * WARPS + warp) * plan.share_quads +
                                                         input_pair * HALF_ROWS + weight_row];
}

// The last block to have copied the hidden values empties their letters. The word after them
// counts the copies, from EMPTY on.
__device__ void clear_when_copied(const layer_plan &plan) {
    auto *letters = reinterpret_cast<float4 *>(plan.hidden);
    unsigned lane = threadIdx.x % WARP, pieces = plan.hidden_bytes / PIECE;
    wait_at(COPIERS, MULTIPLIERS + WARP);
    unsigned earlier = lane ? 0 : atomicAdd(reinterpret_cast<unsigned *>(letters + pieces), 1);
    if (__shfl_sync(ALL_LANES, earlier, 0) - mail::EMPTY == plan.falling_blocks - 1)
        for (unsigned piece = lane; piece <= pieces; piece += WARP)
            mail::clear(letters + piece);
}

__device__ void run_adder(const layer_plan &plan, pipeline &line, uint8_t *memory) {
    const experts_args &args = plan.args;
    int steps = args.input.width / STEP_COLUMNS, first_input = 2 * lane_in_row();
    int own_pair = first_input < args.count ? lane_in_row() : 0;
    unit_cursor unit;
    wait_for_inputs();
#pragma unroll 1
    for (int kind = 0; kind < KINDS; kind++) {
        if (kind == ROUTED)
            line.planned.wait(0);
        for_each_rising(plan, line, kind, [&](const expert_job &job, int first_row) {
            int slot = unit.number % SHARE_SLOTS;
            line.done[unit.slot()].wait_watched(unit.parity());
            float4 sum = {};
#pragma unroll 10
            for (int warp = 0; warp < steps; warp++)
                sum = sum + share_of(plan, memory, slot, warp, row_in_tile(), own_pair);
            line.shares_free[slot].arrive();
            unit.advance(0);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                int input = min(first_input + i, args.count - 1), place = job.places[input];
                float activated = activation(job.factors[GATE] * (i ? sum.y : sum.x),
                                             job.factors[UP] * (i ? sum.w : sum.z), args.limit);
                if (first_input + i < args.count && place >= 0)
                    mail::post(plan.hidden + 8 * place + first_row + row_in_tile(),
                               pack_bf16(activated * job.weights[input], 0));
            }
        });
    }
    if (blockIdx.x < plan.falling_blocks)
        clear_when_copied(plan);
}

class multiplier {
  public:
    __device__ multiplier(const layer_plan &plan, pipeline &line, uint8_t *memory, int warp)
        : plan(plan), args(plan.args), line(line), memory(memory), warp(warp) {}

    __device__ __forceinline__ void run() {
        rise();
        if (blockIdx.x < plan.falling_blocks)
            fall();
    }

  private:
    using input_group = uint4[GROUP_COLUMNS / 8];
    using falling_sums = float[FALLING_ROWS / HALF_ROWS][2];

    __device__ __forceinline__ const uint8_t *await_unit(const part_shape &shape) {
        unit.place(shape.unit_bytes, plan.ring_bytes);
        line.landed[unit.slot()].wait_watched(unit.parity());
        return memory + unit.offset;
    }

    __device__ __forceinline__ void end_unit(const part_shape &shape) {
        publish_shared(); // or else the next copy can overtake this warp's loads
        line.done[unit.slot()].arrive_as_warp(plan.lanes_arrive_singly);
        unit.advance(shape.unit_bytes);
    }

    // One run of a part's row. `first_row` is the part's, in its matrix.
    template <matrix_format Format>
    __device__ __forceinline__ static void decode(const part_shape &shape, const uint8_t *part,
                                                  int first_row, int row, unsigned column,
                                                  run_pairs &pairs) {
        unsigned scale_row = Format == MATRIX_FP8_ANY ? (first_row + row) / FP8_TILE : row;
        row_layout<Format>::decode(part + row * shape.row_bytes,
                                   part + shape.scales_at + scale_row * shape.scale_row_bytes,
                                   column, pairs);
    }

    template <matrix_format Format>
    __device__ __forceinline__ void rise_through(const part_shape &shape, int first, int end,
                                                 const input_group &inputs) {
        unsigned group = 4 * warp + lane_in_row();
        bool has_step = warp * STEP_COLUMNS < args.input.width;
#pragma unroll 1
        for (int tile = first; tile < end; tile += gridDim.x) {
            const uint8_t *gate = await_unit(shape);
            int first_row = Format == MATRIX_FP8_ANY ? line.first_rows[unit.slot()] : 0;
            float sums[4] = {};
#pragma unroll
            for (int run = 0; has_step && run < 2; run++) {
                unsigned column = group * GROUP_COLUMNS | run * RUN_COLUMNS;
                run_pairs gates, ups;
                decode<Format>(shape, gate, first_row, row_in_tile(), column, gates);
                decode<Format>(shape, gate + shape.bytes, first_row, row_in_tile(), column, ups);
                multiply_run(sums, gates, ups, inputs[2 * run], inputs[2 * run + 1]);
            }
            int slot = unit.number % SHARE_SLOTS;
            line.shares_free[slot].wait_watched(~(unit.number / SHARE_SLOTS) & 1);
            if (2 * lane_in_row() < args.count)
                share_of(plan, memory, slot, warp, row_in_tile(),
                         lane_in_row()) = {sums[0], sums[1], sums[2], sums[3]};
            end_unit(shape);
        }
    }

    __device__ __forceinline__ void rise() {
        wait_for_inputs();
        int first = min(row_in_tile(), args.count - 1) * args.input.width +
                    min(warp * STEP_COLUMNS, args.input.width - STEP_COLUMNS) +
                    lane_in_row() * GROUP_COLUMNS;
        const uint4 *own = static_cast<const uint4 *>(args.input.data) + first / 8;
        const input_group inputs = {own[0], own[1], own[2], own[3]};
#pragma unroll 1
        for (int kind = 0; kind < KINDS; kind++) {
            const expert_shape &shape = plan.shapes[kind];
            if (int end = job_count(plan, line, kind) * shape.tiles)
                with_format(
                    shape.rising.format, [&](auto tag) __attribute__((always_inline)) {
                        rise_through<decltype(tag)::VALUE>(shape.rising, first_rising(kind), end,
                                                           inputs);
                    });
        }
    }

    template <matrix_format Format>
    __device__ __forceinline__ void fall_through(const expert_shape &shape, const expert_job *jobs,
                                                 int count, falling_sums &totals) {
        int crew = warp / shape.steps, first_row = blockIdx.x * FALLING_ROWS;
        unsigned group = 4 * (warp - crew * shape.steps) + lane_in_row();
        const uint4 *hidden = reinterpret_cast<const uint4 *>(memory + plan.ring_bytes) + 4 * group;
#pragma unroll 1
        for (int first = 0; first < count; first += shape.crews) {
            const uint8_t *part = await_unit(shape.falling) + crew * shape.falling.bytes;
            if (crew < shape.crews && first + crew < count) {
                const expert_job &job = jobs[first + crew];
                int place = row_in_tile() < args.count ? job.places[row_in_tile()] : -1;
                float sums[2][4] = {};
#pragma unroll
                for (int run = 0; run < 2; run++) {
                    unsigned column = group * GROUP_COLUMNS | run * RUN_COLUMNS;
                    uint4 left = {}, right = {};
                    if (place >= 0)
                        left = hidden[place + 2 * run], right = hidden[place + 2 * run + 1];
                    run_pairs low, high;
                    decode<Format>(shape.falling, part, first_row, row_in_tile(), column, low);
                    decode<Format>(shape.falling, part, first_row, row_in_tile() + HALF_ROWS,
                                   column, high);
                    multiply_run(sums[0], low, high, left, right);
                    decode<Format>(shape.falling, part, first_row, row_in_tile() + TILE_ROWS,
                                   column, low);
                    multiply_run(sums[1], low, run_pairs{}, left, right);
                }
#pragma unroll
                for (int i = 0; i < 6; i++)
                    totals[i / 2][i % 2] += job.factors[DOWN] * sums[i / 4][i % 4];
            }
            end_unit(shape.falling);
        }
    }

    // From every block, as they come. The barrier also says that the adder has done with the
    // shares.
    __device__ __forceinline__ void copy_hidden() {
        constexpr int AT_ONCE = 6;
        const auto *letters = reinterpret_cast<const uint4 *>(plan.hidden);
        unsigned pieces = plan.hidden_bytes / PIECE, of_pair = args.routed_hidden / 8;
        unsigned routed = args.count * args.pick_count * of_pair;
#pragma unroll 1
        for (unsigned first = threadIdx.x; first < pieces; first += AT_ONCE * MULTIPLIERS) {
            uint4 values[AT_ONCE] = {};
            mail::await(values, [&](int i) {
                unsigned piece = first + i * MULTIPLIERS;
                bool comes = piece < routed ? line.has_hidden[piece / of_pair] : piece < pieces;
                return comes ? letters + piece : nullptr;
            });
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                if (unsigned piece = first + i * MULTIPLIERS; piece < pieces)
                    reinterpret_cast<uint4 *>(memory + plan.ring_bytes)[piece] = values[i];
        }
        wait_at(COPIERS, MULTIPLIERS + WARP);
    }

    __device__ __forceinline__ void fall() {
        line.planned.wait(0);
        copy_hidden();
        falling_sums totals = {};
        float weights[2];
#pragma unroll
        for (int i = 0; i < 2; i++)
            weights[i] = args.shared_weights
                             ? args.shared_weights[min(2 * lane_in_row() + i, args.count - 1)]
                             : 1;
#pragma unroll 1
        for (int kind = 0; kind < KINDS; kind++) {
            const expert_shape &shape = plan.shapes[kind];
            int count = job_count(plan, line, kind);
            if (count)
                with_format(
                    shape.falling.format, [&](auto tag) __attribute__((always_inline)) {
                        fall_through<decltype(tag)::VALUE>(shape, line.jobs + kind, count, totals);
                    });
#pragma unroll
            for (int i = 0; kind == SHARED && count && i < 6; i++)
                totals[i / 2][i % 2] *= weights[i % 2];
        }
        store(totals);
    }

    __device__ __forceinline__ void store(const falling_sums &totals) {
        if (2 * lane_in_row() < args.count) {
            share_of(plan, memory, 0, warp, row_in_tile(),
                     lane_in_row()) = {totals[0][0], totals[0][1], totals[1][0], totals[1][1]};
            share_of(plan, memory, 1, warp, row_in_tile(), lane_in_row()) = {totals[2][0],
                                                                             totals[2][1], 0, 0};
        }
        wait_at(ADDERS, MULTIPLIERS);
        int input = warp, row = threadIdx.x % WARP, column = blockIdx.x * FALLING_ROWS + row;
        if (input >= args.count || row >= FALLING_ROWS || column >= args.input.width)
            return;
        float sum = 0;
#pragma unroll
        for (int other = 0; other < WARPS; other++)
            sum += (&share_of(plan, memory, row / TILE_ROWS, other, row % HALF_ROWS, input / 2)
                         .x)[row / HALF_ROWS % 2 * 2 + input % 2];
        tensor_store(args.output, input, column, sum);
    }

    const layer_plan &plan;
    const experts_args &args;
    pipeline &line;
    uint8_t *const memory;
    const int warp;
    unit_cursor unit;
};

__device__ void begin_pipeline(const layer_plan &plan, pipeline &line) {
    const experts_args &args = plan.args;
    int own = threadIdx.x;
    if (own < SLOTS) {
        line.landed[own].init(1);
        line.done[own].init(plan.lanes_arrive_singly ? WARPS * WARP : WARPS);
        if (own < SHARE_SLOTS)
            line.shares_free[own].init(WARP);
        publish_barriers();
    } else if (own == WARP) {
        line.located.init(MOST_PAIRS);
        line.planned.init(MOST_PAIRS);
        publish_barriers();
    } else if (own == 2 * WARP && args.shared.gate.rows) {
        locate(line.jobs[0], args.shared);
        read_factors(line.jobs[0], args.shared);
    } else if (unsigned row = own - 3 * WARP; row < args.count) {
        line.jobs[0].weights[row] = 1;
        line.jobs[0].places[row] =
            (args.count * args.pick_count * args.routed_hidden + row * args.shared.gate.rows) / 8;
    }
    __syncthreads();
}

__global__ void __maxnreg__(REGISTERS) whole_layer_kernel(const __grid_constant__ layer_plan plan) {
    extern __shared__ __align__(128) uint8_t memory[];
    __shared__ pipeline line;
    begin_pipeline(plan, line);
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    if (warp < WARPS)
        multiplier(plan, line, memory, warp).run();
    else if (warp < WARPS + MOST_PAIRS / WARP)
        run_planner(plan, line);
    else if (warp == THREADS / WARP - 1)
        fetcher(plan, line, memory).run();
    else
        run_adder(plan, line, memory);
}

part_shape part_of(const matrix &whole, int rows, int parts) {
    part_shape shape = {
        whole.format, (unsigned)format_bytes(whole.format, whole.cols), 0, 0, 0, 0, 0};
    if (whole.format == MATRIX_NVFP4)
        shape.scale_row_bytes = whole.cols / NVFP4_GROUP;
    if (whole.format == MATRIX_FP8_ANY) {
        shape.scale_row_bytes = whole.cols / FP8_TILE * sizeof(float);
        shape.all_scale_bytes = ROUND_UP(matrix_scale_bytes(&whole), PIECE);
    }
    shape.scales_at = rows * shape.row_bytes;
    shape.bytes = shape.scales_at +
                  (shape.all_scale_bytes ? shape.all_scale_bytes : rows * shape.scale_row_bytes);
    shape.unit_bytes = parts * shape.bytes;
    return shape;
}

expert_shape shape_of(const matrix &gate, const matrix &down, int most_jobs) {
    if (!gate.rows)
        return {};
    int steps = gate.rows / STEP_COLUMNS, crews = MIN(WARPS / steps, most_jobs);
    return {part_of(gate, HALF_ROWS, 2), part_of(down, FALLING_ROWS, crews), gate.rows / HALF_ROWS,
            steps, crews};
}

bool has_whole_steps(int columns) {
    return columns % STEP_COLUMNS == 0 && columns <= WARPS * STEP_COLUMNS;
}

// False if the ring would be too short.
bool share_memory(layer_plan &plan) {
    const experts_args &args = plan.args;
    plan.hidden_bytes = sizeof(uint16_t) * args.count *
                        (args.pick_count * args.routed_hidden + args.shared.gate.rows);
    plan.share_quads = CEIL_DIV(args.count, 2) * HALF_ROWS;
    int left = MOST_BYTES -
               (int)(plan.hidden_bytes + SHARE_SLOTS * WARPS * plan.share_quads * sizeof(float4));
    plan.ring_bytes = MAX(left, 0);
    auto largest = [](const expert_shape &shape) {
        return MAX(shape.rising.unit_bytes, shape.falling.unit_bytes);
    };
    return largest(plan.shapes[SHARED]) <= plan.ring_bytes &&
           2 * largest(plan.shapes[ROUTED]) <= plan.ring_bytes;
}

} // namespace

bool ran_whole_layer(device *dev, const experts_args &args) {
    int width = args.input.width, hidden = args.routed_hidden, pairs = args.count * args.pick_count;
    int blocks = multiprocessors(dev), falling_blocks = CEIL_DIV(width, FALLING_ROWS);
    const expert &shared = args.shared;
    if (!pairs || pairs > MOST_PAIRS || args.count > NARROW_INPUTS || args.other_formats ||
        (shared.gate.rows && shared.up.format != shared.gate.format) || falling_blocks > blocks ||
        !has_whole_steps(width) || !has_whole_steps(hidden) || !has_whole_steps(shared.gate.rows))
        return false;
    layer_plan plan = {};
    plan.args = args;
    plan.shapes[SHARED] = shape_of(shared.gate, shared.down, 1);
    plan.shapes[ROUTED] = shape_of({nullptr, nullptr, args.routed_format, hidden, width},
                                   {nullptr, nullptr, args.routed_format, width, hidden}, pairs);
    plan.hidden = reinterpret_cast<uint16_t *>(letterbox(dev));
    plan.falling_blocks = falling_blocks;
    plan.lanes_arrive_singly = dev->lanes_arrive_singly;
    plan.upcoming_bytes =
        MIN(matrix_data_bytes(&args.upcoming), UPCOMING_BYTES) / blocks / PIECE * PIECE;
    if (!share_memory(plan))
        return false;
    launch(dev, whole_layer_kernel, {blocks, THREADS, MOST_BYTES}, plan);
    return true;
}

} // namespace packed
