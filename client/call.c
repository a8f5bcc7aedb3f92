// A call, as its user's thread sees it.
#include "client/call.h"

#include "client/channel.h"
#include "common/clock.h"
#include "proto/wire.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    // The most replies that wait unread; the coordinator merges later tokens until there is room.
    CREDIT_WINDOW = 64,
    MOST_REQUEST_BYTES = WIRE_MAX_MESSAGE_BYTES - 256, // leaves room for the envelope
};
static const double RESUME_PAUSE_SECONDS = 0.1;
static const double LONGEST_TIMEOUT_SECONDS = 1e9; // beyond it, there is no deadline

shoal_call *shoal_call_new(shoal_channel *channel, double timeout_seconds) {
    shoal_call *call = NEW(shoal_call, 1);
    call->channel = channel;
    bool limited = timeout_seconds != SHOAL_NO_TIMEOUT && timeout_seconds < LONGEST_TIMEOUT_SECONDS;
    call->deadline = limited ? clock_seconds() + timeout_seconds : INFINITY;
    pthread_cond_init(&call->changed, NULL);
    pthread_mutex_lock(&channel->lock);
    channel->holders++;
    pthread_mutex_unlock(&channel->lock);
    return call;
}

static void drop_unread(shoal_call *call) {
    while (call->unread) {
        packed_reply *reply = call->unread;
        call->unread = reply->next;
        free(reply);
    }
}

static void drop_reply(shoal_call *call) {
    if (call->reply)
        protobuf_c_message_free_unpacked(call->reply, NULL);
    call->reply = NULL;
}

// For a fault that shows only on reading, when the coordinator may have ended the call with OK.
static void fail_call(shoal_call *call, const char *message) {
    pthread_mutex_lock(&call->channel->lock);
    drop_unread(call);
    channel_abort_call(call, SHOAL_INTERNAL, message);
    if (call->status == SHOAL_OK) {
        call->status = SHOAL_INTERNAL;
        call->message = memory_format("%s", message);
    }
    pthread_mutex_unlock(&call->channel->lock);
}

void shoal_call_cancel(shoal_call *call) {
    pthread_mutex_lock(&call->channel->lock);
    if (call->state != CALL_ENDED) {
        drop_unread(call);
        channel_abort_call(call, SHOAL_CANCELLED, "the call was cancelled");
    }
    pthread_mutex_unlock(&call->channel->lock);
}

shoal_status shoal_call_status(const shoal_call *call) {
    pthread_mutex_lock(&call->channel->lock);
    shoal_status status = call->status;
    pthread_mutex_unlock(&call->channel->lock);
    return status;
}

const char *shoal_call_message(const shoal_call *call) {
    return shoal_call_status(call) == SHOAL_OK ? "" : call->message;
}

void shoal_call_free(shoal_call *call) {
    if (!call)
        return;
    shoal_call_cancel(call);
    drop_unread(call);
    drop_reply(call);
    pthread_cond_destroy(&call->changed);
    channel_release(call->channel);
    resumption_free(&call->memory);
    free(call->message);
    free(call);
}

static shoal_status pack_request(const ProtobufCMessageDescriptor *type,
                                 const ProtobufCMessage *request, byte_array *payload) {
    if (!request || request->descriptor != type || !protobuf_c_message_check(request))
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "the request is not a whole %s: start each message from its __INIT macro",
                    type->c_name);
    size_t size = protobuf_c_message_get_packed_size(request);
    if (size > MOST_REQUEST_BYTES)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "a request of %zu bytes is past the limit of %d",
                    size, MOST_REQUEST_BYTES);
    wire_pack(request, payload);
    return SHOAL_OK;
}

// Takes the payload. Needs the lock.
static shoal_status open_call(shoal_call *call, const char *method, byte_array *payload) {
    double seconds_left = call->deadline - clock_seconds();
    if (call->channel->closing)
        return FAIL(SHOAL_CANCELLED, "the channel was closed");
    if (seconds_left <= 0)
        return FAIL(SHOAL_DEADLINE_EXCEEDED, "the deadline passed");
    channel_add_call(call);
    Shoal__Envelope *envelope = channel_post(call, SHOAL__ENVELOPE__KIND__CALL);
    envelope->method = (char *)method;
    envelope->payload = (ProtobufCBinaryData){payload->count, (uint8_t *)payload->items};
    envelope->timeout_ms = isinf(seconds_left) ? 0 : (uint64_t)ceil(1e3 * seconds_left);
    envelope->credit = CREDIT_WINDOW;
    *payload = (byte_array){0};
    return SHOAL_OK;
}

