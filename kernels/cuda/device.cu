// One GPU and its stream.
#include "cuda/dense/blas.cuh"
#include "cuda/pinned.cuh"
#include "cuda/primitives.cuh"

#include "errands.h"
#include "kernels/journal.h"
#include "letterbox.h"

#include <stdio.h>
#include <stdlib.h>

// The H100's and H200's data sheets: 989 TFLOP/s from 132 multiprocessors.
constexpr double PEAK_FLOPS_EACH = 989e12 / 132;

struct whole_gpu {
    gpu_device seen; // by the operations
    pinned_memory pinned;
    blas_state *blas;
    errand *errand_box;
    errand_thread *errands; // from the first use on
};

static whole_gpu *whole(device *dev) {
    return reinterpret_cast<whole_gpu *>(dev);
}

blas_state *&blas_of(device *dev) {
    return whole(dev)->blas;
}

static pinned_memory &pinned(device *dev) {
    return whole(dev)->pinned;
}

static gpu_device *gpu(device *dev) {
    return reinterpret_cast<gpu_device *>(dev);
}

static cudaStream_t stream_of(device *dev) {
    return static_cast<cudaStream_t>(dev->stream);
}

static bool check(device *dev, cudaError_t error, const char *what) {
    if (error != cudaSuccess)
        device_fail(dev, SHOAL_INTERNAL, "GPU %d, %s: %s", gpu(dev)->ordinal, what,
                    cudaGetErrorString(error));
    return error == cudaSuccess;
}

void launch_kernel(device *dev, const void *kernel, const launch_shape &shape, void **arguments) {
    if (dev->measuring || dev->failure != SHOAL_OK || !shape.grid.x || !shape.grid.y ||
        !shape.grid.z)
        return;
    journal_count_launch(dev);
    gpu(dev)->since_narrow++;
    // An SM changes its split of L1 and shared memory only when idle, so kernels that are to
    // overlap must all ask for the same one.
    cudaLaunchAttribute attributes[3] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attributes[1].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
    attributes[2].id = cudaLaunchAttributeClusterDimension;
    attributes[2].val.clusterDim = {shape.cluster, 1, 1};
    cudaLaunchConfig_t config = {shape.grid,     shape.block, shape.shared_bytes,
                                 stream_of(dev), attributes,  shape.cluster > 1 ? 3u : 2u};

    cudaError_t error = cudaSuccess;
    if (shape.shared_bytes) {
        // The limit is only ever raised: graphs captured earlier rely on it.
        cudaFuncAttributes limits;
        error = cudaFuncGetAttributes(&limits, kernel);
        if (error == cudaSuccess && shape.shared_bytes > (size_t)limits.maxDynamicSharedSizeBytes)
            error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         (int)shape.shared_bytes);
    }
    if (error == cudaSuccess)
        error = cudaLaunchKernelExC(&config, kernel, arguments);
    if (error != cudaSuccess) {
        const char *name = "a kernel";
        cudaFuncGetName(&name, kernel);
        check(dev, error, name);
    }
}

// The step's own deadline is the one that counts, and ends the process long before this.
static __global__ void await_errand(errand *box, errand wanted) {
    constexpr uint64_t MOST_NANOSECONDS = 3600e9;
    start_next();
    wait_for_inputs();
    box->function = wanted.function;
    box->argument = wanted.argument;
    asm volatile("st.release.sys.u32 [%0], 1;" ::"l"(&box->is_pending) : "memory");
    uint64_t start = nanoseconds_now();
    for (uint32_t is_pending = 1; is_pending;) {
        asm volatile("ld.acquire.sys.u32 %0, [%1];"
                     : "=r"(is_pending)
                     : "l"(&box->is_pending)
                     : "memory");
        if (nanoseconds_now() - start > MOST_NANOSECONDS)
            __trap();
    }
}

static void expect_errands(device *dev) {
    if (whole(dev)->errands)
        errands_expect(whole(dev)->errands);
}

void launch_on_host(device *dev, void (*function)(const void *), const void *argument) {
    whole_gpu *self = whole(dev);
    if (dev->measuring || dev->failure != SHOAL_OK)
        return;
    if (shoal_status status =
            self->errands ? SHOAL_OK : errands_open(self->errand_box, &self->errands))
        device_fail(dev, status, "%s", status_message());
    expect_errands(dev);
    launch(dev, await_errand, {1, 1}, self->errand_box, errand{function, argument, 0});
}

static void close_gpu(device *dev) {
    blas_close(blas_of(dev));
    for (cudaEvent_t mark : gpu(dev)->marks)
        if (mark)
            cudaEventDestroy(mark);
    cudaFree(gpu(dev)->letterbox);
    errands_close(whole(dev)->errands);
    cudaFreeHost(whole(dev)->errand_box);
    if (gpu(dev)->crossing)
        cudaEventDestroy(gpu(dev)->crossing);
    if (gpu(dev)->aside)
        cudaStreamDestroy(gpu(dev)->aside);
    if (dev->stream)
        cudaStreamDestroy(stream_of(dev));
    free(dev);
}

static size_t free_bytes(device *dev) {
    size_t available = 0, total = 0;
    check(dev, cudaMemGetInfo(&available, &total), "reading free memory");
    return available;
}

static void cross(device *dev, cudaStream_t from, cudaStream_t to) {
    if (check(dev, cudaEventRecord(gpu(dev)->crossing, from), "marking a stream"))
        check(dev, cudaStreamWaitEvent(to, gpu(dev)->crossing), "ordering two streams");
}

