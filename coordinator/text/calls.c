#include "coordinator/text/call_parser.h"

#include <stdlib.h>

enum {
    SEPARATING_NEWLINES = 2 // between content and the first call
};

call_parser *call_parser_new(const call_rules *rules) {
    call_parser *parser = NEW(call_parser, 1);
    parser->form = rules->form;
    parser->most_calls = rules->choice == TOOLS_NONE ? 0 : rules->one_call ? 1 : UINT32_MAX;
    parser->names = json_object();
    for (size_t i = 0; i < json_array_size(rules->tools); i++) {
        const json_t *tool = json_array_get(rules->tools, i);
        text_view name = call_tool_name(tool);
        json_t *schema = json_object_get(json_object_get(tool, "function"), "parameters");
        json_object_setn(parser->names, name.bytes, name.size,
                         schema && rules->form == CALLS_FUNCTIONS ? schema : json_null());
    }
    return parser;
}

void call_parser_free(call_parser *parser) {
    if (!parser)
        return;
    json_decref(parser->names);
    free(parser->space.items);
    free(parser->marker.items);
    free(parser->word.items);
    free(parser->functions.opening.items);
    free(parser->json.raw.items);
    free(parser->json.name.items);
    free(parser->json.early.items);
    free(parser);
}

void call_unwatch(call_parser *parser, call_sink *sink) {
    size_t count = parser->marker.count;
    parser->marker.count = 0;
    for (size_t i = 0; i < count; i++)
        sink(parser, parser->marker.items[i]);
}

int call_watch(call_parser *parser, const char *const *markers, char byte, call_sink *sink) {
    byte_array *held = &parser->marker;
    char first = markers[0][0];
    for (int i = 0; markers[i]; i++) {
        if (strncmp(markers[i], view_of_bytes(held).bytes, held->count) != 0 ||
            markers[i][held->count] != byte)
            continue;
        bytes_append(held, &byte, 1);
        if (markers[i][held->count])
            return -1;
        held->count = 0;
        return i;
    }
    call_unwatch(parser, sink);
    if (byte == first)
        bytes_append(held, &byte, 1);
    else
        sink(parser, byte);
    return -1;
}

static void release_space(call_parser *parser, size_t kept) {
    byte_array *space = &parser->space;
    if (space->count <= kept)
        return;
    bytes_append(parser->content, space->items, space->count - kept);
    memmove(space->items, space->items + space->count - kept, kept);
    space->count = kept;
}

void call_add_content(call_parser *parser, char byte) {
    if (parser->after_markup ? call_is_space(byte) : byte == '\n') {
        bytes_append(&parser->space, &byte, 1);
        if (!parser->after_markup)
            release_space(parser, SEPARATING_NEWLINES);
        return;
    }
    if (parser->after_markup && !parser->has_content)
        parser->space.count = 0;
    release_space(parser, 0);
    bytes_append(parser->content, &byte, 1);
    parser->has_content |= !call_is_space(byte);
    parser->after_markup = false;
}

void call_add_all_content(call_parser *parser, text_view text) {
    for (size_t i = 0; i < text.size; i++)
        call_add_content(parser, text.bytes[i]);
}

void call_note_markup(call_parser *parser) {
    parser->space.count = 0;
    parser->after_markup = true;
}

// NULL for a call beyond those allowed.
static call_piece *current_piece(call_parser *parser) {
    call_piece_array *calls = parser->calls;
    uint32_t index = parser->calls_seen - 1;
    if (index >= parser->most_calls)
        return NULL;
    if (!calls->count || calls->items[calls->count - 1].index != index)
        ARRAY_PUSH(calls, (call_piece){.index = index});
    return &calls->items[calls->count - 1];
}

void call_begin(call_parser *parser, text_view name) {
    call_note_markup(parser);
    parser->calls_seen++;
    parser->in_call = true;
    call_piece *piece = current_piece(parser);
    if (piece)
        bytes_append(&piece->name, name.bytes, name.size);
}

void call_add_arguments(call_parser *parser, text_view json) {
    call_piece *piece = current_piece(parser);
    if (piece)
        bytes_append(&piece->arguments, json.bytes, json.size);
}

void call_end(call_parser *parser, bool closed) {
    call_piece *piece = closed ? current_piece(parser) : NULL;
    if (piece)
        piece->ends = true;
    parser->in_call = false;
}

void call_parser_push(call_parser *parser, text_view text, byte_array *content,
                      call_piece_array *calls) {
    parser->content = content;
    parser->calls = calls;
    call_sink *read = parser->form == CALLS_DSML        ? dsml_read
                      : parser->form == CALLS_FUNCTIONS ? function_read
                                                        : json_call_read;
    for (size_t i = 0; i < text.size; i++)
        read(parser, text.bytes[i]);
}

void call_parser_finish(call_parser *parser, byte_array *content, call_piece_array *calls) {
    parser->content = content;
    parser->calls = calls;
    if (parser->form == CALLS_DSML)
        dsml_finish(parser);
    else if (parser->form == CALLS_FUNCTIONS)
        function_finish(parser);
    else
        json_call_finish(parser);
    if (!parser->after_markup)
        release_space(parser, 0);
}

uint32_t call_parser_count(const call_parser *parser) {
    return parser->calls_seen < parser->most_calls ? parser->calls_seen : parser->most_calls;
}

void call_pieces_clear(call_piece_array *calls) {
    for (size_t i = 0; i < calls->count; i++) {
        free(calls->items[i].name.items);
        free(calls->items[i].arguments.items);
    }
    calls->count = 0;
}
