#include "proto/wire.h"

#include "common/numbers.h"

#include <errno.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

enum {
    LEAST_BLOCK_BYTES = 4096,
    MOST_KEPT_BYTES = 4 << 20,
    // Two bytes on the wire can stand for a whole empty struct, so unpacking needs its own limit.
    MAX_UNPACKED_BYTES = 4 * WIRE_MAX_MESSAGE_BYTES,
};

typedef struct wire_block {
    struct wire_block *older;
    size_t used, size;
    alignas(max_align_t) char bytes[];
} wire_block;

static void *arena_bytes(wire_arena *arena, size_t size) {
    size = ROUND_UP(size, alignof(max_align_t));
    wire_block *block = arena->newest;
    if (!block || block->size - block->used < size) {
        size_t room = MAX(size, MIN(2 * arena->taken + LEAST_BLOCK_BYTES, MOST_KEPT_BYTES));
        block = memory_zeroed(1, sizeof *block + room);
        block->older = arena->newest;
        block->size = room;
        arena->newest = block;
    }
    void *memory = block->bytes + block->used;
    block->used += size;
    arena->taken += size;
    return memory;
}

void *wire_arena_take(wire_arena *arena, size_t count, size_t size) {
    return memset(arena_bytes(arena, count * size), 0, count * size);
}

static void free_blocks(wire_block *block) {
    while (block) {
        wire_block *older = block->older;
        free(block);
        block = older;
    }
}

void wire_arena_clear(wire_arena *arena) {
    wire_block *kept = arena->newest;
    if (!kept || kept->size > MOST_KEPT_BYTES) {
        wire_arena_free(arena);
        return;
    }
    free_blocks(kept->older);
    kept->older = NULL;
    kept->used = 0;
    arena->taken = 0;
}

void wire_arena_free(wire_arena *arena) {
    free_blocks(arena->newest);
    *arena = (wire_arena){0};
}

static void *allocate_for_protobuf(void *context, size_t size) {
    wire_arena *arena = context;
    return arena->taken + size > MAX_UNPACKED_BYTES ? NULL : arena_bytes(arena, size);
}

static void free_for_protobuf(void *context, void *memory) {
    (void)context;
    (void)memory;
}

void wire_pack(const ProtobufCMessage *message, byte_array *bytes) {
    ARRAY_RESERVE(bytes, protobuf_c_message_get_packed_size(message));
    bytes->count = protobuf_c_message_pack(message, (uint8_t *)bytes->items);
}

void *wire_unpack(wire_arena *arena, const ProtobufCMessageDescriptor *type, const void *data,
                  size_t size) {
    ProtobufCAllocator allocator = {allocate_for_protobuf, free_for_protobuf, arena};
    void *message = protobuf_c_message_unpack(type, &allocator, size, data);
    if (!message)
        status_set_message("%zu bytes do not hold a valid %s", size, type->name);
    return message;
}

void *wire_new(wire_arena *arena, const ProtobufCMessageDescriptor *type) {
    void *message = arena_bytes(arena, type->sizeof_message);
    protobuf_c_message_init(type, message);
    return message;
}

void *wire_copy(wire_arena *arena, const ProtobufCMessage *message) {
    byte_array packed = {0};
    wire_pack(message, &packed);
    void *copy = wire_unpack(arena, message->descriptor, packed.items, packed.count);
    free(packed.items);
    return copy;
}

bool wire_same_peer(const wire_peer *a, const wire_peer *b) {
    return a->size == b->size && memcmp(a->id, b->id, a->size) == 0;
}

static shoal_status send_failure(int error) {
    if (error == EAGAIN)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "the peer is not reading");
    if (error == EHOSTUNREACH)
        return FAIL(SHOAL_UNAVAILABLE, "the connection closed");
    return FAIL(SHOAL_INTERNAL, "cannot send: %s", zmq_strerror(error));
}

// Even calls that do not wait can be interrupted, while ZeroMQ polls its own mailbox.
static int send_frame(void *socket, zmq_msg_t *frame, int flags) {
    while (zmq_msg_send(frame, socket, flags | ZMQ_DONTWAIT) < 0) {
        int error = errno;
        if (error != EINTR) {
            zmq_msg_close(frame);
            return error;
        }
    }
    return 0;
}

static int receive_frame(void *socket, zmq_msg_t *frame) {
    while (zmq_msg_recv(frame, socket, ZMQ_DONTWAIT) < 0)
        if (errno != EINTR)
            return errno;
    return 0;
}

shoal_status wire_send(void *socket, const wire_peer *to, const ProtobufCMessage *message) {
    size_t size = protobuf_c_message_get_packed_size(message);
    if (size > WIRE_MAX_MESSAGE_BYTES)
        return FAIL(SHOAL_OUT_OF_RANGE, "a message of %zu bytes is past the limit of %d", size,
                    WIRE_MAX_MESSAGE_BYTES);
    zmq_msg_t address;
    zmq_msg_t frame;
    if (zmq_msg_init_size(&frame, size) != 0)
        return send_failure(errno);
    if (to) {
        int error = zmq_msg_init_size(&address, to->size) != 0 ? errno : 0;
        if (!error) {
            memcpy(zmq_msg_data(&address), to->id, to->size);
            error = send_frame(socket, &address, ZMQ_SNDMORE);
        }
        if (error) {
            zmq_msg_close(&frame);
            return send_failure(error);
        }
    }
    protobuf_c_message_pack(message, zmq_msg_data(&frame));
    int error = send_frame(socket, &frame, 0);
    return error ? send_failure(error) : SHOAL_OK;
}

static shoal_status receive_into(void *socket, wire_peer *from, zmq_msg_t *frame) {
    int error = receive_frame(socket, frame);
    if (!error && from) {
        *from = (wire_peer){.size = (uint8_t)MIN(zmq_msg_size(frame), sizeof from->id)};
        memcpy(from->id, zmq_msg_data(frame), from->size);
        error = receive_frame(socket, frame);
    }
    if (error == EAGAIN)
        return SHOAL_NOT_FOUND;
    if (error)
        return FAIL(SHOAL_INTERNAL, "cannot receive: %s", zmq_strerror(error));
    if (!zmq_msg_more(frame))
        return SHOAL_OK;
    while (zmq_msg_more(frame) && receive_frame(socket, frame) == 0) {
    }
    return FAIL(SHOAL_DATA_LOSS, "a message must be one frame");
}

shoal_status wire_receive(void *socket, wire_peer *from, wire_arena *arena,
                          const ProtobufCMessageDescriptor *type, void *message) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    shoal_status status = receive_into(socket, from, &frame);
    if (status == SHOAL_OK) {
        void *unpacked = wire_unpack(arena, type, zmq_msg_data(&frame), zmq_msg_size(&frame));
        if (unpacked)
            memcpy(message, &unpacked, sizeof unpacked);
        else
            status = SHOAL_DATA_LOSS;
    }
    zmq_msg_close(&frame);
    return status;
}
