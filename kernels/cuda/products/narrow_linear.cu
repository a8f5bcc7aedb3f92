// linear for a few rows: a job for each product, or for each group.
#include "cuda/products/narrow.cuh"

using namespace narrow;

// The host does what planning it can: a block that starts late has no time to spare.
template <bool Several>
struct linear_work {
    static constexpr bool MAY_GATE = false, MAY_NORM = true, SEVERAL = Several;
    tensor input;
    matrix upcoming;
    int parts;
    // With groups, part i is the first one moved on i times by these.
    struct {
        size_t data, scales, output; // bytes
        int input;
        float tiles;
    } group;
    placing places[LINEAR_MAX_PRODUCTS];
    struct {
        product made;
        tiling shape;
    } products[LINEAR_MAX_PRODUCTS];

    __device__ void prefetch(const settings &common) const {
        if (common.norm_gain && 32 * threadIdx.x < input.width)
            prefetch_l2(common.norm_gain + 32 * threadIdx.x);
    }

    __device__ span plan(planner &jobs, const settings &common) const {
        int lane = threadIdx.x % WARP, index = group.input || lane >= parts ? 0 : lane;
        placing place = places[index];
        place.before += lane * group.tiles;
        int2 share = place.share();
        jobs.add(lane < parts && share.x < share.y, [&](job &target) {
            auto [weight, output] = products[index].made;
            weight.data = static_cast<uint8_t *>(weight.data) + lane * group.data;
            weight.scales += lane * group.scales;
            output.data = static_cast<uint8_t *>(output.data) + lane * group.output;
            describe(target, weight, weight, products[index].shape, share, input, output,
                     Several ? common.count : 1);
            target.input += lane * group.input;
        });
        return part_of(upcoming, blockIdx.x, gridDim.x);
    }
};

// A block's run of tiles touches at most two groups more than its even share.
bool narrow_takes(const device *dev, const linear_args &args) {
    return args.groups <= WARP && CEIL_DIV(args.groups, multiprocessors(dev)) + 3 <= MAX_JOBS &&
           input_fits(args.count, args.products[0].weight.cols);
}

template <bool Several>
static void launch_linear(device *dev, const linear_args &args) {
    int groups = MAX(args.groups, 1), before[LINEAR_MAX_PRODUCTS + 1] = {};
    linear_work<Several> work = {args.input, args.upcoming, groups * args.product_count, {}, {},
                                 {}};
    for (int i = 0; i < args.product_count; i++) {
        auto &[made, shape] = work.products[i];
        made = args.products[i];
        made.weight.rows /= groups;
        shape = tiling_of(made.weight.format, made.weight.rows, made.weight.cols, false);
        before[i + 1] = before[i] + groups * shape.tiles * shape.chunks;
    }
    float block_chunks = (float)before[args.product_count] / multiprocessors(dev);
    for (int i = 0; i < args.product_count; i++) {
        const tiling &shape = work.products[i].shape;
        work.places[i] = placing::of(shape.tiles, 1.0f / shape.chunks, before[i], block_chunks);
    }
    const auto &[weight, output] = work.products[0].made;
    if (groups > 1)
        work.group = {matrix_data_bytes(&weight), matrix_scale_bytes(&weight),
                      weight.rows * element_bytes(output.type), weight.cols,
                      (float)work.products[0].shape.tiles};

    settings common = plan_memory(args.count, weight.cols);
    common.quantise = args.quantise;
    common.norm_gain = args.norm_gain;
    common.norm_epsilon = args.norm_epsilon;
    launch_work(dev, common, work);
}

void narrow_linear(device *dev, const linear_args &args) {
    if (args.count)
        (args.count > 1 ? launch_linear<true> : launch_linear<false>)(dev, args);
}
