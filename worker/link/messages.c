#include "worker/link/messages.h"

_Static_assert((int)SAMPLE_MAX_TOP >= (int)WIRE_MAX_TOP_LOGPROBS, "a sample must fill a message");
_Static_assert((int)MOST_BIASES >= (int)WIRE_MAX_BIASES, "a sequence must hold its biases");
_Static_assert((int)ROLE_DECODE == (int)WORKER__ROLE__ROLE_DECODE &&
                   (int)HANDOVER_FAILED == (int)WORKER__HANDOVER_STAGE__HANDOVER_FAILED,
               "these go by number");

static void append_bytes(byte_array *bytes, ProtobufCBinaryData field) {
    if (field.len)
        bytes_append(bytes, field.data, field.len);
}

request request_from_submit(const Worker__Submit *submit, uint64_t epoch) {
    request asked = {.id = submit->request_id,
                     .epoch = epoch,
                     .prompt_length = (int64_t)submit->n_prompt_ids,
                     .max_tokens = submit->max_tokens,
                     .seed = submit->seed,
                     .temperature = submit->temperature,
                     .top_p = submit->top_p,
                     .top_k = submit->top_k,
                     .min_p = submit->min_p,
                     .repetition_penalty =
                         submit->repetition_penalty == 1 ? 0 : submit->repetition_penalty,
                     .frequency_penalty = submit->frequency_penalty,
                     .presence_penalty = submit->presence_penalty,
                     .min_tokens = submit->min_tokens,
                     .score_from = submit->score_from,
                     .top_count = submit->logprobs ? submit->top_logprobs : 0,
                     .logprobs = submit->logprobs,
                     .background = submit->background,
                     .lends = submit->lends,
                     .send_away_from = submit->send_away_from,
                     .account = submit->account,
                     .account_priority = submit->account_priority,
                     .priority = submit->priority};
    tokens_append(&asked.tokens, submit->prompt_ids, submit->n_prompt_ids);
    tokens_append(&asked.tokens, submit->generated_ids, submit->n_generated_ids);
    tokens_append(&asked.stop_tokens, submit->stop_token_ids, submit->n_stop_token_ids);
    tokens_append(&asked.biased_tokens, submit->bias_ids, submit->n_bias_ids);
    for (size_t i = 0; i < submit->n_bias_values; i++)
        ARRAY_PUSH(&asked.biases, submit->bias_values[i]);
    append_bytes(&asked.grammar, submit->grammar);
    append_bytes(&asked.salt, submit->cache_salt);
    append_bytes(&asked.offer, submit->offer);
    return asked;
}

static token_texts texts_from_message(const Worker__Vocabulary *vocabulary) {
    token_texts texts = {0};
    for (size_t i = 0; i < vocabulary->n_sizes; i++)
        ARRAY_PUSH(&texts.sizes, vocabulary->sizes[i]);
    append_bytes(&texts.bytes, vocabulary->texts);
    return texts;
}

static profile_order order_from_message(const Worker__ProfileOrder *order) {
    return (profile_order){.id = order->id,
                           .steps = (int)order->steps,
                           .decoding = (int)order->decoding,
                           .wait = order->wait_seconds,
                           .most_bytes = order->most_bytes};
}

bool command_from_message(const Worker__ToTeam *message, link_command *command) {
    switch (message->body_case) {
    case WORKER__TO_TEAM__BODY_SUBMIT:
        *command = (link_command){COMMAND_SUBMIT,
                                  .asked = request_from_submit(message->submit, message->epoch)};
        return true;
    case WORKER__TO_TEAM__BODY_CANCEL:
        *command = (link_command){COMMAND_CANCEL, .asked.id = message->cancel->request_id};
        return true;
    case WORKER__TO_TEAM__BODY_PROFILE:
        *command = (link_command){COMMAND_PROFILE, .profile = order_from_message(message->profile)};
        return true;
    case WORKER__TO_TEAM__BODY_VOCABULARY:
        *command =
            (link_command){COMMAND_VOCABULARY, .texts = texts_from_message(message->vocabulary)};
        return true;
    case WORKER__TO_TEAM__BODY_VIDEO_JOB:
        *command = (link_command){COMMAND_VIDEO_JOB,
                                  .video = {.id = message->video_job->id, .epoch = message->epoch}};
        wire_pack(&message->video_job->base, &command->video.job);
        return true;
    case WORKER__TO_TEAM__BODY_VIDEO_TAKEN:
        *command = (link_command){COMMAND_VIDEO_TAKEN,
                                  .video = {.id = message->video_taken->job_id,
                                            .taken_bytes = message->video_taken->bytes}};
        return true;
    default:
        return false;
    }
}

Worker__Register *registration_message(wire_arena *arena, const team_identity *team,
                                       const engine_limits *limits) {
    Worker__Register *message = wire_new(arena, &worker__register__descriptor);
    message->group_id = (char *)team->group_id;
    message->team_index = (uint32_t)team->team_index;
    message->tp = (uint32_t)team->layout.tp;
    message->dp = (uint32_t)team->layout.dp;
    message->pp = (uint32_t)team->layout.pp;
    message->device = (char *)team->device;
    message->precision = (char *)team->precision;
    message->model_name = (char *)team->model_name;
    message->model_path = (char *)team->model_path;
    message->model_type = (char *)team->model_type;
    message->vocab_size = (uint32_t)team->vocab_size;
    message->checkpoint = team->checkpoint;
    message->video = team->video;
    message->role = (Worker__Role)team->role;
    message->state_format = team->state_format;
    if (limits) {
        message->reuses_prefixes = limits->cache.reuses_prefixes;
        message->ready = true;
        message->max_context = (uint32_t)limits->max_context;
        message->max_sequences = (uint32_t)limits->slots;
        message->page_tokens = (uint32_t)limits->cache.page_tokens;
        message->total_pages = (uint32_t)limits->cache.pages;
        message->host_pages = (uint32_t)limits->cache.host_blocks[BLOCK_PAGE];
    }
    message->n_ranks = (size_t)message->tp * message->pp;
    message->ranks = wire_arena_take(arena, message->n_ranks, sizeof *message->ranks);
    for (size_t i = 0; i < message->n_ranks; i++) {
        rank_seat seat = layout_nth_of_team(team->layout, team->team_index, (int)i);
        int rank = layout_job_rank(team->layout, seat);
        Worker__Rank *member = message->ranks[i] = wire_new(arena, &worker__rank__descriptor);
        member->rank = (uint32_t)rank;
        member->stage = (uint32_t)seat.stage;
        member->host = (char *)team->ranks[rank].host;
        member->pid = (uint32_t)team->ranks[rank].pid;
        member->device = (char *)team->ranks[rank].device;
    }
    return message;
}

