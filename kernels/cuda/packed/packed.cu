// linear and experts over packed matrices, as launches of the narrow or the wide kernel.
#include "cuda/packed/work.cuh"
#include "cuda/products/products.cuh"
#include "cuda/products/terms.cuh"

using namespace packed;

// Up to here, planning the experts' visits would cost more than it saves.
constexpr int MOST_NARROW_ROWS = 32;

static void launch_work(device *dev, work all, work_size size, bool is_wide) {
    all.dense_parties =
        all.product_count ? CEIL_DIV(all.count, is_wide ? WIDE_INPUTS : NARROW_INPUTS) : 0;
    (is_wide ? launch_wide : launch_narrow)(dev, all, size);
}

static size_t bytes_of(tensor shape, size_t rows) {
    return rows * shape.width * element_bytes(shape.type);
}

void packed_linear(device *dev, const linear_args &args) {
    work all = {};
    all.count = args.count;
    all.input = args.input;
    all.product_count = args.product_count;
    memcpy(all.products, args.products, sizeof all.products);
    all.upcoming = args.upcoming;
    // The narrow kernel decodes the weights anew for each party, but it can fill the GPU.
    int64_t wide_blocks = (int64_t)dense_blocks(all, WIDE_ROWS) * CEIL_DIV(args.count, WIDE_INPUTS);
    bool is_wide = args.count > 2 * NARROW_INPUTS && 4 * wide_blocks > multiprocessors(dev);
    tensor normed = args.input, interleaved = interleaved_shape(args.input.width);
    if (!SCRATCH(dev, {&normed.data, bytes_of(normed, args.norm_gain ? args.count : 0)},
                 {&interleaved.data, bytes_of(interleaved, is_wide ? args.count : 0)}))
        return;
    if (args.norm_gain)
        plain_norm(dev, args, all.input = normed);
    if (is_wide) {
        interleave(dev, args.count, all.input, interleaved);
        all.input = interleaved;
    }
    launch_work(dev, all, {}, is_wide);
}

void packed_experts(device *dev, const experts_args &args) {
    if (ran_whole_layer(dev, args))
        return;
    bool is_wide = args.count > MOST_NARROW_ROWS || !terms_fit(args);
    int width = args.input.width, pairs = args.count * args.pick_count;
    int parties = is_wide ? most_parties(args, WIDE_INPUTS) : pairs;
    int hidden = pairs ? args.routed_hidden : 0;
    const expert &shared = args.shared;
    tensor interleaved = interleaved_shape(width), routed_hidden = interleaved_shape(hidden);
    tensor shared_hidden = interleaved_shape(shared.gate.rows);
    tensor routed_output = {nullptr, ELEMENT_BF16, width}, shared_output = args.output;
    work all = {};
    visit_plan &plan = all.plan;
    if (!SCRATCH(dev, {&interleaved.data, bytes_of(interleaved, args.count)},
                 {&routed_hidden.data, bytes_of(routed_hidden, pairs)},
                 {&shared_hidden.data, bytes_of(shared_hidden, args.count)},
                 {&routed_output.data, bytes_of(routed_output, pairs)},
                 {&plan.slot_of_pair, pairs * sizeof(int)},
                 {&plan.pair_of_slot, pairs * sizeof(int)}, {&plan.parties, pairs * sizeof(party)},
                 {&plan.totals, sizeof(visit_totals)}))
        return;
    if (is_wide)
        interleave(dev, args.count, args.input, interleaved);
    if (is_wide && pairs)
        plan_visits(dev, args, WIDE_INPUTS, plan);

    all.count = args.count;
    all.experts = args;
    all.product_count = shared.gate.rows > 0;
    all.gated = true;
    all.input = all.routed_input = is_wide ? interleaved : args.input;
    all.products[0] = {shared.gate, shared_hidden};
    all.routed_output = routed_hidden;
    all.upcoming = shared.down;
    launch_work(dev, all, {hidden, width, parties}, is_wide);

    if (!is_wide && has_terms(args)) {
        all.letters = letterbox(dev);
        routed_output = routed_terms(args, all.letters);
        shared_output = shared_terms(args, all.letters);
    }
    all.gated = false;
    all.input = shared_hidden;
    all.routed_input = routed_hidden;
    all.products[0] = {shared.down, shared_output};
    all.routed_output = routed_output;
    all.upcoming = args.upcoming;
    launch_work(dev, all, {pairs ? width : 0, hidden, parties}, is_wide);
    if (is_wide)
        sum_visits(dev, args, plan, routed_output);
}
