// A rank's start, as stages. After each, the ranks learn whether all have passed it, so none waits
// in a collective for one that has given up.
#include "rank.h"

#include "common/clock.h"
#include "common/model_files.h"
#include "start_balance.h"
#include "start_tiers.h"
#include "worker/engine/draft_settings.h"
#include "worker/engine/tier_sizing.h"
#include "worker/host/agreement.h"
#include "worker/models/imposed_picks.h"
#include "worker/weights/loader.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

static const double NOTED_STAGE_SECONDS = 0.01;

static shoal_status check_one_of(const rank *self) {
    int ranks = (int)self->options.one_of;
    if (ranks && self->job.size > 1)
        return FAIL(SHOAL_INVALID_ARGUMENT, "--one-of runs one rank alone, and there are %d",
                    self->job.size);
    if (ranks > self->network->max_team)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "--one-of %d, when this model's attention splits at most %d ways", ranks,
                    self->network->max_team);
    return SHOAL_OK;
}

static shoal_status open_model(rank *self) {
    const settings *options = &self->options;
    if (!options->model)
        return FAIL(SHOAL_INVALID_ARGUMENT, "--model must name a checkpoint's folder");
    TRY(model_file_read(options->model, "config.json", &self->config));
    TRY(model_open(self->config, &self->network));
    group_layout asked = {(int)options->tp, (int)options->dp, (int)options->pp};
    TRY(layout_choose(self->job.size, asked, self->network->max_team, &self->layout));
    self->seat = layout_seat(self->layout, self->job.rank);
    TRY(check_one_of(self));
    if (!options->random_weights)
        return weights_from_checkpoint(options->model, &self->weights);
    self->weights = weights_from_seed((uint64_t)options->weights_seed);
    return SHOAL_OK;
}

static transport_kind transport_or(const rank *self, transport_kind on_cpu) {
    if (self->options.transport != TRANSPORT_AUTO && self->options.transport != TRANSPORT_PEER)
        return (transport_kind)self->options.transport;
    return self->dev->kind == DEVICE_CUDA ? TRANSPORT_NCCL : on_cpu;
}

// Over TCP, Open MPI's go-ahead for one long message queues behind the other rank's, so the two
// cross in turn, and a sum takes twice as long.
static transport_kind team_transport(const rank *self) {
    int first = self->job.rank / self->layout.tp * self->layout.tp;
    for (int member = 1; member < self->layout.tp; member++)
        if (strcmp(self->job.hosts[first], self->job.hosts[first + member]) != 0)
            return transport_or(self, TRANSPORT_UCX);
    return transport_or(self, TRANSPORT_MPI);
}

static bool has_peers(const rank *self) {
    return self->layout.tp * self->network->shard.teams * self->layout.pp > 1;
}

static shoal_status allow_halves(rank *self) {
    int rows = (int)self->options.overlap_rows;
    if (rows && rows < LEAST_HALVED_ROWS)
        return FAIL(SHOAL_INVALID_ARGUMENT, "--overlap-rows is %d, and must be 0 or at least %d",
                    rows, LEAST_HALVED_ROWS);
    if (self->network->shard.teams > 1 && self->network->kept.count &&
        rows <= self->limits.max_rows)
        self->limits.halved_rows = rows;
    return SHOAL_OK;
}

static void log_halves(const rank *self) {
    if (self->limits.halved_rows)
        log_info("steps of %d rows or more run in two halves", self->limits.halved_rows);
    else if (self->options.overlap_rows)
        log_info("--overlap-rows does nothing here: %s",
                 self->network->shard.teams == 1 ? "no rows go to other teams' experts"
                 : self->network->kept.count     ? "it is above --max-rows"
                                                 : "this model cannot run in halves");
}