shoal_status call_start(shoal_call *call, const char *method, const ProtobufCMessage *request) {
    if (call->reply_type)
        return SHOAL_FAILED_PRECONDITION;
    const ProtobufCMethodDescriptor *types =
        protobuf_c_service_descriptor_get_method_by_name(&shoal__inference__descriptor, method);
    call->reply_type = types->output;
    byte_array payload = {0};
    shoal_status status = pack_request(types->input, request, &payload);
    bool resumes = types->output == &shoal__generate_reply__descriptor;
    if (resumes && payload.count)
        bytes_append(&call->memory.request, payload.items, payload.count);

    pthread_mutex_lock(&call->channel->lock);
    call->resumes = resumes;
    if (status == SHOAL_OK && call->state == CALL_NEW)
        status = open_call(call, types->name, &payload);
    if (status != SHOAL_OK)
        channel_abort_call(call, status, status_message());
    status = call->status;
    pthread_mutex_unlock(&call->channel->lock);
    free(payload.items);
    return status;
}

// For a broken call whose replies have all been read. Needs the lock, and lets go of it meanwhile.
static void resume(shoal_call *call) {
    if (call->memory.finished) { // only its END was lost
        channel_abort_call(call, SHOAL_OK, NULL);
        return;
    }
    // The time counts from here, since a slow reader may come to the break long after it.
    bool is_first_try = call->resume_until == 0;
    if (is_first_try)
        call->resume_until = clock_seconds() + call->channel->resume_seconds;
    pthread_mutex_unlock(&call->channel->lock);
    if (!is_first_try)
        clock_sleep(RESUME_PAUSE_SECONDS);
    byte_array payload = {0};
    resumption_pack(&call->memory, &payload);
    pthread_mutex_lock(&call->channel->lock);
    if (call->state == CALL_BROKEN) {
        shoal_status status = !is_first_try && clock_seconds() > call->resume_until
                                  ? FAIL(SHOAL_UNAVAILABLE, "%s", call->message)
                                  : open_call(call, "Generate", &payload);
        if (status != SHOAL_OK)
            channel_abort_call(call, status, status_message());
    }
    call->read_since_credit = 0;
    call->reopened = true;
    free(payload.items);
}

// NULL once the call has ended and all is read.
static packed_reply *take_reply(shoal_call *call) {
    pthread_mutex_lock(&call->channel->lock);
    // The channel's thread ends the call on its deadline, or on silence.
    while (!call->unread && (call->state == CALL_OPEN || call->state == CALL_BROKEN)) {
        if (call->state == CALL_BROKEN)
            resume(call);
        else
            pthread_cond_wait(&call->changed, &call->channel->lock);
    }
    packed_reply *reply = call->unread;
    if (reply)
        call->unread = reply->next;
    if (call->state == CALL_OPEN && ++call->read_since_credit == CREDIT_WINDOW / 2) {
        channel_post(call, SHOAL__ENVELOPE__KIND__CREDIT)->credit = call->read_since_credit;
        call->read_since_credit = 0;
    }
    pthread_mutex_unlock(&call->channel->lock);
    return reply;
}

static const void *read_reply(shoal_call *call) {
    drop_reply(call);
    packed_reply *packed = take_reply(call);
    if (!packed)
        return NULL;
    call->reply = protobuf_c_message_unpack(call->reply_type, NULL, packed->size, packed->bytes);
    free(packed);
    if (!call->reply)
        fail_call(call, "the coordinator sent a reply that cannot be read");
    return call->reply;
}

const void *call_read(shoal_call *call) {
    for (;;) {
        const void *message = read_reply(call);
        if (!message || call->reply_type != &shoal__generate_reply__descriptor)
            return message;
        const Shoal__GenerateReply *reply = message;
        bool is_second_admission =
            call->reopened && call->memory.admitted && !reply->n_ids && !reply->finish_reason;
        call->reopened = false;
        resumption_note(&call->memory, reply);
        if (!is_second_admission)
            return message;
    }
}

shoal_status call_unary(shoal_call *call, const char *method, const ProtobufCMessage *request,
                        void *reply) {
    TRY(call_start(call, method, request));
    const void *message = call_read(call);
    packed_reply *surplus = take_reply(call);
    if (surplus || (!message && shoal_call_status(call) == SHOAL_OK))
        fail_call(call, "the coordinator did not send exactly one reply");
    free(surplus);
    TRY(shoal_call_status(call));
    memcpy(reply, &message, sizeof message);
    return SHOAL_OK;
}
