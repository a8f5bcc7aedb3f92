// Threads that share out numbered tasks. One thread at a time drives a pool, and works too.
#pragma once

#include "common/status.h"

typedef struct thread_pool thread_pool;

// `thread` is below the pool's size, and no two running tasks have the same.
typedef void task_function(const void *context, int task, int thread);

// `threads` counts the caller.
shoal_status pool_start(int threads, thread_pool **started);
void pool_stop(thread_pool *pool);

// Runs tasks 0 to count - 1, begun in that order, and returns when all are done.
void pool_run(thread_pool *pool, int count, task_function *function, const void *context);
