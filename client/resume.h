// What a Generate call remembers, so that it can go on with another coordinator.
#pragma once

#include "common/memory.h"

#include <shoal/client.h>

// All zero is empty.
typedef struct resumption {
    byte_array request; // packed, as the user gave it
    ARRAY(int32_t) ids; // of the replies that have been read
    uint64_t seed;
    bool admitted, finished;
} resumption;

void resumption_note(resumption *memory, const Shoal__GenerateReply *reply);

// Packs the request that goes on from the replies so far.
void resumption_pack(const resumption *memory, byte_array *payload);

void resumption_free(resumption *memory);
