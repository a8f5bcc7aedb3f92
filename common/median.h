// What is usual among some figures, for telling which of them stands out.
#pragma once

#include <stddef.h>

// Sorts the values. Of an even number it takes the greater of the middle two; of none, 0.
double upper_median(double *values, size_t count);
