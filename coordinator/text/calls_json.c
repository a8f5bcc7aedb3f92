// Reads calls that are JSON objects with a name and arguments. The arguments are passed on as they
// were written, so only strings and brackets are followed.
#include "coordinator/text/call_parser.h"

static const char *const TAGGED_MARKERS[] = {TAGGED_OPEN, TAGGED_CLOSE, NULL};
static const char *const LISTED_MARKERS[] = {LISTED_OPEN, NULL};
// JSON has no raw newline in a string, so this ends even a call with an open quote.
static const char *const LAST_LINE[] = {"\n" TAGGED_CLOSE, NULL};

static void read_text(call_parser *parser, char byte);

// Replaces `decoded`, if `text` is a JSON string.
static bool decode_string(text_view text, byte_array *decoded) {
    json_t *value = json_loadb(text.bytes, text.size, JSON_DECODE_ANY, NULL);
    bool is_string = json_is_string(value);
    if (is_string) {
        decoded->count = 0;
        bytes_append(decoded, json_string_value(value), json_string_length(value));
    }
    json_decref(value);
    return is_string;
}

// Without a marker, only the name of a tool tells a call from an answer in JSON.
static bool try_to_begin(call_parser *parser) {
    json_call_reader *reader = &parser->json;
    text_view name = view_of_bytes(&reader->name);
    if (reader->begun || !name.size ||
        (parser->form == CALLS_BARE && !json_object_getn(parser->names, name.bytes, name.size)))
        return false;
    reader->begun = true;
    call_begin(parser, name);
    return true;
}

static void end_value(call_parser *parser) {
    json_call_reader *reader = &parser->json;
    text_view value = view_of_bytes(&parser->word);
    if (reader->member == MEMBER_NAME)
        decode_string(value, &reader->name);
    if (reader->member == MEMBER_ARGUMENTS && !decode_string(value, &reader->early) &&
        view_starts_with(value, "{"))
        bytes_append(&reader->early, value.bytes, value.size);
    if (reader->early.count && try_to_begin(parser)) {
        call_add_arguments(parser, view_of_bytes(&reader->early));
        call_end(parser, true);
    }
    reader->member = MEMBER_OTHER;
    parser->word.count = 0;
}

// Leaves the object, whole or not. What did not prove to be a call is content.
static void leave_object(call_parser *parser) {
    json_call_reader *reader = &parser->json;
    if (parser->in_call)
        call_end(parser, false);
    if (!reader->begun)
        call_add_all_content(parser, view_of_bytes(&reader->raw));
    reader->after_call = reader->begun;
    reader->place = reader->begun ? JSON_CALL_AWAITED : JSON_CALL_TEXT;
    reader->raw.count = 0;
}

static void close_object(call_parser *parser) {
    end_value(parser);
    if (parser->form != CALLS_BARE && try_to_begin(parser)) {
        call_add_arguments(parser, view_of_text("{}"));
        call_end(parser, true);
    }
    leave_object(parser);
}

// Returns whether the byte is part of a string, its quotes included.
static bool follow_string(json_call_reader *reader, char byte) {
    bool was_inside = reader->in_string;
    reader->in_string ^= byte == '"' && !reader->escaped;
    reader->escaped = was_inside && byte == '\\' && !reader->escaped;
    return was_inside || reader->in_string;
}

static void read_key(call_parser *parser, char byte, bool quoted) {
    json_call_reader *reader = &parser->json;
    text_view key = view_of_bytes(&parser->word);
    if (quoted) {
        bytes_append(&parser->word, &byte, 1);
    } else if (byte == ':') {
        bool arguments = view_is(key, "\"arguments\"") || view_is(key, "\"parameters\"");
        reader->member = arguments                  ? MEMBER_ARGUMENTS
                         : view_is(key, "\"name\"") ? MEMBER_NAME
                                                    : MEMBER_OTHER;
        reader->place = JSON_CALL_VALUE;
        parser->word.count = 0;
    } else if (byte == '}') {
        close_object(parser);
    } else if (!call_is_space(byte)) {
        leave_object(parser);
        if (reader->begun) // so the byte, which may begin a character, is not in the content yet
            json_call_read(parser, byte);
    }
}

