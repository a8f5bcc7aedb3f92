// Turns a model's declarations into parts, and holds them against the checkpoint's headers.
#include "worker/weights/host_weights.h"
#include "worker/weights/loader.h"
#include "worker/weights/parts.h"
#include "worker/weights/repack.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

enum {
    NAME_BYTES = 256,
    MXFP4_CELL = 16, // weights
};

#define MOST_ELEMENTS (INT64_C(1) << 40)

#define FORMAT_NAME(buffer, format)                                                                \
    char buffer[NAME_BYTES];                                                                       \
    va_list arguments;                                                                             \
    va_start(arguments, format);                                                                   \
    vsnprintf(buffer, sizeof buffer, format, arguments);                                           \
    va_end(arguments)

// How a tensor's cells are stored. `cells` of them stand for `rows` by `cols` declared values, and
// for `elements` of the stored shape.
typedef struct cell_layout {
    fill_kind kind;
    stored_type type;
    int elements, rows, cols, cells;
    matrix_format format; // of FILL_PACKED
} cell_layout;

static const cell_layout FLOAT_CELLS = {FILL_F32, STORED_F32, 1, 1, 1, .cells = 1};
static const cell_layout INDEX_CELLS = {FILL_INDICES, STORED_I64, 1, 1, 1, .cells = 1};

static cell_layout code_cells(matrix_format format) {
    int columns = block_columns(format);
    switch (format) {
    case MATRIX_F32:
        return FLOAT_CELLS;
    case MATRIX_BF16:
        return (cell_layout){FILL_BF16, STORED_BF16, 1, 1, 1, .cells = 1};
    case MATRIX_F16:
        return (cell_layout){FILL_PACKED, STORED_F16, 1, 1, 1, 1, format};
    case MATRIX_FP8:
    case MATRIX_FP8_ANY:
        return (cell_layout){FILL_FP8, STORED_F8_E4M3, 1, 1, 1, .cells = 1};
    case MATRIX_MXFP4:
    case MATRIX_NVFP4:
        return (cell_layout){FILL_MXFP4,     format == MATRIX_NVFP4 ? STORED_U8 : STORED_I8,
                             MXFP4_CELL / 2, 1,
                             MXFP4_CELL,     .cells = 1};
    default:
        return (cell_layout){FILL_PACKED, STORED_BLOCKS,           columns, 1,
                             columns,     block_bytes(format) / 2, format};
    }
}

static const struct {
    const char *suffix;
    cell_layout cell;
} scale_tensors[MATRIX_NVFP4 + 1] = {
    [MATRIX_FP8] = {".scale", {FILL_FP8_SCALES, STORED_F8_E8M0, 1, FP8_TILE, FP8_TILE, .cells = 1}},
    [MATRIX_MXFP4] = {".scale", {FILL_MXFP4_SCALES, STORED_F8_E8M0, 1, 1, MXFP4_GROUP, .cells = 1}},
    [MATRIX_FP8_ANY] = {".weight_scale_inv",
                        {FILL_FP8_ANY_SCALES, STORED_F32, 1, FP8_TILE, FP8_TILE, .cells = 1}},
    [MATRIX_NVFP4] = {".weight_scale",
                      {FILL_NVFP4_SCALES, STORED_F8_E4M3, 1, 1, NVFP4_GROUP, .cells = 1}},
};

_Static_assert((int)NVFP4_HEAD == (int)DEVICE_ALIGNMENT,
               "the scales are the part after the factor");

// One stored tensor of a declaration. Its name is stem + suffix; the stem keys its random values.
typedef struct declaration {
    const char *stem, *suffix;
    cell_layout cell;
    tensor_spec spec;
    int limit;
    bool as_float; // it is placed as float32
    bool as_bf16;
    slice scope; // equal slices share their memory only if this is equal too
} declaration;

weight_plan *weights_over(const checkpoint *source) {
    weight_plan *plan = NEW(weight_plan, 1);
    plan->source = source;
    return plan;
}

shoal_status weights_from_checkpoint(const char *folder, weight_plan **plan) {
    checkpoint *source;
    TRY(checkpoint_open(folder, &source));
    *plan = weights_over(source);
    (*plan)->owned_source = source;
    return SHOAL_OK;
}

weight_plan *weights_from_seed(uint64_t seed) {
    weight_plan *plan = weights_over(NULL);
    plan->seed = seed;
    return plan;
}

