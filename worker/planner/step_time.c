#include "worker/planner/step_time.h"

#include <stdlib.h>

enum {
    FEW_HEADS = 16, // up to here, a GPU's sparse attention keeps its narrow form for any rows
    UNSTAGED_ROWS = 2,
    DEVIATIONS = 6, // further from its mean, a count is taken never to lie
};

static double binomial(int trials, double chance, int count) {
    if (chance <= 0 || chance >= 1)
        return count == (chance <= 0 ? 0 : trials);
    return exp(lgamma(trials + 1.0) - lgamma(count + 1.0) - lgamma(trials - count + 1.0) +
               count * log(chance) + (trials - count) * log1p(-chance));
}

typedef struct count_range {
    int least, most;
} count_range;

static count_range likely_counts(int trials, double chance) {
    double mean = trials * chance, reach = DEVIATIONS * (sqrt(mean * (1 - chance)) + 1);
    return (count_range){(int)fmax(mean - reach, 0), (int)fmin(mean + reach, trials)};
}

// The mean of the largest of `draws` counts, each of `trials` that succeed with this chance.
static double expected_most(int trials, double chance, int draws) {
    count_range range = likely_counts(trials, chance);
    double most = range.least, at_most = 0;
    for (int count = range.least; count < range.most; count++) {
        at_most += binomial(trials, chance, count);
        most += 1 - pow(fmin(at_most, 1), draws);
    }
    return most;
}

// That one of the step's operations has, padding included.
static int rows_at_once(const paper_step *step) {
    return step->rows.count / step->parts;
}

static int real_rows(const paper_step *step) {
    int count = 0;
    for (int i = 0; i < step->rows.count; i++)
        count += step->rows.rows[i].row.position >= 0;
    return CEIL_DIV(count, step->parts);
}

static const expert_shard *shard_of(const paper_step *step, const experts_args *args) {
    shard_list shards = step->network->routed;
    for (size_t i = 0; args->pick_count && i < shards.count; i++)
        if (shards.items[i]->table == args->table)
            return shards.items[i];
    return NULL;
}

// Of the rank that has the most in this layer, if every expert is as likely as any other.
static expert_use busiest_use(const paper_step *step, const expert_shard *shard, int width) {
    int rows = real_rows(step) * step->busy_teams, picks = step->network->expert_picks;
    int holders = shard->expert_count / shard->count;
    double chance = 1 - pow(1 - fmin((double)picks / shard->expert_count, 1), rows);
    double pairs = expected_most(rows * picks, (double)shard->count / shard->expert_count, holders);
    double distinct =
        holders > 1 ? expected_most(shard->count, chance, holders) : shard->count * chance;
    distinct = fmin(distinct, pairs);
    return (expert_use){.distinct = (int)lround(distinct),
                        .bytes = distinct * (double)shard->record_bytes,
                        .weights = 3 * pairs * shard->hidden_count * width};
}

// The lane and the link each take whole experts, so with few misses their rates do not add up.
static double miss_seconds(const paper_step *step, const hardware *own, expert_use use,
                           double record_bytes) {
    double chance = 1 - step->hit_rate, fetch = record_bytes / own->fetch_rate;
    if (!step->has_lane || rows_at_once(step) * step->busy_teams > LANE_MAX_ROWS)
        return chance * use.bytes / own->fetch_rate;
    double job = record_bytes / own->lane_rate, seconds = 0;
    for (int misses = 1; misses <= use.distinct; misses++) {
        double best = INFINITY;
        for (int jobs = 0; jobs <= misses; jobs++)
            best = fmin(best, fmax(jobs * job, (misses - jobs) * fetch));
        seconds += binomial(use.distinct, chance, misses) * best;
    }
    return seconds;
}

static double arithmetic_seconds(const journal_entry *work, work_cost cost, const hardware *own) {
    // Only products of weights reach the rate of scaled formats.
    double scaled = work->kind == WORK_select_entries ? 0 : cost.fp8_flops;
    double seconds = (cost.flops - scaled) / own->flops + scaled / own->scaled_flops;
    if (work->kind != WORK_sparse_attention)
        return seconds;
    int width = work->args.sparse_attention.queries.width;
    double entries = cost.flops / (4.0 * width);
    return width > FEW_HEADS * ENTRY_DIM ? seconds : fmax(seconds, entries * own->entry_seconds);
}

