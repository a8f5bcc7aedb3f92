// feed_rows and dense. A product is cuBLASLt's, and one kernel then ends it and feeds the next.
#include "cuda/dense/blas.cuh"
#include "cuda/dense/rows.cuh"

struct stored_rows {
    int count;
    tensor input;
    const column_run *runs;
    int run_unit;

    __device__ eight operator()(size_t row, int, int column) const {
        column_run run = runs ? runs[column / run_unit] : column_run{0, input.width};
        return load8(input.data, input.type,
                     size_t(count) * run.first + row * run.width + (column - run.first));
    }
};

void cuda_feed_rows(device *dev, const feed_rows_args *args) {
    launch_feed(dev, stored_rows{args->count, args->input, args->runs, args->run_unit}, args->count,
                args->input.width, args->kinds, args->next);
}

__device__ __forceinline__ float silu(float value) {
    return __fdividef(value, 1 + __expf(-value));
}

__device__ __forceinline__ float4 silu(float4 v) {
    return {silu(v.x), silu(v.y), silu(v.z), silu(v.w)};
}

__device__ __forceinline__ float4 as_floats(int4 v) {
    return {float(v.x), float(v.y), float(v.z), float(v.w)};
}

struct ended_sums {
    const void *sums;
    sums_type type;
    int rows;                                 // of the layer
    const float *input_scales, *layer_scales; // both or neither
    const float *bias;
    dense_ending ending;
    row_vectors gate;
    tensor output;

    __device__ eight product(size_t row, int column) const {
        size_t index = row * rows + column;
        eight y;
        if (type == SUMS_INT32) {
            const int4 *at = static_cast<const int4 *>(sums) + index / 4;
            y = {as_floats(at[0]), as_floats(at[1])};
        } else {
            y = load8(sums, type == SUMS_F32 ? ELEMENT_F32 : ELEMENT_BF16, index);
        }
        if (input_scales)
            y = y * (input_scales[row] * load_floats(layer_scales, column));
        return bias ? y + load_floats(bias, column) : y;
    }

    __device__ eight operator()(size_t row, int kind, int column) const {
        size_t index = row * output.width + column;
        eight y = product(row, column);
        if (ending == ENDING_ADD) {
            eight before = load8(output.data, output.type, index);
            y = before + (gate.first ? load_vector(gate, kind, column) * y : y);
        } else if (is_gated(ending)) {
            eight second = product(row, output.width + column);
            eight opens = ending == ENDING_GATE_UP ? y : second;
            y = eight{silu(opens.low), silu(opens.high)} * (ending == ENDING_GATE_UP ? second : y);
        }
        y = {round_to(output.type, y.low), round_to(output.type, y.high)};
        if (output.data)
            store8(output.data, output.type, index, y);
        return y;
    }
};

// A float32 output keeps float32 sums.
static sums_type sums_for(const dense_args &args) {
    if (args.input.format == DENSE_INT8)
        return SUMS_INT32;
    return args.input.format == DENSE_F32 || args.output.type == ELEMENT_F32 ? SUMS_F32 : SUMS_BF16;
}

void cuda_dense(device *dev, const dense_args *args) {
    const dense_format format = args->input.format;
    const bool is_ready = args->layer.format == format;
    blas_product job = {args->count,
                        args->input,
                        is_ready ? args->layer : layer_in(&args->layer, format),
                        format == DENSE_FP8 ? SCALE_ROWS : SCALE_NOTHING,
                        sums_for(*args),
                        nullptr};
    if (!job.count || !job.layer.rows)
        return;
    if (job.scaling && !blas_takes(dev, job))
        job.scaling = SCALE_NOTHING;
    if (dev->measuring && !blas_takes(dev, job))
        device_fail(dev, SHOAL_UNIMPLEMENTED,
                    "cuBLASLt has no product of %d rows with a matrix of %d by %d", job.count,
                    job.layer.rows, job.layer.cols);

    bool lacks_scales = is_eight_bit(format) && !job.scaling;
    bool is_final = args->ending == ENDING_STORE && !job.layer.bias && !lacks_scales &&
                    !args->next.output.data &&
                    job.type == (args->output.type == ELEMENT_F32 ? SUMS_F32 : SUMS_BF16);
    size_t sums_bytes = size_t(job.count) * job.layer.rows * (job.type == SUMS_BF16 ? 2 : 4);
    bool has_room = is_final || sums_bytes <= args->room_bytes;
    void *spare, *data;
    float *scales;
    if (!SCRATCH(dev, {&spare, has_room ? 0 : sums_bytes},
                 {&data, is_ready ? 0 : dense_bytes(format, layer_weights(&job.layer))},
                 {&scales, is_ready ? 0 : job.layer.rows * sizeof(float)}))
        return;
    if (!is_ready) {
        job.layer.data = data;
        job.layer.scales = scales;
        widen_layers_args widening = {1, {args->layer}, {job.layer}};
        cuda_widen_layers(dev, &widening);
    }
    job.sums = is_final ? args->output.data : has_room ? args->room : spare;
    blas_multiply(dev, job);
    if (is_final)
        return;
    ended_sums source = {job.sums,         job.type,
                         job.layer.rows,   lacks_scales ? args->input.scales : nullptr,
                         job.layer.scales, job.layer.bias,
                         args->ending,     args->gate,
                         args->output};
    launch_feed(dev, source, job.count, args->output.width, args->kinds, args->next);
}
