// One completion of one prompt, whichever front end asked for it. It holds all of its tokens, so a
// team holds nothing that cannot be made again.
//
// The router writes and a front end reads. What has not been read piles up here, to be taken in one
// piece: a slow reader costs no more than max_tokens allows, and gets fewer, larger writes.
#pragma once

#include "coordinator/request/account.h"
#include "coordinator/request/prompt.h"
#include "proto/shoal.pb-c.h"
#include "proto/worker.pb-c.h"

enum {
    MAX_STOP_STRINGS = 64,
    MAX_STOP_BYTES = 4096, // of all the stop strings together
    MAX_STOP_IDS = 64,
};
#define UNLIMITED_TOKENS UINT32_MAX

// Borrows its arrays.
typedef struct generation_options {
    sampling_options sampling;
    bool has_seed;
    uint64_t seed;
    uint32_t max_tokens;
    bool max_tokens_must_fit; // in the context; otherwise the context cuts it
    const text_view *stops;
    size_t stop_count;
    const int32_t *stop_ids;
    size_t stop_id_count;
    bool ignore_eos, keep_special_tokens;
    bool logprobs;
    uint32_t top_logprobs;
    int32_t priority;
    const int32_t *resumed_ids; // generated earlier, and read along with their text
    size_t resumed_count;
} generation_options;

typedef ARRAY(float) float_array;

typedef struct generation {
    const served_model *model;
    token_array prompt, stop_ids;
    sampling_options sampling;
    uint64_t seed;
    uint32_t max_tokens, top_count;
    bool max_tokens_must_fit, wants_logprobs;
    int32_t priority;
    account *payer; // NULL until admitted

    token_array ids;   // every token generated, a final stop token included
    size_t read_count; // how many of them have been read
    // For the unread tokens: their text, [unread] and [unread, top_count].
    output_text text;
    float_array logprobs, top_logprobs;
    token_array top_ids;

    // It is over once `finish` or `status` is set.
    Shoal__FinishReason finish;
    shoal_status status;
    char *message;
    uint32_t cached_tokens;

    output_stream *decoder; // NULL without a tokenizer
    uint64_t request_id;    // the router's; 0 until admitted
} generation;

// The model's sampling, and no limit but the context.
generation_options generation_defaults(const served_model *model);

// Checks the request and tokenises the prompt; any thread may call it. On failure *culprit names
// the field at fault.
shoal_status generation_new(const served_model *model, const prompt_source *prompt,
                            const generation_options *options, generation **made,
                            const char **culprit);
// Takes NULL.
void generation_free(generation *run);

// OUT_OF_RANGE, with both counts, if it cannot run in a context of this many tokens.
shoal_status generation_check_context(const generation *run, uint32_t max_context);

// Cuts max_tokens to a context that passed the check, which may leave nothing to generate.
void generation_fit_context(generation *run, uint32_t max_context);

// What a team needs in order to go on from the tokens so far. It borrows from `run`.
Worker__Submit generation_submission(const generation *run);

// Takes a team's output, up to the first stop. Output that does not fit the request fails it.
void generation_accept(generation *run, const Worker__Output *output);

// Ends it with the thread's status message. Text that was held back stays so, for a resumption.
void generation_fail(generation *run, shoal_status status);

static inline bool generation_is_over(const generation *run) {
    return run->finish != SHOAL__FINISH_REASON__FINISH_NONE || run->status != SHOAL_OK;
}

static inline size_t generation_unread(const generation *run) {
    return run->ids.count - run->read_count;
}

static inline int32_t *generation_unread_ids(const generation *run) {
    return run->ids.items + run->read_count;
}

void generation_mark_read(generation *run);

Shoal__Usage generation_usage(const generation *run);
