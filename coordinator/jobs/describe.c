// What clients are told of jobs.
#include "common/numbers.h"
#include "coordinator/jobs/take.h"
#include "coordinator/routing/status_reply.h"
#include "coordinator/text/utf8.h"

#include <math.h>
#include <stdlib.h>

// Decoding, as a number of passes, until its own time shows: the ratio of their arithmetic.
static const double DECODING_PASSES = 0.6;
enum {
    USUAL_PAGE = 20,
    LONGEST_PAGE = 100,
};

// A `string` field must be UTF-8, and a message may have been cut short.
static char *valid_text(wire_arena *arena, const char *text) {
    size_t size = utf8_valid_prefix(view_of_text(text));
    return memcpy(wire_arena_take(arena, size + 1, 1), text, size);
}

static take_progress progress_of(const video_job *made) {
    return made->take ? take_measure(made->take) : (take_progress){.passes = made->saved_passes};
}

double job_seconds_left(const video_job *made) {
    const double moment = 0.001;
    take_progress now = progress_of(made);
    int passes = made->order.steps - 1;
    double decoding = now.frame_seconds ? now.frame_seconds : DECODING_PASSES * now.pass_seconds;
    int later_outputs = made->order.outputs - made->finished_outputs - 1;
    if (!decoding || (later_outputs && !now.pass_seconds))
        return 0;
    double rest_of_decoding = decoding * (1 - now.frame_share);
    double under_way = now.passes < passes ? now.pass_seconds : rest_of_decoding;
    return fmax((passes - now.passes) * now.pass_seconds + rest_of_decoding -
                    fmin(now.since_report, under_way) +
                    later_outputs * (passes * now.pass_seconds + decoding),
                moment);
}

static double share_done(const video_job *made, take_progress now) {
    const double nearly = 0.99;
    double of_output = (now.passes + DECODING_PASSES * now.frame_share) /
                       (made->order.steps - 1 + DECODING_PASSES);
    if (made->state == JOB_COMPLETED)
        return 1;
    return fmin((made->finished_outputs + of_output) / made->order.outputs, nearly);
}

Shoal__Video *job_describe(const video_jobs *all, const video_job *made, wire_arena *arena) {
    const job_order *order = &made->order;
    take_progress now = progress_of(made);
    Shoal__Video *video = wire_new(arena, &shoal__video__descriptor);
    video->id = (char *)made->id;
    video->model = valid_text(arena, made->model_name);
    video->state = (char *)job_state_names[made->state];
    video->prompt = (ProtobufCBinaryData){made->prompt.count, (uint8_t *)made->prompt.items};
    video->width = (uint32_t)order->width;
    video->height = (uint32_t)order->height;
    video->frames = (uint32_t)order->frames;
    video->frame_rate = (uint32_t)order->frame_rate;
    video->steps = (uint32_t)order->steps;
    video->seed = order->seed;
    video->outputs = (uint32_t)order->outputs;
    video->format = order->is_y4m ? SHOAL__VIDEO_FORMAT__VIDEO_Y4M : SHOAL__VIDEO_FORMAT__VIDEO_MP4;
    video->created_at = (int64_t)made->created_at;
    if (job_is_finished(made)) {
        video->finished_at = (int64_t)made->finished_at;
        video->expires_at = (int64_t)(made->finished_at + all->shared->options->video_keep);
    }
    video->progress = share_done(made, now);
    video->stage = made->take ? (char *)video_stage_names[now.stage] : "";
    video->passes = (uint32_t)(made->state == JOB_COMPLETED ? order->steps - 1 : now.passes);
    video->seconds_left = job_seconds_left(made);
    video->times = wire_new(arena, &shoal__video_times__descriptor);
    video->times->text = made->seconds[WORKER__VIDEO_STAGE__STAGE_TEXT];
    video->times->denoise = made->seconds[WORKER__VIDEO_STAGE__STAGE_DENOISE];
    video->times->sound = made->seconds[WORKER__VIDEO_STAGE__STAGE_SOUND];
    video->times->frames = made->seconds[WORKER__VIDEO_STAGE__STAGE_FRAMES];
    video->interruptions = (uint32_t)made->interruptions;
    video->error_status = made->error_status;
    video->error = valid_text(arena, made->error ? made->error : "");
    return video;
}

shoal_status jobs_get(const video_jobs *all, const account *payer, const char *id,
                      wire_arena *arena, Shoal__Video **video) {
    video_job *made;
    TRY(jobs_find_for(all, payer, id, &made));
    *video = job_describe(all, made, arena);
    return SHOAL_OK;
}

