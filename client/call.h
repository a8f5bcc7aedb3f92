// Calls of any method. methods.c gives them their types.
#pragma once

#include <shoal/client.h>

// `method` is the name in shoal.proto.
shoal_status call_start(shoal_call *call, const char *method, const ProtobufCMessage *request);

// The next reply, which lasts until the next read; or NULL once the call has ended.
const void *call_read(shoal_call *call);

// Starts the call and waits for its end. `reply` is the address of a pointer to the reply's type.
shoal_status call_unary(shoal_call *call, const char *method, const ProtobufCMessage *request,
                        void *reply);
