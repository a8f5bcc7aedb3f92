#include "coordinator/routing/registration.h"

#include <string.h>

static shoal_status check_group(const Worker__Register *facts, const team_array *known) {
    if (!*facts->group_id || !facts->n_ranks || (facts->dp && facts->team_index >= facts->dp))
        return FAIL(SHOAL_INVALID_ARGUMENT, "its registration has no group id, ranks or layout");
    for (size_t i = 0; i < known->count; i++) {
        const Worker__Register *other = known->items[i]->facts;
        if (strcmp(other->group_id, facts->group_id) == 0 && !other->video != !facts->video)
            return FAIL(SHOAL_INVALID_ARGUMENT, "its group would serve both text and video");
    }
    return SHOAL_OK;
}

static shoal_status check_language_model(const Worker__Register *facts, const served_model *model) {
    if (model->is_absent)
        return FAIL(SHOAL_FAILED_PRECONDITION,
                    "the cluster was started with a video model: to serve text too, start it with "
                    "the language model, and add the video model with --join");
    if (!facts->ready)
        return SHOAL_OK;
    if (strcmp(facts->model_type, model->type) != 0 ||
        facts->vocab_size != (uint32_t)model->vocab_size)
        return FAIL(SHOAL_FAILED_PRECONDITION,
                    "it holds %s (%s, %u tokens), but the coordinator serves %s (%s, %d tokens)",
                    facts->model_path, facts->model_type, facts->vocab_size, model->name,
                    model->type, model->vocab_size);
    if (!facts->max_context || !facts->dp)
        return FAIL(SHOAL_INVALID_ARGUMENT, "its registration has no max_context or dp");
    return SHOAL_OK;
}

static shoal_status check_checkpoint(const Worker__Register *facts, const team_array *known) {
    for (size_t i = 0; i < known->count; i++) {
        const Worker__Register *other = known->items[i]->facts;
        if (other->ready && !other->video == !facts->video &&
            other->checkpoint != facts->checkpoint)
            return FAIL(SHOAL_FAILED_PRECONDITION,
                        "its checkpoint, %s, differs from that of group %s, %s", facts->model_path,
                        other->group_id, other->model_path);
    }
    return SHOAL_OK;
}

shoal_status registration_check(const Worker__Register *facts, const Worker__Register *before,
                                const served_model *model, const team_array *known,
                                video_listener video) {
    if (before && !before->video != !facts->video)
        return FAIL(SHOAL_INVALID_ARGUMENT, "it changed between text and video");
    TRY(check_group(facts, known));
    TRY(facts->video ? video.check(video.context, facts) : check_language_model(facts, model));
    return check_checkpoint(facts, known);
}

void registration_warn_of_format(const Worker__Register *own, const team_array *known) {
    for (size_t i = 0; i < known->count; i++) {
        const Worker__Register *other = known->items[i]->facts;
        if (own->role && other->role && own->role != other->role &&
            own->state_format != other->state_format) {
            log_warning("no state can pass between groups %s and %s: give them the same --device, "
                        "--precision and --draft",
                        own->group_id, other->group_id);
            return;
        }
    }
}
