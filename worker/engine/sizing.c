#include "worker/engine/sizing.h"

#include <inttypes.h>

enum {
    CPU_ROWS = 256,
    GPU_ROWS = 4096,
    CPU_SLOTS = 32,
    GPU_SLOTS = 256,
    CPU_CACHE_TOKENS = 32 << 10,
    GPU_CACHE_PAGES = 1 << 20, // bounds the host's accounts when pages are tiny
    MOST_PAGES = 1 << 26,
    TOKENS_PER_SNAPSHOT = 512,
    LEAST_SNAPSHOTS = 32,
    MOST_TAP_SLOTS = 8,
    TAPPED_ROWS = 8192,
    LEAST_CONTEXT = 256, // a cache that is cut to less than this is of no use
    RING_SHARE = 4,      // rings and snapshots each take at most this part of the room, by default
    TAP_SHARE = 8,
    TOKENS_PER_HOST_SNAPSHOT = 1024,
    TRANSFER_BYTES = 64 << 20, // cross the link to a GPU in less time than a large model's step
    TRANSFER_SHARE = 8,        // of a small host cache
    PICK_SCRATCH_BYTES = 6,    // for each pick and column of a step's rows
};

#define HANDOVER_HOST_BYTES ((size_t)4 << 30)

size_text size_describe(size_t bytes) {
    size_text size;
    if (bytes >= 1 << 30)
        snprintf(size.text, sizeof size.text, "%.2f GiB", (double)bytes / (1 << 30));
    else
        snprintf(size.text, sizeof size.text, "%.1f MiB", (double)bytes / (1 << 20));
    return size;
}

static int64_t given_or(int64_t given, int64_t otherwise) {
    return given ? given : otherwise;
}

engine_limits sizing_of_steps(const settings *options, device_kind kind) {
    bool gpu = kind == DEVICE_CUDA;
    int rows = (int)given_or(options->max_rows, gpu ? GPU_ROWS : CPU_ROWS);
    int slots = (int)given_or(options->max_sequences, gpu ? GPU_SLOTS : CPU_SLOTS);
    if (!options->max_rows)
        rows = MAX(rows, slots);
    return (engine_limits){.max_rows = rows,
                           .slots = MIN(slots, rows),
                           .stages = (int)options->pp,
                           .role = (group_role)options->role,
                           .graphs = gpu && !options->no_graphs,
                           .all_logits = options->record_logits != NULL};
}

static void cut_context_to_cache(engine_limits *limits) {
    int64_t tokens = (int64_t)limits->cache.pages * limits->cache.page_tokens;
    limits->max_context = (int)MIN(limits->max_context, tokens);
}

static size_t pages_per_host_snapshot(const cache_shape *shape) {
    return (size_t)CEIL_DIV(TOKENS_PER_HOST_SNAPSHOT, shape->page_tokens);
}

// Handovers pass through it. It holds as much as the device may, within a bound.
static size_t usual_host_cache(state_costs costs, const cache_shape *shape) {
    size_t pages_each = pages_per_host_snapshot(shape);
    size_t snapshots = MAX(CEIL_DIV((size_t)shape->pages, pages_each), LEAST_SNAPSHOTS);
    return MIN(snapshots * (pages_each * costs.page + costs.snapshot), HANDOVER_HOST_BYTES);
}

static shoal_status size_host_cache(size_t bytes, state_costs costs, engine_limits *limits) {
    cache_shape *shape = &limits->cache;
    if (!shape->reuses_prefixes)
        return FAIL(SHOAL_INVALID_ARGUMENT, "%s does not go with --no-prefix-cache",
                    limits->role == ROLE_BOTH ? "--host-cache" : "a prefill or decode group");
    if (bytes < costs.page + costs.snapshot)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "--host-cache is %zu bytes, and the shortest prefix of this model takes %zu",
                    bytes, costs.page + costs.snapshot);
    size_t pages_each = pages_per_host_snapshot(shape);
    size_t snapshots = shape->needs_snapshots
                           ? MAX(bytes / MAX(pages_each * costs.page + costs.snapshot, 1), 1)
                           : 0;
    size_t page_bytes = MAX(costs.page, 1);
    shape->host_blocks[BLOCK_SNAPSHOT] = (int)MIN(snapshots, MOST_PAGES);
    // A stage whose layers have no pages must not limit those of the others.
    size_t pages =
        costs.page ? (bytes - snapshots * costs.snapshot) / costs.page : snapshots * pages_each;
    shape->host_blocks[BLOCK_PAGE] = (int)MIN(pages, MOST_PAGES);
    limits->transfer_bytes = MIN(TRANSFER_BYTES, bytes / TRANSFER_SHARE);
    limits->fetches = (int)MIN(MAX(limits->transfer_bytes / page_bytes, 1), MOST_FETCHES);
    return SHOAL_OK;
}

