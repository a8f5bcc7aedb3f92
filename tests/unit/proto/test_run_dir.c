#include "common/run_dir.h"

#include "common/memory.h"

#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#define KEY "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

static const run_dir_access example = {.endpoint = "tcp://node:1",
                                       .server_key = KEY,
                                       .secret_key = KEY,
                                       .http = "http://node:2",
                                       .api_key = "shoal-key"};

// Each test works in a folder of its own, with the run directory at a/run.
static int set_up(void **state) {
    char *folder = *state = memory_format("/tmp/shoal-run-XXXXXX");
    return mkdtemp(folder) ? chdir(folder) : -1;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts;
    (void)kind;
    (void)walk;
    return remove(path);
}

static int tear_down(void **state) {
    int result = chdir("/") || nftw(*state, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

static unsigned mode_of(const char *path) {
    struct stat facts;
    assert_int_equal(stat(path, &facts), 0);
    return facts.st_mode & 0777;
}

static void write_private(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
    chmod(path, 0600);
}

static void files_are_private_and_last_as_long_as_the_claim(void **state) {
    (void)state;
    run_dir *dir = NULL;
    run_dir_keys keys;
    run_dir_access access;
    assert_int_equal(run_dir_claim("a/run", &dir, &keys), SHOAL_OK);
    assert_int_equal(run_dir_publish(dir, RUN_DIR_WORKERS, &example), SHOAL_OK);
    assert_int_equal(run_dir_read("a/run", RUN_DIR_WORKERS, &access), SHOAL_OK);
    assert_string_equal(access.api_key, "");
    assert_int_equal(run_dir_read("a/run", RUN_DIR_CLIENTS, &access), SHOAL_UNAVAILABLE);
    assert_int_equal(run_dir_publish(dir, RUN_DIR_CLIENTS, &example), SHOAL_OK);
    assert_int_equal(run_dir_read("a/run", RUN_DIR_CLIENTS, &access), SHOAL_OK);
    assert_memory_equal(&access, &example, sizeof access);
    assert_int_equal(mode_of("a/run"), 0700);
    assert_int_equal(mode_of("a/run/keys.json"), 0600);
    assert_int_equal(mode_of("a/run/cluster.json"), 0600);
    assert_int_equal(mode_of("a/run/workers.json"), 0600);

    run_dir *second = NULL;
    assert_int_equal(run_dir_claim("a/run", &second, &keys), SHOAL_ALREADY_EXISTS);
    assert_int_equal(run_dir_read("a/run", RUN_DIR_CLIENTS, &access), SHOAL_OK);
    run_dir_release(dir);
    assert_int_equal(run_dir_read("a/run", RUN_DIR_CLIENTS, &access), SHOAL_UNAVAILABLE);
}

static void keys_differ_and_survive_a_restart(void **state) {
    (void)state;
    run_dir_keys keys[2] = {0};
    for (int i = 0; i < 2; i++) {
        run_dir *dir = NULL;
        assert_int_equal(run_dir_claim("a/run", &dir, &keys[i]), SHOAL_OK);
        run_dir_release(dir);
    }
    assert_memory_equal(&keys[0], &keys[1], sizeof keys[0]);
    assert_string_not_equal(keys[0].roles[RUN_DIR_CLIENTS], keys[0].roles[RUN_DIR_WORKERS]);

    run_dir *dir = NULL;
    chmod("a/run/keys.json", 0644);
    assert_int_equal(run_dir_claim("a/run", &dir, keys), SHOAL_PERMISSION_DENIED);
}

static void a_dead_coordinators_file_is_stale(void **state) {
    (void)state;
    run_dir *dir = NULL;
    run_dir_keys keys;
    pid_t child = fork();
    if (child == 0)
        _exit(run_dir_claim("a/run", &dir, &keys) ||
              run_dir_publish(dir, RUN_DIR_CLIENTS, &example));
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
    assert_int_equal(run_dir_read("a/run", RUN_DIR_CLIENTS, &(run_dir_access){0}),
                     SHOAL_UNAVAILABLE);
    assert_non_null(strstr(status_message(), "no longer running"));
    assert_int_equal(run_dir_claim("a/run", &dir, &keys), SHOAL_OK);
    assert_int_not_equal(access("a/run/cluster.json", F_OK), 0);
    run_dir_release(dir);
}

// The text pins the stored form, which later releases must go on reading.
static void version_1_keys_as_an_editor_saves_them(void **state) {
    (void)state;
    run_dir *dir = NULL;
    run_dir_keys keys;
    write_private("keys.json", "\xef\xbb\xbf{\"version\": 1, \"server\": \"" KEY "\",\r\n"
                               "\"client\": \"" KEY "\", \"worker\": \"" KEY "\",\r\n"
                               "\"api_key\": \"mine\"}\r\n\r\n");
    assert_int_equal(run_dir_claim(".", &dir, &keys), SHOAL_OK);
    assert_string_equal(keys.api_key, "mine");
    run_dir_release(dir);

    write_private("keys.json", "{\"version\": 2}");
    assert_int_equal(run_dir_claim(".", &dir, &keys), SHOAL_FAILED_PRECONDITION);
    assert_non_null(strstr(status_message(), "version 2"));
    write_private("keys.json", "{\"version\": 1, \"server\": \"12\"}");
    assert_int_equal(run_dir_claim(".", &dir, &keys), SHOAL_INVALID_ARGUMENT);
    assert_non_null(strstr(status_message(), "`server`"));
}

static void assert_chosen(const char *given, const char *expected) {
    char *path = NULL;
    assert_int_equal(run_dir_choose(given, &path), SHOAL_OK);
    assert_string_equal(path, expected);
    free(path);
}

static void the_order_of_choice(void **state) {
    (void)state;
    unsetenv("SHOAL_RUN_DIR");
    unsetenv("XDG_STATE_HOME");
    setenv("HOME", "/home/u", 1);
    assert_chosen(NULL, "/home/u/.local/state/shoal/run");
    setenv("XDG_STATE_HOME", "/state", 1);
    assert_chosen("", "/state/shoal/run");
    setenv("SHOAL_RUN_DIR", "/named", 1);
    assert_chosen(NULL, "/named");
    assert_chosen("given", "given");
}

int main(void) {
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(files_are_private_and_last_as_long_as_the_claim),
        TEST(keys_differ_and_survive_a_restart),
        TEST(a_dead_coordinators_file_is_stale),
        TEST(version_1_keys_as_an_editor_saves_them),
        TEST(the_order_of_choice),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
