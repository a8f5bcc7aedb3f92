#include "common/json_file.h"
#include "scenes.h"
#include "worker/engine/sizing.h"
#include "worker/weights/loader.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define GIB ((size_t)1 << 30)

typedef struct declared {
    json_t *config;
    model *network;
    weight_plan *weights;
    device_arena buffers;
} declared;

// DeepSeek-V4-Flash's 43 layers. Nothing is allocated for them.
static int declare_flash(void **state) {
    declared *self = *state = NEW(declared, 1);
    TRY(json_file_read(SHOAL_SOURCE_DIR "/tests/models/configs", "deepseek_v4.json",
                       &self->config));
    json_t *ratios = json_array();
    for (int layer = 0; layer < 43; layer++)
        json_array_append_new(ratios, json_integer(layer < 2 ? 0 : layer % 2 ? 128 : 4));
    json_object_set_new(self->config, "compress_ratios", ratios);
    json_object_set_new(self->config, "num_hidden_layers", json_integer(43));
    TRY(model_open(self->config, &self->network));
    self->weights = weights_from_seed(0);
    model_shard shard = {.ranks = 1, .teams = 1, .max_rows = 1, .max_outputs = 1};
    return model_declare(self->network, shard, self->weights, &self->buffers);
}

static int close_flash(void **state) {
    declared *self = *state;
    arena_release(&self->buffers, NULL);
    weights_close(self->weights);
    model_close(self->network);
    json_decref(self->config);
    free(self);
    return 0;
}

static shoal_status fit(const model *network, const settings *options, size_t room,
                        engine_limits *limits) {
    *limits = sizing_of_steps(options, DEVICE_CUDA);
    TRY(sizing_of_cache(options, DEVICE_CUDA, network, limits));
    memory_budget budget = {.available = 60 * GIB + room, .weights = 60 * GIB};
    return sizing_fit(options, state_costs_of(&network->state), budget, limits);
}

// The formats need 3,514 bytes a token; aligning each entry of 584 bytes to 16 adds the rest.
static void the_state_costs_what_the_docs_say(void **state) {
    state_costs costs = state_costs_of(&((declared *)*state)->network->state);
    assert_int_equal(costs.page * 2, 7115 * 128);
    assert_int_equal(costs.slot, 18043776);
    assert_int_equal(costs.snapshot, 4093072);
}

static void a_million_tokens_fit_in_four_gigabytes(void **state) {
    const model *network = ((declared *)*state)->network;
    settings options = settings_defaults;
    options.max_context = 1 << 20;
    engine_limits limits;
    assert_int_equal(fit(network, &options, 4000000000, &limits), SHOAL_OK);
    assert_int_equal(limits.max_context, 1 << 20);
    assert_int_equal(fit(network, &options, 3700000000, &limits), SHOAL_RESOURCE_EXHAUSTED);
    assert_non_null(strstr(status_message(), "a cache of 1048576 tokens"));
}

static void taps_take_an_eighth_of_the_room_or_what_is_left(void **state) {
    const model *network = ((declared *)*state)->network;
    state_costs costs = state_costs_of(&network->state);
    settings options = settings_defaults;
    options.cache_tokens = 256;
    options.snapshots = 8;
    options.max_sequences = 1;
    size_t room = 2 * costs.page + 24 * costs.slot;
    engine_limits limits;
    assert_int_equal(fit(network, &options, room, &limits), SHOAL_OK);
    assert_int_equal(limits.tap_slots, 3);
    options.max_sequences = 21; // and the snapshots take nearly two more
    assert_int_equal(fit(network, &options, room, &limits), SHOAL_OK);
    assert_int_equal(limits.tap_slots, 1);
}

static void what_is_asked_for_is_kept_and_the_rest_fits(void **state) {
    const model *network = ((declared *)*state)->network;
    state_costs costs = state_costs_of(&network->state);
    unsigned seed = 1;
    int fitted = 0;
    for (int trial = 0; trial < 5000; trial++) {
        settings options = settings_defaults;
        int64_t *chosen[] = {&options.max_rows, &options.max_sequences, &options.snapshots,
                             &options.max_context, &options.cache_tokens};
        const int bits[] = {16, 10, 12, 20, 24};
        for (size_t i = 0; i < COUNT_OF(chosen); i++)
            if (rand_r(&seed) % 3 == 0)
                *chosen[i] = 1 + rand_r(&seed) % (2 << rand_r(&seed) % bits[i]);
        size_t room = (size_t)rand_r(&seed) << 4 >> rand_r(&seed) % 10;
        engine_limits limits;
        if (fit(network, &options, room, &limits) != SHOAL_OK)
            continue;
        fitted++;
        assert_true(sizing_state_bytes(costs, &limits) <= room);
        assert_in_range(limits.slots, 1, limits.max_rows);
        assert_in_range(limits_page_stride(&limits), 1, limits.cache.pages);
        assert_true(!options.max_context || limits.max_context == options.max_context);
        assert_true(!options.snapshots || limits.cache.snapshots == options.snapshots);
        assert_true(limits.slots >= MIN(options.max_sequences, limits.max_rows));
        assert_true((int64_t)limits.cache.pages * limits.cache.page_tokens >= options.cache_tokens);
        if (!options.cache_tokens)
            assert_true(room - sizing_state_bytes(costs, &limits) < costs.page);
    }
    assert_in_range(fitted, 2500, 4900);
}

static void the_host_cache_is_shared_between_pages_and_snapshots(void **state) {
    const model *network = ((declared *)*state)->network;
    state_costs costs = state_costs_of(&network->state);
    settings options = settings_defaults;
    options.host_cache = 32 * GIB;
    engine_limits limits;
    assert_int_equal(fit(network, &options, 20 * GIB, &limits), SHOAL_OK);
    size_t pages = (size_t)limits.cache.host_blocks[BLOCK_PAGE];
    size_t snapshots = (size_t)limits.cache.host_blocks[BLOCK_SNAPSHOT];
    assert_in_range(pages * costs.page + snapshots * costs.snapshot, 32 * GIB - costs.page,
                    32 * GIB);
    assert_int_equal(pages / snapshots, 1024 / 128);

    options.host_cache = 32; // as if it were in GiB
    assert_int_equal(fit(network, &options, 20 * GIB, &limits), SHOAL_INVALID_ARGUMENT);
    assert_non_null(strstr(status_message(), "--host-cache is 32 bytes"));
}

// With experts on the host, every further step costs a pass of them over the link.
static void snapshots_cut_no_chunk_short(void **state) {
    for (int rows = 8192; rows <= 32768; rows *= 2) {
        settings options = settings_defaults;
        options.max_rows = rows;
        options.max_sequences = 2;
        options.cache_tokens = 40960;
        engine_limits limits;
        assert_int_equal(fit(((declared *)*state)->network, &options, 4 * GIB, &limits), SHOAL_OK);
        simulation run = simulation_open(limits);
        submit(&run, 1, 0, 32768, 1);
        simulation_drain(&run);
        assert_int_equal(run.steps, 32768 / rows);
        simulation_close(&run);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_host_cache_is_shared_between_pages_and_snapshots),
        cmocka_unit_test(snapshots_cut_no_chunk_short),
        cmocka_unit_test(the_state_costs_what_the_docs_say),
        cmocka_unit_test(a_million_tokens_fit_in_four_gigabytes),
        cmocka_unit_test(taps_take_an_eighth_of_the_room_or_what_is_left),
        cmocka_unit_test(what_is_asked_for_is_kept_and_the_rest_fits),
    };
    return cmocka_run_group_tests(tests, declare_flash, close_flash);
}
