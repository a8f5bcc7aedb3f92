#include "cpu/entries.h"

enum {
    CODED_DIM = ENTRY_DIM - ROTARY_DIM
};

void rotate_tail(const rotation *rotations, float *values, int width) {
    float *tail = values + width - ROTARY_DIM;
    for (int i = 0; i < ROTARY_PAIRS; i++)
        rotate_pair(rotations[i], &tail[2 * i], &tail[2 * i + 1]);
}

void entry_store(bool packed, const float *values, void *entry) {
    if (!packed) {
        memcpy(entry, values, entry_bytes(false));
        return;
    }
    packed_entry *target = entry;
    memset(target->scales, 0, sizeof target->scales);
    for (int first = 0; first < CODED_DIM; first += KV8_GROUP) {
        float scale = e4m3_group_scale(row_peak(values + first, KV8_GROUP));
        target->scales[first / KV8_GROUP] = e8m0_encode(scale);
        for (int i = first; i < first + KV8_GROUP; i++)
            target->codes[i] = e4m3_encode(values[i] / scale);
    }
    for (int i = 0; i < ROTARY_DIM; i++)
        target->rotated[i] = bf16_encode(values[CODED_DIM + i]);
}

void entry_load(const vector_forms *forms, bool packed, const void *entry, float *values) {
    if (!packed) {
        memcpy(values, entry, entry_bytes(false));
        return;
    }
    const packed_entry *source = entry;
    for (int first = 0; first < CODED_DIM; first += KV8_GROUP)
        forms->decode(MATRIX_FP8, source->codes + first,
                      e8m0_decode(source->scales[first / KV8_GROUP]), KV8_GROUP, values + first);
    forms->decode(MATRIX_BF16, source->rotated, 1, ROTARY_DIM, values + CODED_DIM);
}

static void hadamard(float *values) {
    for (int half = 1; half < INDEX_DIM; half *= 2) {
        for (int first = 0; first < INDEX_DIM; first += 2 * half) {
            for (int i = first; i < first + half; i++) {
                float a = values[i], b = values[i + half];
                values[i] = a + b;
                values[i + half] = a - b;
            }
        }
    }
    for (int i = 0; i < INDEX_DIM; i++)
        values[i] *= 1.0f / sqrtf(INDEX_DIM);
}

void index_key_store(bool packed, float *values, void *page, int key) {
    if (!packed) {
        memcpy((float *)page + key * INDEX_DIM, values, INDEX_DIM * sizeof(float));
        return;
    }
    packed_index_page *target = page;
    hadamard(values);
    for (int first = 0; first < INDEX_DIM; first += Q4_GROUP) {
        float scale = e2m1_group_scale(row_peak(values + first, Q4_GROUP));
        target->scales[key][first / Q4_GROUP] = e8m0_encode(scale);
        for (int i = first; i < first + Q4_GROUP; i += 2)
            target->codes[key][i / 2] =
                (uint8_t)(e2m1_encode(values[i] / scale) | e2m1_encode(values[i + 1] / scale) << 4);
    }
}

void index_key_load(const vector_forms *forms, bool packed, const void *page, int key,
                    float *values) {
    if (!packed) {
        memcpy(values, (const float *)page + key * INDEX_DIM, INDEX_DIM * sizeof(float));
        return;
    }
    const packed_index_page *source = page;
    for (int first = 0; first < INDEX_DIM; first += Q4_GROUP)
        forms->decode(MATRIX_MXFP4, &source->codes[key][first / 2],
                      e8m0_decode(source->scales[key][first / Q4_GROUP]), Q4_GROUP, values + first);
}

void index_query_round(float *values) {
    row_round(values, INDEX_DIM, ELEMENT_BF16);
    hadamard(values);
    row_round(values, INDEX_DIM, ELEMENT_BF16);
    for (int first = 0; first < INDEX_DIM; first += Q4_GROUP) {
        float scale = e2m1_group_scale(row_peak(values + first, Q4_GROUP));
        for (int i = first; i < first + Q4_GROUP; i++)
            values[i] = e2m1_decode(e2m1_encode(values[i] / scale)) * scale;
    }
}
