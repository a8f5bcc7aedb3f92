// The parts of `shoal bench`.
#pragma once

#include "client/cli/figures.h"
#include "common/run_dir.h"

// What to ask. Request i is line i of the file, round and round, or else random tokens.
typedef struct workload {
    const settings *values;
    json_t *lines; // an array; empty without a file
    uint32_t vocab_size;
    uint64_t seed;
} workload;

shoal_status workload_read(const char *path, json_t *lines);

// The body of an HTTP request, and its route.
json_t *workload_request(const workload *work, size_t index, const char **route);

// Seconds from the arrival of request index - 1 to that of this one.
double workload_pause(const workload *work, size_t index);

// What became of one request. Times are clock_seconds().
typedef struct outcome {
    double arrived; // when it was due, which is before it was sent if it had to wait its turn
    double first_token, last_token;
    int64_t first_tokens; // in the first event
    int64_t input_tokens, cached_tokens, output_tokens;
    char *error; // or NULL
} outcome;

typedef struct load_run {
    size_t requests, concurrency;
    outcome *outcomes; // [requests]
    sample_array gaps; // seconds between one stream's events that hold tokens
    double began, ended;
} load_run;

// Sends the requests over HTTP, and fills in the rest of `run`.
shoal_status bench_load(const workload *work, const run_dir_access *access, load_run *run);

// The figures that docs/profiling.md lists.
json_t *bench_summary(const workload *work, load_run *run, const char *model);
void bench_print(const json_t *summary, const settings *values);
