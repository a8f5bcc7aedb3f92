#include "common/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static char origin[128] = "shoal";
static log_level least_level = LOG_INFO;

void log_start(const char *who, log_level least) {
    char host[64] = "";
    gethostname(host, sizeof host - 1);
    snprintf(origin, sizeof origin, "%s %s", host, who);
    least_level = least;
}

void log_write(log_level level, const char *format, ...) {
    static const char *const labels[] = {"debug: ", "", "warning: ", "error: "};
    if (level < least_level)
        return;

    char text[2 * STATUS_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    for (char *at = text; *at; at++)
        if ((unsigned char)*at < ' ' || *at == 0x7f)
            *at = ' ';

    struct timespec now;
    struct tm calendar;
    char date[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(date, sizeof date, "%FT%T", gmtime_r(&now.tv_sec, &calendar));
    fprintf(stderr, "%s.%03ldZ %s: %s%s\n", date, now.tv_nsec / 1000000, origin, labels[level],
            text);
}