static shoal_status declare_model(rank *self) {
    const settings *options = &self->options;
    self->limits = sizing_of_steps(options, self->dev->kind);
    model_shard shard = {
        .rank = self->seat.member,
        .ranks = options->one_of ? (int)options->one_of : self->layout.tp,
        .team = self->seat.team,
        .teams = self->layout.dp,
        .stage = self->seat.stage,
        .stages = self->layout.pp,
        .whole_experts = options->whole_experts,
        .balance = {options->balance_experts ? self->usage : NULL, (int)options->expert_copies},
        .exact = options->precision != 0,
        .drafter = draft_wish(options),
        .max_rows = self->limits.max_rows,
        .max_outputs = limits_outputs(&self->limits)};
    TRY(model_declare(self->network, shard, self->weights, &self->buffers));
    // Every other transport is driven by the host.
    if (has_peers(self) && transport_or(self, TRANSPORT_MPI) != TRANSPORT_NCCL)
        self->limits.graphs = false;
    TRY(allow_halves(self));
    TRY(weights_check(self->weights));
    TRY(draft_limits_of(options, self->network, &self->limits));
    if (options->draft_script)
        TRY(draft_script_read(options->draft_script, self->network->vocab_size, &self->script));
    return sizing_of_cache(options, self->dev->kind, self->network, &self->limits);
}

shoal_status rank_open_device(rank *self) {
    TRY(placement_open_device(&self->options, &self->job, &self->place, &self->dev));
    char *where = placement_describe(&self->place, self->dev);
    log_info("runs on %s", where);
    free(where);
    return SHOAL_OK;
}

// That the weights do not fit is known only once the model has been declared.
static shoal_status lengthen_chunks(rank *self) {
    if (self->options.max_rows || self->dev->kind != DEVICE_CUDA || !self->network->expert_count)
        return SHOAL_OK;
    size_t available = placement_memory(&self->options, &self->place, self->dev);
    int64_t least[] = {weights_bytes(self->weights) <= available,
                       sizing_of_streamed_rows(available, self->layout.dp)};
    world_least(&self->job, least, COUNT_OF(least));
    if (least[0] || least[1] <= self->limits.max_rows)
        return SHOAL_OK;
    self->options.max_rows = least[1];
    arena_release(&self->buffers, NULL);
    weights_close(self->weights);
    model_close(self->network);
    json_decref(self->config);
    self->weights = NULL;
    self->network = NULL;
    self->config = NULL;
    draft_script_free(&self->script);
    self->script = (draft_script){0};
    TRY(open_model(self));
    return declare_model(self);
}

static shoal_status compare_ranks(rank *self) {
    char *config = json_dumps(self->config, JSON_COMPACT | JSON_SORT_KEYS);
    uint64_t config_hash = XXH3_64bits(config, strlen(config));
    uint64_t headers_hash = weights_fingerprint(self->weights);
    free(config);
    self->checkpoint = config_hash ^ headers_hash;
    trait traits[] = {trait_of_hash("checkpoint's config.json", config_hash),
                      trait_of_hash("checkpoint's tensors", headers_hash),
                      trait_of_device(self->dev)};
    return agreement_on(&self->job, traits, COUNT_OF(traits));
}

static void gather_identities(rank *self) {
    self->identities = NEW(rank_identity, (size_t)self->job.size);
    rank_identity *own = &self->identities[self->job.rank];
    memcpy(own->host, self->job.hosts[self->job.rank], sizeof own->host);
    char *where = placement_describe(&self->place, self->dev);
    snprintf(own->device, sizeof own->device, "%s", where);
    free(where);
    own->pid = getpid();
    own->draw = (uint16_t)randombytes_random();
    world_gather(&self->job, self->identities, sizeof *own);
    const char *name = self->options.group_name;
    snprintf(self->group_id, sizeof self->group_id, "%.64s%s%s:%d/%04x", name ? name : "",
             name ? "@" : "", self->identities[0].host, self->identities[0].pid,
             self->identities[0].draw);
}

static shoal_status add_peer_memory(rank *self, comm *members) {
    const settings *options = &self->options;
    if (options->transport == TRANSPORT_PEER)
        return comm_use_peer_memory(members, &self->job, (int)options->peer_ranks);
    if (options->given[SETTING_peer_ranks])
        return FAIL(SHOAL_INVALID_ARGUMENT, "--peer-ranks needs --transport peer");
    return SHOAL_OK;
}

static const char *peer_memory_and(const comm *members) {
    return comm_has_peer_memory(members) ? "peer memory and " : "";
}

shoal_status rank_connect_team(rank *self) {
    gather_identities(self);
    int tp = self->layout.tp;
    TRY(comm_open(&self->job, (rank_set){self->job.rank / tp * tp, 1, tp}, team_transport(self),
                  self->dev, self->options.step_timeout, &self->links.team));
    return add_peer_memory(self, self->links.team);
}

