// Any protobuf message as JSON, and back. Enums are names, and bytes are strings, or lists of
// numbers where they are not UTF-8. An object in place of bytes is a message to pack: its "@" names
// the method whose request it is. A test's mistake ends the program.
#pragma once

#include "proto/wire.h"

#include <jansson.h>

json_t *message_to_json(const ProtobufCMessage *message);

// The message borrows from the arena and from `object`.
ProtobufCMessage *message_from_json(const ProtobufCMessageDescriptor *type, const json_t *object,
                                    wire_arena *arena);
