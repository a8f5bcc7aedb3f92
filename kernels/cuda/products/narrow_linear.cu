// linear for a few rows: a job for each product, or for each group.
#include "cuda/products/narrow.cuh"

using namespace narrow;
int narrow_knob = 0;

static __host__ __device__ int job_count(const linear_args &args) {
    return args.groups > 1 ? args.groups : args.product_count;
}

// A group is a matrix of its own.
static __device__ matrix weight_of(const linear_args &args, int index) {
    if (args.groups <= 1)
        return args.products[index].weight;
    matrix weight = args.products[0].weight;
    weight.rows /= args.groups;
    weight.data = static_cast<uint8_t *>(weight.data) + index * matrix_data_bytes(&weight);
    weight.scales += index * matrix_scale_bytes(&weight);
    return weight;
}

struct linear_work {
    linear_args args;

    __device__ void prefetch() const {
        for (int column = 32 * (threadIdx.x % WARP); args.norm_gain && column < args.input.width;
             column += 32 * WARP)
            prefetch_l2(args.norm_gain + column);
    }

    __device__ void fetch(fetcher &source) const {
        int lane = threadIdx.x % WARP, jobs = job_count(args);
        matrix weight = weight_of(args, min(lane, jobs - 1));
        int tiles = lane < jobs ? CEIL_DIV(weight.rows, TILE_ROWS) : 0,
            chunks = chunks_of(weight.format, weight.cols);
        int cost = tiles * chunks, through = cost;
#pragma unroll
        for (int step = 1; step < MAX_JOBS; step *= 2) {
            int earlier = __shfl_up_sync(ALL_LANES, through, step);
            through += lane >= step ? earlier : 0;
        }
        int2 share = share_of_tiles(tiles, chunks, through - cost,
                                    __shfl_sync(ALL_LANES, through, MAX_JOBS - 1));
        if (share.x < share.y)
            fill(source.job_at(lane), lane, weight, share);
        for (unsigned left = __ballot_sync(ALL_LANES, share.x < share.y); left; left &= left - 1)
            source.fetch(__ffs(left) - 1);
    }

    __device__ __forceinline__ void fill(job &target, int index, const matrix &weight,
                                         int2 tiles) const {
        int group = args.groups > 1 ? index : 0;
        describe(target, weight, weight, false, args.quantise);
        use_every_row(target, args.count);
        target.first_tile = tiles.x;
        target.end_tile = tiles.y;
        target.input = static_cast<const uint16_t *>(args.input.data) + group * weight.cols;
        target.input_width = args.input.width;
        tensor output = args.products[index - group].output;
        output.data =
            static_cast<char *>(output.data) + group * weight.rows * element_bytes(output.type);
        target.output = output;
    }
};

bool narrow_takes(const linear_args &args) {
    return args.count <= NARROW_ROWS && job_count(args) <= MAX_JOBS &&
           shared_bytes(args.count, args.products[0].weight.cols) <= MAX_SHARED_BYTES;
}

void narrow_linear(device *dev, const linear_args &args) {
    launch_shape shape = {multiprocessors(dev), BLOCK_THREADS,
                          shared_bytes(args.count, args.products[0].weight.cols)};
    if (args.count)
        launch(dev, kernel<linear_work>, shape, {args},
               {args.count, args.norm_gain, args.norm_epsilon, 0}, narrow_knob);
}
