// A hash table from names to positions in an array. NULL is an empty table.
#pragma once

#include <jansson.h>
#include <stdbool.h>

typedef json_t name_table;

static inline bool name_table_find(const name_table *table, const char *name, size_t *position) {
    const json_t *found = json_object_get(table, name);
    if (found)
        *position = (size_t)json_integer_value(found);
    return found;
}

static inline void name_table_add(name_table **table, const char *name, size_t position) {
    if (!*table)
        *table = json_object();
    json_object_set_new_nocheck(*table, name, json_integer((json_int_t)position));
}

static inline void name_table_free(name_table *table) {
    json_decref(table);
}
