#include "coordinator/monitor/history.h"

#include "common/clock.h"
#include "coordinator/loop/timer.h"
#include "coordinator/monitor/gauges.h"

#include <math.h>
#include <stdlib.h>

// A latency is NaN in a second that had none.
#define SERIES(X)                                                                                  \
    X(time)                                                                                        \
    X(generated_per_second)                                                                        \
    X(prompt_per_second)                                                                           \
    X(cached_per_second)                                                                           \
    X(first_token_mean)                                                                            \
    X(first_token_longest)                                                                         \
    X(between_tokens_mean)                                                                         \
    X(between_tokens_longest)                                                                      \
    X(running)                                                                                     \
    X(waiting)                                                                                     \
    X(cache_used)

enum {
    KEPT_SAMPLES = 900
};

typedef struct sample {
#define FIELD(name) double name;
    SERIES(FIELD)
#undef FIELD
} sample;

struct history {
    router *routes;
    struct event *tick;
    statistics before; // as they were at the last sample
    double sampled;
    double epoch; // Unix time less clock_seconds(), so that times rise even if the clock is set
    sample ring[KEPT_SAMPLES];
    size_t count; // ever taken
};

static void summarise(histogram *now, const histogram *before, double *mean, double *longest) {
    uint64_t count = now->count - before->count;
    *mean = count ? (now->sum - before->sum) / (double)count : NAN;
    *longest = count ? now->longest : NAN;
    now->longest = 0;
}

static void take_sample(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor;
    (void)what;
    history *past = context;
    statistics *seen = router_statistics(past->routes);
    const statistics *before = &past->before;
    double now = clock_seconds(), span = now - past->sampled;
    gauges load = gauges_read(past->routes);
    sample *next = &past->ring[past->count++ % KEPT_SAMPLES];
    *next = (sample){
        // Whole milliseconds come back from a client as they were sent.
        .time = round(1e3 * (past->epoch + now)) / 1e3,
        .generated_per_second = (double)(seen->generated_tokens - before->generated_tokens) / span,
        .prompt_per_second = (double)(seen->read_tokens - before->read_tokens) / span,
        .cached_per_second = (double)(seen->cached_tokens - before->cached_tokens) / span,
        .running = load.running,
        .waiting = load.waiting,
        .cache_used = load.cache_used,
    };
    summarise(&seen->first_token, &before->first_token, &next->first_token_mean,
              &next->first_token_longest);
    summarise(&seen->between_tokens, &before->between_tokens, &next->between_tokens_mean,
              &next->between_tokens_longest);
    past->before = *seen;
    past->sampled = now;
}

history *history_open(const service *shared) {
    history *past = NEW(history, 1);
    past->routes = shared->routes;
    past->sampled = clock_seconds();
    past->epoch = unix_seconds() - past->sampled;
    past->tick = timer_every(shared->loop, 1, take_sample, past);
    return past;
}

void history_close(history *past) {
    if (past)
        event_free(past->tick);
    free(past);
}

static json_t *sample_json(const sample *one) {
    json_t *values = json_array();
#define APPEND(name)                                                                               \
    json_array_append_new(values, isfinite(one->name) ? json_real(one->name) : json_null());
    SERIES(APPEND)
#undef APPEND
    return values;
}

json_t *history_json(const history *past, double since) {
    json_t *names = json_array(), *samples = json_array();
#define APPEND(name) json_array_append_new(names, json_string(#name));
    SERIES(APPEND)
#undef APPEND
    size_t oldest = past->count > KEPT_SAMPLES ? past->count - KEPT_SAMPLES : 0;
    for (size_t i = oldest; i < past->count; i++)
        if (past->ring[i % KEPT_SAMPLES].time > since)
            json_array_append_new(samples, sample_json(&past->ring[i % KEPT_SAMPLES]));
    return json_pack("{so so}", "series", names, "samples", samples);
}
