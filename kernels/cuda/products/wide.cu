// linear and experts as jobs for the wide kernels, and the choice of tiles.
#include "cuda/products/products.cuh"
#include "cuda/products/wide_blas.cuh"
#include "cuda/products/wide_job.cuh"

using namespace wide;

// Claiming tiles takes about as long as fetching this many stages.
constexpr int LEAST_RUN_STAGES = 4;

static bool is_short(int tile_tokens) {
    return tile_tokens <= short_tiles::TOKENS;
}

// Every width that a kernel may choose for a tile fits in this.
static int tile_tokens_for(int tokens) {
    int fitting = short_tiles::LEAST_TOKENS;
    while (fitting < MIN(tokens, long_tiles::TOKENS))
        fitting *= 2;
    return fitting;
}

static work_with_trays work_for(int count, int tile_tokens) {
    work_with_trays all = {};
    all.count = count;
    all.tile_tokens = tile_tokens;
    return all;
}

static job make_job(device *dev, const work &all, const matrix &weight, const staged_input &input,
                    tensor output, int groups = 1) {
    job made = {};
    bool routed = !weight.data;
    made.box_tokens = !routed                     ? all.tile_tokens
                      : is_short(all.tile_tokens) ? short_tiles::LEAST_TOKENS
                                                  : 2 * long_tiles::LEAST_TOKENS;
    made.input_map = map_of_shape(dev, input.rows, input.row_bytes(), made.box_tokens, input.data);
    // Only a map with a base can be read past its last row, and gated and routed tiles never are.
    made.weight_map = map_of_shape(dev, weight.rows, format_bytes(weight.format, weight.cols),
                                   HALF_ROWS, all.gated ? nullptr : weight.data);
    made.weight = weight;
    made.weight.data = all.gated ? weight.data : nullptr;
    made.panels_per_stage = input.row_bytes() / groups / LINE_BYTES / stages_of(weight);
    made.input = input;
    made.output = output;
    made.group_rows = weight.rows / groups;
    made.row_tiles = CEIL_DIV(weight.rows, all.gated ? HALF_ROWS : TILE_ROWS);
    made.paired = weight.rows % 2 == 0 && output.width % 2 == 0 && (uintptr_t)output.data % 8 == 0;
    return made;
}

static void add_dense(work &all, const job &task) {
    all.jobs[all.dense_jobs++] = task;
    all.dense_row_tiles += task.row_tiles;
}

// Tiles too few to occupy the SMs are shared among the blocks of a cluster.
static int split_for(const work &all, int tiles, int places) {
    int most = MULTIPLIER_WARPS, split = 1;
    for (int i = 0; i < all.dense_jobs; i++)
        most = MIN(most, stages_of(all.jobs[i].weight) / 2);
    while (2 * split <= most && 2 * split * tiles <= places)
        split *= 2;
    return split;
}

// Gives trays to the jobs whose outputs a tensor map can describe, and tells whether there are any.
static bool offer_trays(device *dev, work_with_trays &all) {
    bool any = false;
    for (int i = 0; i < all.dense_jobs + 1; i++) {
        job &task = all.jobs[i];
        size_t row_bytes = task.output.width * element_bytes(task.output.type);
        if (task.output.width != task.weight.rows || (row_bytes | (uintptr_t)task.output.data) % 16)
            continue;
        bool routed = i == all.dense_jobs; // see output_box
        all.output_maps[i] = map_of_shape(
            dev, routed ? BOX_TOKENS : all.count, row_bytes, BOX_TOKENS,
            static_cast<char *>(task.output.data) - (routed ? BOX_TOKENS * row_bytes : 0));
        any = task.by_tray = true;
    }
    return any;
}

// Panels come from L2, so a few are enough. The stages get the rest.
static void share_rings(work &all, int bytes, bool trays) {
    int panel = panel_bytes(all.tile_tokens);
    all.panel_slots = MIN(MAX(bytes / 3 / panel, 4), 6);
    bytes -= all.panel_slots * panel + (trays ? TRAYS * TRAY_BYTES : 0);
    all.stage_slots = MIN(bytes / STAGE_BYTES, MOST_SLOTS);
}

