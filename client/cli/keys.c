// Works on the run directory's files alone, so no cluster need be running.
#include "client/cli/commands.h"
#include "common/json_file.h"
#include "common/numbers.h"
#include "common/run_dir.h"
#include "proto/api_keys.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

typedef struct key_order {
    const settings *values;
    char name[API_KEY_NAME_BYTES];
    char text[API_KEY_TEXT_BYTES]; // of the key that was added, or empty
} key_order;

static bool gives_limits(const settings *values) {
    return values->given[SETTING_priority] || values->given[SETTING_open_requests] ||
           values->given[SETTING_requests_per_minute] || values->given[SETTING_tokens_per_minute];
}

static void take_limits(const settings *values, key_limits *limits) {
    if (values->given[SETTING_priority])
        limits->priority = values->priority;
    if (values->given[SETTING_open_requests])
        limits->open_requests = values->open_requests;
    if (values->given[SETTING_requests_per_minute])
        limits->requests_per_minute = values->requests_per_minute;
    if (values->given[SETTING_tokens_per_minute])
        limits->tokens_per_minute = values->tokens_per_minute;
}

// A revoked name gets a new key, and keeps its limits and usage.
static shoal_status add_key(api_key_list *keys, void *context) {
    key_order *order = context;
    api_key *key = api_keys_find(keys, order->name);
    if (key && !key->revoked)
        return FAIL(SHOAL_ALREADY_EXISTS, "there is a key '%s' already: revoke it to get a new one",
                    order->name);
    if (!key && keys->count == API_KEYS_MOST)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "the limit is %d names, revoked ones included",
                    API_KEYS_MOST);
    if (!key) {
        ARRAY_PUSH(keys, (api_key){0});
        key = &keys->items[keys->count - 1];
        memcpy(key->name, order->name, sizeof key->name);
    }
    api_key_draw(order->text);
    api_key_hash(order->text, key->hash);
    key->created = time(NULL);
    key->revoked = 0;
    take_limits(order->values, &key->limits);
    return SHOAL_OK;
}

// The name is not quoted: it may be a key, pasted in its place.
static shoal_status find_key(const api_key_list *keys, const key_order *order, api_key **key) {
    *key = api_keys_find(keys, order->name);
    return *key ? SHOAL_OK
                : FAIL(SHOAL_NOT_FOUND, "no key has that name; `shoal keys list` shows them");
}

static shoal_status set_limits(api_key_list *keys, void *context) {
    const key_order *order = context;
    api_key *key;
    TRY(find_key(keys, order, &key));
    if (!gives_limits(order->values))
        return FAIL(SHOAL_INVALID_ARGUMENT, "give a priority or a limit to set: see --help");
    take_limits(order->values, &key->limits);
    return SHOAL_OK;
}

static shoal_status revoke_key(api_key_list *keys, void *context) {
    api_key *key;
    TRY(find_key(keys, context, &key));
    if (!key->revoked)
        key->revoked = time(NULL);
    return SHOAL_OK;
}

static json_t *describe_key(const api_key *key, const key_usage *usage) {
    json_t *object = json_pack(
        "{ss ss so so}", "name", key->name, "state", key->revoked ? "revoked" : "active", "created",
        key->created ? json_integer(key->created) : json_null(), "usage", key_usage_json(usage));
    json_object_update_new(object, key_limits_json(&key->limits));
    return object;
}

static void print_limit(int64_t limit) {
    if (limit)
        printf(" %12" PRId64, limit);
    else
        printf(" %12s", "-");
}

static void print_key(const api_key *key, const key_usage *usage, int name_width) {
    printf("%-*s  %-7s %8" PRId64, name_width, key->name, key->revoked ? "revoked" : "active",
           key->limits.priority);
    print_limit(key->limits.open_requests);
    print_limit(key->limits.requests_per_minute);
    print_limit(key->limits.tokens_per_minute);
    printf(" %9" PRId64 " %8" PRId64 " %12" PRId64 " %12" PRId64 "\n", usage->requests,
           usage->refused, usage->prompt_tokens, usage->completion_tokens);
}

