// Times cuBLASLt's FP8 products as kernel_cases times Shoal's: in a graph, on random weights that
// rotate beyond L2. Each word is OUTxINxROWS, and gives a line with the microseconds of the best of
// cuBLASLt's suggestions, for one scale a tensor and for the model's 128-wide blocks. Its input is
// FP8 already, where Shoal's kernels also quantise.
#include "common/clock.h"
#include "kernels/operations.h"

#include <cublasLt.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    ROTATED_BYTES = 128 << 20,
    WORKSPACE_BYTES = 32 << 20,
    SUGGESTIONS = 4,
    ROUNDS = 5,
    WAIT_SECONDS = 20,
};

typedef struct problem {
    device *dev;
    cublasLtHandle_t library;
    int out, in, rows, copies, runs;
    char *weights, *input, *output, *workspace;
    float *scales;
    cublasLtMatmulDesc_t product;
    cublasLtMatrixLayout_t weight_layout, input_layout, output_layout;
} problem;

static void fill(device *dev, void *data, fill_kind kind, int rows, int cols) {
    fill_pattern pattern = {.kind = kind, .key = 1, .deviation = 1, .whole_cols = cols};
    op_fill_random(dev, &(fill_random_args){pattern, {0, rows, 0, cols}, data});
}

static bool play(const problem *self, const cublasLtMatmulAlgo_t *algorithm, int runs) {
    const float one = 1;
    const float zero = 0;
    bool ran = true;
    for (int run = 0; run < runs && ran; run++)
        ran = cublasLtMatmul(self->library, self->product, &one,
                             self->weights + (size_t)(run % self->copies) * self->out * self->in,
                             self->weight_layout, self->input, self->input_layout, &zero,
                             self->output, self->output_layout, self->output, self->output_layout,
                             algorithm, self->workspace, WORKSPACE_BYTES,
                             self->dev->stream) == CUBLAS_STATUS_SUCCESS;
    return ran;
}

// Lowers *best to the seconds of one product.
static shoal_status time_algorithm(const problem *self, const cublasLtMatmulAlgo_t *algorithm,
                                   double *best) {
    if (!play(self, algorithm, 1))
        return SHOAL_OK;
    device_graph *graph;
    TRY(device_capture_begin(self->dev));
    bool captured = play(self, algorithm, self->runs);
    shoal_status status = device_capture_end(self->dev, &graph);
    for (int round = 0; captured && status == SHOAL_OK && round < ROUNDS; round++) {
        double start = clock_seconds();
        device_graph_launch(self->dev, graph);
        device_mark(self->dev, 0);
        for (bool done = false; !done && status == SHOAL_OK;)
            status = clock_seconds() < start + WAIT_SECONDS ? device_poll(self->dev, 0, &done)
                                                            : device_finish(self->dev, 0);
        *best = fmin(*best, (clock_seconds() - start) / self->runs);
    }
    device_graph_release(self->dev, graph);
    return status;
}

#define SET(name, value)                                                                           \
    cublasLtMatmulDescSetAttribute(self->product, CUBLASLT_MATMUL_DESC_##name, &(value),           \
                                   sizeof(value))

