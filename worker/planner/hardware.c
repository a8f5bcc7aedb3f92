#include "worker/planner/hardware.h"

#include "common/json_file.h"
#include "common/numbers.h"
#include "common/spelling.h"
#include "worker/planner/cpu_rates.h"

#include <math.h>
#include <sched.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define GIB 1073741824.0

typedef struct figure {
    const char *key;
    size_t offset;
    double least, most;
} figure;

static const figure figures[] = {
#define FIGURE_ROW(key, least, most) {#key, offsetof(hardware, key), least, most},
    HARDWARE_FIGURES(FIGURE_ROW)};

// A node of eight. docs/planning.md says where each figure is from.
static const hardware h100 = {
    .kind = DEVICE_CUDA,
    .ranks_per_host = 8,
    .threads = 224,
    .memory = 78.6 * GIB,
    .host_memory = 1900 * GIB,
    .read_rate = 3190e9,
    .flops = 474e12,
    .scaled_flops = 795e12,
    .operation_seconds = 2.5e-6,
    .entry_seconds = 0.74e-9,
    .fetch_rate = 50e9,
    .lane_rate = 72e9,
    .peer_rate = 360e9,
    .peer_latency = 10e-6,
    .network_rate = 45e9,
    .network_latency = 25e-6,
};

// Shared memory within a host, and TCP over 10 Gbit/s. What is NAN is measured, unless given.
static const hardware cpu = {
    .kind = DEVICE_CPU,
    .ranks_per_host = 4096,
    .threads = NAN,
    .memory = NAN,
    .host_memory = NAN,
    .read_rate = NAN,
    .flops = NAN,
    .scaled_flops = NAN,
    .operation_seconds = NAN,
    .row_seconds = NAN,
    .staging_seconds = NAN,
    .fetch_rate = 10e9,
    .lane_rate = 10e9,
    .peer_rate = 5e9,
    .peer_latency = 5e-6,
    .network_rate = 1.15e9,
    .network_latency = 50e-6,
};

static double *field_of(hardware *host, const figure *row) {
    return (double *)((char *)host + row->offset);
}

static bool find_preset(const char *name, hardware *host) {
    bool is_h200 = strcasecmp(name, "h200") == 0;
    *host = strcasecmp(name, "cpu") == 0 ? cpu : h100;
    if (is_h200) {
        host->memory = 139.3 * GIB;
        host->read_rate = 4520e9;
    }
    return is_h200 || host->kind == DEVICE_CPU || strcasecmp(name, "h100") == 0;
}

static shoal_status set_figure(hardware *host, const char *key, double value) {
    spelling search = {.typed = key};
    for (const figure *row = figures; row < figures + COUNT_OF(figures); row++) {
        spelling_consider(&search, row->key);
        if (strcasecmp(key, row->key) != 0)
            continue;
        if (!(value >= row->least && value <= row->most))
            return FAIL(SHOAL_INVALID_ARGUMENT,
                        "%s must be a number from %g to %g; figures are in bytes, seconds and "
                        "operations, and have no unit",
                        row->key, row->least, row->most);
        bool is_count = row->least == 1;
        if (is_count && value != floor(value))
            return FAIL(SHOAL_INVALID_ARGUMENT, "%s must be a whole number", row->key);
        *field_of(host, row) = value;
        return SHOAL_OK;
    }
    return FAIL(SHOAL_INVALID_ARGUMENT, "there is no figure \"%.60s\"%s", key, search.hint);
}

static shoal_status take_description(json_t *description, hardware *host) {
    const char *like = json_string_value(json_object_get(description, "like")), *key;
    if (!like || !find_preset(like, host))
        return FAIL(SHOAL_INVALID_ARGUMENT, "\"like\" must be \"h100\", \"h200\" or \"cpu\"");
    json_t *value;
    json_object_foreach(description, key, value) {
        if (strcmp(key, "like") != 0)
            TRY(set_figure(host, key, json_is_number(value) ? json_number_value(value) : NAN));
    }
    return SHOAL_OK;
}

static shoal_status read_description(const char *path, hardware *host) {
    json_t *description = NULL;
    shoal_status status = json_path_read(path, &description);
    if (status == SHOAL_OK)
        status = take_description(description, host);
    json_decref(description);
    if (status == SHOAL_NOT_FOUND)
        return FAIL(status, "--hardware %.200s is not h100, h200 or cpu, nor a file", path);
    return status == SHOAL_OK ? status
                              : FAIL(status, "--hardware %.200s: %s", path, status_message());
}

