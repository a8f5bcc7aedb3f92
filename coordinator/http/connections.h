// Bounds what HTTP clients can hold before their key is seen: connections, time, and the bytes of
// requests that are still arriving. evhttp has no such limits, and its timeout starts again with
// every byte. When one is reached, a connection that is being answered is never the one to go.
#pragma once

#include "common/settings.h"

#include <event2/http.h>

typedef struct connections connections;
typedef struct connection connection;

// Watches every connection that `http` accepts. Free `http` first.
connections *connections_new(struct event_base *loop, struct evhttp *http, const settings *options);
void connections_free(connections *all);

// A whole request has come. `on_close` is called if its connection closes before
// connection_end_reply.
connection *connection_begin_reply(connections *all, struct evhttp_connection *link,
                                   void (*on_close)(void *context), void *context);
void connection_end_reply(connection *open);