void weights_unload(weight_plan *plan) {
    if (plan->abandoned)
        return;
    device_release(plan->dev, plan->memory.base);
    plan->memory.base = NULL;
}

void weights_close(weight_plan *plan) {
    if (!plan || plan->abandoned)
        return;
    arena_release(&plan->memory, plan->dev);
    host_weights_release(plan);
    for (size_t i = 0; i < plan->tensors.count; i++)
        free(plan->tensors.items[i].name);
    for (size_t i = 0; i < plan->ignored_prefixes.count; i++)
        free(plan->ignored_prefixes.items[i]);
    free(plan->tensors.items);
    free(plan->parts.items);
    free(plan->extents.items);
    free(plan->ignored_prefixes.items);
    name_table_free(plan->tensor_positions);
    name_table_free(plan->part_positions);
    checkpoint_close(plan->owned_source);
    free(plan);
}

void plan_keep_failure(weight_plan *plan, shoal_status status) {
    if (status == SHOAL_OK || plan->failure != SHOAL_OK)
        return;
    plan->failure = status;
    snprintf(plan->failure_message, sizeof plan->failure_message, "%s", status_message());
}

static bool is_float(stored_type type) {
    return type == STORED_F32 || type == STORED_BF16 || type == STORED_F16;
}

static shoal_status fail_missing(const checkpoint *source, const declaration *wanted) {
    static const char *const packings[][2] = {
        {".qweight", "GPTQ or AWQ"},
        {".weight_packed", "compressed-tensors"},
        {".weight_scale_inv", "repacked FP8 or FP4"},
        {".weight_scale", "repacked FP8 or FP4"},
    };
    for (size_t i = 0; i < COUNT_OF(packings); i++) {
        char name[2 * NAME_BYTES];
        snprintf(name, sizeof name, "%s%s", wanted->stem, packings[i][0]);
        if (checkpoint_find(source, name))
            return FAIL(SHOAL_UNIMPLEMENTED,
                        "%s has tensor %s: its quantisation (%s) is not supported; use the "
                        "model's original release",
                        source->folder, name, packings[i][1]);
    }
    return FAIL(SHOAL_NOT_FOUND, "%s lacks tensor %s%s, which its config.json calls for",
                source->folder, wanted->stem, wanted->suffix);
}

static shoal_status find_stored(const checkpoint *source, const declaration *wanted,
                                planned_tensor *planned) {
    const stored_tensor *stored = checkpoint_find(source, planned->name);
    if (!stored)
        return fail_missing(source, wanted);
    if (is_float(planned->type) ? !is_float(stored->type) : stored->type != planned->type)
        return FAIL(SHOAL_UNIMPLEMENTED,
                    "tensor %s in %s has dtype %s, where the model needs %s: this type or "
                    "quantisation is not supported",
                    stored->name, stored->file->path, stored->type_name,
                    is_float(planned->type) ? "BF16, F16 or F32" : stored_type_name(planned->type));
    if (!shape_equal(&stored->shape, &planned->shape))
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "tensor %s in %s has shape %s, where config.json calls for %s", stored->name,
                    stored->file->path, shape_describe(&stored->shape).text,
                    shape_describe(&planned->shape).text);
    planned->stored = stored;
    return SHOAL_OK;
}

static planned_tensor describe(const weight_plan *plan, const declaration *wanted) {
    const cell_layout *cell = &wanted->cell;
    const tensor_spec *spec = &wanted->spec;
    int rows = spec->cols ? (int)CEIL_DIV((int64_t)spec->rows, cell->rows) : 1;
    int cols = (int)CEIL_DIV((int64_t)(spec->cols ? spec->cols : spec->rows), cell->cols);
    int64_t width = (int64_t)cols * cell->elements;
    return (planned_tensor){
        .type = cell->type,
        .shape = !spec->cols   ? (stored_shape){1, {width}}
                 : spec->stack ? (stored_shape){3, {spec->stack, rows / spec->stack, width}}
                               : (stored_shape){2, {rows, width}},
        .rows = rows,
        .pattern = {.kind = cell->kind,
                    .key = XXH3_64bits_withSeed(wanted->stem, strlen(wanted->stem), plan->seed),
                    .mean = spec->random.mean,
                    .deviation = spec->random.deviation,
                    .limit = wanted->limit,
                    .whole_cols = cols * cell->cells,
                    .format = cell->format},
    };
}

