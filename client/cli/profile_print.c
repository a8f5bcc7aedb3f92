// A profile's summary as tables.
#include "client/cli/profile.h"

#include "common/json_fields.h"
#include "common/numbers.h"

#include <stdlib.h>

#define LEAST_FLOOR_MS 5e-6 // a smaller one would be printed as zero

typedef struct named_row {
    const char *name;
    json_t *row;
} named_row;

typedef ARRAY(named_row) row_array;

static int compare_times(const void *a, const void *b) {
    double left = figure(((const named_row *)a)->row, "ms");
    double right = figure(((const named_row *)b)->row, "ms");
    return (left < right) - (left > right);
}

// Prints owner[key]'s rows, the longest first, under a heading if there are any.
static void print_rows(const json_t *owner, const char *key, const char *heading,
                       void (*print)(named_row, const json_t *phase, const settings *),
                       const json_t *phase, const settings *values) {
    row_array rows = {0};
    named_row next;
    json_object_foreach(json_object_get(owner, key), next.name, next.row) {
        ARRAY_PUSH(&rows, next);
    }
    if (!rows.count)
        return;
    qsort(rows.items, rows.count, sizeof *rows.items, compare_times);
    fputs(heading, stdout);
    for (size_t i = 0; i < rows.count; i++)
        print(rows.items[i], phase, values);
    free(rows.items);
}

// Name, count, time, share of the step, and time for each.
static void print_start(int indent, named_row item, const json_t *phase) {
    double ms = figure(item.row, "ms");
    printf("%*s%-*.*s %7.4g %9.3f %5.1f%% %9.1f", indent, "", 36 - indent, 36 - indent, item.name,
           figure(item.row, "count"), ms, 100 * ms / figure(phase, "ms"),
           1e3 * ms / figure(item.row, "count"));
}

static void print_kernel(named_row item, const json_t *phase, const settings *values) {
    (void)values;
    print_start(4, item, phase);
    putchar('\n');
}

static void print_operation(named_row item, const json_t *phase, const settings *values) {
    double ms = figure(item.row, "ms");
    double floor_ms = figure(item.row, "floor_ms");
    double count = figure(item.row, "count");
    print_start(2, item, phase);
    if (floor_ms / count >= LEAST_FLOOR_MS && ms > 0)
        printf(" %9.2f %8.2f %7.0f %8.3g", 1e3 * floor_ms / count, ms / floor_ms,
               1e-6 * figure(item.row, "bytes") / ms, 1e-9 * figure(item.row, "flops") / ms);
    if (figure(item.row, "distinct_experts") > 0)
        printf("  %.1f distinct", figure(item.row, "distinct_experts") / count);
    putchar('\n');
    if (values->kernels)
        print_rows(item.row, "kernels", "", print_kernel, phase, values);
}

static void print_collective(named_row item, const json_t *phase, const settings *values) {
    (void)values;
    print_start(2, item, phase);
    printf(" %12.3f %11.3f %10.0f\n", figure(item.row, "transfer_ms"),
           figure(item.row, "waiting_ms"), figure(item.row, "bytes") / figure(item.row, "count"));
}

static void print_copy(named_row item, const json_t *phase, const settings *values) {
    (void)values;
    print_start(2, item, phase);
    printf(" %14.3f %10.0f\n", figure(item.row, "overlapped_ms"),
           figure(item.row, "bytes") / figure(item.row, "count"));
}

static void print_call(named_row item, const json_t *phase, const settings *values) {
    (void)values;
    print_start(2, item, phase);
    putchar('\n');
}

static void print_tiers(const json_t *tiers, double ms) {
    printf("  experts: %.2f%% hits; %.4g fetched, %.4g computed by the CPU lane\n",
           100 * figure(tiers, "hit_rate"), figure(tiers, "fetched"), figure(tiers, "computed"));
    printf("  arithmetic %.1f%%, claiming slots %.1f%%, fetching %.1f%%, waiting for the CPU "
           "%.1f%%; %.3f ms of copies ran beside kernels\n",
           100 * figure(tiers, "arithmetic_ms") / ms, 100 * figure(tiers, "claiming_ms") / ms,
           100 * figure(tiers, "fetching_ms") / ms, 100 * figure(tiers, "waiting_ms") / ms,
           figure(tiers, "overlapped_ms"));
}

