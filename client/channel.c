// A channel, and its thread.
#include "client/channel.h"

#include "client/connection.h"
#include "client/lifecycle.h"
#include "common/clock.h"
#include "common/numbers.h"
#include "common/path.h"
#include "proto/wire.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <zmq.h>

enum {
    MOST_QUIET_SECONDS = 10,
    DEFAULT_RESUME_SECONDS = 60,
    RECEIVES_PER_TURN = 256, // so that a flood of replies cannot hold back the outbox
    CLOSE_LINGER_MS = 250,   // for the last cancellations
};

// What only the channel's thread touches.
typedef struct channel_thread {
    shoal_channel *channel;
    connection link;
    wire_arena arena;
    envelope_array sending;
    double next_tick;
    int quiet_seconds; // of the whole connection, while calls are open
} channel_thread;

static void clear_envelopes(envelope_array *envelopes) {
    for (size_t index = 0; index < envelopes->count; index++) {
        free(envelopes->items[index].payload.data);
        free(envelopes->items[index].method);
        free(envelopes->items[index].api_key);
    }
    envelopes->count = 0;
}

// Breaks every open call with this thread's latest failure. The next call connects anew.
static void drop_connection(channel_thread *self, shoal_status status) {
    connection_close(&self->link, 0);
    self->quiet_seconds = 0;
    shoal_channel *channel = self->channel;
    pthread_mutex_lock(&channel->lock);
    for (size_t slot = 0; slot < channel->slots.count; slot++)
        if (channel->slots.items[slot])
            call_break(channel->slots.items[slot], status, status_message());
    clear_envelopes(&channel->outbox);
    pthread_mutex_unlock(&channel->lock);
}

static shoal_status send_envelope(channel_thread *self, Shoal__Envelope envelope) {
    bool is_call = envelope.kind == SHOAL__ENVELOPE__KIND__CALL;
    if (!self->link.socket) {
        if (!is_call)
            return SHOAL_OK;
        TRY(connection_open(&self->link, self->channel->zmq_context, self->channel->run_path));
    }
    if (is_call && !envelope.api_key)
        envelope.api_key = self->link.access.api_key;
    return wire_send(self->link.socket, NULL, &envelope.base);
}

// NOT_FOUND once nothing waits.
static shoal_status receive_envelopes(channel_thread *self, size_t most) {
    for (size_t count = 0; count < most; count++) {
        Shoal__Envelope *envelope;
        wire_arena_clear(&self->arena);
        TRY(wire_receive(self->link.socket, NULL, &self->arena, &shoal__envelope__descriptor,
                         &envelope));
        pthread_mutex_lock(&self->channel->lock);
        self->channel->has_reached = true;
        self->quiet_seconds = 0;
        call_deliver(self->channel, envelope);
        pthread_mutex_unlock(&self->channel->lock);
    }
    return SHOAL_OK;
}

static shoal_status exchange(channel_thread *self) {
    shoal_status sent = SHOAL_OK;
    for (size_t index = 0; index < self->sending.count && sent == SHOAL_OK; index++)
        sent = send_envelope(self, self->sending.items[index]);
    if (!self->link.socket)
        return sent;

    // What came before a break still counts; and a break explains a failure to send.
    shoal_status broken = connection_check(&self->link);
    if (broken == SHOAL_OK)
        broken = sent;
    // The next coordinator may be at another address.
    if (broken == SHOAL_OK && self->quiet_seconds > MOST_QUIET_SECONDS)
        broken = FAIL(SHOAL_UNAVAILABLE, "the coordinator has fallen silent");
    char *cause = broken == SHOAL_OK ? NULL : memory_format("%s", status_message());
    shoal_status received = receive_envelopes(self, cause ? SIZE_MAX : RECEIVES_PER_TURN);
    if (!cause)
        return received == SHOAL_NOT_FOUND ? SHOAL_OK : received;
    status_set_message("%s", cause);
    free(cause);
    return broken;
}

// Silence is counted in ticks, so that time for which this process was suspended is not held
// against the coordinator. Needs the lock.
static void tend_calls(channel_thread *self, double now) {
    shoal_channel *channel = self->channel;
    bool tick = now >= self->next_tick;
    if (!tick && now < channel->next_due)
        return;
    if (tick) {
        self->next_tick = now + 1;
        self->quiet_seconds += channel->free_slots.count < channel->slots.count;
    }
    channel->next_due = INFINITY;
    for (size_t slot = 0; slot < channel->slots.count; slot++) {
        shoal_call *call = channel->slots.items[slot];
        if (!call)
            continue;
        if (now >= call->deadline)
            call_abort(call, SHOAL_DEADLINE_EXCEEDED, "the deadline passed");
        else if (call->state == CALL_BROKEN && now >= call->retry_at)
            call_open(call);
        else if (call->state == CALL_OPEN && tick && ++call->quiet_seconds > MOST_QUIET_SECONDS)
            call_break(call, SHOAL_UNAVAILABLE, "the coordinator has fallen silent");
        if (call->state != CALL_ENDED)
            channel->next_due = MIN(channel->next_due, call->deadline);
        if (call->state == CALL_BROKEN)
            channel->next_due = MIN(channel->next_due, call->retry_at);
    }
}

