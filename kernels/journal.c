#include "kernels/journal.h"

#include "common/clock.h"

#include <string.h>

#ifdef SHOAL_HAS_CUDA
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) (void)(name)
#define nvtxRangePop() (void)0
#endif

void range_push(const device *dev, const char *name) {
    if (!dev->measuring)
        nvtxRangePushA(name);
}

void range_pop(const device *dev) {
    if (!dev->measuring)
        nvtxRangePop();
}

static journal_entry *latest(journal *kept) {
    return &kept->entries.items[kept->entries.count - 1];
}

void journal_begin(device *dev, work_kind kind, const char *name, const void *args, size_t bytes) {
    range_push(dev, name);
    journal *kept = dev->journal;
    if (!kept || kept->depth++)
        return;
    ARRAY_PUSH(&kept->entries, (journal_entry){.kind = kind, .name = name});
    memcpy(&latest(kept)->args, args, bytes);
    latest(kept)->start = clock_seconds();
}

void journal_end(device *dev) {
    if (dev->journal && --dev->journal->depth == 0)
        latest(dev->journal)->end = clock_seconds();
    range_pop(dev);
}

void journal_count_launch(device *dev) {
    journal *kept = dev->journal;
    if (!kept)
        return;
    if (!kept->depth)
        ARRAY_PUSH(&kept->entries, (journal_entry){.kind = WORK_OTHER, .name = "other"});
    latest(kept)->launches++;
}

void journal_append(journal *to, const journal *from) {
    for (size_t i = 0; i < from->entries.count; i++)
        ARRAY_PUSH(&to->entries, from->entries.items[i]);
}
