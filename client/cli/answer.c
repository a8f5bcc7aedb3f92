#include "client/cli/answer.h"

#include "client/cli/remote.h"
#include "common/json_file.h"
#include "proto/message_json.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum {
    INTERRUPT_CHECK_MS = 200
};

typedef struct answer {
    byte_array text, reasoning;
    json_t *ids, *usage;
    uint64_t seed;
    Shoal__FinishReason finish_reason;
} answer;

static volatile sig_atomic_t interrupted;

static ProtobufCBinaryData view(const byte_array *bytes) {
    return (ProtobufCBinaryData){bytes->count, (uint8_t *)bytes->items};
}

static ProtobufCBinaryData copy(const byte_array *bytes) {
    byte_array made = {0};
    bytes_append(&made, bytes->items, bytes->count);
    return view(&made);
}

conversation conversation_start(const settings *values) {
    conversation turns = {0};
    if (values->system)
        conversation_add(&turns, "system",
                         &(byte_array){(char *)values->system, strlen(values->system), 0});
    return turns;
}

void conversation_add(conversation *turns, const char *role, const byte_array *content) {
    Shoal__ChatMessage *message = NEW(Shoal__ChatMessage, 1);
    shoal__chat_message__init(message);
    message->role = (char *)role;
    message->content = copy(content);
    ARRAY_PUSH(turns, message);
}

void conversation_drop_last(conversation *turns) {
    Shoal__ChatMessage *message = turns->items[--turns->count];
    free(message->content.data);
    free(message->reasoning.data);
    free(message);
}

void conversation_free(conversation *turns) {
    while (turns->count > 0)
        conversation_drop_last(turns);
    free(turns->items);
}

