// Serves proto/shoal.proto: calls, deadlines, cancellation and flow control.
#pragma once

#include "coordinator/routing/service.h"

typedef struct rpc_server rpc_server;

// `socket` is the clients' ROUTER.
rpc_server *rpc_server_new(const service *shared, void *socket);

// The offload pool must have been stopped.
void rpc_server_free(rpc_server *server);

// Whether no call is open.
bool rpc_server_is_idle(const rpc_server *server);
