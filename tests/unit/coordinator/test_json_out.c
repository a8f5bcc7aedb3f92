#include "coordinator/http/json_out.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#define ASSERT_WRITES(expected, function, ...)                                                     \
    do {                                                                                           \
        byte_array out = {0};                                                                      \
        function(&out, __VA_ARGS__);                                                               \
        assert_string_equal(out.items, expected);                                                  \
        free(out.items);                                                                           \
    } while (0)

static uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32);
}

static void strings_parse_back_to_themselves(void **state) {
    (void)state;
    static const char *const pieces[] = {
        "",  "a", "\"", "\\",       "\n",           "\r",           "\x1f", "\x7f",
        "é", "±", "€",  "\xc2\x85", "\xe2\x80\xa8", "\xe2\x80\xa9", "🐟"};
    uint64_t seed = 1;
    for (int round = 0; round < 2000; round++) {
        byte_array text = {0};
        byte_array out = {0};
        for (uint32_t left = 1 + next_random(&seed) % 12; left; left--) {
            const char *piece = pieces[next_random(&seed) % (sizeof pieces / sizeof *pieces)];
            bytes_append(&text, piece, *piece ? strlen(piece) : 1);
        }
        put_string(&out, text.items, text.count);
        json_t *parsed = json_loadb(out.items, out.count, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
        assert_true(view_equals(view_of_json(parsed), view_of_bytes(&text)));
        json_decref(parsed);
        free(text.items);
        free(out.items);
    }
}

static void nothing_in_a_string_ends_a_line(void **state) {
    (void)state;
    ASSERT_WRITES("\"\\n\\u000d\\u0085\\u2028\\u2029…\"", put_text,
                  "\n\r\xc2\x85\xe2\x80\xa8\xe2\x80\xa9…");
}

static void bad_bytes_are_replaced(void **state) {
    (void)state;
    ASSERT_WRITES("\"z\xef\xbf\xbdz\xef\xbf\xbd\"", put_text, "z\xffz\xe2");
}

static void integers_at_the_edges(void **state) {
    (void)state;
    ASSERT_WRITES("0", put_integer, 0);
    ASSERT_WRITES("9223372036854775807", put_integer, INT64_MAX);
    ASSERT_WRITES("-9223372036854775808", put_integer, INT64_MIN);
}

static void logprobs_keep_every_bit(void **state) {
    (void)state;
    uint64_t seed = 2;
    for (int round = 0; round < 10000; round++) {
        float value = -ldexpf((float)next_random(&seed), -(int)(20 + next_random(&seed) % 60));
        byte_array out = {0};
        put_logprob(&out, value);
        assert_true((float)strtod(out.items, NULL) == value);
        free(out.items);
    }
    ASSERT_WRITES("0.0", put_logprob, 0);
    ASSERT_WRITES("-9999.0", put_logprob, -INFINITY);
    ASSERT_WRITES("-9999.0", put_logprob, NAN);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(strings_parse_back_to_themselves),
        cmocka_unit_test(nothing_in_a_string_ends_a_line),
        cmocka_unit_test(bad_bytes_are_replaced),
        cmocka_unit_test(integers_at_the_edges),
        cmocka_unit_test(logprobs_keep_every_bit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
