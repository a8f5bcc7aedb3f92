// The methods of proto/shoal.proto: what each makes of its request.
#pragma once

#include "coordinator/routing/service.h"

// What a method gives: a unary reply's encoding, a generation to stream, or a profile to take.
typedef struct rpc_result {
    byte_array reply;
    generation *run;
    bool wants_profile;
    Shoal__ProfileRequest profile;
} rpc_result;

typedef struct rpc_method {
    const char *name;
    const ProtobufCMessageDescriptor *request_type;
    bool needs_loop; // it reads the cluster's state; the others read only the model
    shoal_status (*answer)(const service *shared, const void *request, wire_arena *arena,
                           rpc_result *result);
} rpc_method;

// NULL if there is none of that name.
const rpc_method *rpc_method_find(const char *name);

// The caller frees what is in *result even on failure.
shoal_status rpc_method_run(const rpc_method *method, const service *shared,
                            const byte_array *request, rpc_result *result);

// Encodes a GenerateReply of what is unread, with the finish and usage if `run` has finished.
void rpc_pack_unread(const generation *run, byte_array *reply);

// Encodes the first GenerateReply.
void rpc_pack_opening(const generation *run, byte_array *reply);