shoal_status sizing_of_cache(const settings *options, device_kind kind, const model *network,
                             engine_limits *limits) {
    if (options->max_context > network->max_context)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "--max-context %" PRId64 " is past the model's own limit of %d tokens",
                    options->max_context, network->max_context);
    if (options->cache_tokens && options->cache_tokens < options->max_context)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "--cache-tokens %" PRId64 " cannot hold one request of --max-context %" PRId64,
                    options->cache_tokens, options->max_context);
    int64_t page_tokens = network->state.page_tokens;
    int64_t usual = kind == DEVICE_CUDA ? GPU_CACHE_PAGES * page_tokens : CPU_CACHE_TOKENS;
    int64_t tokens = given_or(options->cache_tokens, MAX(usual, options->max_context));
    cache_shape *shape = &limits->cache;
    *shape = (cache_shape){.page_tokens = (int)page_tokens,
                           .pages = (int)MIN(CEIL_DIV(tokens, page_tokens), MOST_PAGES),
                           .reuses_prefixes = !options->no_prefix_cache,
                           .needs_snapshots = network->marks.has_snapshots};
    if (shape->reuses_prefixes && shape->needs_snapshots)
        shape->snapshots =
            (int)given_or(options->snapshots, MAX(tokens / TOKENS_PER_SNAPSHOT, LEAST_SNAPSHOTS));
    // A tap takes a whole page of a step's rows, and leaves some.
    limits->tap_slots =
        MIN(MIN(shape->snapshots, MOST_TAP_SLOTS), (limits->max_rows - 1) / shape->page_tokens);
    // Routine snapshots leave half of the taps to the others, so that no chunk is cut short.
    while (limits->max_rows > TAPPED_ROWS << shape->interval_doublings)
        shape->interval_doublings++;
    limits->vocab_size = network->vocab_size;
    limits->max_context = (int)given_or(options->max_context, network->max_context);
    cut_context_to_cache(limits);
    if (!options->host_cache && limits->role == ROLE_BOTH)
        return SHOAL_OK;
    state_costs costs = state_costs_of(&network->state);
    size_t bytes =
        options->host_cache ? (size_t)options->host_cache : usual_host_cache(costs, shape);
    return size_host_cache(bytes, costs, limits);
}

size_t sizing_guess_scratch(const model *network, const engine_limits *limits) {
    return (size_t)PICK_SCRATCH_BYTES * network->shard.teams * limits->max_rows *
           network->expert_picks * network->routed_rows.width;
}

void sizing_shared_limits(engine_limits *limits, int *shared[SHARED_LIMITS]) {
    int *all[SHARED_LIMITS] = {&limits->max_context,
                               &limits->slots,
                               &limits->tap_slots,
                               &limits->cache.pages,
                               &limits->cache.snapshots,
                               &limits->cache.host_blocks[BLOCK_PAGE],
                               &limits->cache.host_blocks[BLOCK_SNAPSHOT],
                               &limits->fetches};
    for (int i = 0; i < SHARED_LIMITS; i++)
        shared[i] = all[i];
}

size_t sizing_state_bytes(state_costs costs, const engine_limits *limits) {
    return costs.page * (size_t)limits->cache.pages +
           costs.slot * (size_t)(limits->slots + limits->tap_slots) +
           costs.snapshot * (size_t)limits->cache.snapshots;
}

// At most `count`, and as many things of `bytes` as `room` holds, but no fewer than `least`.
static int as_many_as_fit(int count, size_t bytes, size_t room, int least) {
    return bytes ? (int)MIN((size_t)count, MAX(room / bytes, (size_t)least)) : count;
}

static size_t less(size_t bytes, size_t taken) {
    return bytes > taken ? bytes - taken : 0;
}

shoal_status sizing_fit(const settings *options, state_costs costs, memory_budget budget,
                        engine_limits *limits) {
    size_t fixed = budget.weights + budget.buffers + budget.scratch;
    size_t room = less(budget.available, fixed);
    cache_shape *shape = &limits->cache;
    int wanted_pages = shape->pages;
    if (!options->cache_tokens) {
        int context = (int)given_or(options->max_context, MIN(LEAST_CONTEXT, limits->max_context));
        shape->pages = CEIL_DIV(context, shape->page_tokens);
    }
    size_t spare = less(room, costs.page * (size_t)shape->pages);
    if (!options->max_sequences)
        limits->slots = as_many_as_fit(limits->slots, costs.slot, spare / RING_SHARE, 1);
    if (!options->snapshots)
        shape->snapshots = as_many_as_fit(shape->snapshots, costs.snapshot, spare / RING_SHARE, 0);
    size_t left =
        less(spare, costs.slot * (size_t)limits->slots + costs.snapshot * (size_t)shape->snapshots);
    limits->tap_slots =
        as_many_as_fit(limits->tap_slots, costs.slot, MIN(spare / TAP_SHARE, left), 0);

    size_t least = sizing_state_bytes(costs, limits);
    if (fixed + least > budget.available)
        return FAIL(SHOAL_RESOURCE_EXHAUSTED,
                    "too little memory: a rank needs %s (weights %s, working buffers %s, a cache "
                    "of %" PRId64 " tokens %s) and has %s; use more ranks, or lower --max-rows, "
                    "--max-sequences, --max-context or --cache-tokens",
                    size_describe(fixed + least).text, size_describe(budget.weights).text,
                    size_describe(budget.buffers + budget.scratch).text,
                    (int64_t)shape->pages * shape->page_tokens, size_describe(least).text,
                    size_describe(budget.available).text);
    shape->pages += as_many_as_fit(wanted_pages - shape->pages, costs.page, room - least, 0);
    cut_context_to_cache(limits);
    return SHOAL_OK;
}
