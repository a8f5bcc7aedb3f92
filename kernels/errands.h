// A host thread that a device calls in the middle of its work, through memory that both can reach.
// The driver's own way to call the host leaves a GPU idle for about 0.1 ms.
#pragma once

#include "common/status.h"

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// The device writes the rest and then sets `is_pending`, which the thread clears after the call.
typedef struct errand {
    void (*function)(const void *argument);
    const void *argument;
    uint32_t is_pending;
} errand;

typedef struct errand_thread errand_thread;

shoal_status errands_open(errand *box, errand_thread **opened);
// Waits for an errand that has been begun.
void errands_close(errand_thread *self);

// Errands may come soon. For a second from this call the thread spins; after that an errand may
// wait for 10 ms.
void errands_expect(errand_thread *self);

#ifdef __cplusplus
}
#endif
