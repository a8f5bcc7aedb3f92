// What `shoal plan` knows of a host; all hosts are alike. docs/planning.md describes the keys.
#pragma once

#include "common/settings.h"
#include "kernels/device.h"

#include <jansson.h>

// X(key, least, most), in bytes, seconds and operations. Rates are of one GPU, or of all the cores.
// The bounds refuse a figure that was meant in GB or in microseconds.
#define HARDWARE_FIGURES(X)                                                                        \
    X(ranks_per_host, 1, 4096)                                                                     \
    X(threads, 1, 65536)                                                                           \
    X(memory, 1e6, 1e14)                                                                           \
    X(host_memory, 1e6, 1e14)                                                                      \
    X(read_rate, 1e5, 1e20)                                                                        \
    X(flops, 1e5, 1e20)                                                                            \
    X(scaled_flops, 1e5, 1e20)                                                                     \
    X(operation_seconds, 0, 1)                                                                     \
    X(row_seconds, 0, 1)                                                                           \
    X(staging_seconds, 0, 1)                                                                       \
    X(entry_seconds, 0, 1)                                                                         \
    X(fetch_rate, 1e5, 1e20)                                                                       \
    X(lane_rate, 1e5, 1e20)                                                                        \
    X(peer_rate, 1e5, 1e20)                                                                        \
    X(peer_latency, 0, 1)                                                                          \
    X(network_rate, 1e5, 1e20)                                                                     \
    X(network_latency, 0, 1)

typedef struct hardware {
    device_kind kind;
#define HARDWARE_FIELD(key, ...) double key;
    HARDWARE_FIGURES(HARDWARE_FIELD)
#undef HARDWARE_FIELD
} hardware;

// From --hardware and --hardware-set. For `cpu` it measures this host, in about a second.
shoal_status hardware_read(const settings *options, hardware *host);

// As a file for --hardware has it.
json_t *hardware_json(const hardware *host);

// How many ranks a group has, and how many of them share a host.
int hardware_group_ranks(const hardware *host, const settings *options);
int hardware_local_ranks(const hardware *host, const settings *options);

// What one of those ranks has of the host's threads and rates.
hardware hardware_of_rank(const hardware *host, const settings *options);
