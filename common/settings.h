// Every setting of every program, from one table (settings/*.def). A row gives the field, the flag
// (--max-context), the variable (SHOAL_MAX_CONTEXT), the help text and the docs. Flags beat
// variables, which beat defaults. The rows are:
//
//   TEXT(name, users, default, placeholder, help)     const char *; a NULL default means unset
//   INTEGER(name, users, default, least, most, help)  int64_t; takes K, M and G (powers of 1024)
//   REAL(name, users, default, least, most, help)     double
//   CHOICE(name, users, "first|second", help)         int, the choice's index; the first by default
//   SWITCH(name, users, help)                         bool, off by default
#pragma once

#include "common/status.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

// Who takes a setting. `shoal serve` takes those of the two programs that it starts as well.
typedef enum settings_user {
    FOR_SERVE = 1 << 0,
    FOR_COORDINATOR = 1 << 1,
    FOR_WORKER = 1 << 2,
    FOR_CHECK = 1 << 3,
    FOR_SYNTH = 1 << 4,
    FOR_GENERATE = 1 << 5,
    FOR_CHAT = 1 << 6,
    FOR_STATUS = 1 << 7,
    FOR_CLIENTS = FOR_GENERATE | FOR_CHAT | FOR_STATUS,
    FOR_ALL = 0xffff,
} settings_user;

typedef struct settings {
#define TEXT(name, ...) const char *name;
#define INTEGER(name, ...) int64_t name;
#define REAL(name, ...) double name;
#define CHOICE(name, ...) int name;
#define SWITCH(name, ...) bool name;
#include "common/settings/table.def"
} settings;
