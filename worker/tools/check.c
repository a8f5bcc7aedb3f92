// shoal check: whether a download is whole and can be served, from its headers alone.
#include "common/json_fields.h"
#include "common/json_file.h"
#include "common/model_files.h"
#include "common/video_checkpoint.h"
#include "worker/engine/draft_settings.h"
#include "worker/engine/layout.h"
#include "worker/tools/coverage.h"
#include "worker/tools/tool.h"
#include "worker/tools/tools.h"
#include "worker/tools/video_tools.h"
#include "worker/weights/loader.h"

#include <stdlib.h>

typedef struct quantity {
    char text[32];
} quantity;

static quantity in_units(double count, const char *const units[3]) {
    int power = count >= 1e9 ? 2 : count >= 1e6;
    quantity out;
    snprintf(out.text, sizeof out.text, "%.2f %s", count / pow(1e3, power + 1), units[power]);
    return out;
}

static quantity bytes_text(size_t bytes) {
    return in_units((double)bytes, (const char *const[]){"kB", "MB", "GB"});
}

static quantity count_text(size_t count) {
    return in_units((double)count, (const char *const[]){"thousand", "million", "billion"});
}

// Scales and routing tables are not counted.
static size_t parameters_of(const planned_tensor *planned) {
    fill_kind kind = planned->pattern.kind;
    if (planned->type == STORED_F8_E8M0 || planned->type == STORED_I64 ||
        kind == FILL_FP8_ANY_SCALES || kind == FILL_NVFP4_FACTOR || kind == FILL_NVFP4_SCALES)
        return 0;
    size_t count = kind == FILL_MXFP4 ? 2 : 1;
    for (int axis = 0; axis < planned->shape.axes; axis++)
        count *= (size_t)planned->shape.sizes[axis];
    return count;
}

static void describe_checkpoint(const weight_plan *plan, const model *declared, json_t *facts) {
    const checkpoint *source = plan->source;
    size_t parameters = 0, used_bytes = 0, bytes = 0;
    for (size_t i = 0; i < plan->tensors.count; i++) {
        parameters += parameters_of(&plan->tensors.items[i]);
        used_bytes += plan->tensors.items[i].stored->bytes;
    }
    for (size_t i = 0; i < source->tensors.count; i++)
        bytes += source->tensors.items[i]->bytes;
    json_object_update_new(
        facts, json_pack("{ss sI s{sI sI sI} s{sI sI}}", "model", declared->description,
                         "parameters", (json_int_t)parameters, "checkpoint", "tensors",
                         (json_int_t)source->tensors.count, "bytes", (json_int_t)bytes, "files",
                         (json_int_t)source->files.count, "served", "tensors",
                         (json_int_t)plan->tensors.count, "bytes", (json_int_t)used_bytes));
}

static size_t count_of(const json_t *object, const char *key) {
    return (size_t)json_integer_value(json_object_get(object, key));
}

static void print_rank(size_t number, const json_t *rank, bool has_stages) {
    printf("rank %-6zu %s of weights, in %zu slices", number,
           bytes_text(count_of(rank, "bytes")).text, count_of(rank, "slices"));
    size_t first = count_of(rank, "first_layer");
    if (has_stages)
        printf("; stage %zu, layers %zu to %zu", count_of(rank, "stage"), first,
               first + count_of(rank, "layers") - 1);
    putchar('\n');
}

static void print_facts(const json_t *facts) {
    const json_t *whole = json_object_get(facts, "checkpoint"),
                 *served = json_object_get(facts, "served");
    size_t tensors = count_of(whole, "tensors"), bytes = count_of(whole, "bytes"),
           files = count_of(whole, "files");
    printf("model       %s\n", caption(facts, "model"));
    printf("parameters  %s\n", count_text(count_of(facts, "parameters")).text);
    printf("checkpoint  %zu tensors, %s (%zu bytes), in %zu file%s\n", tensors,
           bytes_text(bytes).text, bytes, files, files > 1 ? "s" : "");
    printf("served      %zu tensors, %s\n", count_of(served, "tensors"),
           bytes_text(count_of(served, "bytes")).text);
    if (count_of(served, "tensors") < tensors)
        printf("not served  %zu tensors, %s\n", tensors - count_of(served, "tensors"),
               bytes_text(bytes - count_of(served, "bytes")).text);
    const json_t *ranks = json_object_get(facts, "ranks");
    size_t stages = count_of(facts, "pp");
    for (size_t rank = 0; rank < json_array_size(ranks); rank++)
        print_rank(rank, json_array_get(ranks, rank), stages > 1);
    if (json_is_false(json_object_get(facts, "has_tokenizer")))
        puts("warning     there is no tokenizer.json: requests can only be token ids");
    if (stages > 1)
        printf("ok          %zu stages map every byte of every served tensor\n", stages);
    else if (count_of(facts, "dp") > 1)
        printf("ok          %zu teams of %zu map every byte of every served tensor\n",
               count_of(facts, "dp"), count_of(facts, "tp"));
    else
        printf("ok          a team of %zu maps every byte of every served tensor\n",
               count_of(facts, "tp"));
}

