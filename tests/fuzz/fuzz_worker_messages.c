// Each part is a message of proto/worker.proto, after a letter: `a` or `b` for a FromTeam on one of
// two connections to a router, `t` for a ToTeam to a scheduler. Any other letter opens a request.
#include "support.h"

#include "coordinator/jobs/jobs.h"
#include "coordinator/monitor/last_profile.h"
#include "coordinator/monitor/metrics.h"
#include "worker/link/messages.h"

#include <zmq.h>

enum {
    CONNECTIONS = 2,
    MOST_RUNS = 8,
    SLOTS = 3,
};

static const engine_limits limits = {
    .vocab_size = 200,
    .max_context = 64,
    .max_rows = 16,
    .slots = SLOTS,
    .cache = {.page_tokens = 4, .pages = 20, .reuses_prefixes = true}};

typedef struct both_ends {
    service shared;
    void *listener, *leaders[CONNECTIONS];
    account payer;
    generation *runs[MOST_RUNS];
    size_t run_count;
    scheduler *engine;
    void *plan;
    event_list events;
    wire_arena arena;
} both_ends;

static void do_nothing(void *context) {
    (void)context;
}

// The sockets last, since closing them takes far longer than an input does.
static void connect_once(both_ends *ends) {
    if (ends->listener)
        return;
    void *context = zmq_ctx_new();
    ends->shared =
        (service){.options = &settings_defaults, .model = fuzz_model(0), .loop = event_base_new()};
    ends->listener = zmq_socket(context, ZMQ_ROUTER);
    REQUIRE(zmq_bind(ends->listener, "inproc://teams") == 0);
    for (int i = 0; i < CONNECTIONS; i++) {
        ends->leaders[i] = zmq_socket(context, ZMQ_DEALER);
        REQUIRE(zmq_connect(ends->leaders[i], "inproc://teams") == 0);
    }
    plan_header capacity = plan_capacity(&limits);
    ends->plan = memory_zeroed(1, plan_bytes(&capacity));
}

static void settle(both_ends *ends) {
    for (int events = ZMQ_POLLIN; events & ZMQ_POLLIN;) {
        size_t size = sizeof events;
        event_base_loop(ends->shared.loop, EVLOOP_NONBLOCK);
        REQUIRE(zmq_getsockopt(ends->listener, ZMQ_EVENTS, &events, &size) == 0);
    }
    for (int i = 0; i < CONNECTIONS; i++)
        while (zmq_recv(ends->leaders[i], NULL, 0, ZMQ_DONTWAIT) >= 0) {
        }
}

static void open_request(both_ends *ends, bool with_logprobs) {
    if (ends->run_count == MOST_RUNS)
        return;
    prompt_source prompt = {.form = PROMPT_TEXT, .text = view_of_text("hello")};
    generation_options options = generation_defaults(ends->shared.model);
    options.top_logprobs = with_logprobs;
    generation **run = &ends->runs[ends->run_count++];
    const char *culprit = NULL;
    generation_array made = {0};
    REQUIRE(generations_new(ends->shared.model, &prompt, 1, &options, &made, &culprit) == SHOAL_OK);
    *run = made.items[0];
    free(made.items);
    (*run)->payer = &ends->payer;
    generation_charge(*run);
    router_admit(ends->shared.routes, run, 1, (router_callback){do_nothing, NULL});
}

static void tell_team(both_ends *ends, text_view bytes) {
    const Worker__ToTeam *message =
        wire_unpack(&ends->arena, &worker__to_team__descriptor, bytes.bytes, bytes.size);
    link_command command;
    if (message && command_from_message(message, &command)) {
        if (command.kind == COMMAND_SUBMIT)
            scheduler_submit(ends->engine, &command.asked, &ends->events);
        else if (command.kind == COMMAND_CANCEL)
            scheduler_cancel(ends->engine, command.asked.id);
        else
            link_command_clear(&command);
    }
    if (scheduler_plan(ends->engine, ends->plan)) {
        const plan_header *header = ends->plan;
        uint32_t *masks = NEW(uint32_t, (size_t)SLOTS * mask_words(limits.vocab_size));
        sample_result *results = NEW(sample_result, (size_t)limits.max_rows);
        if (header->masks)
            scheduler_write_masks(ends->engine, masks);
        scheduler_complete(ends->engine, (step_results){results, results, NULL}, &ends->events);
        free(results);
        free(masks);
    }
    REQUIRE(scheduler_audit(ends->engine) == SHOAL_OK);
}

static void require_packing(const ProtobufCMessage *message) {
    byte_array packed = {0};
    REQUIRE(protobuf_c_message_check(message));
    wire_pack(message, &packed);
    free(packed.items);
}

void fuzz_one(text_view input) {
    static both_ends ends;
    connect_once(&ends);
    service *shared = &ends.shared;
    fuzz_model(0)->max_context = 0;
    shared->routes = router_new(shared->loop, ends.listener, fuzz_model(0), shared->options,
                                (router_callback){do_nothing, NULL});
    shared->profile = last_profile_open(shared);
    REQUIRE(jobs_open(shared, SCRATCH, &shared->videos) == SHOAL_OK);
    masker *masks;
    REQUIRE(masker_open(limits.vocab_size, &masks) == SHOAL_OK);
    ends.engine = scheduler_open(&limits, masks);
    while (input.size) {
        text_view part = next_part(&input);
        int letter = part.size ? part.bytes[0] : 0;
        if (letter == 'a' || letter == 'b')
            REQUIRE(zmq_send(ends.leaders[letter - 'a'], part.bytes + 1, part.size - 1, 0) >= 0);
        else if (letter == 't')
            tell_team(&ends, (text_view){part.bytes + 1, part.size - 1});
        else
            open_request(&ends, letter % 2);
        settle(&ends);
    }
    byte_array metrics = {0};
    metrics_write(shared, &metrics);
    free(metrics.items);
    require_packing(&jobs_describe_cluster(shared->videos, &ends.arena)->base);
    require_packing(&outputs_message(&ends.arena, &ends.events, 1)->base);

    while (ends.run_count) {
        generation *run = ends.runs[--ends.run_count];
        REQUIRE(served_model_check_ids(shared->model, "ids", run->ids.items, run->ids.count) ==
                SHOAL_OK);
        router_release(shared->routes, run);
    }
    REQUIRE(!router_open_requests(shared->routes) && !ends.payer.open.requests);
    last_profile_close(shared->profile);
    jobs_stop(shared->videos);
    jobs_close(shared->videos);
    router_free(shared->routes);
    settle(&ends);
    scheduler_cancel_all(ends.engine);
    REQUIRE(scheduler_measure(ends.engine).free_pages == limits.cache.pages);
    scheduler_close(ends.engine);
    masker_close(masks);
    ends.events.count = 0;
    wire_arena_free(&ends.arena);
}
