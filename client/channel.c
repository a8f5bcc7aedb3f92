// A channel's thread, and its table of open calls.
#include "client/channel.h"

#include "client/connection.h"
#include "common/clock.h"
#include "common/numbers.h"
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

void channel_add_call(shoal_call *call) {
    shoal_channel *channel = call->channel;
    if (channel->free_slots.count == 0) {
        ARRAY_PUSH(&channel->free_slots, (uint32_t)channel->slots.count);
        ARRAY_PUSH(&channel->slots, NULL);
    }
    uint32_t slot = channel->free_slots.items[--channel->free_slots.count];
    channel->slots.items[slot] = call;
    channel->next_deadline = MIN(channel->next_deadline, call->deadline);
    call->id = (uint64_t)++channel->serial << 32 | slot;
    call->state = CALL_OPEN;
    call->quiet_seconds = 0;
    call->received = 0;
}

static shoal_call *find_call(const shoal_channel *channel, uint64_t id) {
    shoal_call *call =
        (uint32_t)id < channel->slots.count ? channel->slots.items[(uint32_t)id] : NULL;
    return call && call->id == id ? call : NULL;
}

Shoal__Envelope *channel_post(shoal_call *call, Shoal__Envelope__Kind kind) {
    envelope_array *outbox = &call->channel->outbox;
    if (outbox->count == 0)
        eventfd_write(call->channel->wake, 1);
    Shoal__Envelope envelope = SHOAL__ENVELOPE__INIT;
    envelope.version = WIRE_RPC_VERSION;
    envelope.kind = kind;
    envelope.call_id = call->id;
    ARRAY_PUSH(outbox, envelope);
    return &outbox->items[outbox->count - 1];
}

static void leave_slot(shoal_call *call) {
    if (call->state == CALL_OPEN) {
        call->channel->slots.items[(uint32_t)call->id] = NULL;
        ARRAY_PUSH(&call->channel->free_slots, (uint32_t)call->id);
    }
    pthread_cond_signal(&call->changed);
}

// `message` may be the call's own.
static void set_message(shoal_call *call, const char *message) {
    char *old = call->message;
    call->message = message ? memory_format("%s", message) : NULL;
    free(old);
}

static void end_call(shoal_call *call, shoal_status status, const char *message) {
    leave_slot(call);
    call->state = CALL_ENDED;
    call->status = status;
    set_message(call, status == SHOAL_OK ? NULL : message);
}

void channel_abort_call(shoal_call *call, shoal_status status, const char *message) {
    if (call->state == CALL_OPEN)
        channel_post(call, SHOAL__ENVELOPE__KIND__CANCEL);
    if (call->state != CALL_ENDED)
        end_call(call, status, message);
}

// As channel_abort_call, but a stream that has only lost its coordinator is left to be resumed.
static void break_call(shoal_call *call, shoal_status status, const char *message) {
    const shoal_channel *channel = call->channel;
    if (status != SHOAL_UNAVAILABLE || !call->resumes || !channel->has_reached ||
        !(channel->resume_seconds > 0)) {
        channel_abort_call(call, status, message);
        return;
    }
    channel_post(call, SHOAL__ENVELOPE__KIND__CANCEL);
    leave_slot(call);
    call->state = CALL_BROKEN;
    set_message(call, message);
}

static void abort_open_calls(shoal_channel *channel, shoal_status status, const char *message) {
    for (size_t slot = 0; slot < channel->slots.count; slot++)
        if (channel->slots.items[slot])
            break_call(channel->slots.items[slot], status, message);
}

static void clear_envelopes(envelope_array *envelopes) {
    for (size_t index = 0; index < envelopes->count; index++)
        free(envelopes->items[index].payload.data);
    envelopes->count = 0;
}

// Breaks every open call with this thread's latest failure. The next call connects anew.
static void drop_connection(channel_thread *self, shoal_status status) {
    connection_close(&self->link, 0);
    self->quiet_seconds = 0;
    pthread_mutex_lock(&self->channel->lock);
    abort_open_calls(self->channel, status, status_message());
    clear_envelopes(&self->channel->outbox);
    pthread_mutex_unlock(&self->channel->lock);
}