static void show_keys(const api_key_list *keys, const json_t *used, bool as_json) {
    static const api_key own = {.name = API_KEY_DEFAULT};
    int width = (int)strlen(own.name);
    for (size_t i = 0; i < keys->count; i++)
        width = MAX(width, (int)strlen(keys->items[i].name));
    if (!as_json)
        printf("%-*s  %-7s %8s %12s %12s %12s %9s %8s %12s %12s\n", width, "name", "state",
               "priority", "open at most", "requests/min", "tokens/min", "requests", "refused",
               "tokens in", "tokens out");
    json_t *list = json_array();
    for (size_t i = 0; i <= keys->count; i++) {
        const api_key *key = i ? &keys->items[i - 1] : &own;
        key_usage usage = key_usage_from_json(json_object_get(used, key->name));
        if (as_json)
            json_array_append_new(list, describe_key(key, &usage));
        else
            print_key(key, &usage, width);
    }
    json_t *whole = json_pack("{so}", "keys", list);
    if (as_json) {
        json_dumpf(whole, stdout, JSON_INDENT(2));
        putchar('\n');
    }
    json_decref(whole);
}

static shoal_status list_keys(const settings *values) {
    if (values->argument_count > 1)
        return FAIL(SHOAL_INVALID_ARGUMENT, "list takes no name");
    char *folder;
    TRY(run_dir_choose(values->run_dir, &folder));
    api_key_list keys = {0};
    json_t *used = NULL;
    shoal_status status = api_keys_read(folder, &keys);
    if (status == SHOAL_OK)
        status = key_usage_read(folder, &used);
    if (status == SHOAL_OK)
        show_keys(&keys, used, values->json);
    json_decref(used);
    free(keys.items);
    free(folder);
    return status;
}

static shoal_status share_address(const settings *values) {
    if (values->argument_count > 1)
        return FAIL(SHOAL_INVALID_ARGUMENT, "share takes no name: one file serves every key");
    char *folder, *text = NULL;
    TRY(run_dir_choose(values->run_dir, &folder));
    shoal_status status = run_dir_share(folder, &text);
    if (status == SHOAL_OK)
        puts(text);
    free(text);
    free(folder);
    return status;
}

static shoal_status change_keys(const settings *values,
                                shoal_status (*change)(api_key_list *, void *)) {
    if (values->argument_count < 2)
        return FAIL(SHOAL_INVALID_ARGUMENT, "give the key's name");
    key_order order = {.values = values};
    TRY(api_key_name(values->arguments[1], order.name));
    if (strcmp(order.name, API_KEY_DEFAULT) == 0)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "'%s' is the cluster's own key, which has no limits; to replace it, remove "
                    "keys.json between runs",
                    order.name);
    char *folder;
    TRY(run_dir_make(values->run_dir, &folder));
    shoal_status status = api_keys_change(folder, change, &order);
    free(folder);
    if (status == SHOAL_OK && *order.text && values->json)
        json_print(json_pack("{ss ss}", "name", order.name, "key", order.text));
    else if (status == SHOAL_OK && *order.text)
        puts(order.text);
    return status;
}

static shoal_status manage_keys(const settings *values) {
    const char *action = values->argument_count ? values->arguments[0] : "";
    if (strcasecmp(action, "list") == 0)
        return list_keys(values);
    if (strcasecmp(action, "add") == 0)
        return change_keys(values, add_key);
    if (strcasecmp(action, "set") == 0)
        return change_keys(values, set_limits);
    if (strcasecmp(action, "revoke") == 0)
        return change_keys(values, revoke_key);
    if (strcasecmp(action, "share") == 0)
        return share_address(values);
    return FAIL(SHOAL_INVALID_ARGUMENT, "say add, set, list, revoke or share: see --help");
}

const command keys_command = {
    .name = "keys",
    .summary = "Add, list and revoke named API keys, each with its limits and usage.",
    .user = FOR_KEYS,
    .usage =
        "usage: shoal keys add NAME [limits]     prints the new key, this once\n"
        "       shoal keys set NAME limits\n"
        "       shoal keys list [--json]\n"
        "       shoal keys revoke NAME\n"
        "       shoal keys share                 prints a cluster.json for the keys' holders\n\n"
        "A running cluster takes a change at its next request.\n\n"
        "  shoal keys add nightly --priority 10 --open-requests 64",
    .actions = "add|set|list|revoke|share",
    .most_arguments = 2,
    .run = manage_keys,
};