// Ids sort by age, so a page can follow a job that has been deleted.
shoal_status jobs_list(const video_jobs *all, const account *payer,
                       const Shoal__ListVideosRequest *request, wire_arena *arena,
                       Shoal__ListVideosReply *reply) {
    if (request->limit > LONGEST_PAGE)
        return FAIL(SHOAL_INVALID_ARGUMENT, "limit must be from 1 to %d", LONGEST_PAGE);
    if (*request->after && !job_id_is_valid(request->after))
        return FAIL(SHOAL_INVALID_ARGUMENT, "after must be the id of a video");
    size_t limit = request->limit ? request->limit : USUAL_PAGE, count = all->list.count;
    shoal__list_videos_reply__init(reply);
    reply->videos = wire_arena_take(arena, limit, sizeof *reply->videos);
    for (size_t i = 0; i < count && !reply->has_more; i++) {
        const video_job *made = all->list.items[request->oldest_first ? i : count - 1 - i];
        int order = strcmp(made->id, request->after);
        bool is_past = !*request->after || (request->oldest_first ? order > 0 : order < 0);
        if (!is_past || !job_is_visible(all, made, payer))
            continue;
        reply->has_more = reply->n_videos == limit;
        if (!reply->has_more)
            reply->videos[reply->n_videos++] = job_describe(all, made, arena);
    }
    return SHOAL_OK;
}

shoal_status jobs_find_file(const video_jobs *all, const account *payer, const char *id,
                            uint32_t output, bool sound, char **path) {
    video_job *made;
    TRY(jobs_find_for(all, payer, id, &made));
    if (made->state == JOB_FAILED)
        return FAIL(SHOAL_FAILED_PRECONDITION, "%s failed: %s", id, made->error);
    if (made->state != JOB_COMPLETED)
        return FAIL(SHOAL_FAILED_PRECONDITION, "%s is not complete: it is %s", id,
                    job_state_names[made->state]);
    if (output >= (uint32_t)made->order.outputs)
        return FAIL(SHOAL_INVALID_ARGUMENT, "%s has outputs 0 to %d", id, made->order.outputs - 1);
    if (sound && !made->order.is_y4m)
        return FAIL(SHOAL_INVALID_ARGUMENT, "the sound of %s is inside its MP4", id);
    char *folder = jobs_folder(all, id);
    *path = store_output_path(folder, (int)output, sound ? "wav" : order_suffix(&made->order));
    free(folder);
    return SHOAL_OK;
}

Shoal__Model *jobs_describe_model(const video_jobs *all, wire_arena *arena) {
    if (!all->model)
        return NULL;
    const Worker__VideoLimits *limits = all->model->video;
    Shoal__Model *model = wire_new(arena, &shoal__model__descriptor);
    model->name = valid_text(arena, all->model->model_name);
    model->type = valid_text(arena, all->model->model_type);
    model->max_context = all->model->max_context;
    model->vocab_size = all->model->vocab_size;
    model->has_tokenizer = *limits->tokenizer_path != '\0';
    Shoal__VideoRange *range = model->video = wire_new(arena, &shoal__video_range__descriptor);
    range->side_multiple = limits->side_multiple;
    range->max_pixels = limits->max_pixels;
    range->max_aspect = limits->max_aspect;
    range->min_frames = limits->min_frames;
    range->max_frames = limits->max_frames;
    range->frame_stride = limits->frame_stride;
    range->frame_rate = limits->frame_rate;
    range->max_steps = limits->max_steps;
    return model;
}

Shoal__StatusReply *jobs_describe_cluster(const video_jobs *all, wire_arena *arena) {
    Shoal__StatusReply *reply = describe_cluster(all->shared, arena);
    if (!all->model && !all->list.count && !all->shared->model->is_absent)
        return reply;
    Shoal__VideoStatus *status = reply->video = wire_new(arena, &shoal__video_status__descriptor);
    status->model = jobs_describe_model(all, arena);
    if (status->model && all->shared->model->is_absent)
        reply->model = status->model;
    status->disk_limit = (uint64_t)all->shared->options->video_disk;
    for (size_t i = 0; i < all->list.count; i++) {
        status->queued += all->list.items[i]->state == JOB_QUEUED;
        status->running += all->list.items[i]->state == JOB_RUNNING;
        status->disk_bytes += (uint64_t)job_disk_bytes(all->list.items[i]);
    }
    return reply;
}
