#include "worker/doctor/gpu_health.h"

#include "common/capture.h"
#include "common/numbers.h"

#include <stdlib.h>
#include <string.h>

static const double ANSWER_SECONDS = 30;
static const char QUERY[] = "--query-gpu=clocks.sm,clocks.max.sm,temperature.gpu,"
                            "clocks_throttle_reasons.active,ecc.errors.corrected.volatile.total,"
                            "ecc.errors.uncorrected.volatile.total,driver_version";

// The next field, which is "[N/A]" for what the GPU does not keep.
static long take_number(char **cursor) {
    char *field = strsep(cursor, ","), *end;
    long number = field ? strtol(field, &end, 0) : 0;
    return field && end != field ? number : -1;
}

gpu_health gpu_health_read(const char *bus_id) {
    gpu_health health = {0};
    const char *argv[] = {"nvidia-smi", "-i", bus_id, QUERY, "--format=csv,noheader,nounits", NULL};
    char *answer;
    if (capture_output(argv, ANSWER_SECONDS, &answer) != SHOAL_OK) {
        snprintf(health.failure, sizeof health.failure, "%.159s", status_message());
        return health;
    }
    char *cursor = answer;
    health.megahertz = (int)take_number(&cursor);
    health.top_megahertz = (int)take_number(&cursor);
    health.celsius = (int)take_number(&cursor);
    long reasons = take_number(&cursor);
    health.throttle_reasons = (uint64_t)MAX(reasons, 0);
    health.corrected_errors = take_number(&cursor);
    health.uncorrected_errors = take_number(&cursor);
    if (!cursor || sscanf(cursor, " %23s", health.driver) != 1)
        health = (gpu_health){.failure = "nvidia-smi's answer has too few fields"};
    free(answer);
    return health;
}

// Being idle, or at the power cap, is what a healthy GPU does.
const char *gpu_health_throttling(const gpu_health *health) {
    static const struct {
        uint64_t bits;
        const char *words;
    } reasons[] = {
        {0x80, "its power supply's brake"},
        {0x20 | 0x40, "heat"},
        {0x08, "a hardware slowdown"},
        {0x02, "an application clock setting"},
    };
    for (size_t i = 0; i < COUNT_OF(reasons); i++)
        if (health->throttle_reasons & reasons[i].bits)
            return reasons[i].words;
    return NULL;
}