static shoal_status choose_layout(const settings *options, const json_t *config,
                                  group_layout *layout) {
    model *opened;
    TRY(model_open(config, &opened));
    group_layout asked = {(int)options->tp, (int)options->dp, (int)options->pp};
    int ranks =
        options->ranks ? (int)options->ranks : MAX(asked.tp, 1) * MAX(asked.dp, 1) * asked.pp;
    shoal_status status = layout_choose(ranks, asked, opened->max_team, layout);
    if (!opened->expert_count) // teams then hold the same
        layout->dp = 1;
    model_close(opened);
    return status;
}

static shoal_status map_rank(const checkpoint *source, const json_t *config, model_shard shard,
                             coverage *claims, json_t *facts) {
    json_t *ranks = json_object_get(facts, "ranks");
    weight_plan *plan = weights_over(source);
    model *declared;
    shoal_status status = declare_rank(config, shard, plan, &declared);
    if (status == SHOAL_OK) {
        if (!json_array_size(ranks))
            describe_checkpoint(plan, declared, facts);
        json_array_append_new(ranks, json_pack("{si si si sI sI}", "stage", shard.stage,
                                               "first_layer", declared->first_layer, "layers",
                                               declared->end_layer - declared->first_layer, "bytes",
                                               (json_int_t)weights_bytes(plan), "slices",
                                               (json_int_t)plan->parts.count));
        coverage_add(claims, plan);
        model_close(declared);
    }
    weights_close(plan);
    return status;
}

static shoal_status map_ranks(const char *folder, const json_t *config, group_layout layout,
                              const settings *options, json_t *facts) {
    checkpoint *source;
    TRY(checkpoint_open(folder, &source));
    coverage claims = {0};
    shoal_status status = SHOAL_OK;
    for (int rank = 0; rank < layout_ranks(layout) && status == SHOAL_OK; rank++) {
        rank_seat seat = layout_seat(layout, rank);
        model_shard shard = {.rank = seat.member,
                             .ranks = layout.tp,
                             .team = seat.team,
                             .teams = layout.dp,
                             .stage = seat.stage,
                             .stages = layout.pp,
                             .whole_experts = options->whole_experts,
                             .drafter = draft_wish(options)};
        status = map_rank(source, config, shard, &claims, facts);
    }
    if (status == SHOAL_OK)
        status = coverage_check(&claims);
    free(claims.items);
    checkpoint_close(source);
    return status;
}

// The coordinator's files, which a download can cut short like any other.
static shoal_status check_text_files(const char *folder, json_t *facts) {
    static const char *const names[] = {"tokenizer.json", "tokenizer_config.json",
                                        "generation_config.json"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        json_t *content = NULL;
        shoal_status status = model_file_read(folder, names[i], &content);
        json_decref(content);
        if (status != SHOAL_NOT_FOUND)
            TRY(status);
        else if (i == 0)
            json_object_set_new(facts, "has_tokenizer", json_false());
    }
    return SHOAL_OK;
}

static shoal_status check(const settings *options) {
    const char *folder = options->argument_count ? options->arguments[0] : options->model;
    if (!folder || options->argument_count > 1)
        return FAIL(SHOAL_INVALID_ARGUMENT, "check takes one model; see --help");
    if (is_video_checkpoint(folder))
        return check_video_model(options, folder);
    json_t *config;
    group_layout layout = {0};
    TRY(model_file_read(folder, "config.json", &config));
    json_t *facts = json_pack("{s[] sb}", "ranks", "has_tokenizer", true);
    shoal_status status = choose_layout(options, config, &layout);
    json_object_update_new(
        facts, json_pack("{si si si}", "tp", layout.tp, "dp", layout.dp, "pp", layout.pp));
    if (status == SHOAL_OK)
        status = map_ranks(folder, config, layout, options, facts);
    if (status == SHOAL_OK)
        status = check_text_files(folder, facts);
    if (status == SHOAL_OK && options->json)
        json_print(json_incref(facts));
    else if (status == SHOAL_OK)
        print_facts(facts);
    json_decref(facts);
    json_decref(config);
    return status;
}

int tool_check(int argc, char **argv) {
    return run_tool(FOR_CHECK, argc, argv, check);
}