static backend make_backend() {
    backend table = {};
    table.close = close_gpu;
    table.free_bytes = free_bytes;
    table.allocate = [](device *, size_t bytes) -> void * {
        void *memory;
        return cudaMalloc(&memory, bytes) == cudaSuccess ? memory : nullptr;
    };
    table.allocate_host = [](device *dev, size_t bytes) { return pinned(dev).allocate(bytes); };
    table.release = [](device *dev, void *memory) { check(dev, cudaFree(memory), "freeing"); };
    table.release_host = [](device *dev, void *memory) {
        check(dev, pinned(dev).release(memory), "freeing");
    };
    table.copy = [](device *dev, void *to, const void *from, size_t bytes) {
        check(dev, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(dev)), "copying");
    };
    table.copy_aside = [](device *dev, void *to, const void *from, size_t bytes) {
        check(dev, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, gpu(dev)->aside), "copying");
    };
    table.fork = [](device *dev) { cross(dev, stream_of(dev), gpu(dev)->aside); };
    table.join = [](device *dev) { cross(dev, gpu(dev)->aside, stream_of(dev)); };
    table.set_bytes = [](device *dev, void *to, int value, size_t bytes) {
        check(dev, cudaMemsetAsync(to, value, bytes, stream_of(dev)), "filling");
    };
    table.mark = [](device *dev, int mark) {
        check(dev, cudaEventRecord(gpu(dev)->marks[mark], stream_of(dev)), "marking the stream");
    };
    table.reached = [](device *dev, int mark) {
        cudaError_t state = cudaEventQuery(gpu(dev)->marks[mark]);
        return state != cudaErrorNotReady && check(dev, state, "running kernels");
    };
    table.stamp = cuda_stamp;
    table.read_through = cuda_read_through;
    table.capture_begin = [](device *dev) {
        check(dev, cudaStreamBeginCapture(stream_of(dev), cudaStreamCaptureModeThreadLocal),
              "starting a graph");
    };
    table.capture_end = [](device *dev) -> void * {
        cudaGraph_t recorded = nullptr;
        cudaGraphExec_t graph = nullptr;
        if (check(dev, cudaStreamEndCapture(stream_of(dev), &recorded), "recording a graph")) {
            if (check(dev, cudaGraphInstantiate(&graph, recorded), "building a graph"))
                check(dev, cudaGraphUpload(graph, stream_of(dev)), "uploading a graph");
            cudaGraphDestroy(recorded);
        }
        return graph;
    };
    table.graph_launch = [](device *dev, void *graph) {
        expect_errands(dev);
        check(dev, cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), stream_of(dev)),
              "launching a graph");
    };
    table.graph_release = [](device *, void *graph) {
        cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph));
    };
#define SET_OPERATION(name) table.run_##name = cuda_##name;
    OPERATIONS(SET_OPERATION)
    return table;
}

const void *cuda_letterbox(const device *dev, size_t *bytes) {
    *bytes = LETTERBOX_BYTES;
    return letterbox(dev);
}

int device_gpu_count(void) {
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error == cudaSuccess)
        return count;
    int driver = 0;
    cudaDriverGetVersion(&driver);
    status_set_message("%s", driver ? cudaGetErrorString(error) : "there is no NVIDIA driver");
    return 0;
}

void device_gpu_bus_id(int ordinal, char *id, size_t room) {
    if (cudaDeviceGetPCIBusId(id, (int)room, ordinal) != cudaSuccess)
        id[0] = '\0';
}

shoal_status device_open_gpu(int ordinal, device **opened) {
    static const backend table = make_backend();
    cudaDeviceProp properties;
    cudaError_t error = cudaSetDevice(ordinal);
    if (error == cudaSuccess)
        error = cudaGetDeviceProperties(&properties, ordinal);
    if (error != cudaSuccess)
        return FAIL(SHOAL_FAILED_PRECONDITION, "cannot use GPU %d: %s", ordinal,
                    cudaGetErrorString(error));
    if (properties.major != 9)
        return FAIL(SHOAL_FAILED_PRECONDITION,
                    "GPU %d (%s) has compute capability %d.%d, and the kernels need Hopper (9.0); "
                    "--device cpu runs anywhere",
                    ordinal, properties.name, properties.major, properties.minor);

    gpu_device *self = &NEW(whole_gpu, 1)->seen;
    device *dev = &self->base;
    dev->backend = &table;
    dev->kind = DEVICE_CUDA;
    snprintf(dev->name, sizeof dev->name, "GPU %d (%.96s)", ordinal, properties.name);
    self->ordinal = ordinal;
    self->multiprocessors = properties.multiProcessorCount;
    dev->peak_flops = self->multiprocessors * PEAK_FLOPS_EACH;
    cudaStream_t stream = nullptr;
    check(dev, cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
    dev->stream = stream;
    check(dev, cudaStreamCreateWithFlags(&self->aside, cudaStreamNonBlocking), "making a stream");
    check(dev, cudaEventCreateWithFlags(&self->crossing, cudaEventDisableTiming),
          "making an event");
    for (cudaEvent_t &mark : self->marks)
        check(dev, cudaEventCreateWithFlags(&mark, cudaEventDisableTiming), "making an event");
    check(dev, cudaMallocHost(&whole(dev)->errand_box, sizeof(errand)), "allocating");
    if (check(dev, cudaMalloc(&self->letterbox, LETTERBOX_BYTES), "allocating"))
        table.set_bytes(dev, self->letterbox, 0xff, LETTERBOX_BYTES);
    if (dev->failure != SHOAL_OK) {
        status_set_message("%s", dev->failure_message);
        close_gpu(dev);
        return SHOAL_INTERNAL;
    }
    *opened = dev;
    return SHOAL_OK;
}
