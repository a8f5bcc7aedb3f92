#include "coordinator/monitor/last_profile.h"

#include "common/json_fields.h"
#include "common/json_file.h"
#include "proto/profile_summary.h"

#include <stdlib.h>

enum {
    ORDERED_STEPS = 32,
    ORDERED_WAIT_SECONDS = 10,
};

struct last_profile {
    const service *shared;
    char *figures, *error;
    profiled_step step;
    json_int_t number;
    time_t taken;
    bool is_ordered, is_summing;
    byte_array waiting; // a reply that came while another was being summed
    // The job's.
    offload_job job;
    byte_array reply;
    char *summed;
    profiled_step summed_step;
};

const char *const step_part_names[STEP_PARTS] = {"whole",    "floor",    "idle",    "arithmetic",
                                                 "claiming", "fetching", "waiting", "overlapped"};

// The parts from "arithmetic" on are in the summary's table of tiers.
static double milliseconds_of(const json_t *decode, int part) {
    char key[32];
    snprintf(key, sizeof key, "%s_ms", step_part_names[part]);
    const json_t *found = json_object_get(decode, part ? key : "ms");
    return json_number_value(found ? found
                                   : json_object_get(json_object_get(decode, "tiers"), key));
}

static profiled_step mean_step(const json_t *summary) {
    const json_t *ranks = json_object_get(summary, "ranks");
    profiled_step mean = {0};
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *decode = json_object_get(json_array_get(ranks, i), "decode");
        if (!json_is_object(decode))
            continue;
        mean.ranks++;
        mean.kernels += (figure(decode, "kernels") - mean.kernels) / mean.ranks;
        for (int part = 0; part < STEP_PARTS; part++)
            mean.seconds[part] +=
                (milliseconds_of(decode, part) / 1e3 - mean.seconds[part]) / mean.ranks;
    }
    return mean;
}

static void keep_outcome(last_profile *kept, shoal_status status) {
    free(kept->error);
    kept->error = status == SHOAL_OK ? NULL : memory_format("%s", status_message());
}

static shoal_status sum_up(void *context) {
    last_profile *kept = context;
    wire_arena arena = {0};
    const Shoal__ProfileReply *reply = wire_unpack(&arena, &shoal__profile_reply__descriptor,
                                                   kept->reply.items, kept->reply.count);
    shoal_status status = reply ? profile_prepare(reply) : SHOAL_DATA_LOSS;
    if (status == SHOAL_OK) {
        json_t *summary = profile_summary(reply);
        kept->summed = json_dumps(summary, JSON_COMPACT | JSON_REAL_PRECISION(9));
        kept->summed_step = mean_step(summary);
        json_decref(summary);
    }
    wire_arena_free(&arena);
    return status;
}

static void start_summing(last_profile *kept);

static void on_summed(void *context, shoal_status status) {
    last_profile *kept = context;
    keep_outcome(kept, status);
    if (status == SHOAL_OK) {
        free(kept->figures);
        kept->figures = kept->summed;
        kept->step = kept->summed_step;
        kept->number++;
        kept->taken = time(NULL);
    }
    free(kept->reply.items);
    kept->is_summing = false;
    start_summing(kept);
}

static void start_summing(last_profile *kept) {
    if (kept->is_summing || !kept->waiting.count)
        return;
    kept->is_summing = true;
    kept->reply = kept->waiting;
    kept->waiting = (byte_array){0};
    kept->job =
        (offload_job){.work = sum_up, .done = on_summed, .context = kept, .may_block = true};
    offload_run(kept->shared->pool, &kept->job);
}

static void on_any_profile(void *context, const byte_array *reply) {
    last_profile *kept = context;
    kept->waiting.count = 0;
    bytes_append(&kept->waiting, reply->items, reply->count);
    start_summing(kept);
}

static void on_ordered_profile(void *context, shoal_status status, byte_array reply) {
    last_profile *kept = context;
    if (status == SHOAL_OK && !reply.count)
        status =
            FAIL(SHOAL_DEADLINE_EXCEEDED, "the cluster ran no step in %d s", ORDERED_WAIT_SECONDS);
    if (status != SHOAL_OK)
        keep_outcome(kept, status);
    kept->is_ordered = false;
    free(reply.items);
}

last_profile *last_profile_open(const service *shared) {
    last_profile *kept = NEW(last_profile, 1);
    kept->shared = shared;
    router_watch_profiles(shared->routes, (profile_watcher){on_any_profile, kept});
    return kept;
}

void last_profile_close(last_profile *kept) {
    if (!kept)
        return;
    router_abandon_profile(kept->shared->routes, kept);
    router_watch_profiles(kept->shared->routes, (profile_watcher){0});
    free(kept->waiting.items);
    free(kept->figures);
    free(kept->error);
    free(kept);
}

shoal_status last_profile_order(last_profile *kept) {
    Shoal__ProfileRequest request = SHOAL__PROFILE_REQUEST__INIT;
    request.steps = ORDERED_STEPS;
    request.wait_seconds = ORDERED_WAIT_SECONDS;
    TRY(router_start_profile(kept->shared->routes, &request, on_ordered_profile, kept));
    keep_outcome(kept, SHOAL_OK);
    kept->is_ordered = true;
    return SHOAL_OK;
}

json_t *last_profile_state(const last_profile *kept) {
    return json_pack("{sI sI sb so}", "number", kept->number, "time", (json_int_t)kept->taken,
                     "busy", kept->is_ordered || kept->is_summing, "error",
                     kept->error ? json_of_text(kept->error) : json_null());
}

const char *last_profile_figures(const last_profile *kept) {
    return kept->figures;
}

profiled_step last_profile_step(const last_profile *kept) {
    return kept->step;
}
