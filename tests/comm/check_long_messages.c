// For test_long_messages.py: mpirun -np 2 check_long_messages ROOM BYTES...
#include "../models/must.h"
#include "common/memory.h"
#include "worker/comm/peers.h"
#include "worker/comm/world.h"

#include <stdio.h>
#include <stdlib.h>

#define WAIT_SECONDS 120.0

static uint8_t byte_at(size_t place) {
    return (uint8_t)(1 + place % 251);
}

int main(int count, char **words) {
    world job;
    world_join(&job, WAIT_SECONDS);
    peers pair;
    peers_open(&pair, job.rank, (rank_set){0, 1, 2}, WAIT_SECONDS);
    size_t room = strtoull(words[1], NULL, 10);
    for (int i = 2; i < count; i++) {
        size_t bytes = strtoull(words[i], NULL, 10), right = 0;
        uint8_t *data = memory_zeroed(room, 1);
        for (size_t place = 0; job.rank == 0 && place < bytes; place++)
            data[place] = byte_at(place);
        must(peers_broadcast(&pair, data, job.rank == 0 ? bytes : room, "a long message"));
        while (right < room && data[right] == byte_at(right))
            right++;
        if (job.rank == 1)
            printf("%zu arrived, %zu right\n", pair.arrived_bytes[0], right);
        free(data);
    }
    peers_close(&pair);
    world_leave(&job);
    return EXIT_SUCCESS;
}
