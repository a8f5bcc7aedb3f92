// What one rank learns about itself and its links. It holds no pointers, so it travels as bytes.
#pragma once

#include "worker/host/placement.h"

// Two ranks at a time try a transport, and all pairs of a round do so at once.
typedef enum pairing {
    PAIR_NEAR, // 0 with 1, 2 with 3: on one host, where a host has several ranks
    PAIR_FAR,  // the job's first half with its second: across hosts, where there are several
    PAIRINGS
} pairing;

// In the order of trial, which stops at the first failure; UCX is the likeliest to fail.
static const transport_kind tried_transports[] = {TRANSPORT_MPI, TRANSPORT_NCCL, TRANSPORT_UCX};
enum {
    TRIED_TRANSPORTS = 3
};

typedef struct link_figures {
    int peer;
    double latency;          // seconds for a small message each way at once; 0 if not measured
    double bytes_per_second; // each way
} link_figures;

typedef struct transport_figures {
    link_figures links[PAIRINGS];
    double all_reduce_seconds; // of one row, over the whole job; 0 if not measured
    char failure[320];
} transport_figures;

// As nvidia-smi gives it. A count is -1 where the GPU keeps none.
typedef struct gpu_health {
    char failure[160]; // why the rest is not known
    int megahertz, top_megahertz, celsius;
    uint64_t throttle_reasons; // NVML's bits
    long corrected_errors, uncorrected_errors;
    char driver[24];
} gpu_health;

typedef struct rank_findings {
    host_name host;
    char description[320];
    placement place;
    int host_ranks;
    int interfaces;               // with an IPv4 address, loopback aside
    uint64_t lockable_bytes;      // UINT64_MAX if there is no limit
    double read_bytes_per_second; // from the device's memory
    gpu_health health;
    transport_figures transports[TRIED_TRANSPORTS];
} rank_findings;

static inline bool findings_on_gpu(const rank_findings *found) {
    return found->place.gpu[0] != '\0';
}