static shoal_status connect_rail(rank *self) {
    const model_shard *shard = &self->network->shard;
    if (shard->teams == 1)
        return SHOAL_OK;
    int first = layout_job_rank(self->layout, (rank_seat){shard->rank, 0, shard->stage});
    TRY(comm_open(&self->job, (rank_set){first, shard->ranks, shard->teams},
                  transport_or(self, TRANSPORT_UCX), self->dev, self->options.step_timeout,
                  &self->links.rail));
    // Rows go through peer memory only in graphs.
    return self->limits.graphs ? add_peer_memory(self, self->links.rail) : SHOAL_OK;
}

static shoal_status connect_column(rank *self) {
    int stride = self->layout.tp * self->layout.dp;
    if (self->layout.pp == 1)
        return SHOAL_OK;
    return comm_open(&self->job, (rank_set){self->job.rank % stride, stride, self->layout.pp},
                     transport_or(self, TRANSPORT_MPI), self->dev, self->options.step_timeout,
                     &self->links.column);
}

static shoal_status open_station(rank *self) {
    if (self->limits.role == ROLE_BOTH)
        return SHOAL_OK;
    const model *network = self->network;
    uint64_t facts[] = {self->checkpoint, network->shard.exact, self->dev->kind,
                        (uint64_t)network->state.page_tokens};
    return station_open(&self->handovers, &self->job, self->layout, &network->state,
                        XXH3_64bits(facts, sizeof facts));
}

static shoal_status fit_memory(const rank *self, engine_limits *limits) {
    return sizing_fit(&self->options, state_costs_of(&self->network->state), self->budget, limits);
}

// Scratch is not known until the weights are in place; all the rest is, and can refuse the start.
static shoal_status check_memory(rank *self) {
    self->steps = runner_open(self->network, self->dev, self->links, &self->limits, &self->buffers);
    self->budget = (memory_budget){
        .available = placement_memory(&self->options, &self->place, self->dev),
        .weights = weights_bytes(self->weights),
        .buffers = self->buffers.bytes,
    };
    TRY(plan_tiers(self));
    engine_limits trial = self->limits;
    return self->homes ? SHOAL_OK : fit_memory(self, &trial);
}

static const char *precision_name(const rank *self) {
    return self->options.precision ? "exact" : "native";
}

static void describe(rank *self) {
    char alone[96] = "";
    if (self->options.one_of)
        snprintf(alone, sizeof alone,
                 ", one rank of %d without its peers: its answers mean nothing",
                 (int)self->options.one_of);
    snprintf(self->description, sizeof self->description, "%s%s%s", self->network->description,
             self->options.random_weights ? ", random weights" : "", alone);
}

team_identity rank_team_identity(const rank *self) {
    const settings *options = &self->options;
    return (team_identity){
        .group_id = self->group_id,
        .team_index = self->seat.team,
        .layout = self->layout,
        .device = self->dev->kind == DEVICE_CUDA ? "cuda" : "cpu",
        .precision = precision_name(self),
        .model_name = options->served_name ? options->served_name : options->model,
        .model_path = options->model,
        .checkpoint = self->checkpoint,
        .asked_to_leave = self->asked_to_leave,
        .ranks = self->identities,
    };
}

static shoal_status register_team(rank *self) {
    const settings *options = &self->options;
    describe(self);
    if (self->job.rank == 0)
        log_info("%s; tp %d, dp %d, %s precision, on %s", self->description, self->layout.tp,
                 self->layout.dp, precision_name(self), self->dev->name);
    if (self->job.rank == 0 && self->layout.tp > 1)
        log_info("a team's ranks add up over %s%s", peer_memory_and(self->links.team),
                 transport_name(team_transport(self)));
    if (self->job.rank == 0 && self->links.rail)
        log_info("rows go to other teams' experts over %s%s", peer_memory_and(self->links.rail),
                 transport_name(transport_or(self, TRANSPORT_UCX)));
    if (self->job.rank == 0 && self->links.column)
        log_info("%d stages pass their rows on over %s", self->layout.pp,
                 transport_name(transport_or(self, TRANSPORT_MPI)));
    if (self->job.rank == 0)
        log_halves(self);
    log_balance(self);
    if (!rank_leads(self))
        return SHOAL_OK;
    team_identity team = rank_team_identity(self);
    team.model_type = json_string_value(json_object_get(self->config, "model_type"));
    team.vocab_size = self->network->vocab_size;
    team.role = self->limits.role;
    team.state_format = self->handovers.here.team ? self->handovers.here.team->format : 0;
    TRY(recorder_open(options, team.team_index, self->network, &self->records));
    return link_open(options->run_dir, &team, options->coordinator_timeout, &self->link);
}

