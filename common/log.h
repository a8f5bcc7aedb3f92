// One line per event on standard error: time, host, who, level, text.
#pragma once

#include "common/status.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum log_level {
    LOG_DEBUG,
    LOG_INFO,
    LOG_WARNING,
    LOG_ERROR
} log_level;

// Call before starting threads. `who` is "coordinator", "rank 3" and the like.
void log_start(const char *who, log_level least);

// Control characters in the text are written as spaces, so that input cannot forge a line.
void log_write(log_level level, const char *format, ...) PRINTF_LIKE(2);

#define log_debug(...) log_write(LOG_DEBUG, __VA_ARGS__)
#define log_info(...) log_write(LOG_INFO, __VA_ARGS__)
#define log_warning(...) log_write(LOG_WARNING, __VA_ARGS__)
#define log_error(...) log_write(LOG_ERROR, __VA_ARGS__)

#ifdef __cplusplus
}
#endif
