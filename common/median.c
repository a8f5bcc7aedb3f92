#include "common/median.h"

#include <stdlib.h>

static int compare(const void *first, const void *second) {
    double a = *(const double *)first, b = *(const double *)second;
    return (a > b) - (a < b);
}

double upper_median(double *values, size_t count) {
    if (!count)
        return 0;
    qsort(values, count, sizeof *values, compare);
    return values[count / 2];
}
