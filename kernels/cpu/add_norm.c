#include "cpu/cpu.h"
#include "cpu/rows.h"

typedef struct add_norm_job {
    const add_norm_args *args;
    float *work; // [threads][2][width]
} add_norm_job;

static void add_norm_row(const void *context, int row, int thread) {
    const add_norm_job *job = context;
    const add_norm_args *args = job->args;
    int width = args->residual.width;
    float *sum = job->work + (size_t)thread * 2 * width, *residual = sum + width;
    row_load(args->branch, row, 0, width, sum);
    if (args->first)
        memset(residual, 0, width * sizeof(float));
    else
        row_load(args->residual, row, 0, width, residual);
    for (int i = 0; i < width; i++)
        sum[i] = residual[i] + args->branch_scale * sum[i];
    row_round(sum, width, args->residual.type);
    row_store(args->residual, row, 0, width, sum);

    float factor = args->output_scale * row_inverse_rms(sum, width, args->epsilon);
    for (int i = 0; i < width; i++)
        sum[i] = sum[i] * factor * args->gain[i];
    row_store(args->output, row, 0, width, sum);
}

void cpu_add_norm(device *dev, const add_norm_args *args) {
    add_norm_job job = {.args = args};
    if (SCRATCH(dev, {&job.work, sizeof(float) * as_cpu(dev)->threads * 2 * args->residual.width}))
        run_tasks(dev, args->count, add_norm_row, &job);
}
