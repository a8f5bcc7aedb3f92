// Picks are sorted by expert, so that each expert's weights are read once for all its rows. A row's
// output adds its experts in rising order of id, then the shared one.
#include "cpu/products.h"
#include "cpu/rows.h"

// One row's visit to one expert.
typedef struct visit {
    int row;
    float weight;
    float *hidden; // the input of `down`
} visit;

// Up to TILE_INPUTS visits to one expert.
typedef struct party {
    const expert *host;
    const visit *visits;
    int count;
} party;

typedef struct experts_job {
    const experts_args *args;
    const vector_forms *forms;
    prepared_inputs inputs;
    visit *visits;
    party *parties;
    float *hidden;
    tensor sums; // the output, or a float32 stand-in for it
    int party_count;
    int spans; // of the widest hidden layer
} experts_job;

static bool is_here(const experts_args *args, int32_t id) {
    return id >= 0 && id < args->expert_count && args->table[id].gate.data;
}

static void add_parties(experts_job *job, const expert *host, const visit *visits, int count) {
    for (int first = 0; first < count; first += TILE_INPUTS)
        job->parties[job->party_count++] =
            (party){host, visits + first, MIN(TILE_INPUTS, count - first)};
}

static void plan_visits(experts_job *job) {
    const experts_args *args = job->args;
    int next[MAX_EXPERTS] = {0}, pick_total = args->count * args->pick_count, routed = 0;
    for (int i = 0; i < pick_total; i++)
        if (is_here(args, args->picks[i]))
            next[args->picks[i]]++;
    for (int id = 0; pick_total && id < args->expert_count; id++) {
        int count = next[id];
        add_parties(job, &args->table[id], job->visits + routed, count);
        next[id] = routed;
        routed += count;
    }
    size_t stride = padded_width(args->routed_hidden);
    for (int i = 0; i < pick_total; i++) {
        if (!is_here(args, args->picks[i]))
            continue;
        int place = next[args->picks[i]]++;
        job->visits[place] =
            (visit){i / args->pick_count, args->weights[i], job->hidden + place * stride};
    }

    if (!args->shared.gate.rows)
        return;
    float *hidden = job->hidden + routed * stride;
    for (int row = 0; row < args->count; row++, hidden += padded_width(args->shared.gate.rows))
        job->visits[routed + row] = (visit){row, 1, hidden};
    add_parties(job, &args->shared, job->visits + routed, args->count);
}

// A span of the hidden layer is one group of the quantiser, so a task can finish it alone.
static void expand_span(const void *context, int task, int thread) {
    (void)thread;
    const experts_job *job = context;
    const experts_args *args = job->args;
    const party *guests = &job->parties[task / job->spans];
    const expert *host = guests->host;
    int first = task % job->spans * A8_GROUP, end = MIN(first + A8_GROUP, host->gate.rows);
    if (first >= end)
        return;

    const float *source = inputs_for(&job->inputs, args->quantise, host->gate.format);
    const float *inputs[TILE_INPUTS];
    for (int i = 0; i < guests->count; i++)
        inputs[i] = source + guests->visits[i].row * padded_width(args->input.width);
    for (int row = first; row < end; row += TILE_ROWS) {
        tile_row gates[TILE_INPUTS], ups[TILE_INPUTS];
        job->forms->multiply(&host->gate, row, inputs, guests->count, gates);
        job->forms->multiply(&host->up, row, inputs, guests->count, ups);
        for (int i = 0; i < guests->count; i++) {
            job->forms->activate(gates[i], ups[i], args->limit, guests->visits[i].weight);
            memcpy(guests->visits[i].hidden + row, gates[i],
                   MIN(TILE_ROWS, end - row) * sizeof(float));
        }
    }
    for (int i = 0; i < guests->count; i++) {
        float *span = guests->visits[i].hidden + first;
        row_round(span, end - first, args->input.type);
        if (args->quantise && format_has_scales(host->down.format))
            row_quantise(span, A8_GROUP, span);
    }
}

// A task owns some columns of the output, for every row.
static void contract_tile(const void *context, int tile, int thread) {
    (void)thread;
    const experts_job *job = context;
    const experts_args *args = job->args;
    int first = tile * TILE_ROWS, columns = MIN(TILE_ROWS, args->input.width - first);
    float *output = (float *)job->sums.data + first;
    size_t stride = (size_t)job->sums.width;
    for (int row = 0; row < args->count; row++)
        memset(output + row * stride, 0, columns * sizeof(float));

    for (const party *guests = job->parties; guests < job->parties + job->party_count; guests++) {
        const float *inputs[TILE_INPUTS];
        tile_row sums[TILE_INPUTS];
        for (int i = 0; i < guests->count; i++)
            inputs[i] = guests->visits[i].hidden;
        job->forms->multiply(&guests->host->down, first, inputs, guests->count, sums);
        for (int i = 0; i < guests->count; i++)
            for (int column = 0; column < columns; column++)
                output[guests->visits[i].row * stride + column] += sums[i][column];
    }
    for (int row = 0; args->output.type != ELEMENT_F32 && row < args->count; row++)
        row_store(args->output, row, first, columns, output + row * stride);
}

void cpu_experts(device *dev, const experts_args *args) {
    experts_job job = {.args = args, .forms = as_cpu(dev)->forms};
    size_t picks = (size_t)args->count * args->pick_count, visits = picks + args->count;
    size_t input_bytes = padded_bytes(args->count, args->input.width);
    bool rounds = args->output.type != ELEMENT_F32;
    job.sums = (tensor){NULL, ELEMENT_F32, (int)padded_width(args->input.width)};
    if (!SCRATCH(dev, {&job.inputs.plain, input_bytes}, {&job.sums.data, rounds ? input_bytes : 0},
                 {&job.inputs.quantised, args->quantise ? input_bytes : 0},
                 {&job.visits, visits * sizeof(visit)}, {&job.parties, visits * sizeof(party)},
                 {&job.hidden, padded_bytes(picks, args->routed_hidden) +
                                   padded_bytes(args->count, args->shared.gate.rows)}))
        return;
    if (!rounds)
        job.sums = args->output;
    plan_visits(&job);
    job.spans = CEIL_DIV(MAX(args->routed_hidden, args->shared.gate.rows), A8_GROUP);
    linear_args input = {.count = args->count, .input = args->input, .quantise = args->quantise};
    prepare_inputs(dev, &input, &job.inputs);
    run_tasks(dev, job.party_count * job.spans, expand_span, &job);
    run_tasks(dev, CEIL_DIV(args->input.width, TILE_ROWS), contract_tile, &job);
}
