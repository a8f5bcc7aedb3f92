#include "client/cli/figures.h"

#include "client/cli/message_json.h"
#include "common/numbers.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static int compare_samples(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double percentile(sample_array *samples, double percent) {
    qsort(samples->items, samples->count, sizeof *samples->items, compare_samples);
    double place = percent / 100 * (double)(samples->count - 1);
    size_t below = (size_t)place;
    double above = samples->items[MIN(below + 1, samples->count - 1)];
    return samples->items[below] + (place - (double)below) * (above - samples->items[below]);
}

shoal_status result_file_open(const char *path, FILE **file) {
    *file = path ? fopen(path, "we") : NULL;
    if (path && !*file)
        return FAIL(SHOAL_INVALID_ARGUMENT, "cannot write %s: %s", path, strerror(errno));
    return SHOAL_OK;
}

shoal_status result_file_close(FILE *file, const char *path) {
    if (!file)
        return SHOAL_OK;
    bool failed = ferror(file);
    if (fclose(file) != 0 || failed)
        return FAIL(SHOAL_DATA_LOSS, "cannot write %s: %s", path, strerror(errno));
    return SHOAL_OK;
}

void figures_show(json_t *figures, const settings *values, FILE *saved,
                  void (*print)(const json_t *figures, const settings *values)) {
    if (saved) {
        json_dumpf(figures, saved, JSON_INDENT(1) | JSON_REAL_PRECISION(9));
        fputc('\n', saved);
    }
    if (values->json)
        json_print(json_incref(figures));
    else
        print(figures, values);
}
