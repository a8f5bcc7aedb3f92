#include "coordinator/rpc/stream.h"

#include "proto/wire.h"

#include <stdlib.h>

static ProtobufCBinaryData data_of(const byte_array *bytes) {
    return (ProtobufCBinaryData){bytes->count, (uint8_t *)bytes->items};
}

void rpc_stream_begin(rpc_stream *stream, const Shoal__GenerateRequest *request) {
    for (size_t i = 0; i < request->n_finished_choices; i++)
        stream->is_closed[request->finished_choices[i]] = true;
    for (size_t i = 0; i < stream->runs.count; i++)
        stream->open_count += !stream->is_closed[i];
    stream->owes_prompt_scores = stream->runs.items[0]->terms->scores_prompt;
}

void rpc_stream_pack_opening(const rpc_stream *stream, packed_reply *reply) {
    generation *first = stream->runs.items[0];
    Shoal__GenerateReply opening = SHOAL__GENERATE_REPLY__INIT;
    opening.seed = first->seed;
    opening.offset = (uint32_t)first->read_count;
    opening.request_id = first->label;
    wire_pack(&opening.base, &reply->payload);

    Shoal__GenerateRequest rest = SHOAL__GENERATE_REQUEST__INIT;
    rest.optional_resumed_seed_case = SHOAL__GENERATE_REQUEST__OPTIONAL_RESUMED_SEED_RESUMED_SEED;
    rest.resumed_seed = first->seed;
    rest.request_id = first->label;
    wire_pack(&rest.base, &reply->resume);
}

generation *rpc_stream_next(const rpc_stream *stream) {
    if (generation_unscored(stream->runs.items[0])) // the first chunk has to carry the scores
        return NULL;
    for (size_t i = 0; i < stream->runs.count; i++) {
        generation *run = stream->runs.items[(stream->turn + i) % stream->runs.count];
        if (!stream->is_closed[run->choice] && (generation_unread(run) || run->finish))
            return run;
    }
    return NULL;
}

static void add_tokens(const generation *run, Shoal__GenerateReply *chunk) {
    chunk->choice = run->choice;
    chunk->offset = (uint32_t)run->read_count;
    chunk->ids = generation_unread_ids(run);
    chunk->n_ids = generation_unread(run);
    chunk->text = data_of(&run->text.content);
    chunk->reasoning = data_of(&run->text.reasoning);
    chunk->logprobs = run->scores.logprobs.items;
    chunk->n_logprobs = run->scores.logprobs.count;
    chunk->top_ids = run->scores.top_ids.items;
    chunk->top_logprobs = run->scores.top_logprobs.items;
    chunk->n_top_ids = chunk->n_top_logprobs = run->scores.top_ids.count;
    text_view stop = generation_stop_string(run);
    chunk->stop = (ProtobufCBinaryData){stop.size, (uint8_t *)stop.bytes};
    chunk->finish_reason = run->finish;
}

static void add_calls(const generation *run, wire_arena *arena, Shoal__GenerateReply *chunk) {
    chunk->n_tool_calls = run->text.calls.count;
    if (chunk->n_tool_calls)
        chunk->tool_calls = wire_arena_take(arena, chunk->n_tool_calls, sizeof *chunk->tool_calls);
    for (size_t i = 0; i < chunk->n_tool_calls; i++) {
        const call_piece *piece = &run->text.calls.items[i];
        Shoal__ToolCall *call = chunk->tool_calls[i] =
            wire_new(arena, &shoal__tool_call__descriptor);
        call->index = piece->index;
        call->arguments = data_of(&piece->arguments);
        call->ends = piece->ends;
        if (piece->name.count) {
            call->name = piece->name.items;
            call->id = wire_arena_take(arena, CALL_ID_BYTES, 1);
            generation_call_id(run, piece->index, call->id);
        }
    }
}

static Shoal__PromptScores prompt_scores_of(const generation *run) {
    Shoal__PromptScores scores = SHOAL__PROMPT_SCORES__INIT;
    scores.ids = run->prompt.items;
    scores.n_ids = run->prompt.count;
    scores.logprobs = run->prompt_scores.logprobs.items;
    scores.n_logprobs = run->prompt_scores.logprobs.count;
    scores.top_ids = run->prompt_scores.top_ids.items;
    scores.top_logprobs = run->prompt_scores.top_logprobs.items;
    scores.n_top_ids = scores.n_top_logprobs = run->prompt_scores.top_ids.count;
    return scores;
}

static void pack_resume(const rpc_stream *stream, Shoal__GenerateReply *chunk, wire_arena *arena,
                        byte_array *resume) {
    Shoal__GenerateRequest rest = SHOAL__GENERATE_REQUEST__INIT;
    rest.generated_ids = chunk->ids;
    rest.n_generated_ids = chunk->n_ids;
    if (stream->runs.count > 1) {
        rest.generated_choices = wire_arena_take(arena, chunk->n_ids, sizeof chunk->choice);
        while (rest.n_generated_choices < chunk->n_ids)
            rest.generated_choices[rest.n_generated_choices++] = chunk->choice;
    }
    rest.finished_choices = &chunk->choice;
    rest.n_finished_choices = stream->is_closed[chunk->choice];
    wire_pack(&rest.base, resume);
}

void rpc_stream_pack(rpc_stream *stream, generation *run, packed_reply *reply) {
    wire_arena arena = {0};
    Shoal__GenerateReply chunk = SHOAL__GENERATE_REPLY__INIT;
    Shoal__PromptScores scores;
    Shoal__Usage usage;
    add_tokens(run, &chunk);
    add_calls(run, &arena, &chunk);
    if (stream->owes_prompt_scores) {
        scores = prompt_scores_of(stream->runs.items[0]);
        chunk.prompt_scores = &scores;
    }
    stream->owes_prompt_scores = false;
    stream->turn = run->choice + 1;
    stream->is_closed[run->choice] = run->finish;
    stream->open_count -= stream->is_closed[run->choice];
    if (stream->open_count) {
        pack_resume(stream, &chunk, &arena, &reply->resume);
    } else {
        usage = generations_usage(stream->runs.items, stream->runs.count);
        chunk.usage = &usage;
        reply->resume.count = 0;
    }
    wire_pack(&chunk.base, &reply->payload);
    generation_mark_read(run);
    wire_arena_free(&arena);
}

shoal_status rpc_stream_status(const rpc_stream *stream) {
    for (size_t i = 0; i < stream->runs.count; i++)
        if (stream->runs.items[i]->status != SHOAL_OK)
            return FAIL(stream->runs.items[i]->status, "%s", stream->runs.items[i]->message);
    return SHOAL_OK;
}
