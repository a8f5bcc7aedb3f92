#include "worker/host/agreement.h"

#include "common/numbers.h"
#include "common/settings_table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

// Paths, and what concerns only the rank's own host.
static const setting_id own_settings[] = {
    SETTING_log_level,    SETTING_run_dir,     SETTING_model,  SETTING_interface,
    SETTING_bind,         SETTING_threads,     SETTING_device, SETTING_host_share,
    SETTING_memory_limit, SETTING_host_shares,
};

trait trait_of(const char *name, const char *value) {
    trait made = {0};
    snprintf(made.name, sizeof made.name, "%.31s", name);
    if (strlen(value) < sizeof made.value)
        memcpy(made.value, value, strlen(value));
    else
        snprintf(made.value, sizeof made.value, "%.44s... (hash %08x)", value,
                 (unsigned)XXH3_64bits(value, strlen(value)));
    return made;
}

trait trait_of_hash(const char *name, uint64_t hash) {
    char value[24];
    snprintf(value, sizeof value, "hash %016" PRIx64, hash);
    return trait_of(name, value);
}

trait trait_of_device(const device *dev) {
    return trait_of("device", dev->kind == DEVICE_CUDA ? "a GPU" : "the CPU");
}

// `column` is one trait of rank 0; those of the other ranks follow `stride` apart.
static shoal_status compare(const world *job, const trait *column, size_t stride) {
    int usual = 0, most = 0;
    for (int rank = 0; rank < job->size && 2 * most <= job->size; rank++) {
        int alike = 0;
        for (int other = 0; other < job->size; other++)
            alike += strcmp(column[rank * stride].value, column[other * stride].value) == 0;
        if (alike > most) {
            usual = rank;
            most = alike;
        }
    }
    for (int rank = 0; rank < job->size; rank++)
        if (strcmp(column[rank * stride].value, column[usual * stride].value) != 0)
            return FAIL(SHOAL_FAILED_PRECONDITION,
                        "rank %d on %s differs in its %s: it has %s, and rank %d on %s has %s",
                        rank, job->hosts[rank], column->name, column[rank * stride].value, usual,
                        job->hosts[usual], column[usual * stride].value);
    return SHOAL_OK;
}

shoal_status agreement_on(const world *job, const trait *traits, int count) {
    trait *all = NEW(trait, (size_t)job->size * count);
    memcpy(all + (size_t)job->rank * count, traits, count * sizeof *traits);
    world_gather(job, all, count * sizeof *traits);
    shoal_status status = SHOAL_OK;
    for (int i = 0; i < count && status == SHOAL_OK; i++)
        status = compare(job, all + i, (size_t)count);
    free(all);
    return status;
}

static bool must_agree(setting_id id, settings_user user) {
    for (size_t i = 0; i < COUNT_OF(own_settings); i++)
        if (own_settings[i] == id)
            return false;
    return setting_is_for(&setting_rows[id], user);
}

shoal_status agreement_on_program(const world *job, const settings *options, settings_user user) {
    trait traits[SETTING_COUNT];
    int count = 0;
    uint64_t names = 0;
    for (setting_id id = 0; id < SETTING_COUNT; id++) {
        if (!must_agree(id, user))
            continue;
        char *value = settings_value_text(options, id);
        traits[count++] = trait_of(setting_flag(&setting_rows[id]).text, value);
        names = XXH3_64bits_withSeed(setting_rows[id].name, strlen(setting_rows[id].name), names);
        free(value);
    }
    // These two stay first in every release, so that any two can tell that they differ.
    trait build[] = {trait_of("version", SHOAL_VERSION), trait_of_hash("list of settings", names)};
    TRY(agreement_on(job, build, COUNT_OF(build)));
    return agreement_on(job, traits, count);
}
