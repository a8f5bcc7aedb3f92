#include "worker/doctor/report.h"

#include "worker/doctor/gpu_health.h"

static void write_health(FILE *out, const gpu_health *health) {
    if (*health->failure) {
        fprintf(out, "; health unknown: %s", health->failure);
        return;
    }
    const char *throttling = gpu_health_throttling(health);
    fprintf(out, "; %d of %d MHz, %d C, %s%s", health->megahertz, health->top_megahertz,
            health->celsius, throttling ? "throttled by " : "not throttled",
            throttling ? throttling : "");
    if (health->uncorrected_errors < 0)
        fputs("; no ECC counts", out);
    else
        fprintf(out, "; ECC errors: %ld corrected, %ld uncorrected", health->corrected_errors,
                health->uncorrected_errors);
    fprintf(out, "; driver %s", health->driver);
}

static void write_transport(FILE *out, const rank_findings *ranks, int count, int tried) {
    double all_reduce_seconds = ranks[0].transports[tried].all_reduce_seconds;
    if (all_reduce_seconds == 0 && ranks[0].transports[tried].links[PAIR_NEAR].latency == 0)
        return;
    fprintf(out, "\n%s\n", transport_name(tried_transports[tried]));
    if (all_reduce_seconds > 0)
        fprintf(out, "  all %d ranks: %.1f us for an all-reduce of 16 KiB\n", count,
                1e6 * all_reduce_seconds);
    for (pairing round = 0; round < PAIRINGS; round++)
        for (int rank = 0; rank < count; rank++) {
            const link_figures *link = &ranks[rank].transports[tried].links[round];
            if (link->latency > 0 && link->peer > rank)
                fprintf(out, "  ranks %d and %d (%s, %s): latency %.1f us, %.3g GB/s each way\n",
                        rank, link->peer, ranks[rank].host, ranks[link->peer].host,
                        1e6 * link->latency, link->bytes_per_second / 1e9);
        }
}

static void write_list(FILE *out, const char *title, const string_array *lines) {
    if (lines->count)
        fprintf(out, "\n%s\n", title);
    for (size_t i = 0; i < lines->count; i++)
        fprintf(out, "  - %s\n", lines->items[i]);
}

void report_write(FILE *out, const rank_findings *ranks, int count, const advice *given) {
    fputs("Ranks\n", out);
    for (int rank = 0; rank < count; rank++) {
        fprintf(out, "  rank %d on %s: %s\n    reads %.1f GB/s", rank, ranks[rank].host,
                ranks[rank].description, ranks[rank].read_bytes_per_second / 1e9);
        if (findings_on_gpu(&ranks[rank]))
            write_health(out, &ranks[rank].health);
        fputc('\n', out);
    }
    for (int tried = 0; tried < TRIED_TRANSPORTS; tried++)
        write_transport(out, ranks, count, tried);
    write_list(out, "Faults", &given->faults);
    write_list(out, "To be faster", &given->hints);
    if (!given->faults.count && !given->hints.count)
        fputs("\nNothing to change.\n", out);
    fflush(out);
}
