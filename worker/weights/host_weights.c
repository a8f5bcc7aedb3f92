#include "worker/weights/host_weights.h"

#include "common/log.h"
#include "kernels/operations.h"
#include "worker/weights/parts.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    NAME_BYTES = 256
};

// Of the host's free memory, the most that a table takes before it is left on the disk.
#define RESIDENT_SHARE 0.9

typedef struct mapping {
    void *start;
    size_t bytes;
} mapping;

// The model may be closed before the plan, so what has to be released is kept here.
typedef struct planned_table {
    host_table *target;
    table_spec spec;
    size_t *tensors; // of its parts
    size_t factor;   // likewise, if they are FP8
    const char **parts;
    mapping *mappings;
    table_order *order;
} planned_table;

typedef struct planned_integers {
    size_t tensor;
    int64_t *values;
    integer_range range;
} planned_integers;

struct host_weights {
    ARRAY(planned_table) tables;
    ARRAY(planned_integers) integers;
};

static struct host_weights *own_list(weight_plan *plan) {
    if (!plan->on_host)
        plan->on_host = NEW(struct host_weights, 1);
    return plan->on_host;
}

// Its position, once it has been listed with an empty slice. After a fault it may have none.
static size_t keep_on_host(weight_plan *plan, const char *stem, const char *suffix) {
    char name[2 * NAME_BYTES];
    snprintf(name, sizeof name, "%s%s", stem, suffix);
    size_t position = 0;
    if (name_table_find(plan->tensor_positions, name, &position))
        plan->tensors.items[position].is_on_host = true;
    return position;
}

static void list_on_host(weight_plan *plan, planned_tensor planned, const char *stem,
                         const char *suffix, size_t *position) {
    planned.is_on_host = true;
    plan_keep_failure(plan, plan_add_tensor(plan, planned, stem, suffix, position));
}

// The releases' FP8 tables have one scale for all their parts, as no matrix does.
static void list_factor(weight_plan *plan, const char *name, size_t *position) {
    char whole_name[2 * NAME_BYTES];
    snprintf(whole_name, sizeof whole_name, "%s.weight_scale", name);
    int axes = MIN(checkpoint_find(plan->source, whole_name)->shape.axes, 2);
    planned_tensor factor = {
        .type = STORED_F32, .shape = {axes, {1, 1}}, .rows = 1, .pattern.whole_cols = 1};
    list_on_host(plan, factor, whole_name, "", position);
}

static matrix_format list_part(weight_plan *plan, tensor_spec spec, bool is_fp8, const char *stem,
                               size_t *position) {
    if (is_fp8) {
        planned_tensor codes = {.type = STORED_F8_E4M3,
                                .shape = {2, {spec.rows, spec.cols}},
                                .rows = spec.rows,
                                .pattern = {.kind = FILL_FP8, .whole_cols = spec.cols}};
        list_on_host(plan, codes, stem, ".weight", position);
        return MATRIX_FP8_ANY;
    }
    matrix part;
    weights_matrix(plan, &part, MATRIX_BF16, spec, "%s", stem);
    *position = keep_on_host(plan, stem, ".weight");
    if (format_has_scales(part.format))
        plan_keep_failure(plan, FAIL(SHOAL_UNIMPLEMENTED,
                                     "tensor %s.weight has scales, which a table cannot", stem));
    return part.format;
}

void weights_host_table(weight_plan *plan, host_table *target, table_spec spec, const char *name) {
    bool is_whole = weights_present(plan, "%s.weight", name);
    bool is_fp8 = weights_present(plan, "%s.weight_scale", name);
    *target = (host_table){.part_rows = is_whole ? spec.rows : CEIL_DIV(spec.rows, spec.parts),
                           .rows = spec.rows,
                           .stored = {.cols = spec.cols}};
    spec.parts = CEIL_DIV(spec.rows, target->part_rows);
    planned_table table = {.target = plan->leaves_to_others ? NULL : target,
                           .spec = spec,
                           .tensors = NEW(size_t, spec.parts),
                           .parts = NEW(const char *, spec.parts),
                           .mappings = NEW(mapping, spec.parts)};
    if (is_fp8)
        list_factor(plan, name, &table.factor);
    for (int i = 0; i < spec.parts; i++) {
        char stem[NAME_BYTES];
        snprintf(stem, sizeof stem, is_whole ? "%s" : "%s.shard_%d", name, i);
        tensor_spec part = {.rows = MIN(target->part_rows, spec.rows - i * target->part_rows),
                            .cols = spec.cols,
                            .slice = {SLICE_ROWS, 0, 0},
                            .random = spec.random};
        matrix_format format = list_part(plan, part, is_fp8, stem, &table.tensors[i]);
        if (i && format != target->stored.format)
            plan_keep_failure(plan, FAIL(SHOAL_INVALID_ARGUMENT,
                                         "tensor %s.weight has another type than shard_0", stem));
        target->stored.format = format;
    }
    target->parts = table.parts;
    ARRAY_PUSH(&own_list(plan)->tables, table);
}

void weights_integers(weight_plan *plan, int64_t *values, int count, integer_range range,
                      const char *name, ...) {
    char stem[NAME_BYTES];
    va_list arguments;
    va_start(arguments, name);
    vsnprintf(stem, sizeof stem, name, arguments);
    va_end(arguments);
    int32_t *unused;
    weights_indices(plan, &unused, INT_MAX, (tensor_spec){count, .slice = {SLICE_ROWS, 0, 0}}, "%s",
                    stem);
    if (plan->failure != SHOAL_OK)
        return;
    size_t position = keep_on_host(plan, stem, "");
    plan->tensors.items[position].integers = values;
    ARRAY_PUSH(&own_list(plan)->integers, (planned_integers){position, values, range});
}

