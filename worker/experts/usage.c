#include "worker/experts/usage.h"

#include "common/clock.h"
#include "common/json_file.h"
#include "common/log.h"
#include "common/numbers.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define FORMAT "shoal expert usage"

enum {
    VERSION = 1,
    MOST_BYTES = 64 << 20,
    MOST_USES = 1 << 24, // past this all counts are halved, so that old traffic fades
};

struct expert_usage {
    char *folder, *name;
    int layers, experts;
    uint32_t *counts;
    uint32_t mean; // as read
    bool has_news;
    double saved;
};

static size_t cell_count(const expert_usage *self) {
    return (size_t)self->layers * self->experts;
}

// A script may well have written 3 as 3.0. -1 for anything else.
static int64_t count_in(const json_t *cell) {
    double value = json_is_number(cell) ? json_number_value(cell) : -1;
    return value >= 0 && value <= UINT32_MAX && value == floor(value) ? (int64_t)value : -1;
}

static shoal_status take_counts(expert_usage *self, const json_t *root) {
    const char *format = json_string_value(json_object_get(root, "format"));
    if (!format || strcmp(format, FORMAT) != 0)
        return FAIL(SHOAL_INVALID_ARGUMENT, "it is not a file of expert usage");
    int64_t version = count_in(json_object_get(root, "version"));
    if (version < 0)
        return FAIL(SHOAL_INVALID_ARGUMENT, "its \"version\" is missing, or is no whole number");
    if (version != VERSION)
        return FAIL(SHOAL_INVALID_ARGUMENT, "it has version %lld, and this release reads %d",
                    (long long)version, VERSION);
    const json_t *layers = json_object_get(root, "picks");
    for (int layer = 0; layer < self->layers; layer++) {
        const json_t *row = json_array_get(layers, (size_t)layer);
        if (json_array_size(layers) != (size_t)self->layers ||
            json_array_size(row) != (size_t)self->experts)
            return FAIL(SHOAL_INVALID_ARGUMENT,
                        "it has %zu layers of %zu experts, and this model has %d of %d",
                        json_array_size(layers), json_array_size(row), self->layers, self->experts);
        for (int id = 0; id < self->experts; id++) {
            int64_t count = count_in(json_array_get(row, (size_t)id));
            if (count < 0)
                return FAIL(SHOAL_INVALID_ARGUMENT, "picks[%d][%d] is not a count of 32 bits",
                            layer, id);
            self->counts[layer * self->experts + id] = (uint32_t)count;
        }
    }
    return SHOAL_OK;
}

static shoal_status read_file(expert_usage *self, const char *path) {
    struct stat found;
    if (stat(self->folder, &found) != 0 || !S_ISDIR(found.st_mode))
        return FAIL(SHOAL_INVALID_ARGUMENT, "there is no folder %s", self->folder);
    if (stat(path, &found) != 0 || (S_ISREG(found.st_mode) && !found.st_size))
        return SHOAL_OK;
    if (!S_ISREG(found.st_mode) || found.st_size > MOST_BYTES)
        return FAIL(SHOAL_INVALID_ARGUMENT, "it is not a plain file of at most %d MiB",
                    MOST_BYTES >> 20);
    json_t *root;
    TRY(json_file_read(self->folder, self->name, &root));
    shoal_status status = take_counts(self, root);
    json_decref(root);
    return status;
}

shoal_status usage_open(const world *job, const char *path, int layers, int experts,
                        expert_usage **opened) {
    const char *slash = strrchr(path, '/');
    expert_usage *self = *opened = NEW(expert_usage, 1);
    *self = (expert_usage){
        .folder =
            slash ? memory_format("%.*s", (int)MAX(slash - path, 1), path) : memory_format("."),
        .name = memory_format("%s", slash ? slash + 1 : path),
        .layers = layers,
        .experts = experts,
        .saved = clock_seconds(),
    };
    self->counts = NEW(uint32_t, cell_count(self));
    // A group that is running may replace the file between two ranks' readings.
    shoal_status status = job->rank == 0 || job->paper ? read_file(self, path) : SHOAL_OK;
    world_broadcast(job, self->counts, cell_count(self) * sizeof *self->counts);
    uint64_t total = 0;
    for (size_t i = 0; i < cell_count(self); i++)
        total += self->counts[i];
    self->mean = (uint32_t)(total / MAX(cell_count(self), 1));
    return status == SHOAL_OK ? status
                              : FAIL(status, "--expert-usage %s: %s", path, status_message());
}

void usage_close(expert_usage *self) {
    if (!self)
        return;
    free(self->counts);
    free(self->name);
    free(self->folder);
    free(self);
}

uint32_t usage_of(const expert_usage *self, int layer, int id) {
    if (!self)
        return 0;
    return layer < self->layers ? self->counts[layer * self->experts + id] : self->mean;
}

void usage_add(expert_usage *self, pick_counts news) {
    if (!self)
        return;
    uint64_t most = 0;
    for (size_t i = 0; i < cell_count(self); i++)
        most = MAX(most, (uint64_t)self->counts[i] + news.counts[i]);
    int halvings = 0;
    while (most >> halvings > MOST_USES)
        halvings++;
    for (size_t i = 0; i < cell_count(self); i++)
        self->counts[i] = (uint32_t)(((uint64_t)self->counts[i] + news.counts[i]) >> halvings);
    self->has_news = true;
}

// Groups on several hosts may share the file, so each first writes one of its own.
static shoal_status replace_file(const expert_usage *self, json_t *root) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    char *own = memory_format("%s.%s.%d", self->name, host, (int)getpid());
    char *from = memory_format("%s/%s", self->folder, own);
    char *to = memory_format("%s/%s", self->folder, self->name);
    shoal_status status = json_file_write(self->folder, own, root);
    if (status == SHOAL_OK && rename(from, to) != 0) {
        status = FAIL(SHOAL_FAILED_PRECONDITION, "cannot replace %s: %s", to, strerror(errno));
        unlink(from);
    }
    free(to);
    free(from);
    free(own);
    return status;
}

void usage_save(expert_usage *self, double least_seconds) {
    if (!self || !self->has_news || clock_seconds() - self->saved < least_seconds)
        return;
    json_t *layers = json_array();
    for (int layer = 0; layer < self->layers; layer++) {
        json_t *row = json_array();
        for (int id = 0; id < self->experts; id++)
            json_array_append_new(row, json_integer(usage_of(self, layer, id)));
        json_array_append_new(layers, row);
    }
    json_t *root = json_pack("{ss si so}", "format", FORMAT, "version", VERSION, "picks", layers);
    if (replace_file(self, root) != SHOAL_OK)
        log_warning("--expert-usage: %s", status_message());
    self->has_news = false;
    self->saved = clock_seconds();
}
