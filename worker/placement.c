#include "placement.h"

#include "common/numbers.h"

#include <sched.h>
#include <unistd.h>

// In the order of the `device` setting's choices.
enum {
    CHOICE_AUTO,
    CHOICE_CPU,
    CHOICE_CUDA
};

// Kernels are loaded on first use, and graphs and NCCL allocate outside the plan.
#define GPU_RESERVE_BYTES ((size_t)1 << 30)
// The rest of the host needs some memory too.
#define CPU_RESERVE_SHARE 16

// A launcher may have bound each rank to cores of its own, or left them all to share.
static int threads_for(const world *job) {
    int cores = (int)sysconf(_SC_NPROCESSORS_ONLN);
    cpu_set_t allowed;
    int usable = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : cores;
    cpu_set_t launchers;
    if (sched_getaffinity(getppid(), sizeof launchers, &launchers) == 0)
        cores = MAX(CPU_COUNT(&launchers), usable);
    return MAX(1, MIN(usable, cores / job->local_size));
}

shoal_status placement_open_device(const settings *options, const world *job, device **dev,
                                   int *sharers) {
    int gpus = options->device == CHOICE_CPU ? 0 : device_gpu_count();
    if (!gpus && options->device != CHOICE_CUDA) {
        *sharers = job->local_size;
        return device_open_cpu(options->threads ? (int)options->threads : threads_for(job), dev);
    }
    gpus = MAX(gpus, 1); // opening one that is not there tells why
    int ordinal = job->local_rank % gpus;
    *sharers = CEIL_DIV(job->local_size - ordinal, gpus);
    if (job->local_size > gpus)
        comm_allow_shared_gpu(job);
    return device_open_gpu(ordinal, dev);
}

size_t placement_memory(const settings *options, device *dev, int sharers) {
    size_t share = device_free_bytes(dev) / (size_t)sharers;
    share -= dev->kind == DEVICE_CUDA ? MIN(share, GPU_RESERVE_BYTES) : share / CPU_RESERVE_SHARE;
    return options->memory_limit ? MIN(share, (size_t)options->memory_limit) : share;
}