shoal_status rank_start_watchdog(rank *self) {
    return watchdog_open(&self->options, &self->job, self->group_id, &self->dog);
}

static void show_progress(void *context, const load_progress *progress) {
    rank *self = context;
    log_write(rank_leads(self) ? LOG_INFO : LOG_DEBUG, "weights: %s", progress->text);
    if (self->link)
        link_report_progress(self->link, progress->done_bytes, progress->total_bytes);
}

static shoal_status load(rank *self) {
    if (self->options.impose_picks)
        TRY(imposed_picks_read(self->options.impose_picks, self->network, self->dev,
                               &self->imposed));
    TRY(open_tiers(self));
    TRY(weights_load(self->weights, self->dev, show_progress, self));
    TRY(arena_commit(&self->buffers, self->dev));
    // Without peers, nothing writes their shares of the logits.
    if (self->options.poison || self->options.one_of)
        device_set_bytes(self->dev, self->buffers.base, self->options.one_of ? 0 : 0xff,
                         self->buffers.bytes);
    self->network->methods->bind(self->network, self->dev);
    TRY(runner_measure(self->steps, self->imposed));
    // Only a GPU can tell what its kernels need.
    if (self->job.paper && self->dev->kind == DEVICE_CUDA)
        self->dev->scratch_wanted = sizing_guess_scratch(self->network, &self->limits);
    self->budget.scratch = self->dev->scratch_wanted;
    return self->tiers ? prepare_tiers(self) : fit_memory(self, &self->limits);
}

static void log_memory(const rank *self) {
    const engine_limits *limits = &self->limits;
    const memory_budget *budget = &self->budget;
    size_t state = sizing_state_bytes(state_costs_of(&self->network->state), limits);
    log_write(rank_leads(self) ? LOG_INFO : LOG_DEBUG,
              "memory: weights %s, buffers %s, scratch %s, cache %s, of %s",
              size_describe(budget->weights).text, size_describe(budget->buffers).text,
              size_describe(budget->scratch).text, size_describe(state).text,
              size_describe(budget->available).text);
    if (self->job.rank != 0)
        return;
    if (self->dev->untuned_matrix[0])
        log_info("kernels: some products, such as %s, take the general ones, which are slower",
                 self->dev->untuned_matrix);
    log_info("cache: %" PRId64 " tokens in pages of %d, %d snapshots; %d sequences, %d rows a step",
             (int64_t)limits->cache.pages * limits->cache.page_tokens, limits->cache.page_tokens,
             limits->cache.snapshots, limits->slots, limits->max_rows);
    if (limits_proposals(limits))
        log_info("drafts: %s %d a step, from %s", limits->drafts.is_fixed ? "always" : "up to",
                 limits->drafts.most,
                 self->network->drafter.name ? self->network->drafter.name : "prompt lookup");
    if (limits->fetches)
        log_info("host cache: %" PRId64 " tokens, %d snapshots",
                 (int64_t)limits->cache.host_blocks[BLOCK_PAGE] * limits->cache.page_tokens,
                 limits->cache.host_blocks[BLOCK_SNAPSHOT]);
    if (!self->options.max_context && limits->max_context < self->network->max_context)
        log_info("context: cut from the model's %d tokens to the cache's %d",
                 self->network->max_context, limits->max_context);
}

// Ranks hold unequal shards, and a page has the same number on all of them.
static shoal_status allocate_cache(rank *self) {
    engine_limits *limits = &self->limits;
    int *shared[SHARED_LIMITS];
    sizing_shared_limits(limits, shared);
    int64_t least[COUNT_OF(shared)];
    for (size_t i = 0; i < COUNT_OF(shared); i++)
        least[i] = *shared[i];
    world_least(&self->job, least, COUNT_OF(least));
    for (size_t i = 0; i < COUNT_OF(shared); i++)
        *shared[i] = (int)least[i];
    log_memory(self);
    TRY(runner_prepare(self->steps, limits, self->options.poison));
    return station_start(&self->handovers, runner_mover(self->steps),
                         self->options.handover_timeout);
}

