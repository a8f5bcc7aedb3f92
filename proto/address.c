#include "proto/address.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    HOST_BYTES = 256,
    PORT_BYTES = 8
};

static bool is_port(const char *text) {
    size_t digits = strspn(text, "0123456789");
    return digits >= 1 && digits <= 5 && !text[digits] && strtol(text, NULL, 10) <= 65535;
}

int address_port(const char *address) {
    const char *colon = strrchr(address, ':');
    return colon && is_port(colon + 1) ? (int)strtol(colon + 1, NULL, 10) : 0;
}

bool address_with_port(const char *address, int port, char made[ADDRESS_BYTES]) {
    const char *colon = strrchr(address, ':');
    return port > 0 && colon && (strcmp(colon, ":0") == 0 || strcmp(colon, ":*") == 0) &&
           snprintf(made, ADDRESS_BYTES, "%.*s:%d", (int)(colon - address), address, port) <
               ADDRESS_BYTES;
}

static shoal_status resolve(const char *text, struct addrinfo **found) {
    const char *colon = strrchr(text, ':');
    const char *port = colon && strcmp(colon, ":*") != 0 ? colon + 1 : "0";
    if (!colon || colon == text || colon - text >= HOST_BYTES || !is_port(port) ||
        strchr(text, '/'))
        return FAIL(SHOAL_INVALID_ARGUMENT, "'%s' is not HOST:PORT, with a port up to 65535", text);
    int bracket = text[0] == '[' && colon[-1] == ']';
    char host[HOST_BYTES];
    snprintf(host, sizeof host, "%.*s", (int)(colon - text) - 2 * bracket, text + bracket);
    struct addrinfo hints = {.ai_family = bracket ? AF_INET6 : AF_INET,
                             .ai_socktype = SOCK_STREAM,
                             .ai_flags = AI_NUMERICSERV};
    int error = getaddrinfo(strcmp(host, "*") == 0 ? "0.0.0.0" : host, port, &hints, found);
    if (error)
        return FAIL(SHOAL_INVALID_ARGUMENT, "cannot listen on %s: %s", text, gai_strerror(error));
    return SHOAL_OK;
}

static bool describe(int listener, char reachable[ADDRESS_BYTES]) {
    struct sockaddr_storage name;
    socklen_t size = sizeof name;
    char host[HOST_BYTES] = "";
    char port[PORT_BYTES];
    if (getsockname(listener, (struct sockaddr *)&name, &size) != 0 ||
        getnameinfo((struct sockaddr *)&name, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return false;
    bool everywhere = strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0;
    if (everywhere && gethostname(host, sizeof host - 1) != 0)
        return false;
    snprintf(reachable, ADDRESS_BYTES, strchr(host, ':') ? "[%s]:%s" : "%s:%s", host, port);
    return true;
}

shoal_status address_listen(const char *host_and_port, int backlog, int *listener,
                            char reachable[ADDRESS_BYTES]) {
    struct addrinfo *found = NULL;
    TRY(resolve(host_and_port, &found));
    int on = 1;
    int made = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    // Accepted sockets inherit TCP_NODELAY, so a token never waits for the last one's ACK.
    bool listening = made >= 0 && setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
                     setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0 &&
                     bind(made, found->ai_addr, found->ai_addrlen) == 0 &&
                     listen(made, backlog) == 0 && describe(made, reachable);
    int error = errno;
    freeaddrinfo(found);
    if (!listening) {
        if (made >= 0)
            close(made);
        return FAIL(SHOAL_UNAVAILABLE, "cannot listen on %s: %s", host_and_port, strerror(error));
    }
    *listener = made;
    return SHOAL_OK;
}
