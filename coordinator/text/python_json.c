#include "coordinator/text/python_json.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    NUMBER_BYTES = 48
};

void python_json_append_string(byte_array *text, text_view string) {
    static const char named[] = "\"\\\b\f\n\r\t";
    static const char names[] = "\"\\bfnrt";
    bytes_append_text(text, "\"");
    size_t done = 0;
    for (size_t i = 0; i < string.size; i++) {
        unsigned char byte = (unsigned char)string.bytes[i];
        if (byte >= ' ' && byte != '"' && byte != '\\')
            continue;
        char escape[8];
        const char *name = memchr(named, byte, sizeof named - 1);
        if (name)
            snprintf(escape, sizeof escape, "\\%c", names[name - named]);
        else
            snprintf(escape, sizeof escape, "\\u%04x", byte);
        bytes_append(text, string.bytes + done, i - done);
        bytes_append_text(text, escape);
        done = i + 1;
    }
    bytes_append(text, string.bytes + done, string.size - done);
    bytes_append_text(text, "\"");
}

// Writes the fewest digits that read back as `value`, which is not negative; returns the power of
// ten of the first.
static int shortest_digits(double value, char digits[NUMBER_BYTES]) {
    // DBL_DIG digits survive any normal double, so fewer show up there as trailing zeros.
    for (int count = value < DBL_MIN ? 1 : DBL_DIG;; count++) {
        snprintf(digits, NUMBER_BYTES, "%.*e", count - 1, value);
        // Just above a power of two the doubles are further apart, and rounding up may do.
        char *last = strchr(digits, 'e') - 1;
        if (strtod(digits, NULL) < value && *last != '9')
            ++*last;
        if (strtod(digits, NULL) != value)
            continue;
        int exponent = (int)strtol(last + 2, NULL, 10);
        memmove(digits + 1, digits + 2, (size_t)count - 1);
        while (count > 1 && digits[count - 1] == '0')
            count--;
        digits[count] = '\0';
        return exponent;
    }
}

static void append_repeated(byte_array *text, char byte, int count) {
    for (int i = 0; i < count; i++)
        bytes_append(text, &byte, 1);
}

static void append_real(byte_array *text, double value) {
    char digits[NUMBER_BYTES];
    int exponent = shortest_digits(fabs(value), digits);
    int count = (int)strlen(digits);
    if (signbit(value))
        bytes_append_text(text, "-");
    if (exponent < -4 || exponent >= 16) {
        char number[2 * NUMBER_BYTES];
        snprintf(number, sizeof number, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1,
                 exponent);
        bytes_append_text(text, number);
    } else if (exponent < 0) {
        bytes_append_text(text, "0.");
        append_repeated(text, '0', -exponent - 1);
        bytes_append_text(text, digits);
    } else if (count <= exponent + 1) {
        bytes_append_text(text, digits);
        append_repeated(text, '0', exponent + 1 - count);
        bytes_append_text(text, ".0");
    } else {
        bytes_append(text, digits, (size_t)exponent + 1);
        bytes_append_text(text, ".");
        bytes_append_text(text, digits + exponent + 1);
    }
}

static void append_value(byte_array *text, const json_t *value, int indent, int depth);

static void append_line_break(byte_array *text, int indent, int depth) {
    append_repeated(text, '\n', indent > 0);
    append_repeated(text, ' ', indent * depth);
}

static void append_container(byte_array *text, const json_t *value, int indent, int depth) {
    bool is_object = json_is_object(value);
    size_t count = is_object ? json_object_size(value) : json_array_size(value);
    // jansson's iterators take no const, but change nothing.
    json_t *object = (json_t *)value;
    void *entry = json_object_iter(object);
    bytes_append_text(text, is_object ? "{" : "[");
    for (size_t i = 0; i < count; i++) {
        if (i)
            bytes_append_text(text, indent ? "," : ", ");
        append_line_break(text, indent, depth + 1);
        const json_t *item = json_array_get(value, i);
        if (is_object) {
            python_json_append_string(text, view_of_text(json_object_iter_key(entry)));
            bytes_append_text(text, ": ");
            item = json_object_iter_value(entry);
            entry = json_object_iter_next(object, entry);
        }
        append_value(text, item, indent, depth + 1);
    }
    if (count)
        append_line_break(text, indent, depth);
    bytes_append_text(text, is_object ? "}" : "]");
}

static void append_value(byte_array *text, const json_t *value, int indent, int depth) {
    char number[NUMBER_BYTES];
    switch (json_typeof(value)) {
    case JSON_OBJECT:
    case JSON_ARRAY:
        append_container(text, value, indent, depth);
        break;
    case JSON_STRING:
        python_json_append_string(text, view_of_json(value));
        break;
    case JSON_INTEGER:
        snprintf(number, sizeof number, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
        bytes_append_text(text, number);
        break;
    case JSON_REAL:
        append_real(text, json_real_value(value));
        break;
    case JSON_TRUE:
    case JSON_FALSE:
        bytes_append_text(text, json_is_true(value) ? "true" : "false");
        break;
    case JSON_NULL:
        bytes_append_text(text, "null");
        break;
    }
}

void python_json_append(byte_array *text, const json_t *value, int indent) {
    append_value(text, value, indent, 0);
}