template <typename Size>
static void run_sized(device *dev, work_with_trays &all, int routed_tiles) {
    int tiles = all.dense_row_tiles * CEIL_DIV(all.count, all.tile_tokens), blocks;
    int places = multiprocessors(dev) * Size::BLOCKS;
    if (routed_tiles) {
        const job &routed = all.jobs[all.dense_jobs];
        all.split = all.run = 1;
        while (all.run * stages_of(routed.weight) < LEAST_RUN_STAGES &&
               routed.row_tiles % (2 * all.run) == 0)
            all.run *= 2;
        blocks = MIN(tiles + routed_tiles / all.run, places);
    } else if (tiles) {
        all.split = split_for(all, tiles, multiprocessors(dev));
        blocks = CEIL_DIV(tiles, CEIL_DIV(tiles, places)) * all.split;
    } else {
        return;
    }
    all.read_once = all.count <= all.tile_tokens || (routed_tiles && is_short(all.tile_tokens));
    // Dense tiles alone gain more from the two stages that trays displace.
    share_rings(all, Size::RING_BYTES, Size::HAS_TRAYS && routed_tiles && offer_trays(dev, all));
    launch_tiles<Size>(dev, all, blocks);
}

static void run(device *dev, work_with_trays &all, int routed_tiles = 0) {
    if (is_short(all.tile_tokens))
        run_sized<short_tiles>(dev, all, routed_tiles);
    else
        run_sized<long_tiles>(dev, all, routed_tiles);
}

#define STAGED_PARTS(input)                                                                        \
    {&(input).data, (input).data_bytes()}, {                                                       \
        &(input).scales, (input).scale_bytes()                                                     \
    }

// Sharing a tile of the longest kind among four blocks costs more than halving it.
static int tile_tokens_for(const linear_args &args, int places) {
    int tiles = 0;
    for (int i = 0; i < args.product_count; i++)
        tiles += CEIL_DIV(args.products[i].weight.rows, TILE_ROWS) *
                 CEIL_DIV(args.count, long_tiles::TOKENS);
    return tile_tokens_for(MIN(args.count, long_tiles::TOKENS / (4 * tiles <= places ? 2 : 1)));
}

// The products that `by_blas` has bits for are left to the library.
static void multiply_rows(device *dev, const linear_args &args, unsigned by_blas) {
    staged_input inputs[INPUT_FORMS];
    for (int form = 0; form < INPUT_FORMS; form++)
        inputs[form] = {(input_form)form, 0, args.input.width};
    for (int i = 0; i < args.product_count; i++)
        if (input_form form = form_for(args.products[i].weight.format, args.quantise);
            form != AS_BF16 || args.norm_gain)
            inputs[form].rows = args.count;
    float *tile_scales;
    if (!SCRATCH(dev, STAGED_PARTS(inputs[0]), STAGED_PARTS(inputs[1]), STAGED_PARTS(inputs[2]),
                 {&tile_scales, blas_scale_bytes(args, by_blas)}) ||
        !args.count)
        return;
    conversions list = {args.norm_gain, args.norm_epsilon};
    for (const staged_input &input : inputs)
        list.add({args.input.data, input.rows, input});
    convert_inputs(dev, list);
    if (!args.norm_gain)
        inputs[AS_BF16] = {AS_BF16, args.count, args.input.width, args.input.data};

    work_with_trays all = work_for(args.count, tile_tokens_for(args, multiprocessors(dev)));
    for (int i = 0; i < args.product_count; i++)
        if (const product &made = args.products[i]; by_blas >> i & 1)
            multiply_by_blas(dev, made, inputs[AS_A8], tile_scales);
        else if (made.weight.rows)
            add_dense(all, make_job(dev, all, made.weight,
                                    inputs[form_for(made.weight.format, args.quantise)],
                                    made.output, MAX(args.groups, 1)));
    run(dev, all);
}

void wide_linear(device *dev, const linear_args &args) {
    linear_args most = args;
    most.count -= args.count % BLAS_SCALES_UNIT;
    unsigned by_blas = products_for_blas(dev, most);
    multiply_rows(dev, by_blas ? most : args, by_blas);
    if (!by_blas || most.count == args.count)
        return;
    linear_args rest = args;
    rest.count -= most.count;
    rest.input = rows_from(args.input, most.count);
    for (int i = 0; i < args.product_count; i++)
        rest.products[i].output = rows_from(args.products[i].output, most.count);
    cuda_linear(dev, &rest);
}

