#include "proto/api_keys.h"

#include "common/clock.h"
#include "common/json_file.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LOCK_SECONDS 30.0
#define LOCK_PAUSE_SECONDS 0.01

enum {
    FILE_VERSION = 1
};

static const char usage_name[] = "usage.json";
static const char lock_name[] = "api_keys.lock";

void api_key_hash(const char *text, uint8_t hash[API_KEY_HASH_BYTES]) {
    crypto_hash_sha256(hash, (const uint8_t *)text, strlen(text));
}

void api_key_draw(char text[API_KEY_TEXT_BYTES]) {
    uint8_t bytes[20];
    randombytes_buf(bytes, sizeof bytes);
    int prefix = snprintf(text, API_KEY_TEXT_BYTES, "shoal-");
    sodium_bin2hex(text + prefix, API_KEY_TEXT_BYTES - prefix, bytes, sizeof bytes);
}

shoal_status api_key_name(const char *given, char name[API_KEY_NAME_BYTES]) {
    size_t size = strlen(given);
    bool is_plain = size < API_KEY_NAME_BYTES && isalnum((unsigned char)*given);
    for (size_t i = 0; is_plain && i < size; i++) {
        is_plain = isalnum((unsigned char)given[i]) || strchr("._@-", given[i]);
        name[i] = (char)tolower((unsigned char)given[i]);
    }
    if (!is_plain)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "a key's name is up to %d ASCII letters, digits and . _ @ -, and begins with "
                    "a letter or a digit",
                    API_KEY_NAME_BYTES - 1);
    name[size] = '\0';
    return SHOAL_OK;
}

api_key *api_keys_find(const api_key_list *keys, const char *name) {
    for (size_t i = 0; i < keys->count; i++)
        if (strcmp(keys->items[i].name, name) == 0)
            return &keys->items[i];
    return NULL;
}

// The file's `keys`, an object by name.
static shoal_status read_by_name(const char *folder, const char *name, json_t **by_name) {
    json_t *file = NULL;
    shoal_status status = json_file_read(folder, name, &file);
    if (status == SHOAL_NOT_FOUND) {
        *by_name = json_object();
        return SHOAL_OK;
    }
    TRY(status);
    json_int_t version = json_integer_value(json_object_get(file, "version"));
    json_t *keys = json_object_get(file, "keys");
    if (version != FILE_VERSION)
        status = FAIL(SHOAL_FAILED_PRECONDITION, "%s/%s has version %lld; this Shoal reads %d",
                      folder, name, version, FILE_VERSION);
    else if (!json_is_object(keys))
        status = FAIL(SHOAL_INVALID_ARGUMENT, "%s/%s: `keys` must be an object", folder, name);
    else
        *by_name = json_incref(keys);
    json_decref(file);
    return status;
}

static shoal_status write_by_name(const char *folder, const char *name, json_t *by_name) {
    return json_file_write(folder, name,
                           json_pack("{si sO}", "version", FILE_VERSION, "keys", by_name));
}

static shoal_status read_number(const json_t *object, const char *field, int64_t least,
                                int64_t most, int64_t *number) {
    const json_t *given = json_object_get(object, field);
    *number = json_integer_value(given);
    if (given && (!json_is_integer(given) || *number < least || *number > most))
        return FAIL(SHOAL_INVALID_ARGUMENT, "`%s` must be an integer from %lld to %lld", field,
                    (long long)least, (long long)most);
    return SHOAL_OK;
}

static shoal_status read_key(const char *name, const json_t *object, api_key_list *keys) {
    api_key key = {0};
    TRY(api_key_name(name, key.name));
    if (strcmp(key.name, API_KEY_DEFAULT) == 0 || api_keys_find(keys, key.name))
        return FAIL(SHOAL_INVALID_ARGUMENT, "the name is taken");
    const json_t *hash = json_object_get(object, "sha256");
    if (json_string_length(hash) != 2 * sizeof key.hash ||
        sodium_hex2bin(key.hash, sizeof key.hash, json_string_value(hash), 2 * sizeof key.hash,
                       NULL, NULL, NULL) != 0)
        return FAIL(SHOAL_INVALID_ARGUMENT, "`sha256` must be 64 hexadecimal digits");
    TRY(read_number(object, "created", 0, INT64_MAX, &key.created));
    TRY(read_number(object, "revoked", 0, INT64_MAX, &key.revoked));
    key_limits *limits = &key.limits;
    TRY(read_number(object, "priority", INT32_MIN, INT32_MAX, &limits->priority));
    TRY(read_number(object, "open_requests", 0, INT32_MAX, &limits->open_requests));
    TRY(read_number(object, "requests_per_minute", 0, INT32_MAX, &limits->requests_per_minute));
    TRY(read_number(object, "tokens_per_minute", 0, INT32_MAX, &limits->tokens_per_minute));
    ARRAY_PUSH(keys, key);
    return SHOAL_OK;
}

