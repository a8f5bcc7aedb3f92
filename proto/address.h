// Listening on "HOST:PORT", alike for HTTP and for ZeroMQ.
#pragma once

#include "common/status.h"

#include <stdbool.h>

enum {
    ADDRESS_BYTES = 280
};

// The port of "HOST:PORT", with or without a scheme before it; 0 if there is none.
int address_port(const char *address);

// Puts `port` in place of an address's port 0. False if it has another, or `port` is 0.
bool address_with_port(const char *address, int port, char made[ADDRESS_BYTES]);

// Opens a non-blocking listening socket. HOST is a name, an address (IPv6 in brackets) or `*`;
// port 0 picks a free port. `reachable` gets the "HOST:PORT" that others should connect to, which
// holds this machine's name if the socket listens on every address.
shoal_status address_listen(const char *host_and_port, int backlog, int *listener,
                            char reachable[ADDRESS_BYTES]);