namespace {

// The buffers of the shared expert, or of all the routed ones.
struct network {
    staged_input input;  // of gate and up
    staged_input hidden; // as they give it
    staged_input middle; // as `down` takes it, if that is A8

    network(matrix_format format, bool quantise, int rows, int width, int hidden_width) {
        input_form form = form_for(format, quantise);
        input = {form, rows, width};
        hidden = {AS_BF16, rows, hidden_width};
        middle = {form, form == AS_BF16 ? 0 : rows, hidden_width};
    }

    tensor hidden_tensor() const {
        return {hidden.data, ELEMENT_BF16, hidden.width};
    }

    const staged_input &down_input() const {
        return middle.rows ? middle : hidden;
    }
};

} // namespace

// Long tiles pay once most experts would need more than one short one.
static int tile_tokens_for(const experts_args &args) {
    int pairs = args.count * args.pick_count;
    bool few = pairs && pairs <= short_tiles::TOKENS * 3 / 4 * args.expert_count;
    return tile_tokens_for(few ? MIN(args.count, short_tiles::TOKENS) : args.count);
}

void wide_experts(device *dev, const experts_args &args) {
    int width = args.input.width, pairs = args.count * args.pick_count;
    int tile_tokens = tile_tokens_for(args), parties = most_parties(args, tile_tokens);
    const expert &own = args.shared;
    network shared(own.gate.format, args.quantise, own.gate.rows ? args.count : 0, width,
                   own.gate.rows),
        routed(args.routed_format, args.quantise, pairs, width, args.routed_hidden);
    tensor results = {nullptr, ELEMENT_BF16, width};
    visit_plan plan = {};
    float *slot_weights;
    void *margin; // where the maps of routed outputs may start
    if (!SCRATCH(dev, {&margin, sizeof(uint16_t) * BOX_TOKENS * MAX(width, args.routed_hidden)},
                 STAGED_PARTS(shared.input), STAGED_PARTS(shared.hidden),
                 STAGED_PARTS(shared.middle), STAGED_PARTS(routed.input),
                 STAGED_PARTS(routed.hidden), STAGED_PARTS(routed.middle),
                 {&results.data, sizeof(uint16_t) * pairs * width},
                 {&plan.slot_of_pair, pairs * sizeof(int)}, {&slot_weights, pairs * sizeof(float)},
                 {&plan.parties, parties * sizeof(party)}, {&plan.totals, sizeof(visit_totals)}) ||
        !args.count)
        return;

    conversions inputs = {}, middles = {};
    if (shared.input.form == AS_BF16)
        shared.input.data = args.input.data;
    else
        inputs.add({args.input.data, shared.input.rows, shared.input});
    middles.add({shared.hidden.data, shared.middle.rows, shared.middle});
    if (pairs) {
        plan_visits(dev, args, tile_tokens, plan);
        inputs.add({args.input.data, args.count, routed.input, nullptr, plan.slot_of_pair,
                    args.pick_count, args.weights, slot_weights});
        middles.add({routed.hidden.data, routed.middle.rows, routed.middle, &plan.totals->slots});
    }

    for (bool gated : {true, false}) {
        work_with_trays all = work_for(args.count, tile_tokens);
        all.gated = gated;
        all.limit = args.limit;
        auto job_of = [&](const network &net, const expert &host, tensor output) {
            job made = gated ? make_job(dev, all, host.gate, net.input, net.hidden_tensor())
                             : make_job(dev, all, host.down, net.down_input(), output);
            made.up = host.up;
            return made;
        };
        if (own.gate.rows)
            add_dense(all, job_of(shared, own, args.output));
        if (pairs) {
            matrix rising = {nullptr, nullptr, args.routed_format, args.routed_hidden, width},
                   falling = {nullptr, nullptr, args.routed_format, width, args.routed_hidden};
            all.jobs[all.dense_jobs] = job_of(routed, {rising, rising, falling}, results);
            all.claimed = &plan.totals->claimed[gated];
            all.table = args.table;
            all.slot_weights = slot_weights;
            all.plan = plan;
        }
        convert_inputs(dev, gated ? inputs : middles);
        run(dev, all, pairs ? parties * all.jobs[all.dense_jobs].row_tiles : 0);
    }
    sum_visits(dev, args, plan, results);
}
