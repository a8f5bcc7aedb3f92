// Inside calls.h: what the readers of each form share. They take a byte at a time, which is why the
// cuts between calls of call_parser_push cannot matter.
#pragma once

#include "coordinator/text/calls.h"

typedef enum dsml_place {
    DSML_TEXT,
    DSML_TAG,
    DSML_STRING, // a value that is given out as it comes
    DSML_VALUE,  // one that is checked first
} dsml_place;

typedef struct dsml_reader {
    dsml_place place;
    bool closing, in_quotes; // of the tag
} dsml_reader;

typedef enum function_place {
    FUNCTION_TEXT,
    FUNCTION_NAME,
    FUNCTION_KEY,
    FUNCTION_VALUE_AWAITED,
    FUNCTION_VALUE,
} function_place;

typedef struct function_reader {
    function_place place;
    byte_array opening;       // all since <tool_call>, which is content if no call begins
    const json_t *parameters; // the tool's schema
    unsigned kinds;           // that the value in hand may have
    bool on_own_lines, skips_byte;
} function_reader;

typedef enum json_call_place {
    JSON_CALL_TEXT,
    JSON_CALL_AWAITED, // after a marker or a call
    JSON_CALL_KEY,
    JSON_CALL_VALUE,
} json_call_place;

typedef enum json_call_member {
    MEMBER_OTHER,
    MEMBER_NAME,
    MEMBER_ARGUMENTS,
} json_call_member;

typedef struct json_call_reader {
    json_call_place place;
    json_call_member member;
    size_t depth; // within the member's value
    bool in_string, escaped;
    bool begun;       // the object has proved to be a call
    bool after_call;  // nothing but punctuation has come since one
    byte_array raw;   // all since the marker, which is content if no call begins
    byte_array name;  // decoded
    byte_array early; // arguments that came before the name, or in a string
} json_call_reader;

struct call_parser {
    call_form form;
    json_t *names; // of the tools, as keys; with CALLS_FUNCTIONS the values are their schemas
    uint32_t most_calls, calls_seen;
    bool in_call, has_parameters;
    bool has_content, after_markup;
    byte_array space;  // white space that is content unless markup follows
    byte_array marker; // what may be the start of one
    byte_array word;   // the tag, key or value in hand
    dsml_reader dsml;
    function_reader functions;
    json_call_reader json;
    // The caller's, during a push.
    byte_array *content;
    call_piece_array *calls;
};

typedef void call_sink(call_parser *parser, char byte);

// Gives `sink` the bytes that are no part of a marker. Returns the index of the marker that `byte`
// completes, or -1. `markers` ends in NULL; all start with one byte, which none has again.
int call_watch(call_parser *parser, const char *const *markers, char byte, call_sink *sink);
// Gives `sink` the start of a marker that did not come.
void call_unwatch(call_parser *parser, call_sink *sink);

void call_add_content(call_parser *parser, char byte);
void call_add_all_content(call_parser *parser, text_view text);
// Drops the white space before this point, and that after it unless it parts two texts.
void call_note_markup(call_parser *parser);

void call_begin(call_parser *parser, text_view name);
void call_add_arguments(call_parser *parser, text_view json);
void call_end(call_parser *parser, bool closed);

// For the forms that have a tag for each parameter. A string's opening quote comes with its name.
void call_open_parameter(call_parser *parser, text_view name, bool is_string);
void call_add_to_string(call_parser *parser, char byte);
void call_add_string(call_parser *parser, text_view string);
// Ends the call, if there is one.
void call_close_parameters(call_parser *parser);
// The bit of the text's json_type, or 0 if it is not JSON.
unsigned call_json_kind(text_view text);

static inline bool call_is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

void dsml_read(call_parser *parser, char byte);
void dsml_finish(call_parser *parser);
void function_read(call_parser *parser, char byte);
void function_finish(call_parser *parser);
void json_call_read(call_parser *parser, char byte);
void json_call_finish(call_parser *parser);
