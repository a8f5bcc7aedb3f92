// The doctor's advice on invented findings: two hosts of four GPUs, with one thing wrong at a time.
#include "worker/doctor/advice.h"
#include "worker/doctor/gpu_health.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

enum {
    RANKS = 8,
    HOST_RANKS = 4,
    NCCL = 1 // in tried_transports
};

static rank_findings ranks[RANKS];

static int make_healthy(void **state) {
    (void)state;
    for (int rank = 0; rank < RANKS; rank++) {
        rank_findings *own = &ranks[rank];
        *own = (rank_findings){
            .place = {.hardware_threads = 16, .host_hardware_threads = 64, .port = {"mlx5_0:1"}},
            .host_ranks = HOST_RANKS,
            .interfaces = 1,
            .lockable_bytes = UINT64_MAX,
            .read_bytes_per_second = 3e12 + 1e10 * rank,
            .health = {.megahertz = 1755,
                       .top_megahertz = 1980,
                       .throttle_reasons = 0x4, // at the power cap
                       .corrected_errors = 2,
                       .driver = "580.1"},
        };
        snprintf(own->host, sizeof own->host, "node%d", 1 + rank / HOST_RANKS);
        snprintf(own->place.gpu, sizeof own->place.gpu, "0000:%02x:00.0", rank % HOST_RANKS);
        link_figures *links = own->transports[NCCL].links;
        links[PAIR_NEAR] = (link_figures){rank ^ 1, 1e-5, 300e9};
        links[PAIR_FAR] = (link_figures){rank ^ HOST_RANKS, 2e-5, 45e9};
    }
    return 0;
}

// The only advice is a fault, or a hint, that holds these words.
static void expect_only(bool is_fault, const char *words) {
    advice given = advice_from(ranks, RANKS);
    assert_int_equal(given.faults.count, is_fault);
    assert_int_equal(given.hints.count, !is_fault);
    const char *line = (is_fault ? given.faults : given.hints).items[0];
    if (!strstr(line, words))
        fail_msg("\"%s\" lacks \"%s\"", line, words);
    advice_free(&given);
    make_healthy(NULL);
}

static void a_healthy_cluster_gets_none(void **state) {
    (void)state;
    advice given = advice_from(ranks, RANKS);
    assert_int_equal(given.faults.count + given.hints.count, 0);
}

static void gpus_that_stand_out(void **state) {
    (void)state;
    ranks[5].read_bytes_per_second = 2e12;
    expect_only(false, "rank 5 on node2 reads 2000 GB/s");
    ranks[2].health.throttle_reasons = 0x48;
    expect_only(false, "rank 2 on node1 is held to 1755 of 1980 MHz by heat");
    ranks[7].health.uncorrected_errors = 3;
    expect_only(true, "rank 7 on node2 has had 3 uncorrected");
    ranks[6].place = ranks[4].place;
    expect_only(false, "Ranks 4 and 6 take turns on one GPU of node2");
    memcpy(ranks[4].health.driver, "570.9", sizeof "570.9");
    expect_only(false, "node2 has driver 570.9");
}

static void links_and_hosts_that_stand_out(void **state) {
    (void)state;
    ranks[2].transports[NCCL].links[PAIR_FAR].bytes_per_second = 11e9;
    expect_only(false, "NCCL carries 11 GB/s between rank 2 on node1 and rank 6 on node2");
    ranks[4].lockable_bytes = 64 << 10;
    expect_only(false, "node2 may lock only 0.1 MiB");
    ranks[0].interfaces = 3;
    expect_only(false, "node1 is on 3 networks");
}

// Puts an nvidia-smi that prints `answer` first on PATH.
static gpu_health health_from(const char *answer) {
    char folder[] = "/tmp/shoal-test-XXXXXX", path[64];
    assert_non_null(mkdtemp(folder));
    snprintf(path, sizeof path, "%s/nvidia-smi", folder);
    FILE *script = fopen(path, "w");
    fprintf(script, "#!/bin/sh\n%s\n", answer);
    fclose(script);
    chmod(path, 0700);
    setenv("PATH", folder, true);
    gpu_health health = gpu_health_read("0000:12:00.0");
    unlink(path);
    rmdir(folder);
    return health;
}

static void health_is_read(void **state) {
    (void)state;
    gpu_health health = health_from("echo '345, 1980, 41, 0x0000000000000088, 7, 1, 580.95.05'");
    assert_int_equal(health.megahertz, 345);
    assert_int_equal(health.corrected_errors, 7);
    assert_int_equal(health.uncorrected_errors, 1);
    assert_string_equal(health.driver, "580.95.05");
    assert_string_equal(gpu_health_throttling(&health), "its power supply's brake");

    health = health_from("echo '1980, 1980, 41, [N/A], [N/A], [N/A], 580.95.05'");
    assert_int_equal(health.uncorrected_errors, -1);
    assert_null(gpu_health_throttling(&health));

    health = health_from("echo 'GPU is lost' >&2; exit 15");
    assert_string_equal(health.failure, "nvidia-smi failed: GPU is lost");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_healthy_cluster_gets_none),
        cmocka_unit_test(gpus_that_stand_out),
        cmocka_unit_test(links_and_hosts_that_stand_out),
        cmocka_unit_test(health_is_read),
    };
    return cmocka_run_group_tests(tests, make_healthy, NULL);
}
