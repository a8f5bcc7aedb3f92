// Fields of JSON objects that may lack them.
#pragma once

#include <jansson.h>

// The number under this key, or 0.
static inline double figure(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

// The text under this key, or NULL.
static inline const char *caption(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}
