#include "worker/models/imposed_picks.h"

#include "worker/weights/safetensors.h"

#include <stdio.h>
#include <stdlib.h>

// One of a layer's two tables.
typedef struct pick_table {
    const char *suffix;
    int width;
    int32_t least, most;
} pick_table;

static const stored_tensor *find_table(const stored_file *file, int layer,
                                       const pick_table *table) {
    char name[64];
    snprintf(name, sizeof name, "layers.%d.%s", layer, table->suffix);
    for (size_t i = 0; i < file->tensors.count; i++)
        if (strcmp(file->tensors.items[i].name, name) == 0)
            return &file->tensors.items[i];
    return NULL;
}

static shoal_status check_shape(const stored_tensor *stored, const model *target,
                                const pick_table *table, int *positions) {
    const int64_t *sizes = stored->shape.sizes;
    if (stored->type != STORED_I32 || stored->shape.axes != 2 || sizes[1] != table->width ||
        stored->bytes == 0 || sizes[0] > target->max_context)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "%s in %s is %s %s, where the model takes I32 [positions, %d]", stored->name,
                    stored->file->path, stored->type_name, shape_describe(&stored->shape).text,
                    table->width);
    if (*positions && *positions != sizes[0])
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "%s in %s lacks the %d positions of its layer's experts", stored->name,
                    stored->file->path, *positions);
    *positions = (int)sizes[0];
    return SHOAL_OK;
}

static shoal_status check_values(const stored_tensor *stored, const pick_table *table,
                                 const int32_t *values) {
    for (size_t i = 0; i < stored->bytes / sizeof *values; i++)
        if (values[i] < table->least || values[i] > table->most)
            return FAIL(SHOAL_INVALID_ARGUMENT,
                        "%s in %s picks %d at position %zu, outside %d to %d", stored->name,
                        stored->file->path, values[i], i / table->width, table->least, table->most);
    return SHOAL_OK;
}

static shoal_status upload_table(const stored_tensor *stored, const pick_table *table, device *dev,
                                 const int32_t **uploaded) {
    int32_t *values = NEW(int32_t, stored->bytes / sizeof *values);
    void *memory = NULL;
    shoal_status status = stored_read(stored, 0, stored->bytes, values);
    if (status == SHOAL_OK)
        status = check_values(stored, table, values);
    if (status == SHOAL_OK)
        status = device_allocate(dev, stored->bytes, &memory);
    if (status == SHOAL_OK) {
        device_copy(dev, memory, values, stored->bytes);
        *uploaded = memory;
    }
    free(values);
    return status;
}

static shoal_status read_layers(const stored_file *file, const model *target, device *dev,
                                imposed_picks *picks) {
    const pick_table tables[] = {
        {"expert_ids", target->expert_picks, 0, target->expert_count - 1},
        {"index_picks", target->entry_picks, -1, target->max_context - 1},
    };
    bool any = false;
    for (int layer = 0; layer < target->layer_count; layer++) {
        const int32_t **places[] = {&picks[layer].experts, &picks[layer].entries};
        for (size_t i = 0; i < COUNT_OF(tables); i++) {
            const stored_tensor *stored = find_table(file, layer, &tables[i]);
            if (!stored)
                continue;
            TRY(check_shape(stored, target, &tables[i], &picks[layer].positions));
            TRY(upload_table(stored, &tables[i], dev, places[i]));
            any = true;
        }
    }
    if (!any)
        return FAIL(SHOAL_INVALID_ARGUMENT, "%s has no layers.L.expert_ids or layers.L.index_picks",
                    file->path);
    return SHOAL_OK;
}

shoal_status imposed_picks_read(const char *path, const model *target, device *dev,
                                imposed_picks **picks) {
    stored_file *file;
    TRY(safetensors_open(path, &file));
    imposed_picks *layers = NEW(imposed_picks, target->layer_count);
    shoal_status status = read_layers(file, target, dev, layers);
    stored_file_close(file);
    if (status == SHOAL_OK)
        *picks = layers;
    else
        imposed_picks_release(layers, target, dev);
    return status;
}

void imposed_picks_release(imposed_picks *picks, const model *target, device *dev) {
    for (int layer = 0; picks && layer < target->layer_count; layer++) {
        device_release(dev, (void *)picks[layer].experts);
        device_release(dev, (void *)picks[layer].entries);
    }
    free(picks);
}
