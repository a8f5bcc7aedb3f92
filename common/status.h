// Failures: a function returns a code, and the calling thread keeps one message naming the cause.
#pragma once

#include <shoal/status.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    STATUS_MESSAGE_BYTES = 1024
};

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

// Sets this thread's message and yields `code`: `return FAIL(SHOAL_NOT_FOUND, "no %s", name);`
#define FAIL(code, ...) (status_set_message(__VA_ARGS__), (code))

// Returns from the calling function if `call` fails.
#define TRY(call)                                                                                  \
    do {                                                                                           \
        shoal_status try_status = (call);                                                          \
        if (try_status != SHOAL_OK)                                                                \
            return try_status;                                                                     \
    } while (0)

// The arguments may include status_message(), to put context around an earlier cause.
void status_set_message(const char *format, ...) PRINTF_LIKE(1);

// The message of this thread's latest failure.
const char *status_message(void);

#ifdef __cplusplus
}
#endif