// A CPU multiplies weights by a row or two as it reads them. For more rows it first stages them in
// L1, and reads nothing while it multiplies.
static double staged_share(const journal_entry *work, const expert_shard *shard, expert_use use) {
    const experts_args *experts = &work->args.experts;
    double rows = 0; // for each weight
    if (work->kind == WORK_linear)
        rows = work->args.linear.count;
    else if (shard)
        rows =
            use.weights / (3.0 * shard->hidden_count * experts->input.width) / MAX(use.distinct, 1);
    else if (work->kind == WORK_experts)
        rows = experts->count;
    return fmin(fmax(rows - UNSTAGED_ROWS, 0), 1);
}

// The chance that a row picks an expert of a given rank.
static double share_of_rows(const paper_step *step) {
    const model *network = step->network;
    int ranks = MIN(network->shard.teams * network->shard.ranks, network->expert_count);
    return 1 - pow(1 - 1.0 / ranks, network->expert_picks);
}

// `starts` gets the time of computing before each piece of work.
static void add_operations(const paper_step *step, const hardware *own, double *starts,
                           step_time *time) {
    const journal *all = step->links->work;
    step_rows rows = step->rows;
    for (size_t i = 0; i < all->entries.count; i++) {
        journal_entry work = all->entries.items[i];
        starts[i] = time->computing;
        if (work.kind == WORK_COLLECTIVE)
            continue;
        experts_args *experts = &work.args.experts;
        const expert_shard *shard = work.kind == WORK_experts ? shard_of(step, experts) : NULL;
        expert_use use = shard ? busiest_use(step, shard, experts->input.width) : (expert_use){0};
        // On paper every team sends every row.
        if (shard && step->rail)
            experts->count = (int)ceil(rows_at_once(step) * step->busy_teams * share_of_rows(step));
        if (shard && shard->tier && !step->streamed_bytes)
            time->missing += miss_seconds(step, own, use, (double)shard->record_bytes);
        work_cost cost = cost_of(&work, &rows, use);
        double byte_seconds =
            1 / own->read_rate + staged_share(&work, shard, use) * own->staging_seconds;
        time->computing += own->operation_seconds + rows_at_once(step) * own->row_seconds +
                           cost.bytes * byte_seconds + arithmetic_seconds(&work, cost, own);
    }
}

static double link_seconds(link_bytes bytes, double scale, const hardware *own) {
    double near = own->peer_latency + scale * (double)bytes.near / own->peer_rate;
    double far = own->network_latency + scale * (double)bytes.far / own->network_rate;
    return fmax(bytes.near ? near : 0, bytes.far ? far : 0);
}

static void add_transfer(const paper_step *step, const hardware *own, paper_transfer transfer,
                         const double *starts, step_time *time) {
    int ranks = transfer.members->count;
    if (transfer.kind == TRANSFER_EXCHANGE && transfer.members != step->rail) {
        time->sending += link_seconds(transfer.sent, 1, own);
        time->receiving += link_seconds(transfer.received, 1, own);
        return;
    }
    double scale = 1;
    if (transfer.kind == TRANSFER_EXCHANGE && !step->is_graph)
        scale = share_of_rows(step);
    // GPUs each add up a part and hand that round, where CPU ranks send one another everything.
    if (transfer.kind == TRANSFER_ALL_REDUCE && own->kind == DEVICE_CUDA)
        scale = 2.0 / ranks;
    double beside = starts[transfer.end_work] - starts[transfer.first_work];
    time->exchanging += fmax(link_seconds(transfer.sent, scale, own) - beside, 0);
}

step_time step_time_of(const paper_step *step, const hardware *own) {
    step_time time = {0};
    size_t count = step->links->work->entries.count;
    double *starts = NEW(double, count + 1);
    add_operations(step, own, starts, &time);
    starts[count] = time.computing;
    for (size_t i = 0; i < step->links->transfers.count; i++)
        add_transfer(step, own, step->links->transfers.items[i], starts, &time);
    free(starts);
    time.missing +=
        fmax(step->streamed_bytes / own->fetch_rate - time.computing - time.exchanging, 0);
    return time;
}