// Whoever can write the file can let themselves in.
static shoal_status check_owner(const char *folder) {
    char *path = memory_format("%s/%s", folder, API_KEYS_FILE);
    struct stat facts;
    shoal_status status = SHOAL_OK;
    if (stat(path, &facts) == 0 && (facts.st_uid != geteuid() || (facts.st_mode & 022)))
        status = FAIL(SHOAL_PERMISSION_DENIED,
                      "other users can change %s: make it yours with mode 600", path);
    free(path);
    return status;
}

shoal_status api_keys_read(const char *folder, api_key_list *keys) {
    json_t *by_name = NULL;
    TRY(check_owner(folder));
    TRY(read_by_name(folder, API_KEYS_FILE, &by_name));
    shoal_status status = SHOAL_OK;
    if (json_object_size(by_name) > API_KEYS_MOST)
        status = FAIL(SHOAL_INVALID_ARGUMENT, "%s/%s has more than the limit of %d keys", folder,
                      API_KEYS_FILE, API_KEYS_MOST);
    for (void *at = json_object_iter(by_name); at && status == SHOAL_OK;
         at = json_object_iter_next(by_name, at)) {
        const char *name = json_object_iter_key(at);
        if (read_key(name, json_object_iter_value(at), keys) != SHOAL_OK)
            status = FAIL(SHOAL_INVALID_ARGUMENT, "%s/%s, key '%.64s': %s", folder, API_KEYS_FILE,
                          name, status_message());
    }
    json_decref(by_name);
    return status;
}

json_t *key_limits_json(const key_limits *limits) {
    return json_pack("{sI sI sI sI}", "priority", (json_int_t)limits->priority, "open_requests",
                     (json_int_t)limits->open_requests, "requests_per_minute",
                     (json_int_t)limits->requests_per_minute, "tokens_per_minute",
                     (json_int_t)limits->tokens_per_minute);
}

static shoal_status write_keys(const char *folder, const api_key_list *keys) {
    json_t *by_name = json_object();
    for (size_t i = 0; i < keys->count; i++) {
        const api_key *key = &keys->items[i];
        char hash[2 * API_KEY_HASH_BYTES + 1];
        sodium_bin2hex(hash, sizeof hash, key->hash, sizeof key->hash);
        json_t *object = json_pack("{ss sI sI}", "sha256", hash, "created",
                                   (json_int_t)key->created, "revoked", (json_int_t)key->revoked);
        json_object_update_new(object, key_limits_json(&key->limits));
        json_object_set_new(by_name, key->name, object);
    }
    shoal_status status = write_by_name(folder, API_KEYS_FILE, by_name);
    json_decref(by_name);
    return status;
}

static shoal_status wait_for_lock(int lock, const char *path) {
    struct flock whole = {.l_type = F_WRLCK};
    double deadline = clock_seconds() + LOCK_SECONDS;
    while (lock < 0 || fcntl(lock, F_OFD_SETLK, &whole) != 0) {
        if (lock < 0 || (errno != EAGAIN && errno != EACCES))
            return FAIL(SHOAL_FAILED_PRECONDITION, "cannot lock %s: %s", path, strerror(errno));
        if (clock_seconds() > deadline)
            return FAIL(SHOAL_DEADLINE_EXCEEDED, "another `shoal keys` has held %s for %g s", path,
                        LOCK_SECONDS);
        clock_sleep(LOCK_PAUSE_SECONDS);
    }
    return SHOAL_OK;
}

shoal_status api_keys_change(const char *folder,
                             shoal_status (*change)(api_key_list *keys, void *context),
                             void *context) {
    char *path = memory_format("%s/%s", folder, lock_name);
    int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    api_key_list keys = {0};
    shoal_status status = wait_for_lock(lock, path);
    if (status == SHOAL_OK)
        status = api_keys_read(folder, &keys);
    if (status == SHOAL_OK)
        status = change(&keys, context);
    if (status == SHOAL_OK)
        status = write_keys(folder, &keys);
    if (lock >= 0)
        close(lock);
    free(keys.items);
    free(path);
    return status;
}

shoal_status key_usage_read(const char *folder, json_t **by_name) {
    return read_by_name(folder, usage_name, by_name);
}

shoal_status key_usage_write(const char *folder, json_t *by_name) {
    return write_by_name(folder, usage_name, by_name);
}

key_usage key_usage_from_json(const json_t *object) {
    return (key_usage){
        .requests = json_integer_value(json_object_get(object, "requests")),
        .refused = json_integer_value(json_object_get(object, "refused")),
        .prompt_tokens = json_integer_value(json_object_get(object, "prompt_tokens")),
        .cached_tokens = json_integer_value(json_object_get(object, "cached_tokens")),
        .completion_tokens = json_integer_value(json_object_get(object, "completion_tokens"))};
}

json_t *key_usage_json(const key_usage *usage) {
    return json_pack("{sI sI sI sI sI}", "requests", (json_int_t)usage->requests, "refused",
                     (json_int_t)usage->refused, "prompt_tokens", (json_int_t)usage->prompt_tokens,
                     "cached_tokens", (json_int_t)usage->cached_tokens, "completion_tokens",
                     (json_int_t)usage->completion_tokens);
}
