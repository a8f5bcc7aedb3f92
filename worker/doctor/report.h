// The doctor's report, for people.
#pragma once

#include "worker/doctor/advice.h"

void report_write(FILE *out, const rank_findings *ranks, int count, const advice *given);
