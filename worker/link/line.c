#include "worker/link/line.h"

#include "common/clock.h"
#include "common/numbers.h"
#include "proto/sockets.h"
#include "proto/wire.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <zmq.h>

#define LOOK_SECONDS (4 * WIRE_HEARTBEAT_SECONDS)

shoal_status line_open(line *self, const char *run_dir_path) {
    *self = (line){.wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), .last_heard = clock_seconds()};
    if (self->wake < 0 || !(self->context = zmq_ctx_new()))
        return FAIL(SHOAL_INTERNAL, "cannot connect to the coordinator: %s", strerror(errno));
    return run_dir_choose(run_dir_path, &self->run_path);
}

void line_close(line *self, int linger_ms) {
    if (self->socket) {
        zmq_setsockopt(self->socket, ZMQ_LINGER, &linger_ms, sizeof linger_ms);
        zmq_close(self->socket);
    }
    while (self->context && zmq_ctx_term(self->context) != 0 && errno == EINTR) {
    }
    if (self->wake >= 0)
        close(self->wake);
    free(self->run_path);
}

shoal_status line_look(line *self) {
    run_dir_access found;
    TRY(run_dir_read(self->run_path, RUN_DIR_WORKERS, &found));
    if (self->socket && strcmp(found.endpoint, self->access.endpoint) == 0 &&
        strcmp(found.server_key, self->access.server_key) == 0)
        return SHOAL_OK;
    void *socket;
    TRY(wire_connect(self->context, &found, &socket));
    if (self->socket)
        zmq_close(self->socket);
    self->socket = socket;
    self->access = found;
    return SHOAL_OK;
}

void line_wait(line *self, double deadline) {
    zmq_pollitem_t sources[] = {{.fd = self->wake, .events = ZMQ_POLLIN},
                                {.socket = self->socket, .events = ZMQ_POLLIN}};
    double seconds = MAX(deadline - clock_seconds(), 0);
    zmq_poll(sources, self->socket ? 2 : 1, (long)(seconds * 1000) + 1);
    eventfd_t ignored;
    if (sources[0].revents)
        eventfd_read(self->wake, &ignored);
    double now = clock_seconds();
    bool is_silent =
        !self->socket || (!sources[1].revents && now > self->last_heard + LOOK_SECONDS);
    if (is_silent && now >= self->next_look) {
        self->next_look = now + LOOK_SECONDS;
        line_look(self); // after a failure, the old address stays
    }
}
