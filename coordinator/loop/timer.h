// Timers on the event loop, in seconds.
#pragma once

#include <event2/event.h>

static inline struct timeval timer_span(double seconds) {
    time_t whole = (time_t)seconds;
    return (struct timeval){whole, (suseconds_t)((seconds - (double)whole) * 1e6)};
}

// Restarts the timer if it is running.
static inline void timer_start(struct event *timer, double seconds) {
    struct timeval span = timer_span(seconds);
    event_add(timer, &span);
}

// A running timer that fires every `seconds`; release it with event_free.
static inline struct event *timer_every(struct event_base *loop, double seconds,
                                        event_callback_fn callback, void *context) {
    struct event *timer = event_new(loop, -1, EV_PERSIST, callback, context);
    timer_start(timer, seconds);
    return timer;
}
