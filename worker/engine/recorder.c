#include "worker/engine/recorder.h"

#include "common/clock.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct record_file {
    const char *path;
    int descriptor; // -1 if nothing is recorded
} record_file;

struct recorder {
    const model *network;
    int team_index;
    record_file logits, steps;
    byte_array record;
};

// One write a record, so that several leaders' records do not mingle.
static shoal_status append(const record_file *file, const void *data, size_t bytes) {
    errno = ENOSPC; // what a short write means
    if (write(file->descriptor, data, bytes) != (ssize_t)bytes)
        return FAIL(SHOAL_DATA_LOSS, "cannot write %s: %s", file->path, strerror(errno));
    return SHOAL_OK;
}

static shoal_status open_file(record_file *file) {
    if (!file->path)
        return SHOAL_OK;
    file->descriptor = open(file->path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (file->descriptor < 0)
        return FAIL(SHOAL_INVALID_ARGUMENT, "cannot write %s: %s", file->path, strerror(errno));
    return SHOAL_OK;
}

shoal_status recorder_open(const char *logits_path, const char *steps_path, int team_index,
                           const model *network, recorder **opened) {
    static const char heading[] = "team,graph,rows,sequences,max_length,launched,finished\n";
    recorder *self = *opened = NEW(recorder, 1);
    *self = (recorder){network, team_index, {logits_path, -1}, {steps_path, -1}, {0}};
    TRY(open_file(&self->logits));
    TRY(open_file(&self->steps));
    if (steps_path && team_index == 0 && lseek(self->steps.descriptor, 0, SEEK_END) == 0)
        return append(&self->steps, heading, strlen(heading));
    return SHOAL_OK;
}

void recorder_close(recorder *self) {
    if (!self)
        return;
    if (self->logits.descriptor >= 0)
        close(self->logits.descriptor);
    if (self->steps.descriptor >= 0)
        close(self->steps.descriptor);
    free(self->record.items);
    free(self);
}

static shoal_status write_logits(recorder *self, const step_outcome *step, int row) {
    const model *network = self->network;
    const step_plan *plan = &step->plan;
    struct {
        uint64_t seed;
        int32_t position, vocab_size;
    } heading = {plan->samples[row].seed, plan->rows[row].row.position, network->vocab_size};
    self->record.count = 0;
    bytes_append(&self->record, &heading, sizeof heading);
    size_t width = (size_t)network->vocab_shard, vocab_size = (size_t)network->vocab_size;
    for (size_t rank = 0; rank * width < vocab_size; rank++)
        bytes_append(&self->record, step->logits + (rank * plan->header->outputs + row) * width,
                     MIN(width, vocab_size - rank * width) * sizeof(float));
    return append(&self->logits, self->record.items, self->record.count);
}

static shoal_status write_step(const recorder *self, const step_outcome *step) {
    const plan_header *header = step->plan.header;
    char line[160];
    int length = snprintf(line, sizeof line, "%d,%d,%d,%d,%d,%.6f,%.6f\n", self->team_index,
                          header->kind == PLAN_GRAPH, header->rows, header->sequences,
                          header->max_length, step->launched, clock_seconds());
    return append(&self->steps, line, (size_t)length);
}

shoal_status recorder_write(recorder *self, const step_outcome *step) {
    if (self->steps.path)
        TRY(write_step(self, step));
    for (int row = 0; self->logits.path && row < step->plan.header->rows; row++)
        if (step->plan.rows[row].row.position >= 0)
            TRY(write_logits(self, step, row));
    return SHOAL_OK;
}