static shoal_status warm_up(rank *self) {
    if (self->job.size > 1)
        TRY(pace_open(self->dev, self->links.team, &self->timing));
    const model *network = self->network;
    plan_header most = plan_capacity(&self->limits);
    if (self->links.column)
        self->line = pipeline_open(
            &self->job, (pipeline_shape){self->layout, plan_bytes(&most), network->layer_count,
                                         network->expert_count, self->options.step_timeout});
    if (self->seat.member == 0 && network->expert_load)
        TRY(expert_load_open(self->dev, network->expert_load, network->layer_count,
                             network->expert_count, &self->load));
    return runner_warm_up(self->steps, self->options.step_timeout);
}

static void open_profiler(rank *self) {
    self->profile = profiler_open(&(profiled_rank){
        .group_id = self->group_id,
        .rank = self->job.rank,
        .team_index = self->seat.team,
        .stage = self->seat.stage,
        .teams = self->layout.dp,
        .description = self->description,
        .network = self->network,
        .weights = weights_memory(self->weights),
        .weight_bytes = weights_bytes(self->weights),
        .dev = self->dev,
        .links = self->links,
        .steps = self->steps,
        .tiers = self->tiers,
        .timeout = self->options.step_timeout,
    });
}

// The coordinator may have refused the team. A plain request to stop can wait for the serving loop.
shoal_status rank_agree(rank *self, shoal_status own) {
    if (own == SHOAL_OK && self->link)
        link_has_ended(self->link, &own);
    return world_agree(&self->job, own);
}

// A rank on paper has nobody to meet, and nothing to warm.
static bool applies(shoal_status (*stage)(rank *), const rank *self) {
    return !self->job.paper ||
           (stage != rank_open_device && stage != compare_ranks && stage != open_station &&
            stage != register_team && stage != rank_start_watchdog && stage != warm_up);
}

shoal_status rank_start(rank *self) {
    static const struct {
        shoal_status (*run)(rank *);
        const char *name;
    } stages[] = {
        {open_model, "opening the model"},
        {rank_open_device, "opening the device"},
        {compare_ranks, "comparing ranks"},
        {read_usage, "reading expert usage"},
        {declare_model, "declaring the model"},
        {lengthen_chunks, "choosing the chunks"},
        {rank_connect_team, "connecting the team"},
        {connect_rail, "connecting to other teams"},
        {connect_column, "connecting the stages"},
        {check_memory, "checking memory"},
        {open_station, "preparing handovers"},
        {register_team, "registering"},
        {rank_start_watchdog, "starting the watchdog"},
        {load, "loading"},
        {allocate_cache, "allocating the cache"},
        {warm_up, "warming up"},
    };
    double began = clock_seconds();
    for (size_t i = 0; i < COUNT_OF(stages); i++) {
        double stage_began = clock_seconds();
        shoal_status status = applies(stages[i].run, self) ? stages[i].run(self) : SHOAL_OK;
        if (clock_seconds() - stage_began > NOTED_STAGE_SECONDS)
            log_debug("%s took %.2f s", stages[i].name, clock_seconds() - stage_began);
        // Others may be inside a collective that this rank has left, and would not come to agree.
        bool strands_others = stages[i].run == warm_up && has_peers(self);
        if (status != SHOAL_OK && strands_others)
            world_abort();
        TRY(rank_agree(self, status));
    }
    open_profiler(self);
    if (self->link)
        link_report_ready(self->link, &self->limits);
    if (self->job.rank == 0)
        log_info("started in %.1f s", clock_seconds() - began);
    return SHOAL_OK;
}

void rank_close(rank *self) {
    link_close(self->link, SHOAL_OK);
    station_close(&self->handovers);
    recorder_close(self->records);
    draft_script_free(&self->script);
    profiler_close(self->profile);
    runner_close(self->steps);
    pace_close(self->timing);
    expert_load_close(self->load);
    pipeline_close(self->line);
    comm_close(self->links.column);
    comm_close(self->links.rail);
    comm_close(self->links.team);
    imposed_picks_release(self->imposed, self->network, self->dev);
    arena_release(&self->buffers, self->dev);
    tiers_close(self->tiers);
    usage_close(self->usage);
    weights_close(self->weights);
    model_close(self->network);
    rank_close_video(self);
    device_close(self->dev);
    json_decref(self->config);
    free(self->identities);
}
