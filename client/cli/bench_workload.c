// The requests of a benchmark, and when they arrive. Both follow from the seed.
#include "client/cli/bench.h"

#include "common/json_fields.h"
#include "common/numbers.h"
#include "common/text_file.h"

#include <math.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_FILE_MEBIBYTES = 256,
    MOST_TOKENS = 1 << 22,
};

typedef enum random_use {
    FOR_PROMPT,
    FOR_ARRIVAL
} random_use;

static shoal_status check_line(const json_t *line) {
    if (!json_is_object(line))
        return FAIL(SHOAL_INVALID_ARGUMENT, "it is not a JSON object");
    const json_t *length = json_object_get(line, "input_tokens");
    if (!!length + !!json_object_get(line, "prompt") + !!json_object_get(line, "messages") != 1)
        return FAIL(SHOAL_INVALID_ARGUMENT, "it needs one of prompt, messages and input_tokens");
    double tokens = json_number_value(length);
    if (length && (tokens < 1 || tokens > MOST_TOKENS || tokens != floor(tokens)))
        return FAIL(SHOAL_INVALID_ARGUMENT, "input_tokens must be a whole number from 1 to %d",
                    MOST_TOKENS);
    const json_t *first = json_array_get(json_object_get(line, "prompt"), 0);
    if ((first && !json_is_integer(first)) || figure(line, "n") > 1)
        return FAIL(SHOAL_INVALID_ARGUMENT, "it asks for more than one answer");
    return SHOAL_OK;
}

static shoal_status parse_line(char *text, void *lines) {
    json_error_t error;
    json_t *line = json_loads(text, JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);
    if (!line)
        return FAIL(SHOAL_INVALID_ARGUMENT, "%s", error.text);
    json_array_append_new(lines, line);
    return check_line(line);
}

shoal_status workload_read(const char *path, json_t *lines) {
    TRY(text_file_read(path, MOST_FILE_MEBIBYTES, parse_line, lines));
    if (!json_array_size(lines))
        return FAIL(SHOAL_INVALID_ARGUMENT, "%s holds no request", path);
    return SHOAL_OK;
}

static void draw(const workload *work, size_t index, random_use use, uint32_t *words,
                 size_t count) {
    uint64_t key[randombytes_SEEDBYTES / sizeof(uint64_t)] = {work->seed, index, use};
    randombytes_buf_deterministic(words, count * sizeof *words, (const unsigned char *)key);
}

static json_t *random_prompt(const workload *work, size_t index, size_t length) {
    uint32_t *words = NEW(uint32_t, length);
    draw(work, index, FOR_PROMPT, words, length);
    json_t *ids = json_array();
    for (size_t i = 0; i < length; i++)
        json_array_append_new(ids, json_integer(words[i] % work->vocab_size));
    free(words);
    return ids;
}

json_t *workload_request(const workload *work, size_t index, const char **route) {
    const settings *values = work->values;
    size_t lines = json_array_size(work->lines);
    json_t *body =
        json_pack("{sI sb sI}", "max_tokens", (json_int_t)values->output_tokens, "ignore_eos", true,
                  "seed", (json_int_t)((work->seed + index) & INT64_MAX));
    if (values->temperature >= 0)
        json_object_set_new(body, "temperature", json_real(values->temperature));
    if (lines)
        json_object_update(body, json_array_get(work->lines, index % lines));
    size_t length = lines ? (size_t)figure(body, "input_tokens") : (size_t)values->input_tokens;
    json_object_del(body, "input_tokens");
    if (length)
        json_object_set_new(body, "prompt", random_prompt(work, index, length));
    json_object_update_new(body, json_pack("{sb s{sb}}", "stream", true, "stream_options",
                                           "continuous_usage_stats", true));
    *route = json_object_get(body, "messages") ? "/v1/chat/completions" : "/v1/completions";
    return body;
}

double workload_pause(const workload *work, size_t index) {
    uint32_t word;
    draw(work, index, FOR_ARRIVAL, &word, 1);
    return index ? -log((word + 0.5) / 0x1p32) / work->values->rate : 0;
}
