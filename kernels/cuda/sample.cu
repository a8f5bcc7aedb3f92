// Sampling in two kernels. The first summarises chunks of each row all over the GPU. The second
// merges a row's summaries, which settles greedy and plain sampling. For top-k and top-p its
// cluster goes back to the logits, a warp to a chunk, passing over the chunks that cannot matter.
//
// Top-p needs no sort: a draw that it would not keep is repeated among the tokens above that one
// (see cpu/sample.c).
#include "cuda/cluster.cuh"
#include "cuda/sample_summary.cuh"
#include "sample_noise.h"

namespace {

constexpr int CHUNK = 1024; // logits
constexpr int CHUNK_THREADS = 256;
constexpr int FINISH_THREADS = 512;
constexpr int CLUSTER = 8;
constexpr int DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS;

struct sample_job {
    sample_args args;
    int chunks;         // in a row
    summary *summaries; // [count][chunks]
    standing *leaders;  // [count][chunks * SAMPLE_MAX_TOP]: each chunk's best top_count
};

// One request. It and its batch row were written before the product that made the logits, so they
// are read, and the noise is computed, while that product still runs.
struct draw_plan {
    int index;
    int slot, position; // of the token to draw; slot is -1 in padding
    int top_k, top_count;
    float top_p, temperature, coldness;
    uint64_t noise;
};

__device__ __forceinline__ draw_plan read_plan(const sample_args &args, int index) {
    const sample_request *request = args.requests + index;
    int row = __ldcg(&request->row), top_k = __ldcg(&request->top_k);
    draw_plan plan = {index, -1};
    plan.top_k = top_k > 0 && top_k < args.vocab_size ? top_k : 0;
    plan.top_count = min(__ldcg(&request->top_count), SAMPLE_MAX_TOP);
    plan.top_p = __ldcg(&request->top_p);
    plan.temperature = __ldcg(&request->temperature);
    plan.coldness = 1 / plan.temperature;
    uint64_t seed = __ldcg(&request->seed);
    if (row >= 0) {
        plan.slot = __ldcg(&args.rows[row].slot);
        plan.position = __ldcg(&args.rows[row].position) + 1;
    }
    plan.noise = noise_key(seed, plan.position);
    return plan;
}

__device__ __forceinline__ const float *logit_address(const sample_args &args, int index,
                                                      unsigned token) {
    unsigned width = args.shard_width, shard = token / width;
    return args.logits + (static_cast<size_t>(shard) * (args.count - 1) + index) * width + token;
}

__global__ void __launch_bounds__(CHUNK_THREADS)
    summarise_chunks(const __grid_constant__ sample_job job) {
    constexpr int EACH = CHUNK / CHUNK_THREADS;
    start_next();
    const sample_args &args = job.args;
    draw_plan plan = read_plan(args, blockIdx.y);
    int first = blockIdx.x * CHUNK + threadIdx.x;
    const float *addresses[EACH];
    float noise[EACH] = {};
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        int token = first + i * CHUNK_THREADS;
        addresses[i] = logit_address(args, plan.index, min(token, args.vocab_size - 1));
        if (plan.temperature > 0)
            noise[i] = noise_value(noise_bits(plan.noise, token));
    }
    wait_for_inputs();
    if (plan.slot < 0)
        return;

    float logits[EACH];
    standing standings[EACH] = {};
    summary own = {};
#pragma unroll
    for (int i = 0; i < EACH; i++)
        logits[i] = *addresses[i];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        int token = first + i * CHUNK_THREADS;
        if (token >= args.vocab_size)
            continue;
        standings[i] = standing_of(logits[i], token);
        own.best = max(own.best, standings[i]);
        own.drawn =
            max(own.drawn, standing_of(noisy_logit(logits[i], plan.temperature, noise[i]), token));
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (!standings[i] || logits[i] == -INFINITY)
            continue;
        own.total += __expf(logits[i] - value_of(own.best));
        own.tempered += relative_mass(logits[i], value_of(own.best), plan.coldness);
    }
    own = block_merge(own, plan.coldness);
    size_t row_start = static_cast<size_t>(plan.index) * job.chunks;
    if (threadIdx.x == 0)
        job.summaries[row_start + blockIdx.x] = own;

    standing *leaders = job.leaders + row_start * SAMPLE_MAX_TOP + blockIdx.x * plan.top_count;
    standing leader = own.best;
    for (int place = 0; place < plan.top_count; place++) {
        if (threadIdx.x == 0)
            leaders[place] = leader;
        standing next = 0;
#pragma unroll
        for (standing candidate : standings)
            next = candidate < leader ? max(next, candidate) : next;
        leader = block_best(next, place);
    }
}