// A tensor's first declaration settles its random values.
shoal_status plan_add_tensor(weight_plan *plan, planned_tensor planned, const char *stem,
                             const char *suffix, size_t *position) {
    const declaration *wanted = &(declaration){.stem = stem, .suffix = suffix};
    char name[2 * NAME_BYTES];
    snprintf(name, sizeof name, "%s%s", stem, suffix);
    if (name_table_find(plan->tensor_positions, name, position)) {
        const planned_tensor *first = &plan->tensors.items[*position];
        if (first->type != planned.type || !shape_equal(&first->shape, &planned.shape))
            return FAIL(SHOAL_INTERNAL, "tensor %s is declared in two ways", name);
        return SHOAL_OK;
    }
    planned.name = memory_format("%s", name);
    shoal_status status = plan->source ? find_stored(plan->source, wanted, &planned) : SHOAL_OK;
    *position = plan->tensors.count;
    name_table_add(&plan->tensor_positions, name, *position);
    ARRAY_PUSH(&plan->tensors, planned);
    return status;
}

// A checkpoint's blocks that the slice cuts, or that are wanted as floats, are decoded at load.
static shoal_status cut_part(const weight_plan *plan, const declaration *wanted, const char *name,
                             weight_part *part) {
    const cell_layout *cell = &wanted->cell;
    const tensor_spec *spec = &wanted->spec;
    bool vector = spec->cols == 0;
    int rows = vector ? 1 : spec->rows, cols = vector ? spec->rows : spec->cols;
    int least_cols = cell->kind == FILL_FP8_ANY_SCALES ? RUN_COLUMNS : cell->cols;
    if (rows < 1 || cols < 1 || (int64_t)rows * cols > MOST_ELEMENTS || cols % least_cols ||
        (spec->stack && rows % spec->stack) || (cell->kind == FILL_INDICES && cols > wanted->limit))
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "config.json gives tensor %s a size that its format cannot have: %d by %d",
                    name, rows, cols);
    slice cut = spec->slice.axis == SLICE_WHOLE ? (slice){SLICE_COLUMNS, 0, cols} : spec->slice;
    bool across = vector || cut.axis == SLICE_COLUMNS;
    int size = across ? cols : rows, unit = across ? cell->cols : cell->rows;
    int64_t end = (int64_t)cut.first + cut.count;
    bool is_ragged = cut.count && (cut.first % unit || (end % unit && end != size));
    bool may_decode = plan->source && cell->type == STORED_BLOCKS;
    if (cut.count && (cut.first < 0 || cut.count < 0 || end > size || (is_ragged && !may_decode)))
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "this layout cannot split tensor %s: %d of its %d %s from %d on are not whole "
                    "blocks of %d",
                    name, cut.count, size, across ? "columns" : "rows", cut.first, unit);
    int first = cut.first / unit, count = cut.count ? (int)CEIL_DIV(end, unit) - first : 0;
    int whole_rows = (int)CEIL_DIV((int64_t)rows, cell->rows);
    int whole_cols = (int)CEIL_DIV((int64_t)cols, cell->cols) * cell->cells;
    part->block = across ? (cell_block){0, whole_rows, first * cell->cells, count * cell->cells}
                         : (cell_block){first, count, 0, whole_cols};
    if (may_decode && (is_ragged || wanted->as_float || wanted->as_bf16)) {
        part->decoded = across ? cut : (slice){SLICE_COLUMNS, 0, cols};
        part->placed = wanted->as_bf16 ? FILL_BF16 : FILL_F32;
        part->read = part_read_decoding;
    }
    return SHOAL_OK;
}

// Has the pointer at `target` set to the part's memory at load.
static void add_part(weight_plan *plan, weight_part part, slice scope, void *target) {
    char key[192];
    snprintf(key, sizeof key, "%zu %d %d %d %d %d %d %d %d %d %d", part.tensor, (int)part.placed,
             part.block.first_row, part.block.rows, part.block.first_col, part.block.cols,
             part.decoded.first, part.decoded.count, (int)scope.axis, scope.first, scope.count);
    size_t twin;
    if (name_table_find(plan->part_positions, key, &twin)) {
        ARRAY_PUSH(&plan->memory.entries, (arena_entry){target, plan->parts.items[twin].offset});
        return;
    }
    part.offset = plan->memory.bytes;
    arena_add(&plan->memory, target, part_bytes(&part));
    name_table_add(&plan->part_positions, key, plan->parts.count);
    ARRAY_PUSH(&plan->parts, part);
}

