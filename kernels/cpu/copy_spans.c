#include "cpu/cpu.h"

static void copy_one(const void *context, int index, int thread) {
    (void)thread;
    const copy_span *span = (const copy_span *)context + index;
    if (span->bytes)
        memcpy(span->to, span->from, span->bytes);
}

void cpu_copy_spans(device *dev, const copy_spans_args *args) {
    run_tasks(dev, args->count, copy_one, args->spans);
}
