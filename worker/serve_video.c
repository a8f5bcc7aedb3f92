// A rank of a video group: its start, in stages as in start.c, and its loop.
#include "rank.h"

#include "common/clock.h"
#include "common/settings_table.h"
#include "proto/worker.pb-c.h"
#include "worker/comm/activity.h"
#include "worker/diffusion/jobs.h"
#include "worker/diffusion/source.h"
#include "worker/host/agreement.h"

#include <stdlib.h>

struct video_rank {
    residency memory;
    Worker__VideoLimits limits;
    profiled_pass pass;
};

// Not refused, since a site's settings file may have them for its language models.
static void name_unused_settings(const settings *options) {
    static const setting_id unused[] = {SETTING_balance_experts, SETTING_cache_tokens,
                                        SETTING_cpu_lane,        SETTING_draft,
                                        SETTING_draft_length,    SETTING_expert_cache,
                                        SETTING_expert_copies,   SETTING_expert_host_memory,
                                        SETTING_expert_usage,    SETTING_handover_timeout,
                                        SETTING_host_cache,      SETTING_max_context,
                                        SETTING_max_rows,        SETTING_max_sequences,
                                        SETTING_no_graphs,       SETTING_no_prefix_cache,
                                        SETTING_overlap_rows,    SETTING_snapshots,
                                        SETTING_step_budget,     SETTING_whole_experts};
    for (size_t i = 0; i < COUNT_OF(unused); i++)
        if (options->given[unused[i]])
            log_warning("%s does nothing for a video model",
                        setting_flag(&setting_rows[unused[i]]).text);
}

static shoal_status open_model(rank *self) {
    const settings *options = &self->options;
    if (self->job.rank == 0)
        name_unused_settings(options);
    if (options->role != ROLE_BOTH)
        return FAIL(
            SHOAL_INVALID_ARGUMENT,
            "a video job runs whole on one group, so --role and --prefill-groups do not apply");
    if (options->dp > 1 || options->pp > 1 || (options->tp && options->tp != self->job.size) ||
        options->one_of)
        return FAIL(SHOAL_INVALID_ARGUMENT,
                    "a video model's ranks share out the rows of one job, so --tp, --dp, --pp and "
                    "--one-of do not apply; --groups runs several jobs at once");
    self->layout = (group_layout){self->job.size, 1, 1};
    self->seat = layout_seat(self->layout, self->job.rank);
    video_source source =
        video_source_of(options, options->model, self->dev->kind, self->job.rank, self->job.size);
    TRY(video_model_open(&source, &self->video->memory.model));
    snprintf(self->description, sizeof self->description, "%s%s%s",
             self->video->memory.model->description,
             source.quantised_attention && !source.shard.exact ? ", quantised attention" : "",
             options->random_weights ? ", random weights" : "");
    return SHOAL_OK;
}

static shoal_status compare_ranks(rank *self) {
    self->checkpoint = video_model_fingerprint(self->video->memory.model);
    trait traits[] = {trait_of_hash("checkpoint", self->checkpoint), trait_of_device(self->dev)};
    return agreement_on(&self->job, traits, COUNT_OF(traits));
}

// The watchdog takes each call for a sign of life.
static void show_loading(void *context, const load_progress *progress) {
    rank *self = context;
    log_write(rank_leads(self) && progress->total_bytes >= 1e9 ? LOG_INFO : LOG_DEBUG,
              "weights: %s", progress->text);
    activity.plans += activity.plans != 0;
    if (self->link)
        link_report_progress(self->link, progress->done_bytes, progress->total_bytes);
}

// A library's kernels, and its workspace, take their memory outside the plan.
#define LIBRARY_BYTES ((size_t)512 << 20)

static shoal_status check_memory(rank *self) {
    residency *memory = &self->video->memory;
    memory->at = (workplace){self->dev, self->links.team, self->options.step_timeout};
    memory->available = placement_memory(&self->options, &self->place, self->dev);
    if (self->dev->kind == DEVICE_CUDA && !self->options.memory_limit)
        memory->available -= MIN(memory->available, LIBRARY_BYTES);
    memory->observer = show_loading;
    memory->context = self;
    return residency_check(memory);
}

static void describe_limits(const video_model *network, Worker__VideoLimits *message) {
    const video_limits *limits = &network->limits;
    worker__video_limits__init(message);
    message->side_multiple = (uint32_t)limits->side_multiple;
    message->short_edge = (uint32_t)limits->short_edge;
    message->max_pixels = (uint32_t)limits->max_pixels;
    message->max_aspect = (uint32_t)limits->max_aspect;
    message->min_frames = (uint32_t)limits->min_frames;
    message->max_frames = (uint32_t)limits->max_frames;
    message->frame_stride = (uint32_t)limits->frame_stride;
    message->frame_rate = (uint32_t)limits->frame_rate;
    message->sample_rate = (uint32_t)limits->sample_rate;
    message->channels = (uint32_t)limits->channels;
    message->max_steps = (uint32_t)limits->max_passes + 1;
    if (network->tokenizer_path)
        message->tokenizer_path = network->tokenizer_path;
}

static shoal_status register_group(rank *self) {
    const video_model *network = self->video->memory.model;
    if (!rank_leads(self))
        return SHOAL_OK;
    team_identity team = rank_team_identity(self);
    log_info("%s; %d rank%s, %s precision, on %s", self->description, self->job.size,
             self->job.size > 1 ? "s" : "", team.precision, self->dev->name);
    describe_limits(network, &self->video->limits);
    team.model_type = network->type;
    team.vocab_size = network->limits.vocab_size;
    team.video = &self->video->limits;
    return link_open(self->options.run_dir, &team, self->options.coordinator_timeout, &self->link);
}

static shoal_status load(rank *self) {
    return residency_preload(&self->video->memory);
}

shoal_status rank_start_video(rank *self) {
    static shoal_status (*const stages[])(rank *) = {
        rank_open_device, open_model,     compare_ranks,       rank_connect_team,
        check_memory,     register_group, rank_start_watchdog, load};
    double began = clock_seconds();
    self->video = NEW(struct video_rank, 1);
    for (size_t i = 0; i < COUNT_OF(stages); i++)
        TRY(rank_agree(self, stages[i](self)));
    self->profile = profiler_open(&(profiled_rank){.group_id = self->group_id,
                                                   .rank = self->job.rank,
                                                   .description = self->description,
                                                   .dev = self->dev,
                                                   .links = self->links,
                                                   .pass = &self->video->pass,
                                                   .timeout = self->options.step_timeout});
    if (!self->link)
        return SHOAL_OK;
    link_report_ready(
        self->link,
        &(engine_limits){.max_context = self->video->memory.model->limits.max_tokens, .slots = 1});
    log_info("started in %.1f s", clock_seconds() - began);
    return SHOAL_OK;
}

shoal_status rank_run_video_jobs(rank *self) {
    return video_serve(&(video_group){&self->options, &self->video->memory, self->checkpoint,
                                      self->link, self->profile, &self->video->pass});
}

void rank_close_video(rank *self) {
    if (self->video)
        video_model_close(self->video->memory.model);
    free(self->video);
}
