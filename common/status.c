#include "common/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[STATUS_MESSAGE_BYTES];

const char *shoal_status_name(shoal_status status) {
    switch (status) {
#define NAME_CASE(name, number)                                                                    \
    case number:                                                                                   \
        return #name;
        SHOAL_STATUS_CODES(NAME_CASE)
#undef NAME_CASE
    }
    return "UNKNOWN";
}

void status_set_message(const char *format, ...) {
    char next[STATUS_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(next, sizeof next, format, arguments);
    va_end(arguments);
    memcpy(message, next, strlen(next) + 1);
}

const char *status_message(void) {
    return message;
}
