// A job waits for its tasks, never for threads: a helper that the system has not scheduled holds
// nobody up, which matters when ranks outnumber cores.
#include "cpu/pool.h"

#include "common/clock.h"
#include "common/memory.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

// Longer than the gap between two operations of a step; far shorter than a time slice.
#define SPIN_SECONDS 50e-6

enum {
    STACK_BYTES = 2 << 20 // tasks keep their tiles on the stack
};

typedef struct waiting_room {
    atomic_int sleepers;
    pthread_cond_t door;
} waiting_room;

typedef struct helper {
    thread_pool *pool;
    int index;
    pthread_t thread;
} helper;

struct thread_pool {
    // The job. A thread reads it only while it holds a task, so it cannot change meanwhile.
    task_function *function;
    const void *context;
    int count;
    atomic_int unclaimed, unfinished;

    atomic_bool stopping;
    pthread_mutex_t lock;
    waiting_room for_work, for_end;
    int helper_count;
    helper helpers[];
};

static bool has_work(thread_pool *pool) {
    return pool->unclaimed > 0 || pool->stopping;
}

static bool has_ended(thread_pool *pool) {
    return pool->unfinished == 0;
}

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static void wait_until(thread_pool *pool, waiting_room *room, bool (*holds)(thread_pool *)) {
    if (holds(pool))
        return;
    for (double deadline = clock_seconds() + SPIN_SECONDS; clock_seconds() < deadline; relax())
        if (holds(pool))
            return;
    pthread_mutex_lock(&pool->lock);
    room->sleepers++;
    while (!holds(pool))
        pthread_cond_wait(&room->door, &pool->lock);
    room->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

// Called after the condition has been made true. A sleeper counts itself before its last look, so
// one of the two sees the other.
static void wake(thread_pool *pool, waiting_room *room) {
    if (room->sleepers == 0)
        return;
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&room->door);
}

static void take_tasks(thread_pool *pool, int thread) {
    for (int left = pool->unclaimed; left > 0;) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1))
            continue;
        pool->function(pool->context, pool->count - left, thread);
        if (--pool->unfinished == 0)
            wake(pool, &pool->for_end);
        left = pool->unclaimed;
    }
}

static void *help(void *argument) {
    helper *self = argument;
    while (!self->pool->stopping) {
        take_tasks(self->pool, self->index);
        wait_until(self->pool, &self->pool->for_work, has_work);
    }
    return NULL;
}

shoal_status pool_start(int threads, thread_pool **started) {
    thread_pool *pool = memory_zeroed(1, sizeof *pool + (size_t)threads * sizeof(helper));
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->for_work.door, NULL);
    pthread_cond_init(&pool->for_end.door, NULL);

    // Helpers inherit this mask, which leaves signals to the program's own threads.
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error = 0;
    while (!error && pool->helper_count < threads - 1) {
        helper *next = &pool->helpers[pool->helper_count];
        *next = (helper){.pool = pool, .index = pool->helper_count + 1};
        error = pthread_create(&next->thread, &attributes, help, next);
        pool->helper_count += !error;
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);

    if (error) {
        pool_stop(pool);
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "cannot start %d threads: %s", threads,
                    strerror(error));
    }
    *started = pool;
    return SHOAL_OK;
}

void pool_stop(thread_pool *pool) {
    pool->stopping = true;
    wake(pool, &pool->for_work);
    for (int i = 0; i < pool->helper_count; i++)
        pthread_join(pool->helpers[i].thread, NULL);
    pthread_cond_destroy(&pool->for_work.door);
    pthread_cond_destroy(&pool->for_end.door);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void pool_run(thread_pool *pool, int count, task_function *function, const void *context) {
    if (count <= 1 || !pool->helper_count) {
        for (int task = 0; task < count; task++)
            function(context, task, 0);
        return;
    }
    pool->function = function;
    pool->context = context;
    pool->count = count;
    pool->unfinished = count;
    pool->unclaimed = count;
    wake(pool, &pool->for_work);
    take_tasks(pool, 0);
    wait_until(pool, &pool->for_end, has_ended);
}
