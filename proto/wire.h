// Protobuf messages on ZeroMQ sockets: one message in one frame. proto/sockets.h makes the sockets.
#pragma once

#include "common/memory.h"
#include "common/status.h"

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    WIRE_RPC_VERSION = 1,    // Envelope.version
    WIRE_WORKER_VERSION = 1, // FromTeam.version and ToTeam.version
    // ZeroMQ drops the connection of a peer that sends more, so wire_send refuses to.
    WIRE_MAX_MESSAGE_BYTES = 64 << 20,
    WIRE_MAX_TOP_LOGPROBS = 20,
    WIRE_MAX_BIASES = 1024,             // entries of a logit_bias
    WIRE_PULSE_EPOCH = 1,               // of all messages to and from a watchdog
    WIRE_VIDEO_WINDOW_BYTES = 64 << 20, // see VideoTaken
};
#define WIRE_HEARTBEAT_SECONDS 0.5
#define WIRE_KEEPALIVE_SECONDS 1.0

// Holds unpacked messages, and frees them all at once. All zero is empty.
typedef struct wire_arena {
    struct wire_block *newest;
    size_t taken; // bytes since the last clear
} wire_arena;

// Zeroed memory that lasts until the arena is cleared.
void *wire_arena_take(wire_arena *arena, size_t count, size_t size) ALWAYS_SUCCEEDS;
// Keeps one block, so that a steady flow of small messages allocates nothing.
void wire_arena_clear(wire_arena *arena);
void wire_arena_free(wire_arena *arena);

// Replaces the content of `bytes` with the message's encoding.
void wire_pack(const ProtobufCMessage *message, byte_array *bytes);

// A message of `type` in the arena, or NULL (with a status message) if the bytes hold none.
void *wire_unpack(wire_arena *arena, const ProtobufCMessageDescriptor *type, const void *data,
                  size_t size);

// A message of `type` with no field set, and a copy of one with all that it points to. Both are in
// the arena.
void *wire_new(wire_arena *arena, const ProtobufCMessageDescriptor *type) ALWAYS_SUCCEEDS;
void *wire_copy(wire_arena *arena, const ProtobufCMessage *message);

// A connection to a ROUTER socket. The unused bytes are zero, so peers can be hashed and compared.
typedef struct wire_peer {
    uint8_t size;
    uint8_t id[255];
} wire_peer;

bool wire_same_peer(const wire_peer *a, const wire_peer *b);

// Never blocks. `to` is NULL on a DEALER socket. Fails with RESOURCE_EXHAUSTED if the peer's queue
// is full, UNAVAILABLE if the peer is gone, and OUT_OF_RANGE past WIRE_MAX_MESSAGE_BYTES.
shoal_status wire_send(void *socket, const wire_peer *to, const ProtobufCMessage *message);

// Never blocks: NOT_FOUND if nothing waits. `from` is NULL on a DEALER socket. A message that is
// not of `type` is consumed and gives DATA_LOSS, with *from set. `message` is the address of a
// pointer to the type, which then points into the arena.
shoal_status wire_receive(void *socket, wire_peer *from, wire_arena *arena,
                          const ProtobufCMessageDescriptor *type, void *message);
