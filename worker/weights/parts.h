// Inside a plan, for the loader and the tools: what the model declared, in terms of stored tensors.
#pragma once

#include "kernels/dense.h"
#include "kernels/device.h"
#include "kernels/fill.h"
#include "worker/weights/checkpoint.h"
#include "worker/weights/plan.h"

// A tensor of the checkpoint, seen as [rows][pattern.whole_cols] cells; a vector is one row.
typedef struct planned_tensor {
    char *name;
    stored_type type; // of the release; see `stored` for that of the checkpoint at hand
    stored_shape shape;
    int rows;
    fill_pattern pattern;        // makes cells of `type`, but for indices, which are stored as I64
    const stored_tensor *stored; // NULL for random weights
    bool is_on_host;             // all of it; see host_weights.h
    const int64_t *integers;     // if set, these stand for its random values
} planned_tensor;

typedef struct weight_part weight_part;

// Reads the part's cells [begin, end), as they are placed.
typedef shoal_status part_reader(const planned_tensor *planned, const weight_part *part,
                                 size_t begin, size_t end, char *to);
// For cells that are placed as they are stored, or widened to float32.
part_reader part_read_cells;
// For a part with `decoded` columns.
part_reader part_read_decoding;

// This rank's slice of a tensor.
struct weight_part {
    size_t tensor; // position in the plan's tensors
    cell_block block;
    fill_kind placed;  // what the cells are on the device
    size_t offset;     // in the plan's memory
    part_reader *read; // NULL is part_read_cells
    slice decoded;     // if it has a count: these of the blocks' columns are placed, as floats
    float added;       // to each cell, which is then float32
};

// What a repack says of a layer.
typedef struct repack_note {
    bool quantised;
    dense_format format; // if so
    int rotation;        // as a dense_layer has it
    bool precise_input, has_input_gain;
} repack_note;

// A run of the plan's memory that is placed in one piece.
typedef struct weight_extent {
    size_t offset, bytes;
    char *place;
    bool diverted; // to the host
} weight_extent;

struct weight_plan {
    const checkpoint *source; // NULL for random weights
    checkpoint *owned_source;
    uint64_t seed;
    repack_note random_repack;
    ARRAY(planned_tensor) tensors;
    ARRAY(weight_part) parts; // by offset
    name_table *tensor_positions, *part_positions;
    ARRAY(char *) ignored_prefixes;
    struct host_weights *on_host; // or NULL
    bool is_exact, leaves_to_others;
    void *unread; // the target of parts that are found from their neighbours
    // The first fault that a declaration found, for weights_check.
    shoal_status failure;
    char failure_message[STATUS_MESSAGE_BYTES];
    device_arena memory;          // its offsets count what is diverted, and its base lacks that
    ARRAY(weight_extent) extents; // by offset; once loaded, they cover the memory
    size_t diverted_bytes;
    device *dev;    // once loaded
    bool abandoned; // a reader is stuck in the file system, and may yet touch the plan
};

// An empty plan over a checkpoint that outlives it.
weight_plan *weights_over(const checkpoint *source);

// Lists the tensor STEM + SUFFIX, unless it is listed already, and holds it against the checkpoint.
shoal_status plan_add_tensor(weight_plan *plan, planned_tensor planned, const char *stem,
                             const char *suffix, size_t *position);
// Keeps the first failure, and this thread's message, for weights_check.
void plan_keep_failure(weight_plan *plan, shoal_status status);

static inline size_t part_cells(const weight_part *part) {
    return (size_t)part->block.rows *
           (size_t)(part->decoded.count ? part->decoded.count : part->block.cols);
}

static inline size_t part_bytes(const weight_part *part) {
    return part_cells(part) * fill_cell_bytes(part->placed);
}

static inline size_t planned_cells(const planned_tensor *planned) {
    return (size_t)planned->rows * (size_t)planned->pattern.whole_cols;
}

// Reads the plan's memory from `offset` on, as the checkpoint gives it, into `to`. Both `offset`
// and `bytes` are multiples of DEVICE_ALIGNMENT. Any number of threads may read at once.
shoal_status parts_read(const weight_plan *plan, size_t offset, size_t bytes, void *to);
