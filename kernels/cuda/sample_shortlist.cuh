// A row's few best logits, in order, found by one block. If k chunks have a logit that reaches some
// bound, then the k best do too, and few others.
#pragma once

#include "cuda/sample_job.cuh"

constexpr int MOST_SHORTLISTED = FINISH_THREADS / 4; // that may be asked for

struct shortlist {
    standing sorted[FINISH_THREADS], unsorted[FINISH_THREADS];
    int chunks[FINISH_THREADS];
    int count, chunk_count;

    // Four threads count what is above each.
    __device__ void sort(int length) {
        __syncthreads();
        for (int first = 0; first < length; first += FINISH_THREADS / 4) {
            int own = first + threadIdx.x / 4, place = 0;
            standing value = own < length ? unsorted[own] : 0;
#pragma unroll 4
            for (int other = threadIdx.x % 4; other < length; other += 4)
                place += unsorted[other] > value;
            place += __shfl_xor_sync(ALL_LANES, place, 1);
            place += __shfl_xor_sync(ALL_LANES, place, 2);
            if (own < length && threadIdx.x % 4 == 0)
                sorted[place] = value;
        }
        __syncthreads();
    }

    // Counts the logits that reach `bound`, and keeps as many as there is room for.
    __device__ int gather(const sample_job &job, int index, standing bound) {
        const summary *summaries = job.summaries + static_cast<size_t>(index) * job.chunks;
        for (int first = 0; first < job.chunks; first += FINISH_THREADS) {
            if (threadIdx.x == 0) {
                count = first ? count : 0;
                chunk_count = 0;
            }
            __syncthreads();
            if (int chunk = first + threadIdx.x;
                chunk < job.chunks && summaries[chunk].best >= bound)
                chunks[atomicAdd(&chunk_count, 1)] = chunk;
            __syncthreads();
            for (int i = threadIdx.x / WARP; i < chunk_count; i += FINISH_THREADS / WARP)
                for_chunk(job, index, chunks[i], key_of(bound), [&](float logit, int token) {
                    standing own = standing_of(logit, token);
                    if (int place = own >= bound ? atomicAdd(&count, 1) : FINISH_THREADS;
                        place < FINISH_THREADS)
                        unsorted[place] = own;
                });
            __syncthreads();
        }
        return count;
    }

    // Leaves in `sorted` the best `count` logits: at least `wanted`, unless the row has fewer.
    // Gives whether it is sure that the list has all the ties of its last; every block finds the
    // same.
    __device__ bool fill(const sample_job &job, int index, int wanted) {
        int sampled = min(job.chunks, FINISH_THREADS);
        if (threadIdx.x < sampled)
            unsorted[threadIdx.x] =
                job.summaries[static_cast<size_t>(index) * job.chunks + threadIdx.x].best;
        sort(sampled);
        standing bound = wanted <= sampled ? standing{key_of(sorted[wanted - 1])} << 32 : 0;
        for (bool first = true;; first = false) {
            int found = gather(job, index, bound);
            sort(min(found, FINISH_THREADS));
            if (found <= FINISH_THREADS)
                return first;
            bound = sorted[wanted - 1];
        }
    }
};
