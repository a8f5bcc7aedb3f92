// The methods of shoal.proto, with their types.
#include "client/call.h"

#define MESSAGE(request) ((const ProtobufCMessage *)(request))

const char *shoal_version(void) {
    return SHOAL_VERSION;
}

shoal_status shoal_tokenize(shoal_call *call, const Shoal__TokenizeRequest *request,
                            const Shoal__TokenizeReply **reply) {
    return call_unary(call, "Tokenize", MESSAGE(request), reply);
}

shoal_status shoal_detokenize(shoal_call *call, const Shoal__DetokenizeRequest *request,
                              const Shoal__DetokenizeReply **reply) {
    return call_unary(call, "Detokenize", MESSAGE(request), reply);
}

shoal_status shoal_list_models(shoal_call *call, const Shoal__ListModelsRequest *request,
                               const Shoal__ListModelsReply **reply) {
    return call_unary(call, "ListModels", MESSAGE(request), reply);
}

shoal_status shoal_get_status(shoal_call *call, const Shoal__StatusRequest *request,
                              const Shoal__StatusReply **reply) {
    return call_unary(call, "Status", MESSAGE(request), reply);
}

shoal_status shoal_profile(shoal_call *call, const Shoal__ProfileRequest *request,
                           const Shoal__ProfileReply **reply) {
    return call_unary(call, "Profile", MESSAGE(request), reply);
}

shoal_status shoal_generate(shoal_call *call, const Shoal__GenerateRequest *request) {
    return call_start(call, "Generate", MESSAGE(request));
}

bool shoal_generate_read(shoal_call *call, const Shoal__GenerateReply **reply) {
    const Shoal__GenerateReply *next = call_read(call);
    if (next)
        *reply = next;
    return next != NULL;
}