// "a=1e9, b=2"
static shoal_status apply_changes(const char *changes, hardware *host) {
    for (const char *next = changes; *(next += strspn(next, ", "));) {
        char key[64], *end;
        size_t length = strcspn(next, "=, ");
        snprintf(key, sizeof key, "%.*s", (int)MIN(length, sizeof key), next);
        const char *text = next + length + strspn(next + length, " ");
        if (*text++ != '=')
            return FAIL(SHOAL_INVALID_ARGUMENT, "KEY=NUMBER is needed at \"%.60s\"", next);
        double value = strtod(text, &end);
        next = end + strspn(end, " ");
        TRY(set_figure(host, key, end != text && (!*next || *next == ',') ? value : NAN));
    }
    return SHOAL_OK;
}

int hardware_group_ranks(const hardware *host, const settings *options) {
    if (options->ranks)
        return (int)options->ranks;
    if (options->tp || options->dp)
        return (int)(MAX(options->tp, 1) * MAX(options->dp, 1) * options->pp);
    bool fills_hosts = host->kind == DEVICE_CUDA && !options->one_of;
    return (fills_hosts ? (int)host->ranks_per_host : 1) * (int)options->pp;
}

int hardware_local_ranks(const hardware *host, const settings *options) {
    return MIN(hardware_group_ranks(host, options), (int)host->ranks_per_host);
}

// Of the figures that nothing has given.
static shoal_status measure_rest(const settings *options, hardware *host) {
    cpu_set_t own;
    int allowed = sched_getaffinity(0, sizeof own, &own) == 0 ? CPU_COUNT(&own) : 1;
    int asked = (int)options->threads * hardware_local_ranks(host, options);
    hardware found = {.threads = !isnan(host->threads) ? host->threads
                                 : asked               ? MIN(asked, allowed)
                                                       : allowed,
                      .memory = (double)device_free_host_bytes()};
    found.host_memory = found.memory;
    if (isnan(host->read_rate + host->flops + host->scaled_flops))
        TRY(cpu_rates_measure(MIN((int)found.threads, allowed), &found));
    for (const figure *row = figures; row < figures + COUNT_OF(figures); row++)
        if (isnan(*field_of(host, row)))
            *field_of(host, row) = *field_of(&found, row);
    return SHOAL_OK;
}

static shoal_status check_device(const settings *options, const hardware *host) {
    const char *other = host->kind == DEVICE_CPU ? "cuda" : "cpu";
    char *asked = settings_value_text(options, SETTING_device);
    bool agrees = strcmp(asked, other) != 0;
    free(asked);
    return agrees ? SHOAL_OK
                  : FAIL(SHOAL_INVALID_ARGUMENT, "--device %s does not go with --hardware %.200s",
                         other, options->hardware);
}

shoal_status hardware_read(const settings *options, hardware *host) {
    if (!find_preset(options->hardware, host))
        TRY(read_description(options->hardware, host));
    if (options->hardware_set && apply_changes(options->hardware_set, host) != SHOAL_OK)
        return FAIL(SHOAL_INVALID_ARGUMENT, "--hardware-set: %s", status_message());
    TRY(check_device(options, host));
    return host->kind == DEVICE_CPU ? measure_rest(options, host) : SHOAL_OK;
}

json_t *hardware_json(const hardware *host) {
    hardware copy = *host;
    json_t *description = json_pack("{ss}", "like", host->kind == DEVICE_CPU ? "cpu" : "h100");
    for (const figure *row = figures; row < figures + COUNT_OF(figures); row++)
        json_object_set_new(description, row->key, json_real(*field_of(&copy, row)));
    return description;
}

hardware hardware_of_rank(const hardware *host, const settings *options) {
    int sharers = hardware_local_ranks(host, options);
    hardware own = *host;
    double fair = host->threads / sharers;
    own.threads = options->threads ? (double)options->threads : MAX(floor(fair), 1);
    own.lane_rate /= sharers;
    if (host->kind == DEVICE_CUDA)
        return own;
    double share = MIN(own.threads, fair) / host->threads;
    own.read_rate *= share;
    own.flops *= share;
    own.scaled_flops *= share;
    own.network_rate /= sharers;
    return own;
}
