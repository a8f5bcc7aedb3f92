#include "cpu/cpu.h"
#include "cpu/entries.h"

static void keep_inputs(const compressor *source, int ratio, int row, batch_row own) {
    int width = source->values.width;
    float *kept = ring_inputs(source, ratio, own.slot, own.position);
    row_load(source->values, row, 0, width, kept);
    row_load(source->gates, row, 0, width, kept + width);
}

// A row whose place a later row of the step would take is left out.
static void commit_row(const void *context, int row, int thread) {
    (void)thread;
    const commit_rings_args *args = context;
    const sparse_cache *cache = &args->cache;
    batch_row own = args->batch.rows[row];
    if (own.position < 0)
        return;
    if (own.ahead < WINDOW_SLOTS)
        memcpy(window_entry(cache, own.slot, own.position), fresh_entry(cache, row),
               entry_bytes(cache->packed));
    if (!cache->ratio || own.ahead >= compressor_slots(cache->ratio))
        return;
    keep_inputs(&cache->attention, cache->ratio, row, own);
    if (cache->ratio == OVERLAP_RATIO)
        keep_inputs(&cache->index, cache->ratio, row, own);
}

void cpu_commit_rings(device *dev, const commit_rings_args *args) {
    run_tasks(dev, args->batch.count, commit_row, args);
}
