#include "client/resume.h"

#include "proto/wire.h"

#include <stdlib.h>
#include <string.h>

void resumption_note(resumption *memory, const Shoal__GenerateReply *reply) {
    if (!memory->admitted)
        memory->seed = reply->seed;
    memory->admitted = true;
    memory->finished = reply->finish_reason != SHOAL__FINISH_REASON__FINISH_NONE;
    for (size_t i = 0; i < reply->n_ids; i++)
        ARRAY_PUSH(&memory->ids, reply->ids[i]);
}

void resumption_pack(const resumption *memory, byte_array *payload) {
    wire_arena arena = {0};
    Shoal__GenerateRequest *request = wire_unpack(&arena, &shoal__generate_request__descriptor,
                                                  memory->request.items, memory->request.count);
    Shoal__Sampling sampling = SHOAL__SAMPLING__INIT;
    if (memory->admitted) {
        if (!request->sampling)
            request->sampling = &sampling;
        request->sampling->optional_seed_case = SHOAL__SAMPLING__OPTIONAL_SEED_SEED;
        request->sampling->seed = memory->seed;
    }
    if (memory->ids.count) {
        size_t given = request->n_generated_ids;
        int32_t *ids = wire_arena_take(&arena, given + memory->ids.count, sizeof *ids);
        if (given)
            memcpy(ids, request->generated_ids, given * sizeof *ids);
        memcpy(ids + given, memory->ids.items, memory->ids.count * sizeof *ids);
        request->generated_ids = ids;
        request->n_generated_ids += memory->ids.count;
    }
    wire_pack(&request->base, payload);
    wire_arena_free(&arena);
}

void resumption_free(resumption *memory) {
    free(memory->request.items);
    free(memory->ids.items);
}
