// A model lists its tensors once, with this rank's slice of each. From that list Shoal checks a
// checkpoint, loads it, fills it with random values, or writes a new one.
//
// The targets get their shapes at once, and their pointers when the weights are placed. A tensor
// may be listed more than once; equal slices of it share their memory.
#pragma once

#include "common/status.h"
#include "kernels/tensor.h"

typedef struct weight_plan weight_plan;

typedef enum slice_axis {
    SLICE_WHOLE,
    SLICE_ROWS, // of a vector, its elements
    SLICE_COLUMNS,
} slice_axis;

// A count of 0 is a tensor that other ranks hold: it is checked, and its pointers stay NULL.
typedef struct slice {
    slice_axis axis;
    int first, count;
} slice;

// For random weights: about normal, with this mean and standard deviation.
typedef struct spread {
    float mean, deviation;
} spread;

typedef struct tensor_spec {
    int rows, cols; // of the whole tensor; cols is 0 for a vector
    slice slice;
    spread random;
    int stack; // if not 0, the checkpoint has the rows as [stack][rows / stack][cols]
    bool bare; // a matrix is NAME itself, without ".weight"
    // A matrix whose tuned kernels take only BF16. Unless the plan is kept exact, F16 and ggml's
    // blocks are rounded to that at load.
    bool wants_bf16;
    float added; // by weights_floats, to each value of a release's BF16 as it is placed
} tensor_spec;

// NAME.weight, and its scales if it has any. MATRIX_FP8 and MATRIX_MXFP4 must be stored so, and
// MATRIX_F32 is placed so. Any other format is that of random weights only: a checkpoint's matrix
// keeps the one that it has, and the target says which.
void weights_matrix(weight_plan *plan, matrix *target, matrix_format format, tensor_spec spec,
                    const char *name, ...) PRINTF_LIKE(5);

// The columns that a slice of that matrix, of `cols` in all, is best a multiple of. Scales cannot
// be cut finer. ggml's blocks can, but the slice is then decoded to float32.
int weights_slice_unit(const weight_plan *plan, matrix_format format, int cols, const char *name,
                       ...) PRINTF_LIKE(4);

// NAME, of any float type or in blocks, placed as float32. `stored` is what the release has.
void weights_floats(weight_plan *plan, float **target, element_type stored, tensor_spec spec,
                    const char *name, ...) PRINTF_LIKE(5);

// NAME, stored as I64 and placed as int32. Loading checks that every value is in [0, limit).
// Random rows hold distinct values.
void weights_indices(weight_plan *plan, int32_t **target, int limit, tensor_spec spec,
                     const char *name, ...) PRINTF_LIKE(5);

// GGUF has routers and other small matrices in F32, which no tuned kernel takes. Unless this is
// set, they go back to BF16.
void weights_keep_exact(weight_plan *plan, bool is_exact);

// While set, tensors are listed as if their slices had a count of 0, but the targets keep their
// shapes.
void weights_leave_to_others(weight_plan *plan, bool leaves);

// Of all that has been listed. A tensor's memory follows that of the one before.
size_t weights_listed_bytes(const weight_plan *plan);

// Tensors whose names begin so may go unused. Any other unused tensor fails the check.
void weights_ignore(weight_plan *plan, const char *prefix);

// Whether the checkpoint has this tensor; false when there is none (random weights).
bool weights_present(const weight_plan *plan, const char *name, ...) PRINTF_LIKE(2);
