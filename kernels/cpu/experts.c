// Picks are sorted by expert, so that each expert's weights are read once for all its rows. A row's
// output adds its experts in rising order of id, then the shared one.
#include "cpu/products.h"
#include "cpu/rows.h"

// Up to TILE_INPUTS rows that visit one expert.
typedef struct party {
    const expert *host;
    const int32_t *rows;
    const float *weights;
    panel inputs, hidden;
    input_run *runs;      // [group][row]: the hidden layer, before it is rounded and packed
    atomic_int *finished; // [group]: bands of it
} party;

typedef struct experts_job {
    const experts_args *args;
    const vector_forms *forms;
    thread_pool *pool;
    int32_t *rows; // of all the parties, like `weights`
    float *weights;
    party *parties;
    char *panels; // the room that is left, as in the next two
    input_run *runs;
    atomic_int *finished;
    tensor sums; // the output, or a float32 stand-in for it
    int party_count;
    int bands; // of the widest hidden layer
    int tiles; // of the output's columns
} experts_job;

static bool is_here(const experts_args *args, int32_t id) {
    return id >= 0 && id < args->expert_count && args->table[id].gate.data;
}

static input_source source_of(const experts_job *job, const matrix *weight) {
    return source_for(weight, job->args->input, job->args->quantise);
}

static panel add_panel(experts_job *job, const matrix *weight, int count) {
    panel made = {form_of(job->forms, weight, source_of(job, weight), count), count, weight->cols,
                  job->panels};
    job->panels += panel_bytes(count, weight->cols);
    return made;
}

static void add_parties(experts_job *job, const expert *host, int first, int count) {
    for (int end = first + count; first < end; first += TILE_INPUTS) {
        party *guests = &job->parties[job->party_count++];
        *guests = (party){.host = host, .rows = job->rows + first, .weights = job->weights + first};
        // The two share a panel, and the form of F32 and of the packed formats takes any format.
        bool up_decides = format_is_packed(host->up.format) || host->up.format == MATRIX_F32;
        guests->inputs =
            add_panel(job, up_decides ? &host->up : &host->gate, MIN(TILE_INPUTS, end - first));
        guests->hidden = add_panel(job, &host->down, guests->inputs.count);
        int groups = CEIL_DIV(host->gate.rows, A8_GROUP);
        guests->runs = job->runs;
        guests->finished = memset(job->finished, 0, groups * sizeof(atomic_int));
        job->runs += groups * guests->inputs.count;
        job->finished += groups;
    }
}

static void plan_parties(experts_job *job) {
    const experts_args *args = job->args;
    int next[MAX_EXPERTS] = {0}, pick_total = args->count * args->pick_count, routed = 0;
    for (int i = 0; i < pick_total; i++)
        if (is_here(args, args->picks[i]))
            next[args->picks[i]]++;
    for (int id = 0; pick_total && id < args->expert_count; id++) {
        int count = next[id];
        add_parties(job, &args->table[id], routed, count);
        next[id] = routed;
        routed += count;
    }
    for (int i = 0; i < pick_total; i++) {
        if (!is_here(args, args->picks[i]))
            continue;
        int place = next[args->picks[i]]++;
        job->rows[place] = i / args->pick_count;
        job->weights[place] = args->weights[i];
    }

    if (!args->shared.gate.rows)
        return;
    for (int row = 0; row < args->count; row++) {
        job->rows[routed + row] = row;
        job->weights[routed + row] = 1;
    }
    add_parties(job, &args->shared, routed, args->count);
}

static void read_rows_ahead(const experts_job *job, int thread, weight_rows rows) {
    size_t row_bytes = format_bytes(rows.weight->format, rows.weight->cols);
    if (rows.row < rows.end)
        pool_read_ahead(job->pool, thread, (const char *)rows.weight->data + rows.row * row_bytes,
                        (rows.end - rows.row) * row_bytes);
}