// The cluster calls visit(logit, token) once for each logit whose key is at least `least`.
template <typename Visitor>
__device__ __forceinline__ void for_logits(const sample_job &job, const draw_plan &plan,
                                           uint32_t least, Visitor visit) {
    constexpr int IN_FLIGHT = 16;
    const summary *summaries = job.summaries + static_cast<size_t>(plan.index) * job.chunks;
    int vocab_size = job.args.vocab_size;
    for (int chunk = threadIdx.x / WARP * CLUSTER + blockIdx.x; chunk < job.chunks;
         chunk += FINISH_THREADS / WARP * CLUSTER) {
        if (key_of(summaries[chunk].best) < least)
            continue;
#pragma unroll 1
        for (int done = 0; done < CHUNK; done += IN_FLIGHT * WARP) {
            int first = chunk * CHUNK + done + threadIdx.x % WARP;
            float logits[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                logits[i] =
                    *logit_address(job.args, plan.index, min(first + i * WARP, vocab_size - 1));
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                if (first + i * WARP < vocab_size && ordered_key(logits[i]) >= least)
                    visit(logits[i], first + i * WARP);
        }
    }
}

// The tempered mass of the logits whose key is at least `least`, and perhaps a draw among them.
__device__ __forceinline__ summary survey(const sample_job &job, const draw_plan &plan,
                                          standing best, uint32_t least, bool drawing) {
    __shared__ summary of_block;
    summary own = {best};
    for_logits(job, plan, least, [&](float logit, int token) {
        own.tempered += relative_mass(logit, value_of(best), plan.coldness);
        if (drawing) {
            float noise = noise_value(noise_bits(plan.noise, token));
            own.drawn =
                max(own.drawn, standing_of(noisy_logit(logit, plan.temperature, noise), token));
        }
    });
    __syncthreads();
    own = block_merge(own, plan.coldness);
    if (threadIdx.x == 0)
        of_block = own;
    sync_cluster();
    unsigned lane = threadIdx.x % WARP;
    own = warp_merge(lane < CLUSTER ? *in_block(&of_block, lane) : summary{}, plan.coldness);
    sync_cluster();
    return own;
}

// A key that at least top_k logits reach, from the summaries alone: that many chunks' best do.
__device__ __forceinline__ uint32_t top_k_bound(const sample_job &job, const draw_plan &plan) {
    if (plan.top_k > min(job.chunks, FINISH_THREADS))
        return 0;
    __shared__ uint32_t keys[FINISH_THREADS];
    int count = min(job.chunks, FINISH_THREADS), own = threadIdx.x, reaching = 0;
    if (own < count)
        keys[own] = key_of(job.summaries[static_cast<size_t>(plan.index) * job.chunks + own].best);
    __syncthreads();
    for (int other = 0; own < count && other < count; other++)
        reaching += keys[other] >= keys[own];
    return key_of(block_best(reaching >= plan.top_k ? standing{keys[own]} << 32 : 0, 1));
}

// A key that the top_k largest logits and their ties reach, and no others. It is found a digit at
// a time from counts, which no order of atomics can change.
__device__ __forceinline__ uint32_t top_k_key(const sample_job &job, const draw_plan &plan) {
    __shared__ int counts[DIGITS], warp_counts[DIGITS / WARP];
    __shared__ int chosen_digit, chosen_count, chosen_wanted;
    uint32_t bound = top_k_bound(job, plan), prefix = 0, known = 0;
    int wanted = plan.top_k, own = threadIdx.x; // thread 0 has the highest digit
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        if (own < DIGITS)
            counts[own] = 0;
        __syncthreads();
        for_logits(job, plan, max(bound, prefix), [&](float logit, int) {
            uint32_t key = ordered_key(logit);
            if ((key & known) == prefix)
                atomicAdd(&counts[(~key >> shift) % DIGITS], 1);
        });
        sync_cluster();

        int count = 0, through = 0; // logits with this digit, and with it or a higher one
        if (own < DIGITS) {
#pragma unroll
            for (int block = 0; block < CLUSTER; block++)
                count += *in_block(&counts[own], block);
            through = count;
#pragma unroll
            for (int step = 1; step < WARP; step *= 2) {
                int before = __shfl_up_sync(ALL_LANES, through, step);
                through += own % WARP >= step ? before : 0;
            }
            if (own % WARP == WARP - 1)
                warp_counts[own / WARP] = through;
        }
        sync_cluster();
        for (int warp = 0; own < DIGITS && warp < own / WARP; warp++)
            through += warp_counts[warp];
        if (through - count < wanted && wanted <= through) {
            chosen_digit = DIGITS - 1 - own;
            chosen_count = count;
            chosen_wanted = wanted - (through - count);
        }
        __syncthreads();
        prefix |= static_cast<uint32_t>(chosen_digit) << shift;
        known |= (DIGITS - 1u) << shift;
        wanted = chosen_wanted;
        if (wanted == chosen_count)
            break;
    }
    return max(bound, prefix);
}

