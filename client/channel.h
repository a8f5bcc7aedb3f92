// What calls and their channel share.
//
// A ZeroMQ socket belongs to one thread, so each channel has a thread that owns its connection.
// Users' threads put envelopes in the outbox, and wait for that thread to hand them replies:
//
//   user's thread ── outbox ──▶ channel's thread ◀── ZeroMQ ──▶ coordinator
//                 ◀─ unread ───┘
//
// One lock guards the channel and all its calls. Messages are packed and unpacked outside it.
#pragma once

#include "client/resume.h"

#include <pthread.h>
#include <shoal/client.h>

typedef struct packed_reply {
    struct packed_reply *next;
    size_t size;
    uint8_t bytes[];
} packed_reply;

typedef enum call_state {
    CALL_NEW,
    CALL_OPEN,
    CALL_BROKEN, // it lost its coordinator, as `message` says, and its user's thread will resume it
    CALL_ENDED
} call_state;

struct shoal_call {
    shoal_channel *channel;
    pthread_cond_t changed; // a reply has come, or the end
    call_state state;
    uint64_t id;     // serial << 32 | slot
    double deadline; // infinite if there is none
    int quiet_seconds;
    uint32_t received;
    bool resumes;
    double resume_until; // 0 until the first try to resume it since its last reply
    packed_reply *unread, *last_unread;
    shoal_status status;
    char *message;

    // Only the thread that uses the call touches these.
    const ProtobufCMessageDescriptor *reply_type; // set once a method has been called
    ProtobufCMessage *reply;
    uint32_t read_since_credit;
    resumption memory;
    bool reopened; // and no reply has been read since
};

typedef ARRAY(Shoal__Envelope) envelope_array; // owns each payload

struct shoal_channel {
    char *run_path;
    void *zmq_context;
    pthread_t thread;
    int wake; // an eventfd, for the thread

    pthread_mutex_t lock;
    size_t holders; // the opener and each call; the last frees the channel
    bool closing;
    bool has_reached; // a coordinator
    double resume_seconds;
    envelope_array outbox;
    ARRAY(shoal_call *) slots; // the open calls; NULL where free
    ARRAY(uint32_t) free_slots;
    uint32_t serial;
    double next_deadline; // no open call's deadline is earlier
};

// Gives up one hold on the channel.
void channel_release(shoal_channel *channel);

// The rest need the lock.

// Gives a new call its id.
void channel_add_call(shoal_call *call);

// Queues an envelope of the call, which the caller may fill further while it has the lock.
Shoal__Envelope *channel_post(shoal_call *call, Shoal__Envelope__Kind kind);

// Sets the outcome of a call that has none. If it is open, the coordinator is told to cancel it.
void channel_abort_call(shoal_call *call, shoal_status status, const char *message);