static weight_rows gate_rows(const experts_job *job, int task, int count) {
    const party *guests = &job->parties[MIN(task / job->bands, job->party_count - 1)];
    return rows_of(&guests->host->gate, task % job->bands * BAND_ROWS, count);
}

// There is a task for every thread, so that those without a party start on their weights.
static void gather_party(const void *context, int task, int thread) {
    const experts_job *job = context;
    int first = pool_first_task(job->pool, job->party_count * job->bands, thread);
    read_rows_ahead(job, thread, gate_rows(job, first, 4 * BAND_ROWS));
    if (task >= job->party_count)
        return;
    const party *guests = &job->parties[task];
    panel_fill(job->forms, &guests->inputs, source_of(job, &guests->host->gate), guests->rows, 0,
               guests->inputs.width);
}

static void pack_group(const experts_job *job, const party *guests, int first, int columns,
                       input_run *runs) {
    for (int i = 0; i < guests->hidden.count; i++) {
        row_round(runs[i], columns, job->args->input.type);
        if (source_of(job, &guests->host->down).a8)
            job->forms->quantise(runs[i]);
    }
    guests->hidden.form->pack(&guests->hidden, first, columns, runs);
}

// After its last band of the hidden layer, a thread goes on to its first tile of the output.
static weight_rows after_band(const experts_job *job, int task, int thread) {
    if (pool_goes_on(job->pool, thread))
        return gate_rows(job, task + 1, BAND_ROWS);
    const matrix *down = &job->parties->host->down;
    int first = pool_first_task(job->pool, job->tiles, thread) * TILE_ROWS;
    // With more parties, it goes on to their tiles before the next of this one.
    read_rows_ahead(job, thread, rows_of(down, first, (job->party_count > 1 ? 1 : 4) * TILE_ROWS));
    return rows_of(down, first, BAND_ROWS);
}

// Tasks are small, so that one expert keeps many threads equally busy. Whoever finishes a group of
// the quantiser packs it.
static void expand_band(const void *context, int task, int thread) {
    const experts_job *job = context;
    const party *guests = &job->parties[task / job->bands];
    const expert *host = guests->host;
    const panel *inputs = &guests->inputs;
    int row = task % job->bands * BAND_ROWS, group = row / A8_GROUP;
    if (row >= host->gate.rows)
        return;

    tile_row gates[TILE_INPUTS], ups[TILE_INPUTS];
    weight_rows up = rows_of(&host->up, row, BAND_ROWS);
    inputs->form->multiply(rows_of(&host->gate, row, BAND_ROWS), inputs, 0, up, gates);
    inputs->form->multiply(up, inputs, 0, after_band(job, task, thread), ups);
    input_run *runs = guests->runs + group * inputs->count;
    for (int i = 0; i < inputs->count; i++) {
        job->forms->activate(gates[i], ups[i], job->args->limit, guests->weights[i]);
        memcpy(runs[i] + row % A8_GROUP, gates[i], BAND_ROWS * sizeof(float));
    }
    int columns = MIN(A8_GROUP, host->gate.rows - group * A8_GROUP);
    if (++guests->finished[group] == CEIL_DIV(columns, BAND_ROWS))
        pack_group(job, guests, group * A8_GROUP, columns, runs);
}

static void add_tile(float *restrict to, const float *restrict sums, int columns) {
    if (columns == TILE_ROWS) // compilers make vector code of a constant count
        for (int column = 0; column < TILE_ROWS; column++)
            to[column] += sums[column];
    else
        for (int column = 0; column < columns; column++)
            to[column] += sums[column];
}

// The shared expert's weights follow `down`, and so change no rounding before it.
static void weigh_results(const experts_args *args, const party *guests, tile_row *sums) {
    if (guests->host != &args->shared || !args->shared_weights)
        return;
    for (int i = 0; i < guests->hidden.count; i++)
        for (int column = 0; column < TILE_ROWS; column++)
            sums[i][column] *= args->shared_weights[guests->rows[i]];
}

