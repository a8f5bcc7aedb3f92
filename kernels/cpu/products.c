#include "cpu/products.h"

#include "cpu/rows.h"

typedef struct product_job {
    const linear_args *args;
    const prepared_inputs *inputs;
    const vector_forms *forms;
    int tiles; // of all the matrices
} product_job;

static void prepare_row(const void *context, int row, int thread) {
    (void)thread;
    const product_job *job = context;
    const linear_args *args = job->args;
    int width = args->input.width;
    size_t start = (size_t)row * padded_width(width);
    float *values = job->inputs->plain + start;
    row_load(args->input, row, 0, width, values);
    if (args->norm_gain) {
        row_norm(values, width, args->norm_gain, args->norm_epsilon);
        row_round(values, width, args->input.type);
    }
    if (args->quantise) // no matrix with scales has a part of a group
        row_quantise(values, width - width % A8_GROUP, job->inputs->quantised + start);
}

void prepare_inputs(device *dev, const linear_args *args, const prepared_inputs *inputs) {
    run_tasks(dev, args->count, prepare_row, &(product_job){.args = args, .inputs = inputs});
}

static int tiles_of(const product *target) {
    return CEIL_DIV(target->weight.rows, TILE_ROWS);
}

// Successive tasks keep a block of inputs in L2, and stream the weights past it.
static void multiply_tile(const void *context, int task, int thread) {
    (void)thread;
    const product_job *job = context;
    const linear_args *args = job->args;
    int tile = task % job->tiles, first_input = task / job->tiles * TILE_INPUTS;
    const product *target = args->products;
    while (tile >= tiles_of(target))
        tile -= tiles_of(target++);

    const matrix *weight = &target->weight;
    int first_row = tile * TILE_ROWS, count = MIN(TILE_INPUTS, args->count - first_input);
    const float *source = inputs_for(job->inputs, args->quantise, weight->format);
    if (args->groups > 1)
        source += first_row / (weight->rows / args->groups) * weight->cols;
    const float *inputs[TILE_INPUTS] = {0};
    for (int i = 0; i < count; i++)
        inputs[i] = source + (size_t)(first_input + i) * padded_width(args->input.width);

    tile_row sums[TILE_INPUTS];
    job->forms->multiply(weight, first_row, inputs, count, sums);
    for (int i = 0; i < count; i++)
        row_store(target->output, first_input + i, first_row,
                  MIN(TILE_ROWS, weight->rows - first_row), sums[i]);
}

void run_products(device *dev, const linear_args *args, const prepared_inputs *inputs) {
    product_job job = {args, inputs, as_cpu(dev)->forms, 0};
    for (int i = 0; i < args->product_count; i++)
        job.tiles += tiles_of(&args->products[i]);
    if (!job.tiles)
        return;
    prepare_inputs(dev, args, inputs);
    run_tasks(dev, job.tiles * CEIL_DIV(args->count, TILE_INPUTS), multiply_tile, &job);
}
