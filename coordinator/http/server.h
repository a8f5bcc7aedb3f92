// Serves the HTTP API: listens, checks keys, and gives each request to its route.
#pragma once

#include "common/run_dir.h"
#include "coordinator/routing/service.h"

typedef struct http_server http_server;

// Listens on `address`, and fills access->http. Requests need access->api_key, unless --no-api-key.
shoal_status http_server_start(const service *shared, const char *address, run_dir_access *access,
                               http_server **server);

// Closes every connection. The offload pool must have been stopped. Takes NULL.
void http_server_free(http_server *server);

// Whether every reply has been written.
bool http_server_is_idle(const http_server *server);
