#include "errands.h"

#include "common/memory.h"
#include "cpu/threads.h"

#include <stdlib.h>

#define AWAKE_SECONDS 1.0 // a step may be launched while two prompts' are ahead of it
#define DOZE_SECONDS 10e-3

struct errand_thread {
    errand *box;
    pthread_t thread;
    atomic_bool closing;
    waiting_room for_errand;
};

static bool is_called(void *context) {
    errand_thread *self = context;
    return self->closing || __atomic_load_n(&self->box->is_pending, __ATOMIC_ACQUIRE);
}

static void *run_errands(void *context) {
    errand_thread *self = context;
    for (;;) {
        room_wait(&self->for_errand, is_called, self, DOZE_SECONDS);
        if (self->closing)
            return NULL;
        self->box->function(self->box->argument);
        __atomic_store_n(&self->box->is_pending, 0, __ATOMIC_RELEASE);
    }
}

static void release(errand_thread *self) {
    room_close(&self->for_errand);
    free(self);
}

shoal_status errands_open(errand *box, errand_thread **opened) {
    errand_thread *self = NEW(errand_thread, 1);
    *(self->box = box) = (errand){0};
    room_open(&self->for_errand);
    shoal_status status = thread_start(&self->thread, run_errands, self);
    if (status == SHOAL_OK)
        *opened = self;
    else
        release(self);
    return status;
}

void errands_close(errand_thread *self) {
    if (!self)
        return;
    self->closing = true;
    room_wake(&self->for_errand);
    pthread_join(self->thread, NULL);
    release(self);
}

void errands_expect(errand_thread *self) {
    room_keep_awake(&self->for_errand, AWAKE_SECONDS);
}