void tidy_typed_text(byte_array *text) {
    size_t kept = 0, from = text->count >= 3 && memcmp(text->items, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    for (; from < text->count; from++) {
        if (text->items[from] == '\n' && kept > 0 && text->items[kept - 1] == '\r')
            kept--;
        text->items[kept++] = text->items[from];
    }
    while (kept > 0 && text->items[kept - 1] == '\n')
        kept--;
    text->count = kept;
    bytes_append(text, "", 0);
}

// What the user did not give is left to the model's own defaults.
static Shoal__Sampling chosen_sampling(const settings *values) {
    Shoal__Sampling sampling = SHOAL__SAMPLING__INIT;
    sampling.temperature = (float)values->temperature;
    sampling.top_p = (float)values->top_p;
    sampling.top_k = (uint32_t)values->top_k;
    sampling.seed = (uint64_t)values->seed;
    if (values->given[SETTING_temperature])
        sampling.optional_temperature_case = SHOAL__SAMPLING__OPTIONAL_TEMPERATURE_TEMPERATURE;
    if (values->given[SETTING_top_p])
        sampling.optional_top_p_case = SHOAL__SAMPLING__OPTIONAL_TOP_P_TOP_P;
    if (values->given[SETTING_top_k])
        sampling.optional_top_k_case = SHOAL__SAMPLING__OPTIONAL_TOP_K_TOP_K;
    if (values->given[SETTING_seed])
        sampling.optional_seed_case = SHOAL__SAMPLING__OPTIONAL_SEED_SEED;
    return sampling;
}

static shoal_call *start_call(shoal_channel *channel, const settings *values,
                              Shoal__Prompt *prompt) {
    Shoal__Sampling sampling = chosen_sampling(values);
    ProtobufCBinaryData stop = {values->stop ? strlen(values->stop) : 0, (uint8_t *)values->stop};
    Shoal__GenerateRequest request = SHOAL__GENERATE_REQUEST__INIT;
    request.prompt = prompt;
    request.sampling = &sampling;
    request.max_tokens = (uint32_t)values->max_tokens;
    request.n_stop = values->stop != NULL;
    request.stop = &stop;
    shoal_call *call = shoal_call_new(channel, values->timeout);
    shoal_generate(call, &request);
    return call;
}

static void gather(answer *whole, const Shoal__GenerateReply *reply, bool first) {
    if (first)
        whole->seed = reply->seed;
    bytes_append(&whole->text, reply->text.data, reply->text.len);
    bytes_append(&whole->reasoning, reply->reasoning.data, reply->reasoning.len);
    for (size_t index = 0; index < reply->n_ids; index++)
        json_array_append_new(whole->ids, json_integer(reply->ids[index]));
    whole->finish_reason = reply->finish_reason;
    if (reply->usage && !whole->usage)
        whole->usage = message_json(&reply->usage->base);
}

// `before` is the answer without this reply. False if the output cannot be written.
static bool print_reply(const answer *before, const Shoal__GenerateReply *reply) {
    if (reply->reasoning.len > 0)
        fwrite(reply->reasoning.data, 1, reply->reasoning.len, stderr);
    if (reply->text.len == 0)
        return true;
    if (before->text.count == 0 && before->reasoning.count + reply->reasoning.len > 0)
        fputs("\n\n", stderr);
    return fwrite(reply->text.data, 1, reply->text.len, stdout) == reply->text.len &&
           fflush(stdout) == 0;
}

static void print_json(const answer *whole) {
    const char *finish =
        whole->finish_reason == SHOAL__FINISH_REASON__FINISH_STOP ? "stop" : "length";
    json_print(json_pack("{ss% ss% sO sI ss sO?}", "text", whole->text.items, whole->text.count,
                         "reasoning", whole->reasoning.items, whole->reasoning.count, "token_ids",
                         whole->ids, "seed", (json_int_t)whole->seed, "finish_reason", finish,
                         "usage", whole->usage));
}

static void note_interrupt(int number) {
    (void)number;
    interrupted = true;
}

// Ctrl-C cancels the call, also while it waits for its turn or for a long prompt. The timeout is
// for one that comes just before the poll.
static bool read_reply(shoal_call *call, const shoal_queue *queue,
                       const Shoal__GenerateReply **reply) {
    while (!interrupted && !shoal_call_is_ready(call))
        poll(&(struct pollfd){.fd = shoal_queue_fd(queue), .events = POLLIN}, 1,
             INTERRUPT_CHECK_MS);
    if (interrupted)
        shoal_call_cancel(call);
    return shoal_generate_read(call, reply);
}

static shoal_status read_answer(shoal_call *call, bool print, answer *whole) {
    shoal_queue *queue = shoal_queue_new();
    if (!queue) {
        shoal_call_free(call);
        return FAIL(SHOAL_RESOURCE_EXHAUSTED, "cannot make a queue: %s", strerror(errno));
    }
    shoal_queue_add(queue, call, NULL);
    // A second Ctrl-C ends the program, for when the output is blocked.
    struct sigaction once = {.sa_handler = note_interrupt, .sa_flags = SA_RESETHAND | SA_RESTART};
    struct sigaction before;
    interrupted = false;
    sigaction(SIGINT, &once, &before);
    int write_error = 0;
    const Shoal__GenerateReply *reply;
    for (bool first = true; read_reply(call, queue, &reply); first = false) {
        if (print && !print_reply(whole, reply))
            write_error = errno;
        gather(whole, reply, first);
        if (write_error)
            shoal_call_cancel(call);
    }
    sigaction(SIGINT, &before, NULL);
    shoal_queue_free(queue);
    shoal_status status = remote_finish(call);
    if (write_error)
        return FAIL(SHOAL_DATA_LOSS, "cannot write the output: %s", strerror(write_error));
    return status;
}

// `turns`, unless NULL, gets the answer.
static shoal_status answer_prompt(shoal_channel *channel, const settings *values,
                                  Shoal__Prompt *prompt, conversation *turns) {
    answer whole = {.ids = json_array()};
    shoal_status status = read_answer(start_call(channel, values, prompt), !values->json, &whole);
    if (!values->json && (status == SHOAL_OK || whole.text.count + whole.reasoning.count > 0))
        putchar('\n');
    if (status == SHOAL_OK && values->json)
        print_json(&whole);
    if (status == SHOAL_OK && turns) {
        conversation_add(turns, "assistant", &whole.text);
        turns->items[turns->count - 1]->reasoning = copy(&whole.reasoning);
    }
    free(whole.text.items);
    free(whole.reasoning.items);
    json_decref(whole.ids);
    json_decref(whole.usage);
    return status;
}

shoal_status answer_text(shoal_channel *channel, const settings *values, const byte_array *text) {
    Shoal__Prompt prompt = SHOAL__PROMPT__INIT;
    prompt.form_case = SHOAL__PROMPT__FORM_TEXT;
    prompt.text = view(text);
    return answer_prompt(channel, values, &prompt, NULL);
}

shoal_status answer_conversation(shoal_channel *channel, const settings *values,
                                 conversation *turns) {
    Shoal__Chat chat = SHOAL__CHAT__INIT;
    chat.n_messages = turns->count;
    chat.messages = turns->items;
    chat.thinking = (Shoal__Chat__Thinking)values->thinking; // the choices are in the enum's order
    Shoal__Prompt prompt = SHOAL__PROMPT__INIT;
    prompt.form_case = SHOAL__PROMPT__FORM_CHAT;
    prompt.chat = &chat;
    return answer_prompt(channel, values, &prompt, turns);
}
