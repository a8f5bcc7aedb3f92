// Closing a socket over unread bytes sends a reset, and a client that is still sending would see
// that in place of its refusal. So such sockets are kept a while, and what comes is dropped.
#pragma once

#include <event2/event.h>

enum {
    MOST_FAREWELLS = 64 // then the oldest is closed
};

typedef struct farewell {
    struct event *readable; // NULL if the place is vacant
    double deadline;
} farewell;

// All zero is none.
typedef struct farewells {
    farewell places[MOST_FAREWELLS];
} farewells;

// Keeps a copy of the descriptor until its peer closes, or for `seconds`.
void farewells_add(farewells *all, struct event_base *loop, int descriptor, double seconds);

void farewells_free(farewells *all);
