// Sends a benchmark's requests, and times their events. One thread serves every connection.
#include "client/cli/bench.h"

#include "client/cli/http_client.h"
#include "common/clock.h"
#include "common/json_fields.h"
#include "common/progress.h"

#include <event2/buffer.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum {
    SILENCE_SECONDS = 60, // a quiet stream gets a comment every 10 s
};

typedef struct loader loader;

// A connection, which carries one request after another.
typedef struct lane {
    loader *owner;
    struct evhttp_connection *connection;
    struct evhttp_request *request;
    struct event *deadline;
    struct evbuffer *unread;
    outcome *result;
    bool complete; // the stream's last event has come
} lane;

struct loader {
    const workload *work;
    load_run *run;
    struct event_base *loop;
    struct event *dispatch;
    http_target target;
    progress shown;
    lane *lanes;
    ARRAY(lane *) free_lanes;
    size_t sent, ended;
    double next_arrival;
};

static void fail(lane *on, const char *cause) {
    if (!on->result->error)
        on->result->error = memory_format("%s", cause);
}

static bool fail_if_error(lane *on, const json_t *body) {
    const char *message = caption(json_object_get(body, "error"), "message");
    if (message)
        fail(on, message);
    return message;
}

// An event may hold several tokens, so they are counted by its usage.
static void take_event(lane *on, const json_t *event, double now) {
    outcome *result = on->result;
    const json_t *usage = json_object_get(event, "usage");
    int64_t tokens = (int64_t)figure(usage, "completion_tokens");
    if (fail_if_error(on, event) || tokens <= result->output_tokens)
        return;
    if (result->output_tokens) {
        ARRAY_PUSH(&on->owner->run->gaps, now - result->last_token);
    } else {
        result->first_token = now;
        result->first_tokens = tokens;
    }
    result->last_token = now;
    result->output_tokens = tokens;
    result->input_tokens = (int64_t)figure(usage, "prompt_tokens");
    result->cached_tokens =
        (int64_t)figure(json_object_get(usage, "prompt_tokens_details"), "cached_tokens");
}

static void on_data(struct evhttp_request *request, void *context) {
    static const char prefix[] = "data: ";
    lane *on = context;
    double now = clock_seconds();
    evbuffer_add_buffer(on->unread, evhttp_request_get_input_buffer(request));
    if (evhttp_request_get_response_code(request) != HTTP_OK)
        return;
    for (char *line; (line = evbuffer_readln(on->unread, NULL, EVBUFFER_EOL_LF)); free(line)) {
        if (strncmp(line, prefix, strlen(prefix)) != 0)
            continue;
        on->complete = strcmp(line + strlen(prefix), "[DONE]") == 0;
        json_t *event = json_loads(line + strlen(prefix), JSON_ALLOW_NUL, NULL);
        take_event(on, event, now);
        json_decref(event);
    }
}

// The next request is sent from the loop, and not from inside libevent's handling of this one.
static void release(lane *on) {
    loader *self = on->owner;
    event_del(on->deadline);
    evbuffer_drain(on->unread, evbuffer_get_length(on->unread));
    ARRAY_PUSH(&self->free_lanes, on);
    progress_show(&self->shown, (int64_t)++self->ended);
    self->run->ended = clock_seconds();
    event_active(self->dispatch, EV_TIMEOUT, 0);
}

static void on_end(struct evhttp_request *request, void *context) {
    lane *on = context;
    int code = request ? evhttp_request_get_response_code(request) : 0;
    if (code && code != HTTP_OK) {
        json_t *body = json_loadb((const char *)evbuffer_pullup(on->unread, -1),
                                  evbuffer_get_length(on->unread), 0, NULL);
        if (!fail_if_error(on, body))
            fail(on, evhttp_request_get_response_code_line(request));
        json_decref(body);
    }
    if (!on->complete)
        fail(on, "the connection failed, or fell silent");
    if (!on->result->output_tokens)
        fail(on, "the answer has no token");
    release(on);
}

static void on_deadline(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor;
    (void)what;
    lane *on = context;
    fail(on, "it was not done within --timeout");
    evhttp_cancel_request(on->request); // which does not call on_end
    release(on);
}

static void send_next(loader *self, lane *on) {
    const settings *values = self->work->values;
    size_t index = self->sent++;
    on->result = &self->run->outcomes[index];
    on->complete = false;
    const char *route;
    json_t *body = workload_request(self->work, index, &route);
    char *text = json_dumps(body, JSON_COMPACT);
    on->request = http_request_new(&self->target, text, on_end, on);
    evhttp_request_set_chunked_cb(on->request, on_data);
    free(text);
    json_decref(body);

    on->result->arrived = values->rate > 0 ? self->next_arrival : clock_seconds();
    if (values->rate > 0)
        self->next_arrival += workload_pause(self->work, self->sent);
    if (values->timeout > 0)
        timer_start(on->deadline, values->timeout);
    if (evhttp_make_request(on->connection, on->request, EVHTTP_REQ_POST, route) != 0) {
        fail(on, "cannot connect");
        release(on);
    }
}

// One request at a time, so that making long prompts does not hold up the timing of events.
static void on_dispatch(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor;
    (void)what;
    loader *self = context;
    if (self->ended == self->run->requests)
        event_base_loopbreak(self->loop);
    if (self->sent == self->run->requests || !self->free_lanes.count)
        return;
    if (clock_seconds() >= self->next_arrival)
        send_next(self, self->free_lanes.items[--self->free_lanes.count]);
    timer_start(self->dispatch, self->next_arrival - clock_seconds());
}

static void run_lanes(loader *self) {
    size_t count = self->run->concurrency;
    self->lanes = NEW(lane, count);
    for (lane *on = self->lanes; on < self->lanes + count; on++) {
        *on = (lane){.owner = self,
                     .connection = http_connection_new(self->loop, &self->target, SILENCE_SECONDS),
                     .deadline = evtimer_new(self->loop, on_deadline, on),
                     .unread = evbuffer_new()};
        ARRAY_PUSH(&self->free_lanes, on);
    }
    self->dispatch = evtimer_new(self->loop, on_dispatch, self);
    self->run->began = self->next_arrival = clock_seconds();
    timer_start(self->dispatch, 0);
    self->shown = progress_begin("measuring", "requests", 0, (int64_t)self->run->requests);
    event_base_dispatch(self->loop);
    progress_clear(&self->shown);
    event_free(self->dispatch);
    for (lane *on = self->lanes; on < self->lanes + count; on++) {
        evhttp_connection_free(on->connection);
        event_free(on->deadline);
        evbuffer_free(on->unread);
    }
    free(self->lanes);
    free(self->free_lanes.items);
}

shoal_status bench_load(const workload *work, const run_dir_access *access, load_run *run) {
    signal(SIGPIPE, SIG_IGN);
    if (run->concurrency > http_most_connections())
        return FAIL(SHOAL_RESOURCE_EXHAUSTED,
                    "%zu connections are more than this process may open; lower --concurrency",
                    run->concurrency);
    loader self = {.work = work, .run = run};
    TRY(http_target_of(access, &self.target));
    struct event_config *config = event_config_new();
    event_config_set_flag(config, EVENT_BASE_FLAG_PRECISE_TIMER | EVENT_BASE_FLAG_NO_CACHE_TIME);
    self.loop = event_base_new_with_config(config);
    event_config_free(config);
    shoal_status status =
        self.loop ? SHOAL_OK : FAIL(SHOAL_RESOURCE_EXHAUSTED, "cannot make an event loop");
    if (self.loop) {
        run_lanes(&self);
        event_base_free(self.loop);
    }
    return status;
}
