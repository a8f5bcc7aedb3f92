// Status codes. The names and numbers are gRPC's.
#ifndef SHOAL_STATUS_H
#define SHOAL_STATUS_H

#ifdef __cplusplus
extern "C" {
#endif

#define SHOAL_API __attribute__((visibility("default")))

#define SHOAL_STATUS_CODES(X)                                                                      \
    X(OK, 0)                                                                                       \
    X(CANCELLED, 1)                                                                                \
    X(UNKNOWN, 2)                                                                                  \
    X(INVALID_ARGUMENT, 3)                                                                         \
    X(DEADLINE_EXCEEDED, 4)                                                                        \
    X(NOT_FOUND, 5)                                                                                \
    X(ALREADY_EXISTS, 6)                                                                           \
    X(PERMISSION_DENIED, 7)                                                                        \
    X(RESOURCE_EXHAUSTED, 8)                                                                       \
    X(FAILED_PRECONDITION, 9)                                                                      \
    X(ABORTED, 10)                                                                                 \
    X(OUT_OF_RANGE, 11)                                                                            \
    X(UNIMPLEMENTED, 12)                                                                           \
    X(INTERNAL, 13)                                                                                \
    X(UNAVAILABLE, 14)                                                                             \
    X(DATA_LOSS, 15)                                                                               \
    X(UNAUTHENTICATED, 16)

typedef enum shoal_status {
#define SHOAL_STATUS_ENUMERATOR(name, number) SHOAL_##name = (number),
    SHOAL_STATUS_CODES(SHOAL_STATUS_ENUMERATOR)
#undef SHOAL_STATUS_ENUMERATOR
} shoal_status;

// "INVALID_ARGUMENT" and so on; "UNKNOWN" for a number outside the list.
SHOAL_API const char *shoal_status_name(shoal_status status);

#ifdef __cplusplus
}
#endif
#endif
