#include "coordinator/rpc/methods.h"

#include "common/numbers.h"
#include "coordinator/access/admission.h"
#include "coordinator/jobs/jobs.h"
#include "coordinator/routing/status_reply.h"
#include "coordinator/rpc/video_methods.h"

#include <stdlib.h>
#include <string.h>

static shoal_status check(const service *shared, generation_array *runs, packed_reply *packed) {
    shoal_status status = check_generations(shared, runs);
    Shoal__Usage usage = generations_usage(runs->items, runs->count);
    Shoal__GenerateReply reply = SHOAL__GENERATE_REPLY__INIT;
    reply.usage = &usage;
    wire_pack(&reply.base, &packed->payload);
    for (size_t i = 0; i < runs->count; i++)
        generation_free(runs->items[i]);
    runs->count = 0;
    return status;
}

static shoal_status generate(const service *shared, const void *message, request_store store,
                             rpc_result *result) {
    const Shoal__GenerateRequest *request = message;
    TRY(rpc_read_generations(store, shared->model, request, &result->stream.runs));
    if (request->check_only)
        return check(shared, &result->stream.runs, &result->reply);
    rpc_stream_begin(&result->stream, request);
    return SHOAL_OK;
}

static shoal_status tokenize(const service *shared, const void *message, request_store store,
                             rpc_result *result) {
    const Shoal__TokenizeRequest *request = message;
    prompt_source source;
    TRY(served_model_match(shared->model, request->model));
    TRY(rpc_read_prompt(store, request->prompt, &source));
    token_array ids = {0};
    prompt_rules rules;
    shoal_status status = prompt_encode(shared->model, &source, &ids, &rules);
    if (status == SHOAL_OK) {
        Shoal__TokenizeReply reply = SHOAL__TOKENIZE_REPLY__INIT;
        reply.ids = ids.items;
        reply.n_ids = ids.count;
        wire_pack(&reply.base, &result->reply.payload);
    }
    free(ids.items);
    return status;
}

static shoal_status detokenize(const service *shared, const void *message, request_store store,
                               rpc_result *result) {
    (void)store;
    const Shoal__DetokenizeRequest *request = message;
    TRY(served_model_match(shared->model, request->model));
    byte_array text = {0};
    TRY(served_model_decode(shared->model, request->ids, request->n_ids, &text));
    Shoal__DetokenizeReply reply = SHOAL__DETOKENIZE_REPLY__INIT;
    reply.text = (ProtobufCBinaryData){text.count, (uint8_t *)text.items};
    wire_pack(&reply.base, &result->reply.payload);
    free(text.items);
    return SHOAL_OK;
}

static shoal_status list_models(const service *shared, const void *message, request_store store,
                                rpc_result *result) {
    (void)message;
    Shoal__Model *model = describe_model(shared, store.arena);
    char *info = json_dumps(shared->model->tokenizer_info, JSON_COMPACT);
    model->tokenizer_info = (ProtobufCBinaryData){info ? strlen(info) : 0, (uint8_t *)info};
    model->aliases = shared->model->aliases.items;
    model->n_aliases = shared->model->aliases.count;
    Shoal__Model *models[] = {model, jobs_describe_model(shared->videos, store.arena)};
    Shoal__ListModelsReply reply = SHOAL__LIST_MODELS_REPLY__INIT;
    bool is_video_alone = models[1] && shared->model->is_absent;
    reply.models = models + is_video_alone;
    reply.n_models = models[1] && !is_video_alone ? 2 : 1;
    wire_pack(&reply.base, &result->reply.payload);
    free(info);
    return SHOAL_OK;
}

static shoal_status report_status(const service *shared, const void *message, request_store store,
                                  rpc_result *result) {
    (void)message;
    wire_pack(&jobs_describe_cluster(shared->videos, store.arena)->base, &result->reply.payload);
    return SHOAL_OK;
}

static shoal_status profile(const service *shared, const void *message, request_store store,
                            rpc_result *result) {
    (void)shared;
    (void)store;
    result->wants_profile = true;
    result->profile = *(const Shoal__ProfileRequest *)message;
    result->profile.base = (ProtobufCMessage){0}; // it points into the arena
    return SHOAL_OK;
}

static const rpc_method methods[] = {
    {"Generate", &shoal__generate_request__descriptor, .answer = generate},
    {"Tokenize", &shoal__tokenize_request__descriptor, .answer = tokenize},
    {"Detokenize", &shoal__detokenize_request__descriptor, .answer = detokenize},
    {"ListModels", &shoal__list_models_request__descriptor, .answer = list_models,
     .needs_loop = true},
    {"Status", &shoal__status_request__descriptor, .answer = report_status, .needs_loop = true},
    {"Profile", &shoal__profile_request__descriptor, .answer = profile, .needs_loop = true,
     .needs_own_key = true},
    {"CreateVideo", &shoal__create_video_request__descriptor, .answer_later = rpc_create_video},
    {"GetVideo", &shoal__get_video_request__descriptor, .answer_later = rpc_get_video},
    {"ListVideos", &shoal__list_videos_request__descriptor, .answer_later = rpc_list_videos},
    {"ReadVideo", &shoal__read_video_request__descriptor, .answer_later = rpc_read_video},
    {"DeleteVideo", &shoal__delete_video_request__descriptor, .answer_later = rpc_delete_video},
};

const rpc_method *rpc_method_find(const char *name) {
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        if (strcmp(name, methods[i].name) == 0)
            return &methods[i];
    return NULL;
}

void rpc_method_begin(const rpc_method *method, const service *shared, const byte_array *request,
                      rpc_later *call) {
    const size_t most_bytes = 256 << 10; // since it is read on the loop
    if (request->count > most_bytes) {
        call->done(call->context,
                   FAIL(SHOAL_INVALID_ARGUMENT, "a request of %s may have %zu bytes, not %zu",
                        method->name, most_bytes, request->count));
        return;
    }
    wire_arena arena = {0};
    const void *message = wire_unpack(&arena, method->request_type, request->items, request->count);
    if (message)
        method->answer_later(shared, message, call);
    else
        call->done(call->context, SHOAL_INVALID_ARGUMENT);
    wire_arena_free(&arena);
}

shoal_status rpc_method_run(const rpc_method *method, const service *shared,
                            const byte_array *request, rpc_result *result) {
    wire_arena arena = {0};
    const void *message = wire_unpack(&arena, method->request_type, request->items, request->count);
    request_store store = {&arena, json_array()};
    shoal_status status =
        message ? method->answer(shared, message, store, result) : SHOAL_INVALID_ARGUMENT;
    json_decref(store.values);
    wire_arena_free(&arena);
    return status;
}