// *seconds is infinite if cuBLASLt has no kernel for the problem.
static shoal_status time_scaling(problem *self, bool blocks, double *seconds) {
    const int32_t transposed = CUBLAS_OP_T;
    const int32_t tiles = CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
    const int32_t groups = CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
    const uint64_t workspace_bytes = WORKSPACE_BYTES;
    // Its block-scaled kernels take rows in fours.
    uint64_t rows = (uint64_t)(blocks ? ROUND_UP(self->rows, 4) : self->rows);
    cublasLtMatmulDescCreate(&self->product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    SET(TRANSA, transposed);
    SET(A_SCALE_POINTER, self->scales);
    SET(B_SCALE_POINTER, self->scales);
    if (blocks) {
        SET(A_SCALE_MODE, tiles);
        SET(B_SCALE_MODE, groups);
    }
    cublasLtMatrixLayoutCreate(&self->weight_layout, CUDA_R_8F_E4M3, self->in, self->out, self->in);
    cublasLtMatrixLayoutCreate(&self->input_layout, CUDA_R_8F_E4M3, self->in, rows, self->in);
    cublasLtMatrixLayoutCreate(&self->output_layout, CUDA_R_16BF, self->out, rows, self->out);
    cublasLtMatmulPreference_t preference;
    cublasLtMatmulPreferenceCreate(&preference);
    cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                         &workspace_bytes, sizeof workspace_bytes);
    cublasLtMatmulHeuristicResult_t suggestions[SUGGESTIONS];
    int count = 0;
    cublasLtMatmulAlgoGetHeuristic(self->library, self->product, self->weight_layout,
                                   self->input_layout, self->output_layout, self->output_layout,
                                   preference, SUGGESTIONS, suggestions, &count);
    *seconds = INFINITY;
    shoal_status status = SHOAL_OK;
    for (int i = 0; i < count && status == SHOAL_OK; i++)
        status = time_algorithm(self, &suggestions[i].algo, seconds);
    cublasLtMatmulPreferenceDestroy(preference);
    cublasLtMatrixLayoutDestroy(self->weight_layout);
    cublasLtMatrixLayoutDestroy(self->input_layout);
    cublasLtMatrixLayoutDestroy(self->output_layout);
    cublasLtMatmulDescDestroy(self->product);
    return status;
}

static shoal_status read_shape(problem *self, const char *word) {
    int *sizes[] = {&self->out, &self->in, &self->rows};
    const char *at = word;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        char *end;
        long size = strtol(at, &end, 10);
        if (size < 1 || size > 1 << 16 || *end != (i + 1 < COUNT_OF(sizes) ? 'x' : '\0'))
            return FAIL(SHOAL_INVALID_ARGUMENT, "%s is not OUTxINxROWS", word);
        *sizes[i] = (int)size;
        at = end + 1;
    }
    return SHOAL_OK;
}

static shoal_status time_shape(problem self, const char *word) {
    TRY(read_shape(&self, word));
    size_t weight_bytes = (size_t)self.out * self.in;
    int rows = ROUND_UP(self.rows, 4);
    self.copies = (int)CEIL_DIV(ROTATED_BYTES, weight_bytes);
    self.runs = self.copies * (rows > DEVICE_SMALL_ROWS ? 2 : 32);
    int scale_rows = MAX(rows, self.out);
    device_arena memory = {0};
    arena_add(&memory, &self.weights, self.copies * weight_bytes);
    arena_add(&memory, &self.input, (size_t)rows * self.in);
    arena_add(&memory, &self.output, (size_t)rows * self.out * sizeof(uint16_t));
    arena_add(&memory, &self.scales, (size_t)scale_rows * FP8_TILE * sizeof(float));
    arena_add(&memory, &self.workspace, WORKSPACE_BYTES);
    TRY(arena_commit(&memory, self.dev));
    fill(self.dev, self.weights, FILL_FP8, self.copies * self.out, self.in);
    fill(self.dev, self.input, FILL_FP8, rows, self.in);
    fill(self.dev, self.scales, FILL_F32, scale_rows, FP8_TILE);
    double whole;
    double blocks;
    TRY(time_scaling(&self, false, &whole));
    TRY(time_scaling(&self, true, &blocks));
    printf("%s %.2f %.2f\n", word, 1e6 * whole, 1e6 * blocks);
    arena_release(&memory, self.dev);
    return SHOAL_OK;
}

int main(int argc, char **argv) {
    problem common = {0};
    shoal_status status = device_open_gpu(0, &common.dev);
    if (status == SHOAL_OK && cublasLtCreate(&common.library) != CUBLAS_STATUS_SUCCESS)
        status = FAIL(SHOAL_UNAVAILABLE, "cannot start cuBLASLt");
    for (int i = 1; i < argc && status == SHOAL_OK; i++)
        status = time_shape(common, argv[i]);
    if (status != SHOAL_OK)
        fprintf(stderr, "%s\n", status_message());
    return status == SHOAL_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