// Gives what the cells will be on the device.
static fill_kind declare(weight_plan *plan, declaration wanted, void *target) {
    char name[2 * NAME_BYTES];
    snprintf(name, sizeof name, "%s%s", wanted.stem, wanted.suffix);
    weight_part part = {.placed = wanted.cell.kind, .added = wanted.spec.added};
    shoal_status status = cut_part(plan, &wanted, name, &part);
    if (status == SHOAL_OK)
        status = plan_add_tensor(plan, describe(plan, &wanted), wanted.stem, wanted.suffix,
                                 &part.tensor);
    plan_keep_failure(plan, status);
    if (status != SHOAL_OK)
        return part.placed;
    const stored_tensor *stored = plan->tensors.items[part.tensor].stored;
    stored_type type = stored ? stored->type : wanted.cell.type;
    if (wanted.as_float && is_float(type))
        part.placed = type == STORED_BF16 ? FILL_WIDENED_BF16 : FILL_F32;
    else if (part.placed == FILL_BF16 && is_float(type) && type != STORED_BF16)
        part.read = read_as_bf16;
    if (part_cells(&part) && !plan->leaves_to_others)
        add_part(plan, part, wanted.scope, target);
    return part.placed;
}

static const stored_tensor *find_named(const weight_plan *plan, const char *stem,
                                       const char *suffix) {
    char name[2 * NAME_BYTES];
    snprintf(name, sizeof name, "%s%s", stem, suffix);
    return plan->source ? checkpoint_find(plan->source, name) : NULL;
}

// Random weights in a format that their rows do not fit take a finer one, as quantisers do.
static matrix_format format_to_fit(matrix_format format, int cols) {
    if (!format_has_blocks(format) || cols % block_columns(format) == 0)
        return format;
    return cols % block_columns(MATRIX_Q8_0) ? MATRIX_BF16 : MATRIX_Q8_0;
}

static matrix_format format_of(const weight_plan *plan, matrix_format wanted, int cols,
                               const char *stem, const char *suffix) {
    const stored_tensor *stored = find_named(plan, stem, suffix);
    if (!stored || format_takes_a8(wanted))
        return format_to_fit(wanted, cols);
    if (stored->type == STORED_BLOCKS)
        return stored->blocks;
    bool narrows = stored->is_widened && !plan->is_exact;
    if (wanted == MATRIX_F32 || (stored->type == STORED_F32 && !narrows))
        return MATRIX_F32;
    if (stored->type == STORED_F8_E4M3 && find_named(plan, stem, ".weight_scale_inv"))
        return MATRIX_FP8_ANY;
    if (stored->type == STORED_U8 && find_named(plan, stem, ".weight_scale_2"))
        return MATRIX_NVFP4;
    return stored->type == STORED_F16 ? MATRIX_F16 : MATRIX_BF16;
}

int weights_slice_unit(const weight_plan *plan, matrix_format format, int cols, const char *name,
                       ...) {
    FORMAT_NAME(stem, name);
    format = format_of(plan, format, cols, stem, ".weight");
    return format == MATRIX_FP8_ANY ? FP8_TILE : format_columns(format);
}

static void declare_scales(weight_plan *plan, matrix *target, declaration wanted) {
    void *scales = &target->scales;
    if (target->format == MATRIX_NVFP4) {
        bool is_held = wanted.spec.slice.axis == SLICE_WHOLE || wanted.spec.slice.count;
        cell_layout one = FLOAT_CELLS;
        one.kind = FILL_NVFP4_FACTOR;
        tensor_spec spec = {1, .slice = {SLICE_ROWS, 0, is_held}, .random = wanted.spec.random};
        wanted.scope = wanted.spec.slice;
        declare(plan,
                (declaration){wanted.stem, ".weight_scale_2", one, spec, .scope = wanted.scope},
                scales);
        scales = &plan->unread;
    }
    wanted.suffix = scale_tensors[target->format].suffix;
    wanted.cell = scale_tensors[target->format].cell;
    declare(plan, wanted, scales);
}