static void print_block(const json_t *phase) {
    static const char *const parts[][2] = {
        {"attention", "attention: norms, rotation, quantising"},
        {"products", "products"},
        {"endings", "gated adds, SwiGLU, norms, quantising"},
        {"inputs", "other inputs, and widening weights"},
        {"collectives", "collectives"},
    };
    double blocks = figure(phase, "blocks"), block_ms = figure(phase, "ms") / blocks;
    printf("\n  %-38s launches        ms  share  floor ms\n", "one block");
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        const json_t *row = json_object_get(json_object_get(phase, "block"), parts[i][0]);
        if (!row)
            continue;
        printf("  %-38s %8.1f %9.3f %5.1f%%", parts[i][1], figure(row, "count"), figure(row, "ms"),
               100 * figure(row, "ms") / block_ms);
        if (figure(row, "floor_ms") > 0)
            printf(" %9.3f", figure(row, "floor_ms"));
        putchar('\n');
    }
    printf("  %-38s %8.1f %9.3f %6s %9.3f\n", "all, with copies and idle time",
           figure(phase, "kernels") / blocks, block_ms, "", figure(phase, "floor_ms") / blocks);
}

static void print_shape(const json_t *phase, const char *name) {
    printf("\n%s, the mean of %.0f steps: %.6g rows, ", name, figure(phase, "steps"),
           figure(phase, "rows"));
    if (json_object_get(phase, "block"))
        printf("%.0f blocks, in %.4g GB of weights, buffers and scratch\n", figure(phase, "blocks"),
               1e-9 * figure(phase, "planned_bytes"));
    else
        printf("%.4g sequences, the longest of %.0f tokens\n", figure(phase, "sequences"),
               figure(phase, "max_length"));
}

#define COLUMNS "   count        ms  share   us each"

static void print_phase(const json_t *rank, const char *name, const settings *values) {
    const json_t *phase = json_object_get(rank, name);
    if (!json_is_object(phase))
        return;
    double ms = figure(phase, "ms");
    print_shape(phase, name);
    printf("  %.3f ms (median %.3f) is %.2f times the floor of %.3f ms (%.4g GB, %.4g GFLOP)\n", ms,
           figure(phase, "median_ms"), ms / figure(phase, "floor_ms"), figure(phase, "floor_ms"),
           1e-9 * figure(phase, "bytes"), 1e-9 * figure(phase, "flops"));
    if (figure(phase, "drafts") > 0)
        printf("  %.3g drafts, of which %.1f%% were accepted\n", figure(phase, "drafts"),
               100 * figure(phase, "accepted") / figure(phase, "drafts"));
    printf("  idle for %.3f ms (%.2f%%)", figure(phase, "idle_ms"),
           100 * figure(phase, "idle_ms") / ms);
    if (json_object_size(json_object_get(phase, "calls")))
        printf("; %.0f kernels, launched in %.3f ms", figure(phase, "kernels"),
               figure(phase, "launch_ms"));
    putchar('\n');
    if (json_object_get(phase, "tiers"))
        print_tiers(json_object_get(phase, "tiers"), ms);
    if (json_object_get(phase, "block"))
        print_block(phase);
    print_rows(phase, "operations",
               "\n  operation                         " COLUMNS
               "  floor us  x floor    GB/s  TFLOP/s\n",
               print_operation, phase, values);
    print_rows(phase, "collectives",
               "\n  collective                        " COLUMNS
               "  transfer ms  waiting ms bytes each\n",
               print_collective, phase, values);
    print_rows(phase, "copies",
               "\n  copy                              " COLUMNS "  overlapped ms bytes each\n",
               print_copy, phase, values);
    print_rows(phase, "calls", "\n  CUDA call, on the host            " COLUMNS "\n", print_call,
               phase, values);
}

void profile_print(const json_t *summary, const settings *values) {
    size_t index;
    const json_t *rank;
    bool has_stages = false;
    json_array_foreach(json_object_get(summary, "ranks"), index, rank) {
        has_stages |= figure(rank, "stage") > 0; // a group's first rank is in its last stage
        printf("%srank %.0f of group %s", index ? "\n" : "", figure(rank, "rank"),
               caption(rank, "group"));
        if (has_stages)
            printf(", stage %.0f", figure(rank, "stage"));
        printf(": %s, %.4g GB/s measured\n%s\n", caption(rank, "device"),
               1e-9 * figure(rank, "bandwidth"), caption(rank, "model"));
        print_phase(rank, "prefill", values);
        print_phase(rank, "decode", values);
        print_phase(rank, "denoise", values);
    }
}