// A task owns some columns of the output, for every row.
static void contract_tile(const void *context, int tile, int thread) {
    const experts_job *job = context;
    const experts_args *args = job->args;
    int first = tile * TILE_ROWS, columns = MIN(TILE_ROWS, args->input.width - first);
    float *output = (float *)job->sums.data + first;
    size_t stride = (size_t)job->sums.width;
    for (int row = 0; row < args->count; row++)
        memset(output + row * stride, 0, columns * sizeof(float));

    for (int index = 0; index < job->party_count; index++) {
        const party *guests = &job->parties[index];
        weight_rows next = index + 1 < job->party_count
                               ? rows_of(&guests[1].host->down, first, TILE_ROWS)
                               : next_tile(job->pool, thread, &job->parties->host->down, first);
        tile_row sums[TILE_INPUTS];
        guests->hidden.form->multiply(rows_of(&guests->host->down, first, TILE_ROWS),
                                      &guests->hidden, 0, next, sums);
        weigh_results(args, guests, sums);
        for (int i = 0; i < guests->hidden.count; i++)
            add_tile(output + guests->rows[i] * stride, sums[i], columns);
    }
    for (int row = 0; args->output.type != ELEMENT_F32 && row < args->count; row++)
        row_store(args->output, row, first, columns, output + row * stride);
}

// In a dense network each row is in one party, whose panel successive tasks can keep in L2.
static void contract_dense_tile(const void *context, int task, int thread) {
    const experts_job *job = context;
    const party *guests = &job->parties[task / job->tiles];
    const matrix *down = &guests->host->down;
    int first = task % job->tiles * TILE_ROWS;
    tile_row sums[TILE_INPUTS];
    guests->hidden.form->multiply(rows_of(down, first, TILE_ROWS), &guests->hidden, 0,
                                  next_tile(job->pool, thread, down, first), sums);
    weigh_results(job->args, guests, sums);
    for (int i = 0; i < guests->hidden.count; i++)
        row_store(job->args->output, guests->rows[i], first, MIN(TILE_ROWS, down->rows - first),
                  sums[i]);
}

void cpu_experts(device *dev, const experts_args *args) {
    int width = args->input.width, shared_hidden = args->shared.gate.rows;
    experts_job job = {.args = args,
                       .forms = as_cpu(dev)->forms,
                       .sums = {NULL, ELEMENT_F32, (int)padded_width(width)},
                       .pool = as_cpu(dev)->pool,
                       .bands = CEIL_DIV(MAX(args->routed_hidden, shared_hidden), BAND_ROWS),
                       .tiles = CEIL_DIV(width, TILE_ROWS)};
    size_t picks = (size_t)args->count * args->pick_count, visits = picks + args->count;
    size_t groups = picks * CEIL_DIV(args->routed_hidden, A8_GROUP) +
                    (size_t)args->count * CEIL_DIV(shared_hidden, A8_GROUP);
    bool rounds = args->output.type != ELEMENT_F32;
    if (!SCRATCH(dev, {&job.sums.data, rounds ? panel_bytes(args->count, width) : 0},
                 {&job.rows, visits * sizeof(int32_t)}, {&job.weights, visits * sizeof(float)},
                 {&job.parties, visits * sizeof(party)}, {&job.runs, groups * sizeof(input_run)},
                 {&job.finished, groups * sizeof(atomic_int)},
                 {&job.panels, panel_bytes(visits, width) +
                                   panel_bytes(picks, args->routed_hidden) +
                                   panel_bytes(args->count, shared_hidden)}))
        return;
    if (!rounds)
        job.sums = args->output;
    plan_parties(&job);
    if (job.party_count)
        run_tasks(dev, MAX(job.party_count, as_cpu(dev)->threads), gather_party, &job);
    run_tasks(dev, job.party_count * job.bands, expand_band, &job);
    if (!picks && shared_hidden)
        run_tasks(dev, job.party_count * job.tiles, contract_dense_tile, &job);
    else
        run_tasks(dev, job.tiles, contract_tile, &job);
}