Worker__Heartbeat heartbeat_message(scheduler_load load, tier_counts tiers) {
    Worker__Heartbeat beat = WORKER__HEARTBEAT__INIT;
    beat.step = load.steps;
    beat.running = (uint32_t)load.running;
    beat.waiting = (uint32_t)load.waiting;
    beat.free_pages = (uint32_t)load.free_pages;
    beat.preemptions = load.preemptions;
    beat.spills = load.spills;
    beat.rounds = load.rounds;
    beat.drafted = load.drafted;
    beat.accepted = load.accepted;
    beat.fetches = load.fetches;
    const cache_counts *experts = &tiers.cache;
    beat.expert_hits = experts->hits;
    beat.experts_fetched = experts->fetched;
    beat.experts_computed = experts->computed;
    beat.experts_admitted = experts->admitted;
    beat.experts_streamed = tiers.streamed;
    beat.expert_bytes = tiers.record_bytes;
    beat.fetch_nanoseconds = experts->fetch_nanoseconds;
    beat.lane_nanoseconds = experts->lane_nanoseconds;
    return beat;
}

static void fill_output(Worker__Output *output, request_event *event) {
    static const Worker__Finish finishes[] = {
        [FINISH_NOT_YET] = WORKER__FINISH__FINISH_NONE,
        [FINISH_STOP] = WORKER__FINISH__FINISH_STOP,
        [FINISH_LENGTH] = WORKER__FINISH__FINISH_LENGTH,
        [FINISH_ERROR] = WORKER__FINISH__FINISH_ERROR,
    };
    worker__output__init(output);
    output->request_id = event->id;
    output->offset = (uint32_t)event->offset;
    output->finish = finishes[event->finish];
    output->cached_tokens = (uint32_t)event->cached_tokens;
    output->status = event->status;
    output->message = event->message;
    if (!event->has_token)
        return;
    output->n_ids = 1;
    output->ids = &event->sample.token;
    output->n_logprobs = event->logprobs;
    output->logprobs = &event->sample.logprob;
    output->n_top_ids = output->n_top_logprobs = (size_t)event->top_count;
    output->top_ids = event->sample.top_tokens;
    output->top_logprobs = event->sample.top_logprobs;
}

// The scores of one prompt with which these events begin go in one output. Gives their number.
static size_t fill_scores(wire_arena *arena, Worker__Output *output, const request_event *events,
                          size_t most) {
    size_t count = 1, top = (size_t)events->top_count;
    while (count < most && events[count].id == events->id && events[count].epoch == events->epoch &&
           events[count].scored_position == events->scored_position + (int)count)
        count++;
    output->prompt_offset = (uint32_t)events->scored_position;
    output->n_prompt_logprobs = count;
    output->n_prompt_top_ids = output->n_prompt_top_logprobs = count * top;
    output->prompt_logprobs = wire_arena_take(arena, count, sizeof(float));
    output->prompt_top_ids = wire_arena_take(arena, count * top, sizeof(int32_t));
    output->prompt_top_logprobs = wire_arena_take(arena, count * top, sizeof(float));
    for (size_t i = 0; i < count; i++) {
        output->prompt_logprobs[i] = events[i].sample.logprob;
        for (size_t place = 0; place < top; place++) {
            output->prompt_top_ids[i * top + place] = events[i].sample.top_tokens[place];
            output->prompt_top_logprobs[i * top + place] = events[i].sample.top_logprobs[place];
        }
    }
    return count;
}

Worker__Outputs *outputs_message(wire_arena *arena, event_list *events, uint64_t epoch) {
    Worker__Outputs *message = wire_new(arena, &worker__outputs__descriptor);
    message->outputs = wire_arena_take(arena, events->count, sizeof *message->outputs);
    for (size_t i = 0; i < events->count; i++) {
        if (events->items[i].epoch != epoch)
            continue;
        Worker__Output *output = wire_arena_take(arena, 1, sizeof *output);
        fill_output(output, &events->items[i]);
        if (events->items[i].scored_position)
            i += fill_scores(arena, output, &events->items[i], events->count - i) - 1;
        message->outputs[message->n_outputs++] = output;
    }
    return message;
}

Worker__Handover *handover_message(wire_arena *arena, handover_news *news) {
    Worker__Handover *message = wire_new(arena, &worker__handover__descriptor);
    message->request_id = news->id;
    message->stage = (Worker__HandoverStage)news->stage;
    message->offer = (ProtobufCBinaryData){news->offer.count, (uint8_t *)news->offer.items};
    message->tokens = (uint32_t)news->tokens;
    message->bytes = news->bytes;
    message->seconds = news->seconds;
    message->failure = news->failure;
    return message;
}
