#include "coordinator/http/farewells.h"

#include "common/clock.h"
#include "coordinator/loop/timer.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <unistd.h>

static void finish(farewell *parting) {
    if (!parting->readable)
        return;
    int descriptor = event_get_fd(parting->readable);
    event_free(parting->readable);
    close(descriptor);
    parting->readable = NULL;
}

static void on_readable(evutil_socket_t descriptor, short what, void *context) {
    (void)what;
    farewell *parting = context;
    static char dropped[256 << 10];
    ssize_t size = recv(descriptor, dropped, sizeof dropped, MSG_DONTWAIT);
    bool is_open = size > 0 || (size < 0 && (errno == EAGAIN || errno == EINTR));
    double left = parting->deadline - clock_seconds();
    if (is_open && left > 0)
        timer_start(parting->readable, left);
    else
        finish(parting);
}

void farewells_add(farewells *all, struct event_base *loop, int descriptor, double seconds) {
    farewell *oldest = &all->places[0];
    for (farewell *other = oldest; other < all->places + MOST_FAREWELLS && oldest->readable;
         other++)
        if (!other->readable || other->deadline < oldest->deadline)
            oldest = other;
    finish(oldest);
    int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (copy < 0)
        return;
    shutdown(copy, SHUT_WR);
    *oldest =
        (farewell){event_new(loop, copy, EV_READ, on_readable, oldest), clock_seconds() + seconds};
    timer_start(oldest->readable, seconds);
}

void farewells_free(farewells *all) {
    for (int i = 0; i < MOST_FAREWELLS; i++)
        finish(&all->places[i]);
}
