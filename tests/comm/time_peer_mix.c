// What the all-reduce adds to mix_streams when it is fused in, among ranks that are streams of one
// GPU. No link is involved: a peer's memory is this GPU's own.
#include "common/clock.h"
#include "common/median.h"
#include "peer_rig.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    // A graph is short, so that its launch cannot wait for those of the other ranks.
    MIXES = 100,
    LAUNCHES = 10,
    ROUNDS = 7,
};

typedef enum way {
    NO_SUM,
    FUSED,
    APART,
    WAYS
} way;

static device_graph *capture(const rig_rank *rank, int rows, int width, way how) {
    mix_streams_args mix = rig_mix(rank, rows, width);
    mix.peers = how == FUSED ? &rank->circle : NULL;
    must(device_capture_begin(rank->dev));
    for (int i = 0; i < MIXES; i++, mix.first = false) {
        rig_delay(rank, 8);
        if (how == APART)
            op_peer_collect(rank->dev, &(peer_collect_args){&rank->circle, mix.branch.data,
                                                            (size_t)rows * width, false});
        op_mix_streams(rank->dev, &mix);
    }
    device_graph *graph;
    must(device_capture_end(rank->dev, &graph));
    must(device_finish(rank->dev, 60));
    return graph;
}

static double microseconds_each(const peer_rig *rig, device_graph *const *graphs, way how) {
    static const char *const names[] = {"mixes alone", "fused sums", "sums apart"};
    double start = clock_seconds();
    for (int launch = 0; launch < LAUNCHES; launch++)
        for (int i = 0; i < rig->count; i++)
            device_graph_launch(rig->ranks[i].dev, graphs[i]);
    for (int i = 0; i < rig->count; i++)
        rig_finish(&rig->ranks[i], names[how]);
    return (clock_seconds() - start) * 1e6 / (LAUNCHES * MIXES);
}

static void compare(const peer_rig *rig, int rows, int width) {
    device_graph *graphs[WAYS][MAX_PEERS];
    double times[WAYS][ROUNDS], typical[WAYS];
    for (way how = 0; how < WAYS; how++)
        for (int i = 0; i < rig->count; i++)
            graphs[how][i] = capture(&rig->ranks[i], rows, width, how);
    for (int round = 0; round < ROUNDS; round++)
        for (way how = 0; how < WAYS; how++)
            times[how][round] = microseconds_each(rig, graphs[how], how);
    for (way how = 0; how < WAYS; how++) {
        typical[how] = upper_median(times[how], ROUNDS);
        for (int i = 0; i < rig->count; i++)
            device_graph_release(rig->ranks[i].dev, graphs[how][i]);
    }
    printf("%5d %5d %6d %12.2f %12.2f %12.2f\n", rig->count, rows, width, typical[NO_SUM],
           typical[FUSED] - typical[NO_SUM], typical[APART] - typical[NO_SUM]);
    fflush(stdout);
}

int main(void) {
    if (!rig_has_gpu())
        must(FAIL(SHOAL_FAILED_PRECONDITION, "time_peer_mix needs a GPU"));
    printf("ranks  rows  width   no sum, us   fused adds   apart adds\n");
    fflush(stdout);
    for (int ranks = 2; ranks <= MAX_PEERS; ranks *= 2) {
        peer_rig rig;
        rig_open(&rig, ranks, true);
        // Fewer rows leave room for twice the width. With a sum apart, a rank has more blocks.
        for (int rows = 1; rows <= (ranks < MAX_PEERS ? RIG_ROWS / 2 : 1); rows *= 8)
            compare(&rig, rows, MIN(2 * rig_width(ranks), RIG_WIDTH));
        rig_close(&rig);
    }
    return EXIT_SUCCESS;
}
