// streamer RUN_DIR THREADS: streams requests through libshoal, on one channel, as a user's program
// would. A line of input is "NUMBER TEMPERATURE MAX_TOKENS PROMPT", and the number is the seed. A
// line of output is "NUMBER TEXT IDS" with the text in hexadecimal, or "NUMBER failed CAUSE".
#include <pthread.h>
#include <shoal/client.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_THREADS = 256
};

// NULL if the stream was whole.
static const char *read_stream(shoal_call *call, FILE *text, FILE *ids) {
    uint32_t count = 0, replies = 0;
    for (const Shoal__GenerateReply *reply; shoal_generate_read(call, &reply); replies++) {
        if (reply->offset != count || (replies > 0 && !reply->n_ids))
            return "a gap, a repeat or a second admission";
        count += (uint32_t)reply->n_ids;
        for (size_t i = 0; i < reply->text.len; i++)
            fprintf(text, "%02x", reply->text.data[i]);
        for (size_t i = 0; i < reply->n_ids; i++)
            fprintf(ids, " %d", reply->ids[i]);
    }
    return shoal_call_status(call) == SHOAL_OK ? NULL : shoal_call_message(call);
}

static void answer(shoal_channel *channel, char *line) {
    Shoal__Sampling sampling = SHOAL__SAMPLING__INIT;
    Shoal__Prompt prompt = SHOAL__PROMPT__INIT;
    Shoal__GenerateRequest request = SHOAL__GENERATE_REQUEST__INIT;
    sampling.optional_seed_case = SHOAL__SAMPLING__OPTIONAL_SEED_SEED;
    sampling.seed = strtoul(line, &line, 10);
    sampling.optional_temperature_case = SHOAL__SAMPLING__OPTIONAL_TEMPERATURE_TEMPERATURE;
    sampling.temperature = strtof(line, &line);
    request.max_tokens = (uint32_t)strtoul(line, &line, 10);
    prompt.form_case = SHOAL__PROMPT__FORM_TEXT;
    prompt.text = (ProtobufCBinaryData){strcspn(line + 1, "\n"), (uint8_t *)line + 1};
    request.prompt = &prompt;
    request.sampling = &sampling;
    request.ignore_eos = true;

    char *text = NULL, *ids = NULL;
    size_t text_size, ids_size;
    FILE *text_file = open_memstream(&text, &text_size),
         *ids_file = open_memstream(&ids, &ids_size);
    shoal_call *call = shoal_call_new(channel, SHOAL_NO_TIMEOUT);
    shoal_generate(call, &request);
    const char *failure = read_stream(call, text_file, ids_file);
    fclose(text_file);
    fclose(ids_file);
    printf("%lu %s%s\n", (unsigned long)sampling.seed, failure ? "failed " : text,
           failure ? failure : ids);
    fflush(stdout);
    shoal_call_free(call);
    free(text);
    free(ids);
}

static void *work(void *channel) {
    for (char line[4096]; fgets(line, sizeof line, stdin);)
        answer(channel, line);
    return NULL;
}

int main(int argc, char **argv) {
    long count = argc == 3 ? strtol(argv[2], NULL, 10) : 0;
    if (count < 1 || count > MOST_THREADS)
        return 2;
    shoal_channel *channel = shoal_channel_open(argv[1]);
    pthread_t threads[MOST_THREADS];
    for (long i = 0; i < count; i++)
        pthread_create(&threads[i], NULL, work, channel);
    for (long i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    shoal_channel_close(channel);
    return 0;
}