static void wait_for_work(channel_thread *self, double until) {
    zmq_pollitem_t items[] = {{.fd = self->channel->wake, .events = ZMQ_POLLIN},
                              {.socket = self->link.socket, .events = ZMQ_POLLIN},
                              {.socket = self->link.monitor, .events = ZMQ_POLLIN}};
    long timeout_ms = isinf(until) ? -1 : (long)ceil(1e3 * MAX(until - clock_seconds(), 0));
    zmq_poll(items, self->link.socket ? COUNT_OF(items) : 1, timeout_ms);
    eventfd_t ignored;
    if (items[0].revents)
        eventfd_read(self->channel->wake, &ignored);
}

static void *run_channel(void *argument) {
    shoal_channel *channel = argument;
    channel_thread self = {.channel = channel};
    for (bool closing = false; !closing;) {
        pthread_mutex_lock(&channel->lock);
        tend_calls(&self, clock_seconds());
        envelope_array emptied = self.sending;
        self.sending = channel->outbox;
        channel->outbox = emptied;
        closing = channel->closing;
        bool idle = channel->free_slots.count == channel->slots.count;
        double until = idle ? INFINITY : MIN(self.next_tick, channel->next_due);
        pthread_mutex_unlock(&channel->lock);

        shoal_status status = exchange(&self);
        clear_envelopes(&self.sending);
        if (status != SHOAL_OK)
            drop_connection(&self, status);
        if (!closing)
            wait_for_work(&self, until);
    }
    connection_close(&self.link, CLOSE_LINGER_MS);
    wire_arena_free(&self.arena);
    free(self.sending.items);
    return NULL;
}

// The program's signals are none of this thread's business.
static int start_thread(shoal_channel *channel) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&channel->thread, NULL, run_channel, channel);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

static void release_system_resources(shoal_channel *channel) {
    while (channel->zmq_context && zmq_ctx_term(channel->zmq_context) != 0 && errno == EINTR) {
    }
    if (channel->wake >= 0)
        close(channel->wake);
    channel_release(channel);
}

// The program may change its variables and its folder before the thread connects, or meanwhile.
// NULL if there is no usual folder.
static char *fix_path(const char *given) {
    char *path;
    if (run_dir_choose(given, &path) != SHOAL_OK)
        return NULL;
    char *whole = path_absolute(path);
    free(path);
    return whole;
}

const char *shoal_version(void) {
    return SHOAL_VERSION;
}

shoal_channel *shoal_channel_open(const char *run_path) {
    shoal_channel *channel = NEW(shoal_channel, 1);
    channel->run_path = fix_path(run_path);
    channel->holders = 1;
    channel->resume_seconds = DEFAULT_RESUME_SECONDS;
    channel->next_due = INFINITY;
    pthread_mutex_init(&channel->lock, NULL);
    shoal_channel_set_api_key(channel, getenv(RUN_DIR_KEY_VARIABLE));
    channel->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    channel->zmq_context = channel->wake < 0 ? NULL : zmq_ctx_new();
    int error = channel->zmq_context ? start_thread(channel) : errno;
    if (error == 0)
        return channel;
    release_system_resources(channel);
    errno = error;
    return NULL;
}

void shoal_channel_set_api_key(shoal_channel *channel, const char *key) {
    pthread_mutex_lock(&channel->lock);
    free(channel->api_key);
    channel->api_key = key && *key ? memory_format("%s", key) : NULL;
    pthread_mutex_unlock(&channel->lock);
}

void shoal_channel_set_resume_timeout(shoal_channel *channel, double seconds) {
    pthread_mutex_lock(&channel->lock);
    channel->resume_seconds = seconds;
    pthread_mutex_unlock(&channel->lock);
}

void shoal_channel_close(shoal_channel *channel) {
    if (!channel)
        return;
    pthread_mutex_lock(&channel->lock);
    channel->closing = true;
    for (size_t slot = 0; slot < channel->slots.count; slot++)
        if (channel->slots.items[slot])
            call_abort(channel->slots.items[slot], SHOAL_CANCELLED, "the channel was closed");
    pthread_mutex_unlock(&channel->lock);
    eventfd_write(channel->wake, 1);
    pthread_join(channel->thread, NULL);
    release_system_resources(channel);
}

void channel_release(shoal_channel *channel) {
    pthread_mutex_lock(&channel->lock);
    bool last = --channel->holders == 0;
    pthread_mutex_unlock(&channel->lock);
    if (!last)
        return;
    pthread_mutex_destroy(&channel->lock);
    free(channel->outbox.items);
    free(channel->slots.items);
    free(channel->free_slots.items);
    free(channel->api_key);
    free(channel->run_path);
    free(channel);
}
