#include "common/numbers.h"
#include "coordinator/text/output.h"
#include "coordinator/text/utf8.h"
#include "small_tokenizer.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

// Pushes the tokens and checks what that one call gave.
#define EXPECT(stream, reasoning, content, ...)                                                    \
    expect(stream, reasoning, content, (const int32_t[]){__VA_ARGS__},                             \
           COUNT_OF(((const int32_t[]){__VA_ARGS__})))

static void assert_text(output_text *text, const char *reasoning, const char *content) {
    assert_string_equal(view_of_bytes(&text->reasoning).bytes, reasoning);
    assert_string_equal(view_of_bytes(&text->content).bytes, content);
    free(text->reasoning.items);
    free(text->content.items);
}

static size_t expect(output_stream *stream, const char *reasoning, const char *content,
                     const int32_t *ids, size_t count) {
    output_text text = {0};
    size_t used = output_push(stream, ids, count, &text);
    assert_text(&text, reasoning, content);
    return used;
}

static void expect_end(output_stream *stream, const char *reasoning, const char *content) {
    output_text text = {0};
    output_finish(stream, &text);
    assert_text(&text, reasoning, content);
    output_free(stream);
}

static void characters_come_whole(void **state) {
    output_stream *stream = output_new(*state, &(output_options){0});
    EXPECT(stream, "", "a", 'a', 0xe4, 0xbd);
    EXPECT(stream, "", "你", TOKEN_SPECIAL, TOKEN_COUNT, -1, 0xa0, 0xf0, 0x9f);
    EXPECT(stream, "", "\ufffdb\ufffd", 'b', 0xff, 0xc3);
    expect_end(stream, "", "\ufffd");
}

static void special_tokens_can_be_kept(void **state) {
    output_stream *stream = output_new(*state, &(output_options){.keep_special_tokens = true});
    EXPECT(stream, "", "<|end|></think>", TOKEN_SPECIAL, TOKEN_END_THINK);
    expect_end(stream, "", "");
}

static void a_stop_string_is_held_back_and_cut(void **state) {
    text_view stops[] = {view_of_text(""), view_of_text("xxa"), view_of_text("never")};
    output_options options = {.stops = stops, .stop_count = COUNT_OF(stops)};
    output_stream *stream = output_new(*state, &options);
    EXPECT(stream, "", "1", '1', 'x', 'x');
    EXPECT(stream, "", "x", 'x');
    assert_int_equal(output_stop(stream), -1);
    assert_int_equal(EXPECT(stream, "", "", TOKEN_AB, '2'), 1);
    assert_int_equal(output_stop(stream), 1);
    assert_int_equal(EXPECT(stream, "", "", '3'), 0);
    expect_end(stream, "", "");

    stream = output_new(*state, &options);
    EXPECT(stream, "", "", 'n', 'e');
    expect_end(stream, "", "ne");
}

static void reasoning_is_kept_apart_and_not_stopped(void **state) {
    text_view stop = view_of_text("!");
    output_options options = {.reasoning = REASONING_INSIDE, .stops = &stop, .stop_count = 1};
    output_stream *stream = output_new(*state, &options);
    EXPECT(stream, "!\ufffd", "\n</think>", '!', 0xe4, TOKEN_END_THINK, '\n', TOKEN_END_THINK, '!');
    assert_int_equal(output_reasoning_tokens(stream), 3);
    assert_int_equal(output_stop(stream), 0);
    expect_end(stream, "", "");
}

static void the_model_may_open_its_reasoning(void **state) {
    output_options options = {.reasoning = REASONING_OPTIONAL};
    output_stream *stream = output_new(*state, &options);
    EXPECT(stream, "r\n", "", TOKEN_THINK, '\n', 'r', '\n', TOKEN_END_THINK, '\n');
    EXPECT(stream, "", "c\n", '\n', 'c', '\n');
    assert_int_equal(output_reasoning_tokens(stream), 5);
    expect_end(stream, "", "");

    stream = output_new(*state, &options);
    EXPECT(stream, "", "\n<think>", '\n', TOKEN_THINK);
    assert_int_equal(output_reasoning_tokens(stream), 0);
    expect_end(stream, "", "");

    stream = output_new(*state, &(output_options){.reasoning = REASONING_INSIDE_PADDED});
    EXPECT(stream, "r", "c", 'r', TOKEN_END_THINK, '\n', '\n', 'c');
    expect_end(stream, "", "");
}

// The plain way: decode everything, then look for the first stop string to end.
static int cut_at_stop(byte_array *text, const output_options *options) {
    for (size_t end = 1; end <= text->count; end++) {
        int found = -1;
        size_t longest = 0;
        for (size_t i = 0; i < options->stop_count; i++) {
            text_view stop = options->stops[i];
            if (stop.size > longest && view_ends_with((text_view){text->items, end}, stop.bytes)) {
                found = (int)i;
                longest = stop.size;
            }
        }
        if (found >= 0) {
            text->items[end - longest] = '\0';
            return found;
        }
    }
    return -1;
}

static size_t pick(unsigned *seed, size_t count) {
    return (size_t)rand_r(seed) % count;
}

static void any_cut_gives_the_plain_result(void **state) {
    static const int32_t pool[] = {'a', 'a', 'b', TOKEN_AB, 0xc3, 0xa9, 0xe4, 0xbd, TOKEN_SPECIAL};
    static const char *const words[] = {"aab", "abab", "bab", "baa", "é", "aé", "a\ufffd", "aaaa"};
    unsigned seed = 1;
    int stopped = 0;
    for (int round = 0; round < 20000; round++) {
        int32_t ids[24];
        for (size_t i = 0; i < COUNT_OF(ids); i++)
            ids[i] = pool[pick(&seed, COUNT_OF(pool))];
        text_view stops[3];
        output_options options = {.stops = stops, .stop_count = pick(&seed, 4)};
        for (size_t i = 0; i < options.stop_count; i++)
            stops[i] = view_of_text(words[pick(&seed, COUNT_OF(words))]);

        output_stream *stream = output_new(*state, &options);
        output_text text = {0};
        for (size_t at = 0, count = 0; at < COUNT_OF(ids); at += count) {
            count = 1 + pick(&seed, COUNT_OF(ids) - at) / 3;
            output_push(stream, ids + at, count, &text);
            assert_int_equal(utf8_valid_prefix(view_of_bytes(&text.content)), text.content.count);
        }
        output_finish(stream, &text);

        byte_array plain = {0};
        tokenizer_decode(*state, ids, COUNT_OF(ids), true, &plain);
        assert_int_equal(output_stop(stream), cut_at_stop(&plain, &options));
        assert_text(&text, "", plain.items);
        stopped += output_stop(stream) >= 0;
        free(plain.items);
        output_free(stream);
    }
    assert_in_range(stopped, 2000, 18000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(characters_come_whole),
        cmocka_unit_test(special_tokens_can_be_kept),
        cmocka_unit_test(a_stop_string_is_held_back_and_cut),
        cmocka_unit_test(reasoning_is_kept_apart_and_not_stopped),
        cmocka_unit_test(the_model_may_open_its_reasoning),
        cmocka_unit_test(any_cut_gives_the_plain_result),
    };
    return cmocka_run_group_tests(tests, small_tokenizer_start, small_tokenizer_stop);
}
