// Loading from files. Damaged checkpoints are tested through `shoal check`, in tests/models.
#include "worker/tools/coverage.h"
#include "worker/tools/synth.h"
#include "worker/weights/loader.h"

#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#define ASSERT_OK(call) assert_string_equal((call) == SHOAL_OK ? "" : status_message(), "")

typedef struct fixture {
    device *cpu;
    char folder[32];
} fixture;

static int set_up(void **state) {
    fixture *test = *state = NEW(fixture, 1);
    snprintf(test->folder, sizeof test->folder, "/tmp/shoal-weights-XXXXXX");
    return !mkdtemp(test->folder) || device_open_cpu(2, &test->cpu);
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *walk) {
    (void)about, (void)kind, (void)walk;
    return remove(path);
}

static int tear_down(void **state) {
    fixture *test = *state;
    int result = nftw(test->folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    device_close(test->cpu);
    free(test);
    return result;
}

static void assert_fails_with(shoal_status status, const char *cause) {
    assert_int_not_equal(status, SHOAL_OK);
    if (!strstr(status_message(), cause))
        fail_msg("\"%s\" does not say \"%s\"", status_message(), cause);
}

typedef struct sample_weights {
    matrix matrices[10];
    float *gain, *sinks;
    int32_t *table;
} sample_weights;

enum {
    GAIN = 40001, // longer than one conversion
    TABLE_ROWS = 7000,
};

// Rank 1 of 3, or else everything.
static void declare_sample(weight_plan *plan, sample_weights *into, bool whole) {
    static const struct {
        matrix_format format;
        tensor_spec spec;
    } matrices[] = {
        {MATRIX_BF16, {1000, 264, {SLICE_COLUMNS, 88, 88}, {0, 1}, .stack = 0}},
        {MATRIX_BF16, {96, 64, {SLICE_ROWS, 32, 32}, {0, 1}, .stack = 3}},
        {MATRIX_FP8, {300, 384, {SLICE_ROWS, 128, 172}, {0, 1}, .stack = 0}},
        {MATRIX_FP8, {256, 384, {SLICE_COLUMNS, 128, 128}, {0, 1}, .stack = 0}},
        // Windows end inside its rows, and every reader has more than one.
        {MATRIX_MXFP4, {7000, 65536, {SLICE_COLUMNS, 128, 65280}, {0, 1}, .stack = 0}},
        // Likewise, with gaps too long to read through.
        {MATRIX_BF16, {3000, 6000, {SLICE_COLUMNS, 8, 3000}, {0, 1}, .stack = 0}},
        {MATRIX_FP8_ANY, {300, 400, {SLICE_COLUMNS, 256, 144}, {0, 1}, .stack = 0}},
        {MATRIX_NVFP4, {70, 96, {SLICE_COLUMNS, 16, 48}, {0, 1}, .stack = 0}},
        {MATRIX_F16, {70, 96, {SLICE_ROWS, 9, 20}, {0, 1}, .stack = 0}},
        {MATRIX_MXFP4, {64, 128, {SLICE_ROWS, 0, 0}, {0, 1}, .stack = 0}},
    };
    for (size_t i = 0; i < COUNT_OF(matrices); i++) {
        tensor_spec spec = matrices[i].spec;
        spec.slice = whole ? (slice){0} : spec.slice;
        weights_matrix(plan, &into->matrices[i], matrices[i].format, spec, "matrix.%zu", i);
    }
    tensor_spec sinks = {.rows = 9, .slice = {!whole, 3, 3}, .random = {1, 1}};
    weights_floats(plan, &into->sinks, ELEMENT_F32, sinks, "sinks");
    weights_floats(plan, &into->gain, ELEMENT_BF16, (tensor_spec){.rows = GAIN, .random = {1, 1}},
                   "gain");
    weights_indices(plan, &into->table, 20, (tensor_spec){.rows = TABLE_ROWS, .cols = 3}, "table");
}

static void assert_same(device *dev, const void *on_device, const void *wanted, size_t bytes) {
    char *got = NEW(char, bytes + 1);
    device_copy(dev, got, on_device, bytes);
    ASSERT_OK(device_finish(dev, 60));
    assert_true(bytes == 0 ? !on_device : memcmp(got, wanted, bytes) == 0);
    free(got);
}

static void note_progress(void *context, const load_progress *progress) {
    *(load_progress *)context = *progress;
}

static void assert_loads_as(const fixture *test, device *dev, const sample_weights *wanted) {
    sample_weights got;
    weight_plan *plan;
    load_progress last = {0};
    ASSERT_OK(weights_from_checkpoint(test->folder, &plan));
    declare_sample(plan, &got, false);
    ASSERT_OK(weights_load(plan, dev, note_progress, &last));
    assert_int_equal(last.done_bytes, weights_bytes(plan));
    for (size_t i = 0; i < COUNT_OF(got.matrices); i++) {
        const matrix *twin = &wanted->matrices[i];
        assert_same(dev, got.matrices[i].data, twin->data, matrix_data_bytes(twin));
        assert_int_equal(got.matrices[i].format, twin->format);
        const uint8_t *scales = got.matrices[i].scales;
        size_t head = twin->format == MATRIX_NVFP4 ? NVFP4_HEAD : 0;
        if (head)
            assert_same(dev, scales, twin->scales, sizeof(float));
        assert_same(dev, head ? scales + head : scales, head ? twin->scales + head : twin->scales,
                    matrix_scale_bytes(twin) - head);
    }
    assert_same(dev, got.sinks, wanted->sinks, 3 * sizeof(float));
    assert_same(dev, got.gain, wanted->gain, GAIN * sizeof(float));
    assert_same(dev, got.table, wanted->table, sizeof(int32_t) * TABLE_ROWS * 3);
    weights_close(plan);
}

static void slices_of_a_written_checkpoint_equal_random_weights(void **state) {
    fixture *test = *state;
    sample_weights sample;
    weight_plan *plan = weights_from_seed(5);
    declare_sample(plan, &sample, true);
    ASSERT_OK(synth_write_weights(test->folder, plan, 200000));
    weights_close(plan);

    plan = weights_from_seed(5);
    declare_sample(plan, &sample, false);
    ASSERT_OK(weights_load(plan, test->cpu, NULL, NULL));
    assert_loads_as(test, test->cpu, &sample);
    // The loader stages its reads for any device that is not a CPU.
    test->cpu->kind = DEVICE_CUDA;
    assert_loads_as(test, test->cpu, &sample);
    test->cpu->kind = DEVICE_CPU;
    if (device_gpu_count() > 0) {
        device *gpu;
        ASSERT_OK(device_open_gpu(0, &gpu));
        assert_loads_as(test, gpu, &sample);
        device_close(gpu);
    }
    weights_close(plan);
}

// A checkpoint of one tensor, and a plan over it.
static weight_plan *plan_of(const fixture *test, stored_tensor stored, const void *data) {
    char *path = memory_format("%s/model.safetensors", test->folder);
    byte_array bytes = {0};
    safetensors_write_header(&stored, 1, &bytes);
    bytes_append(&bytes, data, stored.bytes);
    FILE *file = fopen(path, "wb");
    assert_int_equal(fwrite(bytes.items, 1, bytes.count, file), bytes.count);
    assert_int_equal(fclose(file), 0);
    free(bytes.items);
    free(path);
    weight_plan *plan;
    ASSERT_OK(weights_from_checkpoint(test->folder, &plan));
    return plan;
}

static const uint16_t HALVES[2][8] = {
    {0}, {0x3c00, 0xc100, 0x7bff, 0x0400, 0x03ff, 0x0001, 0x8000, 0xfc00}};
static const stored_tensor HALF_MATRIX = {
    .name = "w.weight", .type = STORED_F16, .shape = {2, {2, 8}}, .bytes = sizeof HALVES};

static void half_precision_is_kept_or_widened(void **state) {
    static const float wanted[] = {1,          -2.5f,    65504, 0x1p-14f,
                                   0x3ffp-24f, 0x1p-24f, -0.0f, -INFINITY};
    weight_plan *plan = plan_of(*state, HALF_MATRIX, HALVES);
    matrix weight;
    float *widened;
    tensor_spec spec = {.rows = 2, .cols = 8, .slice = {SLICE_ROWS, 1, 1}};
    weights_matrix(plan, &weight, MATRIX_BF16, spec, "w");
    assert_int_equal(weight.format, MATRIX_F16);
    weights_floats(plan, &widened, ELEMENT_BF16, spec, "w.weight");
    ASSERT_OK(weights_load(plan, ((fixture *)*state)->cpu, NULL, NULL));
    assert_memory_equal(weight.data, HALVES[1], sizeof HALVES[1]);
    assert_memory_equal(widened, wanted, sizeof wanted);
    weights_close(plan);
}

static void equal_slices_share_their_memory(void **state) {
    weight_plan *plan = plan_of(*state, HALF_MATRIX, HALVES);
    matrix weights[2];
    for (int i = 0; i < 2; i++)
        weights_matrix(plan, &weights[i], MATRIX_BF16, (tensor_spec){.rows = 2, .cols = 8}, "w");
    assert_int_equal(weights_bytes(plan), DEVICE_ALIGNMENT);
    ASSERT_OK(weights_load(plan, ((fixture *)*state)->cpu, NULL, NULL));
    assert_non_null(weights[0].data);
    assert_ptr_equal(weights[0].data, weights[1].data);
    weights_close(plan);
}

static size_t bytes_read_so_far(void) {
    char line[64] = "";
    FILE *counts = fopen("/proc/self/io", "r");
    if (!counts)
        skip();
    assert_non_null(fgets(line, sizeof line, counts));
    fclose(counts);
    return strtoull(line + strlen("rchar:"), NULL, 10);
}

static void a_rank_reads_only_its_own_slice(void **state) {
    enum {
        SIDE = 4096,
        BYTES = 2 * SIDE * SIDE
    };
    fixture *test = *state;
    char *zeros = NEW(char, BYTES);
    stored_tensor stored = {
        .name = "w.weight", .type = STORED_BF16, .shape = {2, {SIDE, SIDE}}, .bytes = BYTES};
    const slice quarters[] = {{SLICE_ROWS, SIDE / 2, SIDE / 4},
                              {SLICE_COLUMNS, SIDE / 2, SIDE / 4}};
    for (size_t i = 0; i < COUNT_OF(quarters); i++) {
        weight_plan *plan = plan_of(test, stored, zeros);
        matrix part;
        weights_matrix(plan, &part, MATRIX_BF16,
                       (tensor_spec){.rows = SIDE, .cols = SIDE, .slice = quarters[i]}, "w");
        size_t before = bytes_read_so_far();
        ASSERT_OK(weights_load(plan, test->cpu, NULL, NULL));
        assert_in_range(bytes_read_so_far() - before, BYTES / 4, BYTES / 4 + 65536);
        weights_close(plan);
    }
    free(zeros);
}

static void a_file_cut_short_during_the_load_is_reported(void **state) {
    fixture *test = *state;
    weight_plan *plan = plan_of(test, HALF_MATRIX, HALVES);
    matrix weight;
    weights_matrix(plan, &weight, MATRIX_BF16, (tensor_spec){.rows = 2, .cols = 8}, "w");
    const stored_tensor *stored = plan->tensors.items[0].stored;
    assert_int_equal(truncate(stored->file->path, (off_t)stored->offset + 4), 0);
    assert_fails_with(weights_load(plan, test->cpu, NULL, NULL), "truncated");
    weights_close(plan);
}

static void an_index_outside_its_range_is_refused(void **state) {
    static const int64_t outside[] = {-1, 8, (INT64_C(1) << 32) + 1};
    for (size_t i = 0; i < COUNT_OF(outside); i++) {
        int64_t values[] = {0, 7, 3, outside[i]};
        stored_tensor stored = {
            .name = "table", .type = STORED_I64, .shape = {2, {2, 2}}, .bytes = sizeof values};
        weight_plan *plan = plan_of(*state, stored, values);
        int32_t *table;
        weights_indices(plan, &table, 8, (tensor_spec){.rows = 2, .cols = 2}, "table");
        assert_fails_with(weights_load(plan, ((fixture *)*state)->cpu, NULL, NULL),
                          "outside 0 to 7");
        weights_close(plan);
    }
}

static void a_cut_through_a_scale_tile_is_refused(void **state) {
    (void)state;
    weight_plan *plan = weights_from_seed(0);
    matrix weight;
    weights_matrix(plan, &weight, MATRIX_FP8,
                   (tensor_spec){.rows = 256, .cols = 128, .slice = {SLICE_ROWS, 64, 192}}, "w");
    assert_fails_with(weights_check(plan), "cannot split tensor w.scale");
    weights_close(plan);
}

static void coverage_finds_what_no_rank_holds(void **state) {
    static const struct {
        slice slices[2];
        bool whole;
    } cases[] = {
        {{{SLICE_COLUMNS, 4, 4}, {SLICE_COLUMNS, 0, 4}}, true},
        {{{SLICE_ROWS, 0, 0}, {SLICE_ROWS, 0, 2}}, true},
        {{{SLICE_COLUMNS, 0, 3}, {SLICE_COLUMNS, 4, 4}}, false},
        {{{SLICE_COLUMNS, 0, 4}, {SLICE_ROWS, 0, 1}}, false},
        {{{SLICE_ROWS, 0, 0}, {SLICE_ROWS, 0, 0}}, false},
    };
    weight_plan *opened = plan_of(*state, HALF_MATRIX, HALVES);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        coverage claims = {0};
        for (int rank = 0; rank < 2; rank++) {
            weight_plan *plan = weights_over(opened->source);
            matrix weight;
            tensor_spec spec = {.rows = 2, .cols = 8, .slice = cases[i].slices[rank]};
            weights_matrix(plan, &weight, MATRIX_BF16, spec, "w");
            coverage_add(&claims, plan);
            weights_close(plan);
        }
        assert_int_equal(coverage_check(&claims) == SHOAL_OK, cases[i].whole);
        free(claims.items);
    }
    weights_close(opened);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(slices_of_a_written_checkpoint_equal_random_weights),
        TEST(half_precision_is_kept_or_widened),
        TEST(equal_slices_share_their_memory),
        TEST(a_rank_reads_only_its_own_slice),
        TEST(a_file_cut_short_during_the_load_is_reported),
        TEST(an_index_outside_its_range_is_refused),
        TEST(a_cut_through_a_scale_tile_is_refused),
        TEST(coverage_finds_what_no_rank_holds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
