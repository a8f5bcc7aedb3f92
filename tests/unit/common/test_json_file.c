#include "common/json_file.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

// As a shell's <(...) gives it.
static shoal_status read_from_pipe(const char *text, json_t **object) {
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    assert_int_equal(write(ends[1], text, strlen(text)), strlen(text));
    close(ends[1]);
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", ends[0]);
    shoal_status status = json_path_read(path, object);
    close(ends[0]);
    return status;
}

static void a_pipe_is_read_whole_with_or_without_a_byte_order_mark(void **state) {
    (void)state;
    const char *const texts[] = {"{\"ranks\": 8}", "\xef\xbb\xbf{\"ranks\": 8}\r\n"};
    for (size_t i = 0; i < 2; i++) {
        json_t *object = NULL;
        assert_int_equal(read_from_pipe(texts[i], &object), SHOAL_OK);
        assert_int_equal(json_integer_value(json_object_get(object, "ranks")), 8);
        json_decref(object);
    }
}

static void nothing_else_is_passed_over(void **state) {
    (void)state;
    const char *const texts[] = {"", "\xef{}", "\xef {}", "\xef\xbb{}", "\xef\xbb {}", "abc{}"};
    for (size_t i = 0; i < sizeof texts / sizeof *texts; i++) {
        json_t *object = NULL;
        assert_int_equal(read_from_pipe(texts[i], &object), SHOAL_INVALID_ARGUMENT);
        assert_null(object);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_pipe_is_read_whole_with_or_without_a_byte_order_mark),
        cmocka_unit_test(nothing_else_is_passed_over),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