// Every block of the cluster takes the same path, and gets the same token.
__device__ __forceinline__ int draw_kept(const sample_job &job, const draw_plan &plan,
                                         summary kept) {
    // A turn surveys either to draw, or to weigh what lies above the latest draw.
    bool drawing = plan.top_k;
    uint32_t least = drawing ? top_k_key(job, plan) : 0;
    for (bool first = true;; first = false) {
        if (!drawing) {
            uint32_t key = ordered_key(*logit_address(job.args, plan.index, token_of(kept.drawn)));
            if (plan.top_p >= 1 || key == key_of(kept.best))
                return token_of(kept.drawn);
            least = key + 1;
        }
        summary found = survey(job, plan, kept.best, least, drawing);
        if (!drawing && found.tempered < plan.top_p * kept.tempered)
            return token_of(kept.drawn);
        if (drawing)
            kept.drawn = found.drawn;
        if (drawing && first)
            kept.tempered = found.tempered;
        drawing = !drawing;
    }
}

__device__ __forceinline__ void report_leaders(const sample_job &job, const draw_plan &plan,
                                               standing best, float log_total) {
    const standing *leaders =
        job.leaders + static_cast<size_t>(plan.index) * job.chunks * SAMPLE_MAX_TOP;
    sample_result *result = job.args.results + plan.index;
    standing leader = best;
    for (int place = 0; place < plan.top_count; place++) {
        if (threadIdx.x == 0) {
            result->top_tokens[place] = token_of(leader);
            result->top_logprobs[place] =
                leader ? value_of(leader) - value_of(best) - log_total : -INFINITY;
        }
        standing next = 0;
        for (int i = threadIdx.x; i < job.chunks * plan.top_count; i += FINISH_THREADS)
            next = leaders[i] < leader ? max(next, leaders[i]) : next;
        leader = block_best(next, place);
    }
}

__global__ void __launch_bounds__(FINISH_THREADS, 2)
    finish_rows(const __grid_constant__ sample_job job) {
    start_next();
    const sample_args &args = job.args;
    draw_plan plan = read_plan(args, blockIdx.y);
    bool restricted = plan.temperature > 0 && (plan.top_k || plan.top_p < 1);
    wait_for_inputs();
    if (plan.slot < 0 || (blockIdx.x && !restricted))
        return;

    const summary *summaries = job.summaries + static_cast<size_t>(plan.index) * job.chunks;
    summary row = {};
    for (int chunk = threadIdx.x; chunk < job.chunks; chunk += FINISH_THREADS)
        row = merge(row, summaries[chunk], plan.coldness);
    row = block_merge(row, plan.coldness);
    bool sound = row.total > 0;
    float log_total = sound ? logf(row.total) : NAN, logit = value_of(row.best);

    int token = token_of(row.best);
    if (sound && plan.temperature > 0) {
        token = restricted ? draw_kept(job, plan, row) : token_of(row.drawn);
        logit = *logit_address(args, plan.index, token);
    }
    if (blockIdx.x)
        return;
    if (threadIdx.x == 0) {
        args.results[plan.index].token = token;
        args.results[plan.index].logprob = logit - value_of(row.best) - log_total;
        args.cursors[plan.slot] = {token, plan.position};
    }
    report_leaders(job, plan, row.best, log_total);
}

} // namespace

void cuda_sample(device *dev, const sample_args *args) {
    sample_job job = {*args, CEIL_DIV(args->vocab_size, CHUNK), nullptr, nullptr};
    unsigned count = args->count, chunks = job.chunks;
    if (!SCRATCH(dev, {&job.summaries, sizeof(summary) * count * chunks},
                 {&job.leaders, sizeof(standing) * SAMPLE_MAX_TOP * count * chunks}))
        return;
    launch(dev, summarise_chunks, {dim3(chunks, count), CHUNK_THREADS}, job);
    launch(dev, finish_rows, {dim3(CLUSTER, count), FINISH_THREADS, 0, CLUSTER}, job);
}
