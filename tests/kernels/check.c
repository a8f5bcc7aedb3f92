// Comparing a device's results with the CPU's.
#include "trial.h"

typedef struct tensor_layout {
    element_type type;
    int rows, width;
    const int32_t *positions; // or NULL
} tensor_layout;

static bool is_poison(float value) {
    return float_to_bits(value) >> 16 == 0xffff;
}

// NaN also if the CPU wrote nothing, which would make a check that cannot fail.
static double relative_error(const void *got, const void *expected, size_t bytes,
                             const void *context) {
    (void)bytes;
    const tensor_layout *layout = context;
    double error = 0, size = 0;
    bool compared = false;
    for (size_t row = 0; row < (size_t)layout->rows; row++) {
        if (layout->positions && layout->positions[row] < 0)
            continue;
        for (size_t i = row * layout->width; i < (row + 1) * layout->width; i++) {
            float value = element_load(got, layout->type, i);
            float wanted = element_load(expected, layout->type, i);
            if (is_poison(wanted) && is_poison(value))
                continue;
            error += ((double)value - wanted) * ((double)value - wanted);
            size += (double)wanted * wanted;
            compared = true;
        }
    }
    return !compared ? NAN : error == 0 ? 0 : sqrt(error / size);
}

static double differing_bytes(const void *got, const void *expected, size_t bytes,
                              const void *context) {
    (void)context;
    size_t count = 0;
    for (size_t i = 0; i < bytes; i++)
        count += ((const char *)got)[i] != ((const char *)expected)[i];
    return (double)count;
}

void expect_by(trial *t, const char *name, const void *address, size_t bytes, comparer *compare,
               const void *context, double tolerance) {
    ARRAY_PUSH(&t->expectations, (expectation){name, address, bytes, compare, context, tolerance});
}

void expect_live_rows(trial *t, const char *name, tensor values, int rows, const int32_t *positions,
                      double tolerance) {
    tensor_layout *layout = trial_memory(t, sizeof *layout);
    *layout = (tensor_layout){values.type, rows, values.width, NULL};
    if (positions)
        layout->positions =
            memcpy(trial_memory(t, rows * sizeof *positions), positions, rows * sizeof *positions);
    expect_by(t, name, values.data, (size_t)rows * values.width * element_bytes(values.type),
              relative_error, layout, tolerance);
}

void expect_tensor(trial *t, const char *name, tensor values, int rows, double tolerance) {
    expect_live_rows(t, name, values, rows, NULL, tolerance);
}

void expect_same_bytes(trial *t, const char *name, const void *address, size_t bytes) {
    expect_by(t, name, address, bytes, differing_bytes, NULL, 0);
}

// Raises each of `errors` to that of this run.
static shoal_status run_and_compare(trial *tested, device_graph *graph, const trial *twin,
                                    double *errors) {
    trial_reset(tested);
    if (graph)
        device_graph_launch(tested->dev, graph);
    else
        trial_play(tested);
    TRY(device_finish(tested->dev, WAIT_SECONDS));
    for (size_t i = 0; i < twin->expectations.count; i++) {
        const expectation *wanted = &twin->expectations.items[i];
        void *got = trial_memory(tested, wanted->bytes);
        device_copy(tested->dev, got, tested->expectations.items[i].address, wanted->bytes);
        TRY(device_finish(tested->dev, WAIT_SECONDS));
        double error = wanted->compare(got, wanted->address, wanted->bytes, wanted->context);
        if (isnan(error) || error > errors[i])
            errors[i] = error;
    }
    return SHOAL_OK;
}

// Gives the first output that is wrong, or NULL.
static const expectation *first_wrong(const trial *twin, const double *errors) {
    for (size_t i = 0; i < twin->expectations.count; i++)
        if (!(errors[i] <= twin->expectations.items[i].tolerance))
            return &twin->expectations.items[i];
    return NULL;
}

static shoal_status compare_trials(trial *tested, trial *twin, byte_array *report) {
    if (!twin->expectations.count)
        return FAIL(SHOAL_INTERNAL, "the case compares nothing");
    trial_reset(twin);
    trial_play(twin);
    TRY(trial_check_guards(twin));

    double *errors = trial_memory(twin, twin->expectations.count * sizeof *errors);
    TRY(run_and_compare(tested, NULL, twin, errors));
    bool right_eagerly = !first_wrong(twin, errors);
    if (tested->dev->kind == DEVICE_CUDA) {
        device_graph *graph;
        TRY(device_capture_begin(tested->dev));
        trial_play(tested);
        TRY(device_capture_end(tested->dev, &graph));
        shoal_status status = run_and_compare(tested, graph, twin, errors);
        device_graph_release(tested->dev, graph);
        TRY(status);
    }
    for (size_t i = 0; i < twin->expectations.count; i++)
        report_text(report, " %s=%.2g", twin->expectations.items[i].name, errors[i]);
    const expectation *wrong = first_wrong(twin, errors);
    if (wrong)
        return FAIL(SHOAL_INTERNAL, "%s is over %g%s", wrong->name, wrong->tolerance,
                    right_eagerly ? ", in the graph only" : "");
    return trial_check_guards(tested);
}

shoal_status check_case(const kernel_case *source, device *tested, device *twin,
                        byte_array *report) {
    trial on_tested = {0}, on_twin;
    shoal_status status = trial_begin(&on_twin, source, twin);
    if (status == SHOAL_OK)
        status = trial_begin(&on_tested, source, tested);
    if (status == SHOAL_OK)
        status = compare_trials(&on_tested, &on_twin, report);
    trial_end(&on_tested);
    trial_end(&on_twin);
    return status;
}
