// wire-bridge RUN_DIR client|worker: lets a test play a client or a team. Each line of JSON on
// standard input is sent to the coordinator, and each message from it is written as one.
#include "message_json.h"

#include "proto/shoal.pb-c.h"
#include "proto/sockets.h"
#include "proto/worker.pb-c.h"

#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

typedef struct bridge {
    void *socket;
    bool is_client;
    wire_arena arena;
    byte_array input;
    json_t *methods; // of the calls, by id, for decoding their replies
} bridge;

typedef struct call_name {
    char text[24];
} call_name;

static call_name name_of(const Shoal__Envelope *envelope) {
    call_name name;
    snprintf(name.text, sizeof name.text, "%llu", (unsigned long long)envelope->call_id);
    return name;
}

static void send_line(bridge *self, const char *line, size_t size) {
    json_error_t error;
    json_t *object = json_loadb(line, size, JSON_ALLOW_NUL, &error);
    if (!object)
        errx(1, "%s", error.text);
    ProtobufCMessage *message = message_from_json(self->is_client ? &shoal__envelope__descriptor
                                                                  : &worker__from_team__descriptor,
                                                  object, &self->arena);
    const Shoal__Envelope *envelope = self->is_client ? (Shoal__Envelope *)message : NULL;
    if (envelope && envelope->kind == SHOAL__ENVELOPE__KIND__CALL)
        json_object_set_new(self->methods, name_of(envelope).text, json_string(envelope->method));
    if (wire_send(self->socket, NULL, message) != SHOAL_OK)
        errx(1, "%s", status_message());
    json_decref(object);
    wire_arena_clear(&self->arena);
}

// False at the end of the input.
static bool send_input(bridge *self) {
    char block[1 << 16];
    ssize_t size = read(STDIN_FILENO, block, sizeof block);
    if (size <= 0)
        return false;
    bytes_append(&self->input, block, (size_t)size);
    char *line = self->input.items;
    for (char *end; (end = strchr(line, '\n')); line = end + 1)
        send_line(self, line, (size_t)(end - line));
    self->input.count -= (size_t)(line - self->input.items);
    memmove(self->input.items, line, self->input.count);
    return true;
}

static json_t *decode_reply(bridge *self, const Shoal__Envelope *envelope) {
    const ProtobufCMethodDescriptor *method = protobuf_c_service_descriptor_get_method_by_name(
        &shoal__inference__descriptor,
        json_string_value(json_object_get(self->methods, name_of(envelope).text)));
    return message_to_json(
        wire_unpack(&self->arena, method->output, envelope->payload.data, envelope->payload.len));
}

static void print_messages(bridge *self) {
    const ProtobufCMessageDescriptor *type =
        self->is_client ? &shoal__envelope__descriptor : &worker__to_team__descriptor;
    ProtobufCMessage *message = NULL;
    while (wire_receive(self->socket, NULL, &self->arena, type, &message) == SHOAL_OK) {
        json_t *object = message_to_json(message);
        const Shoal__Envelope *envelope = self->is_client ? (Shoal__Envelope *)message : NULL;
        if (envelope && envelope->kind == SHOAL__ENVELOPE__KIND__REPLY)
            json_object_set_new(object, "payload", decode_reply(self, envelope));
        json_dumpf(object, stdout, JSON_COMPACT | JSON_ENSURE_ASCII);
        putchar('\n');
        json_decref(object);
        wire_arena_clear(&self->arena);
    }
    fflush(stdout);
}

int main(int argc, char **argv) {
    if (argc != 3)
        errx(2, "usage: wire-bridge RUN_DIR client|worker");
    bridge self = {.is_client = strcmp(argv[2], "client") == 0, .methods = json_object()};
    void *context = zmq_ctx_new();
    run_dir_access access;
    if (run_dir_read(argv[1], self.is_client ? RUN_DIR_CLIENTS : RUN_DIR_WORKERS, &access) ||
        wire_connect(context, &access, &self.socket))
        errx(1, "%s", status_message());
    zmq_pollitem_t items[] = {{.socket = self.socket, .events = ZMQ_POLLIN},
                              {.fd = STDIN_FILENO, .events = ZMQ_POLLIN}};
    while (zmq_poll(items, 2, -1) >= 0 && (!items[1].revents || send_input(&self)))
        print_messages(&self);
    zmq_close(self.socket);
    zmq_ctx_term(context);
    wire_arena_free(&self.arena);
    json_decref(self.methods);
    free(self.input.items);
    return 0;
}
