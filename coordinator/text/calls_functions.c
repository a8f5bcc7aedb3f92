// Reads Qwen3.8's calls. A value does not show its type, which the tool's schema has to give.
#include "coordinator/text/call_parser.h"

#include "common/numbers.h"
#include "coordinator/text/schema_types.h"

enum {
    CALL_OPENS,
    CALL_CLOSES,
    FUNCTION_OPENS,
    FUNCTION_CLOSES,
    PARAMETER_OPENS,
};

static const char *const TAGS[] = {TAGGED_OPEN,    TAGGED_CLOSE,   FUNCTION_OPEN,
                                   FUNCTION_CLOSE, PARAMETER_OPEN, NULL};
static const char *const END_ON_NEW_LINE[] = {PARAMETER_END, NULL};
static const char *const END_ON_SAME_LINE[] = {&PARAMETER_END[1], NULL};

// What looked like the start of a call is content after all.
static void give_up(call_parser *parser) {
    call_add_all_content(parser, view_of_bytes(&parser->functions.opening));
    parser->functions.opening.count = 0;
}

// Between a call's parameters there is no place for text.
static void add_text(call_parser *parser, char byte) {
    if (parser->in_call)
        return;
    if (parser->functions.opening.count && call_is_space(byte)) {
        bytes_append(&parser->functions.opening, &byte, 1);
        return;
    }
    give_up(parser);
    call_add_content(parser, byte);
}

static void take_tag(call_parser *parser, int tag) {
    function_reader *reader = &parser->functions;
    parser->word.count = 0;
    if (tag == PARAMETER_OPENS && parser->in_call) {
        reader->place = FUNCTION_KEY;
        return;
    }
    bool follows_call = parser->after_markup && !reader->opening.count;
    call_close_parameters(parser);
    if (tag == CALL_OPENS)
        give_up(parser);
    if (tag == CALL_OPENS || (tag == FUNCTION_OPENS && (reader->opening.count || follows_call))) {
        bytes_append_text(&reader->opening, TAGS[tag]);
        reader->place = tag == CALL_OPENS ? FUNCTION_TEXT : FUNCTION_NAME;
    } else if (follows_call) {
        call_note_markup(parser);
    } else {
        give_up(parser);
        call_add_all_content(parser, view_of_text(TAGS[tag]));
    }
}

static void take_name(call_parser *parser, char end) {
    function_reader *reader = &parser->functions;
    text_view name = view_of_bytes(&parser->word);
    reader->place = FUNCTION_TEXT;
    if (!name.size) {
        add_text(parser, end);
        return;
    }
    reader->opening.count = 0;
    reader->parameters = json_object_getn(parser->names, name.bytes, name.size);
    call_begin(parser, name);
}

static void take_key(call_parser *parser, char end) {
    function_reader *reader = &parser->functions;
    text_view name = view_of_bytes(&parser->word);
    reader->kinds = parameter_kinds(reader->parameters, &name);
    call_open_parameter(parser, name, reader->kinds == STRING_KIND);
    parser->word.count = 0;
    reader->place = FUNCTION_VALUE_AWAITED;
    if (end == '\n')
        function_read(parser, end);
}

// The line break before a value goes through the watch, as it may be that of an empty one's end.
static void add_to_value(call_parser *parser, char byte) {
    function_reader *reader = &parser->functions;
    if (reader->skips_byte)
        reader->skips_byte = false;
    else if (reader->kinds == STRING_KIND)
        call_add_to_string(parser, byte);
    else
        bytes_append(&parser->word, &byte, 1);
}

// Models that have read much Python write its words at times.
static const char *json_word_for(text_view text) {
    static const char *const words[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (view_is(text, words[i][0]))
            return words[i][1];
    return NULL;
}

static void take_value(call_parser *parser) {
    unsigned kinds = parser->functions.kinds;
    text_view text = view_of_bytes(&parser->word);
    parser->functions.place = FUNCTION_TEXT;
    if (kinds == STRING_KIND) {
        call_add_arguments(parser, view_of_text("\""));
        return;
    }
    bool may_be_string = kinds & STRING_KIND;
    unsigned kind = call_json_kind(text);
    if (kind == STRING_KIND ? kinds_are_ambiguous(kinds) : kind & (may_be_string ? kinds : ~0u))
        call_add_arguments(parser, text);
    else if (!may_be_string && json_word_for(text))
        call_add_arguments(parser, view_of_text(json_word_for(text)));
    else
        call_add_string(parser, text);
}

void function_read(call_parser *parser, char byte) {
    function_reader *reader = &parser->functions;
    if (reader->place == FUNCTION_VALUE_AWAITED) {
        reader->place = FUNCTION_VALUE;
        reader->on_own_lines = reader->skips_byte = byte == '\n';
    }
    if (reader->place == FUNCTION_TEXT) {
        int tag = call_watch(parser, TAGS, byte, add_text);
        if (tag >= 0)
            take_tag(parser, tag);
    } else if (reader->place == FUNCTION_VALUE) {
        if (call_watch(parser, reader->on_own_lines ? END_ON_NEW_LINE : END_ON_SAME_LINE, byte,
                       add_to_value) == 0)
            take_value(parser);
    } else if (byte != '>' && byte != '\n') {
        bytes_append(&parser->word, &byte, 1);
    } else if (reader->place == FUNCTION_NAME) {
        take_name(parser, byte);
    } else {
        take_key(parser, byte);
    }
}

// A call that is cut off before its name ends gives nothing.
void function_finish(call_parser *parser) {
    function_reader *reader = &parser->functions;
    if (reader->opening.count)
        call_note_markup(parser);
    else if (reader->place == FUNCTION_TEXT && !parser->after_markup)
        call_unwatch(parser, add_text);
}