static void read_value(call_parser *parser, char byte, bool quoted) {
    json_call_reader *reader = &parser->json;
    if (!quoted && !reader->depth) {
        if (byte == '}') {
            close_object(parser);
            return;
        }
        if (byte == ',') {
            end_value(parser);
            reader->place = JSON_CALL_KEY;
        }
        if (byte == ',' || call_is_space(byte))
            return;
        if (byte == '{' && reader->member == MEMBER_ARGUMENTS)
            try_to_begin(parser);
    }
    if (!quoted && (byte == '{' || byte == '['))
        reader->depth++;
    if (!quoted && (byte == '}' || byte == ']') && reader->depth)
        reader->depth--;
    if (!parser->in_call) {
        bytes_append(&parser->word, &byte, 1);
        return;
    }
    call_add_arguments(parser, (text_view){&byte, 1});
    if (!reader->depth)
        call_end(parser, true);
}

static void read_object(call_parser *parser, char byte) {
    json_call_reader *reader = &parser->json;
    bool quoted = follow_string(reader, byte);
    if (byte == '<' && !quoted) {
        leave_object(parser);
        reader->place = JSON_CALL_TEXT;
        read_text(parser, byte);
        return;
    }
    if (!reader->begun)
        bytes_append(&reader->raw, &byte, 1);
    if (reader->place == JSON_CALL_KEY)
        read_key(parser, byte, quoted);
    else
        read_value(parser, byte, quoted);
}

static void open_object(call_parser *parser) {
    json_call_reader *reader = &parser->json;
    bytes_append_text(&reader->raw, "{");
    reader->place = JSON_CALL_KEY;
    reader->member = MEMBER_OTHER;
    reader->begun = reader->in_string = reader->escaped = false;
    reader->depth = reader->name.count = reader->early.count = parser->word.count = 0;
}

static void await_object(call_parser *parser, char byte) {
    json_call_reader *reader = &parser->json;
    bool parts_calls = reader->after_call && byte && strchr(",;]}", byte);
    if (byte == '{') {
        open_object(parser);
    } else if (call_is_space(byte) || (byte == '[' && !reader->after_call)) {
        bytes_append(&reader->raw, &byte, 1);
    } else if (!parts_calls) {
        reader->begun = false;
        leave_object(parser);
        read_text(parser, byte);
    }
}

static void read_text(call_parser *parser, char byte) {
    json_call_reader *reader = &parser->json;
    if (parser->form == CALLS_BARE) {
        if (byte == '{' && !parser->has_content)
            open_object(parser);
        else
            call_add_content(parser, byte);
        return;
    }
    const char *const *markers = parser->form == CALLS_TAGGED ? TAGGED_MARKERS : LISTED_MARKERS;
    int marker = call_watch(parser, markers, byte, call_add_content);
    if (marker == 0) {
        bytes_append_text(&reader->raw, markers[0]);
        reader->place = JSON_CALL_AWAITED;
        reader->after_call = false;
    } else if (marker > 0 && parser->after_markup) {
        call_note_markup(parser);
    } else if (marker > 0) {
        call_add_all_content(parser, view_of_text(markers[marker]));
    }
}

void json_call_read(call_parser *parser, char byte) {
    json_call_reader *reader = &parser->json;
    if (reader->place == JSON_CALL_TEXT) {
        read_text(parser, byte);
    } else if (reader->place == JSON_CALL_AWAITED) {
        await_object(parser, byte);
    } else if (parser->form != CALLS_TAGGED || !reader->in_string) {
        read_object(parser, byte);
    } else if (parser->marker.count && byte != LAST_LINE[0][parser->marker.count]) {
        call_unwatch(parser, read_object);
        json_call_read(parser, byte);
    } else if (call_watch(parser, LAST_LINE, byte, read_object) == 0) {
        if (!reader->begun)
            bytes_append_text(&reader->raw, LAST_LINE[0]);
        leave_object(parser);
    }
}

// A marked call that was cut off before its name was known gives nothing.
void json_call_finish(call_parser *parser) {
    json_call_reader *reader = &parser->json;
    if (reader->place == JSON_CALL_TEXT) {
        if (!parser->after_markup)
            call_unwatch(parser, call_add_content);
    } else if (parser->form == CALLS_BARE && !reader->begun) {
        leave_object(parser);
    } else {
        call_note_markup(parser);
    }
}
