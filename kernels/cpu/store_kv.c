#include "cpu/cpu.h"
#include "cpu/kv_pages.h"
#include "cpu/rows.h"

static void turn_head(const store_kv_args *args, const float *gain, const rotation *rotations,
                      float *head) {
    int dim = args->cache.head_dim;
    if (gain)
        row_norm(head, dim, gain, args->epsilon);
    for (int i = 0; i < dim / 2; i++)
        rotate_pair(rotations[i], &head[i], &head[i + dim / 2]);
}

static void store_row(const void *context, int row, int thread) {
    (void)thread;
    const store_kv_args *args = context;
    const kv_cache *cache = &args->cache;
    batch_row own = args->batch.rows[row];
    if (own.position < 0)
        return;
    int dim = cache->head_dim;
    float head[MAX_HEAD_DIM];
    rotation rotations[MAX_HEAD_DIM / 2];
    find_rotations(own.position, args->frequencies, dim / 2, rotations);

    for (int first = 0; first < args->queries.width; first += dim) {
        row_load(args->queries, row, first, dim, head);
        turn_head(args, args->query_gain, rotations, head);
        row_store(args->queries, row, first, dim, head);
    }
    for (int h = 0; h < cache->kv_heads; h++) {
        size_t place = kv_row(&args->batch, cache, own.slot, h, own.position);
        row_load(args->keys, row, h * dim, dim, head);
        turn_head(args, args->key_gain, rotations, head);
        row_store(kv_rows(cache, cache->keys), place, 0, dim, head);
        row_load(args->values, row, h * dim, dim, head);
        row_store(kv_rows(cache, cache->values), place, 0, dim, head);
    }
}

void cpu_store_kv(device *dev, const store_kv_args *args) {
    run_tasks(dev, args->batch.count, store_row, args);
}
