#include "cpu/cpu.h"
#include "cpu/entries.h"

// One position's inputs to a compressor, from the channel at which its share begins.
typedef struct candidate {
    const float *values, *gates, *bias;
} candidate;

static candidate find_candidate(const store_entries_args *args, const compressor *source, int row,
                                int position, int channel) {
    batch_row own = args->batch.rows[row];
    int ratio = args->cache.ratio, behind = own.position - position;
    size_t width = (size_t)source->values.width;
    const float *bias = source->position_bias + position % ratio * width + channel;
    if (behind > own.back) {
        const float *kept = ring_inputs(source, ratio, own.slot, position) + channel;
        return (candidate){kept, kept + width, bias};
    }
    size_t start = (row - behind) * width + channel;
    return (candidate){(const float *)source->values.data + start,
                       (const float *)source->gates.data + start, bias};
}

// The entry, `width` wide, that this row completes.
static void compress(const store_entries_args *args, const compressor *source, int row, int width,
                     float *entry) {
    const sparse_cache *cache = &args->cache;
    int last = args->batch.rows[row].position, first = last + 1 - cache->ratio, count = 0;
    bool overlap = cache->ratio == OVERLAP_RATIO;
    candidate candidates[SPARSE_PAGE_TOKENS];
    for (int position = overlap ? MAX(first - cache->ratio, 0) : first; position <= last;
         position++)
        candidates[count++] =
            find_candidate(args, source, row, position, overlap && position >= first ? width : 0);

    for (int i = 0; i < width; i++) {
        float peak = -INFINITY, total = 0, sum = 0;
        for (int c = 0; c < count; c++)
            peak = MAX(candidates[c].gates[i] + candidates[c].bias[i], peak);
        for (int c = 0; c < count; c++) {
            float share = expf(candidates[c].gates[i] + candidates[c].bias[i] - peak);
            total += share;
            sum += share * candidates[c].values[i];
        }
        entry[i] = sum / total;
    }
    row_norm(entry, width, source->gain, cache->epsilon);
}

static void store_row(const void *context, int row, int thread) {
    (void)thread;
    const store_entries_args *args = context;
    const sparse_cache *cache = &args->cache;
    batch_row own = args->batch.rows[row];
    if (own.position < 0)
        return;
    float values[ENTRY_DIM];
    rotation rotations[ROTARY_PAIRS];
    find_rotations(own.position, cache->frequencies, ROTARY_PAIRS, rotations);
    row_load(args->latent, row, 0, ENTRY_DIM, values);
    row_norm(values, ENTRY_DIM, args->gain, cache->epsilon);
    rotate_tail(rotations, values, ENTRY_DIM);
    entry_store(cache->packed, values, fresh_entry(cache, row));

    if (!cache->ratio || (own.position + 1) % cache->ratio)
        return;
    int entry = own.position / cache->ratio;
    find_rotations(entry * cache->ratio, cache->frequencies, ROTARY_PAIRS, rotations);
    compress(args, &cache->attention, row, ENTRY_DIM, values);
    rotate_tail(rotations, values, ENTRY_DIM);
    entry_store(cache->packed, values, compressed_entry(cache, &args->batch, own.slot, entry));

    if (cache->ratio != OVERLAP_RATIO)
        return;
    compress(args, &cache->index, row, INDEX_DIM, values);
    rotate_tail(rotations, values, INDEX_DIM);
    index_key_store(cache->packed, values, index_page(cache, &args->batch, own.slot, entry),
                    entry % INDEX_PAGE_KEYS);
}

void cpu_store_entries(device *dev, const store_entries_args *args) {
    run_tasks(dev, args->batch.count, store_row, args);
}
