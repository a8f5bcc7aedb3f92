#include "coordinator/http/unsupported.h"

#include "common/numbers.h"

#include <math.h>
#include <string.h>

// null, false, "", [] and {} do nothing in any of them.
typedef struct unsupported_field {
    const char *name;
    double idle_number;    // or NAN, which equals nothing
    const char *idle_word; // as the value, its "type" or its only item
    const char *other_idle_word;
} unsupported_field;

#define NUMBER(name, idle)                                                                         \
    { name, idle, NULL, NULL }
#define WORDS(name, idle, other)                                                                   \
    { name, NAN, idle, other }
#define FEATURE(name)                                                                              \
    { name, NAN, NULL, NULL }

static const unsupported_field in_generation[] = {
    NUMBER("n", 1),
    NUMBER("best_of", 1),
    NUMBER("presence_penalty", 0),
    NUMBER("frequency_penalty", 0),
    NUMBER("repetition_penalty", 1),
    NUMBER("repeat_penalty", 1),
    NUMBER("length_penalty", 1),
    NUMBER("min_p", 0),
    NUMBER("typical_p", 1),
    NUMBER("min_tokens", 0),
    WORDS("response_format", "text", NULL),
    WORDS("modalities", "text", NULL),
    WORDS("tool_choice", "none", "auto"),
    WORDS("function_call", "none", "auto"),
    FEATURE("tools"),
    FEATURE("functions"),
    FEATURE("echo"),
    FEATURE("suffix"),
    FEATURE("logit_bias"),
    FEATURE("prompt_logprobs"),
    FEATURE("prompt_embeds"),
    FEATURE("truncate_prompt_tokens"),
    FEATURE("use_beam_search"),
    FEATURE("include_stop_str_in_output"),
    FEATURE("no_stop_trim"),
    FEATURE("stop_regex"),
    FEATURE("allowed_token_ids"),
    FEATURE("bad_words"),
    FEATURE("logits_processors"),
    FEATURE("structured_outputs"),
    FEATURE("guided_json"),
    FEATURE("guided_regex"),
    FEATURE("guided_choice"),
    FEATURE("guided_grammar"),
    FEATURE("json_schema"),
    FEATURE("regex"),
    FEATURE("ebnf"),
    FEATURE("grammar"),
    FEATURE("lora_path"),
    FEATURE("cache_salt"),
    FEATURE("audio"),
};

static const unsupported_field in_chat_prompts[] = {
    FEATURE("chat_template"),
    FEATURE("continue_final_message"),
    FEATURE("documents"),
};

static bool is_word(const json_t *value, const char *word) {
    return word && json_is_string(value) && strcmp(json_string_value(value), word) == 0;
}

static bool does_nothing(const unsupported_field *field, const json_t *value) {
    if (json_is_number(value))
        return json_number_value(value) == field->idle_number;
    if (json_is_true(value))
        return false;
    if (!json_string_length(value) && !json_array_size(value) && !json_object_size(value))
        return true;
    if (json_is_object(value))
        value = json_object_get(value, "type");
    else if (json_array_size(value) == 1)
        value = json_array_get(value, 0);
    return is_word(value, field->idle_word) || is_word(value, field->other_idle_word);
}

shoal_status refuse_unsupported(fields body, unsupported_scope scope) {
    bool generation = scope == UNSUPPORTED_IN_GENERATION;
    const unsupported_field *list = generation ? in_generation : in_chat_prompts;
    size_t count = generation ? COUNT_OF(in_generation) : COUNT_OF(in_chat_prompts);
    for (const unsupported_field *field = list; field < list + count; field++) {
        const json_t *value = field_get(body, field->name);
        if (!value || does_nothing(field, value))
            continue;
        *body.culprit = field->name;
        if (field->idle_word)
            return FAIL(SHOAL_UNIMPLEMENTED, "%s is not supported, except as '%s'", field->name,
                        field->idle_word);
        if (!isnan(field->idle_number))
            return FAIL(SHOAL_UNIMPLEMENTED, "%s is not supported, except as %g", field->name,
                        field->idle_number);
        return FAIL(SHOAL_UNIMPLEMENTED, "%s is not supported", field->name);
    }
    return SHOAL_OK;
}