void weights_matrix(weight_plan *plan, matrix *target, matrix_format format, tensor_spec spec,
                    const char *name, ...) {
    FORMAT_NAME(stem, name);
    declaration wanted = {stem, spec.bare ? "" : ".weight", .spec = spec,
                          .as_float = format == MATRIX_F32};
    *target = (matrix){
        .format = format_of(plan, format, spec.cols, stem, wanted.suffix),
        .rows = spec.slice.axis == SLICE_ROWS ? spec.slice.count : spec.rows,
        .cols = spec.slice.axis == SLICE_COLUMNS ? spec.slice.count : spec.cols,
    };
    wanted.as_bf16 = spec.wants_bf16 && !plan->is_exact;
    if (wanted.as_bf16 && target->format == MATRIX_F16)
        target->format = MATRIX_BF16;
    wanted.cell = code_cells(target->format);
    fill_kind placed = declare(plan, wanted, &target->data);
    if (placed == FILL_F32 || placed == FILL_BF16)
        target->format = placed == FILL_F32 ? MATRIX_F32 : MATRIX_BF16;
    if (format_has_scales(target->format))
        declare_scales(plan, target, wanted);
}

void weights_floats(weight_plan *plan, float **target, element_type stored, tensor_spec spec,
                    const char *name, ...) {
    FORMAT_NAME(stem, name);
    *target = NULL;
    const stored_tensor *found = find_named(plan, stem, "");
    matrix_format format = found && found->type == STORED_BLOCKS ? found->blocks
                           : found && found->type == STORED_F16  ? MATRIX_F16
                           : stored == ELEMENT_F32               ? MATRIX_F32
                                                                 : MATRIX_BF16;
    declare(plan, (declaration){stem, "", code_cells(format), spec, .as_float = true}, target);
}

void weights_indices(weight_plan *plan, int32_t **target, int limit, tensor_spec spec,
                     const char *name, ...) {
    FORMAT_NAME(stem, name);
    *target = NULL;
    declare(plan, (declaration){stem, "", INDEX_CELLS, spec, .limit = limit}, target);
}

void weights_keep_exact(weight_plan *plan, bool is_exact) {
    plan->is_exact = is_exact;
}

void weights_leave_to_others(weight_plan *plan, bool leaves) {
    plan->leaves_to_others = leaves;
}

void weights_ignore(weight_plan *plan, const char *prefix) {
    ARRAY_PUSH(&plan->ignored_prefixes, memory_format("%s", prefix));
}

bool weights_present(const weight_plan *plan, const char *name, ...) {
    FORMAT_NAME(whole_name, name);
    return plan->source && checkpoint_find(plan->source, whole_name);
}

static bool is_expected(const weight_plan *plan, const char *name) {
    // For engines that quantise a layer's input, or the cache.
    static const char *const endings[] = {".input_scale", ".k_scale", ".v_scale"};
    size_t position;
    if (name_table_find(plan->tensor_positions, name, &position))
        return true;
    const char *ending = strrchr(name, '.');
    for (size_t i = 0; ending && i < COUNT_OF(endings); i++)
        if (strcmp(ending, endings[i]) == 0)
            return true;
    for (size_t i = 0; i < plan->ignored_prefixes.count; i++) {
        const char *prefix = plan->ignored_prefixes.items[i];
        if (strncmp(name, prefix, strlen(prefix)) == 0)
            return true;
    }
    return false;
}

shoal_status weights_check(const weight_plan *plan) {
    if (plan->failure != SHOAL_OK)
        return FAIL(plan->failure, "%s", plan->failure_message);
    const stored_tensor *first = NULL;
    size_t unused = 0;
    for (size_t i = 0; plan->source && i < plan->source->tensors.count; i++) {
        const stored_tensor *stored = plan->source->tensors.items[i];
        if (!is_expected(plan, stored->name) && unused++ == 0)
            first = stored;
    }
    if (first)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "%s has tensor %s, which the model of its config.json does not use (%zu such "
                    "in all)",
                    first->file->path, first->name, unused);
    return SHOAL_OK;
}

const void *weights_memory(const weight_plan *plan) {
    return plan->memory.base;
}

size_t weights_listed_bytes(const weight_plan *plan) {
    return plan->memory.bytes;
}

size_t weights_bytes(const weight_plan *plan) {
    return plan->memory.bytes - plan->diverted_bytes;
}

uint64_t weights_fingerprint(const weight_plan *plan) {
    uint64_t hash = plan->seed;
    for (size_t i = 0; plan->source && i < plan->source->files.count; i++)
        hash = XXH3_64bits_withSeed(&plan->source->files.items[i]->header_hash, sizeof hash, hash);
    return hash;
}