static shoal_status read_integers(const weight_plan *plan, const planned_integers *wanted) {
    const planned_tensor *planned = &plan->tensors.items[wanted->tensor];
    TRY(stored_read(planned->stored, 0, planned->stored->bytes, wanted->values));
    integer_range range = wanted->range;
    for (size_t i = 0; i < planned_cells(planned); i++) {
        int64_t value = wanted->values[i], most = range.most - (range.less ? range.less[i] : 0);
        if (value < range.least || value > most)
            return FAIL(SHOAL_DATA_LOSS,
                        "tensor %s in %s holds %" PRId64 ", outside %" PRId64 " to %" PRId64,
                        planned->name, planned->stored->file->path, value, range.least, most);
    }
    return SHOAL_OK;
}

static shoal_status map_part(const stored_tensor *stored, bool is_on_disk, mapping *mapped,
                             const char **part) {
    size_t before = stored->offset % (size_t)sysconf(_SC_PAGESIZE), bytes = before + stored->bytes;
    char *start = mmap(NULL, bytes, PROT_READ, MAP_SHARED | (is_on_disk ? 0 : MAP_POPULATE),
                       stored->file->descriptor, (off_t)(stored->offset - before));
    if (start == MAP_FAILED)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "cannot map tensor %s of %s: %s", stored->name,
                    stored->file->path, strerror(errno));
    madvise(start, bytes, MADV_RANDOM); // a hint, which may be refused
    *mapped = (mapping){start, bytes};
    *part = start + before;
    return SHOAL_OK;
}

static shoal_status fill_part(const planned_tensor *planned, device *cpu, mapping *mapped,
                              const char **part) {
    size_t bytes = planned_cells(planned) * fill_cell_bytes(planned->pattern.kind);
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "too little host memory for tensor %s: %s",
                    planned->name, strerror(errno));
    *mapped = (mapping){start, bytes};
    *part = start;
    cell_block whole = {0, planned->rows, 0, planned->pattern.whole_cols};
    op_fill_random(cpu, &(fill_random_args){planned->pattern, whole, start});
    return SHOAL_OK;
}

static size_t row_bytes(const planned_table *table) {
    return format_bytes(table->target->stored.format, table->spec.cols);
}

static shoal_status read_factor(const weight_plan *plan, const planned_table *table) {
    weight_part whole = {.block = {0, 1, 0, 1}, .placed = FILL_F32};
    return part_read_cells(&plan->tensors.items[table->factor], &whole, 0, 1,
                           (char *)&table->target->stored.factor);
}

static shoal_status place_parts(const weight_plan *plan, planned_table *table) {
    size_t bytes = table->spec.rows * row_bytes(table);
    bool is_on_disk = (double)bytes > RESIDENT_SHARE * (double)device_free_host_bytes();
    if (is_on_disk && !plan->source)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED,
                    "too little host memory for random values of %s and its like, %.1f GB; shorten "
                    "the table in the config",
                    plan->tensors.items[table->tensors[0]].name, (double)bytes / 1e9);
    table->target->is_on_disk = is_on_disk;
    log_info("host table: %d rows of %s, %.2f GB, %s", table->spec.rows,
             format_name(table->target->stored.format), (double)bytes / 1e9,
             is_on_disk ? "too large for the free memory: steps will wait for the disk"
                        : "in memory");
    device *cpu = NULL;
    shoal_status status = plan->source ? SHOAL_OK : device_open_cpu(1, &cpu);
    for (int i = 0; i < table->spec.parts && status == SHOAL_OK; i++) {
        const planned_tensor *planned = &plan->tensors.items[table->tensors[i]];
        status = planned->stored
                     ? map_part(planned->stored, is_on_disk, &table->mappings[i], &table->parts[i])
                     : fill_part(planned, cpu, &table->mappings[i], &table->parts[i]);
    }
    device_close(cpu);
    return status;
}

static shoal_status allocate_order(device *dev, planned_table *table) {
    size_t rows = (size_t)table->spec.most_rows;
    size_t rows_bytes = ROUND_UP(rows * sizeof(int32_t), DEVICE_ALIGNMENT);
    size_t found_bytes = rows * row_bytes(table);
    TRY(device_allocate_host(dev, DEVICE_ALIGNMENT + rows_bytes + found_bytes,
                             (void **)&table->order));
    char *after = (char *)table->order + DEVICE_ALIGNMENT;
    *table->order = (table_order){0, (int32_t *)after, after + rows_bytes};
    table->target->order = table->order;
    return SHOAL_OK;
}

shoal_status host_weights_load(weight_plan *plan) {
    struct host_weights *all = own_list(plan);
    for (size_t i = 0; plan->source && i < all->integers.count; i++)
        TRY(read_integers(plan, &all->integers.items[i]));
    for (size_t i = 0; i < all->tables.count; i++) {
        planned_table *table = &all->tables.items[i];
        if (!table->target || table->order) // an earlier load has placed it
            continue;
        if (table->target->stored.format == MATRIX_FP8_ANY)
            TRY(read_factor(plan, table));
        TRY(place_parts(plan, table));
        TRY(allocate_order(plan->dev, table));
    }
    return SHOAL_OK;
}

void host_weights_release(weight_plan *plan) {
    struct host_weights *all = own_list(plan);
    for (size_t i = 0; i < all->tables.count; i++) {
        planned_table *table = &all->tables.items[i];
        for (int part = 0; part < table->spec.parts; part++)
            if (table->mappings[part].start)
                munmap(table->mappings[part].start, table->mappings[part].bytes);
        device_release_host(plan->dev, table->order);
        free(table->tensors);
        free(table->parts);
        free(table->mappings);
    }
    free(all->tables.items);
    free(all->integers.items);
    free(all);
}