static shoal_status send_envelope(channel_thread *self, const Shoal__Envelope *envelope) {
    if (!self->link.socket) {
        if (envelope->kind != SHOAL__ENVELOPE__KIND__CALL)
            return SHOAL_OK;
        TRY(connection_open(&self->link, self->channel->zmq_context, self->channel->run_path));
    }
    return wire_send(self->link.socket, NULL, &envelope->base);
}

static void keep_reply(shoal_call *call, ProtobufCBinaryData payload) {
    packed_reply *reply = memory_zeroed(1, sizeof *reply + payload.len);
    reply->size = payload.len;
    if (payload.len)
        memcpy(reply->bytes, payload.data, payload.len);
    *(call->unread ? &call->last_unread->next : &call->unread) = reply;
    call->last_unread = reply;
    call->received++;
    call->resume_until = 0;
    pthread_cond_signal(&call->changed);
}

static void deliver(shoal_call *call, const Shoal__Envelope *envelope) {
    call->quiet_seconds = 0;
    bool is_end = envelope->kind == SHOAL__ENVELOPE__KIND__END;
    if (!is_end && envelope->kind != SHOAL__ENVELOPE__KIND__REPLY)
        return;
    if (is_end && envelope->status != SHOAL_OK)
        end_call(call, envelope->status <= SHOAL_UNAUTHENTICATED ? envelope->status : SHOAL_UNKNOWN,
                 envelope->message);
    else if (envelope->sequence != call->received)
        channel_abort_call(call, SHOAL_DATA_LOSS, "a reply was lost on its way");
    else if (is_end)
        end_call(call, SHOAL_OK, NULL);
    else
        keep_reply(call, envelope->payload);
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
        shoal_call *call = find_call(self->channel, envelope->call_id);
        if (call)
            deliver(call, envelope);
        pthread_mutex_unlock(&self->channel->lock);
    }
    return SHOAL_OK;
}

static shoal_status exchange(channel_thread *self) {
    shoal_status sent = SHOAL_OK;
    for (size_t index = 0; index < self->sending.count && sent == SHOAL_OK; index++)
        sent = send_envelope(self, &self->sending.items[index]);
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
static void expire_calls(channel_thread *self, double now) {
    shoal_channel *channel = self->channel;
    bool tick = now >= self->next_tick;
    if (!tick && now < channel->next_deadline)
        return;
    if (tick) {
        self->next_tick = now + 1;
        self->quiet_seconds += channel->free_slots.count < channel->slots.count;
    }
    channel->next_deadline = INFINITY;
    for (size_t slot = 0; slot < channel->slots.count; slot++) {
        shoal_call *call = channel->slots.items[slot];
        if (!call)
            continue;
        if (now >= call->deadline)
            channel_abort_call(call, SHOAL_DEADLINE_EXCEEDED, "the deadline passed");
        else if (tick && ++call->quiet_seconds > MOST_QUIET_SECONDS)
            break_call(call, SHOAL_UNAVAILABLE, "the coordinator has fallen silent");
        else
            channel->next_deadline = MIN(channel->next_deadline, call->deadline);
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
        expire_calls(&self, clock_seconds());
        envelope_array emptied = self.sending;
        self.sending = channel->outbox;
        channel->outbox = emptied;
        closing = channel->closing;
        bool idle = channel->free_slots.count == channel->slots.count;
        double until = idle ? INFINITY : MIN(self.next_tick, channel->next_deadline);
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

shoal_channel *shoal_channel_open(const char *run_path) {
    shoal_channel *channel = NEW(shoal_channel, 1);
    channel->run_path = memory_format("%s", run_path ? run_path : "");
    channel->holders = 1;
    channel->resume_seconds = DEFAULT_RESUME_SECONDS;
    channel->next_deadline = INFINITY;
    pthread_mutex_init(&channel->lock, NULL);
    channel->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    channel->zmq_context = channel->wake < 0 ? NULL : zmq_ctx_new();
    int error = channel->zmq_context ? start_thread(channel) : errno;
    if (error == 0)
        return channel;
    release_system_resources(channel);
    errno = error;
    return NULL;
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
    abort_open_calls(channel, SHOAL_CANCELLED, "the channel was closed");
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
    free(channel->run_path);
    free(channel);
}
