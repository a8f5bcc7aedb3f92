#include "worker/profile/tracer.h"

#ifdef SHOAL_HAS_CUDA

#include "common/clock.h"

#include <cupti.h>
#include <dlfcn.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

enum {
    BUFFER_BYTES = 8 << 20
};

// The C++ runtime's, which CUDA links.
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
char *__cxa_demangle(const char *mangled, char *buffer, size_t *length, int *status);

#define CUPTI_FUNCTIONS(X)                                                                         \
    X(ActivityDisable)                                                                             \
    X(ActivityEnable)                                                                              \
    X(ActivityEnableRuntimeApi)                                                                    \
    X(ActivityFlushAll)                                                                            \
    X(ActivityGetNextRecord)                                                                       \
    X(ActivityRegisterCallbacks)                                                                   \
    X(ActivityRegisterTimestampCallback)                                                           \
    X(Finalize)                                                                                    \
    X(GetCallbackName)                                                                             \
    X(GetResultString)

static struct {
#define FUNCTION_FIELD(name) __typeof__(cupti##name) *(name);
    CUPTI_FUNCTIONS(FUNCTION_FIELD)
} cupti;

static const CUpti_ActivityKind traced[] = {
    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET,
    CUPTI_ACTIVITY_KIND_RUNTIME, CUPTI_ACTIVITY_KIND_DRIVER};

typedef struct filled_buffer {
    uint8_t *records;
    size_t bytes;
} filled_buffer;

// CUPTI hands these back on a thread of its own.
static pthread_mutex_t filled_lock = PTHREAD_MUTEX_INITIALIZER;
static ARRAY(filled_buffer) filled;

typedef struct known_name {
    const char *given, *shown;
} known_name;

static void *known_names; // a tsearch tree

static shoal_status load_library(void) {
    void *library = dlopen(CUPTI_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(SHOAL_FAILED_PRECONDITION,
                    "profiling a GPU needs CUPTI, from the CUDA toolkit, on the library path: %s",
                    dlerror());
#define LOAD_FUNCTION(name)                                                                        \
    if (!(*(void **)&cupti.name = dlsym(library, "cupti" #name)))                                  \
        return FAIL(SHOAL_FAILED_PRECONDITION, "cannot use CUPTI: %s", dlerror());
    CUPTI_FUNCTIONS(LOAD_FUNCTION)
    return SHOAL_OK;
}

static shoal_status check(CUptiResult result) {
    const char *text = "an unknown error";
    if (result == CUPTI_SUCCESS)
        return SHOAL_OK;
    cupti.GetResultString(result, &text);
    return FAIL(SHOAL_FAILED_PRECONDITION, "CUPTI gave %s; is another profiler attached?", text);
}

static uint64_t now_in_nanoseconds(void) {
    return (uint64_t)(1e9 * clock_seconds());
}

static void lend_buffer(uint8_t **records, size_t *bytes, size_t *most_records) {
    *records = NEW(uint8_t, BUFFER_BYTES);
    *bytes = BUFFER_BYTES;
    *most_records = 0; // as many as fit
}

// NOLINTNEXTLINE(readability-non-const-parameter): the type is CUPTI's
static void take_buffer(CUcontext context, uint32_t stream, uint8_t *records, size_t capacity,
                        size_t bytes) {
    (void)context;
    (void)stream;
    (void)capacity;
    pthread_mutex_lock(&filled_lock);
    ARRAY_PUSH(&filled, (filled_buffer){records, bytes});
    pthread_mutex_unlock(&filled_lock);
}

static shoal_status attach(void) {
    TRY(check(cupti.ActivityRegisterTimestampCallback(now_in_nanoseconds)));
    TRY(check(cupti.ActivityRegisterCallbacks(lend_buffer, take_buffer)));
    for (size_t i = 0; i < sizeof traced / sizeof *traced; i++)
        TRY(check(cupti.ActivityEnable(traced[i])));
    // The engine spins on this while it waits for a step.
    return check(cupti.ActivityEnableRuntimeApi(CUPTI_RUNTIME_TRACE_CBID_cudaEventQuery_v3020, 0));
}

shoal_status tracer_start(void) {
    TRY(load_library());
    shoal_status status = attach();
    if (status != SHOAL_OK)
        cupti.Finalize();
    return status;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const known_name *)a)->given, ((const known_name *)b)->given);
}

static size_t prefix_length(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? strlen(prefix) : 0;
}

// "void scan<4>(scan_job)" becomes "scan<4>".
static char *kernel_name(const char *mangled) {
    char *whole = __cxa_demangle(mangled, NULL, NULL, NULL);
    const char *name = whole ? whole : mangled;
    name += prefix_length(name, "void ");
    name += prefix_length(name, "(anonymous namespace)::");
    int length = 0;
    for (int depth = 0; name[length] && (depth || name[length] != '('); length++)
        depth += (name[length] == '<') - (name[length] == '>');
    char *shown = memory_format("%.*s", length, name);
    free(whole);
    return shown;
}

// "cudaMalloc_v3020" becomes "cudaMalloc".
static char *call_name(const char *versioned) {
    return memory_format("%.*s", (int)strcspn(versioned, "_"), versioned);
}

// CUPTI's own strings go when it is detached.
static const char *keep_name(const char *given, char *(*shorten)(const char *)) {
    known_name *const *found = tfind(&(known_name){.given = given}, &known_names, compare_names);
    if (found)
        return (*found)->shown;
    known_name *name = NEW(known_name, 1);
    *name = (known_name){memory_format("%s", given), shorten(given)};
    tsearch(name, &known_names, compare_names);
    return name->shown;
}

// A copy from or to pageable memory holds up the host, even through an asynchronous call.
static const char *copy_name(const CUpti_ActivityMemcpy6 *copy) {
    if (copy->srcKind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE ||
        copy->dstKind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE)
        return "blocking copy";
    return copy->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD   ? "copy to the GPU"
           : copy->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH ? "copy to the host"
                                                               : "copy within the GPU";
}

#define TIMES_OF(record)                                                                           \
    .start = 1e-9 * (double)(record)->start, .end = 1e-9 * (double)(record)->end,                  \
    .call = (record)->correlationId

static void read_record(const CUpti_Activity *record, activity_list *found) {
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
        // Later versions of the record only add to it.
        const CUpti_ActivityKernel9 *kernel = (const void *)record;
        const char *name = keep_name(kernel->name ? kernel->name : "a kernel", kernel_name);
        ARRAY_PUSH(found, (activity){ACTIVITY_KERNEL, name, TIMES_OF(kernel),
                                     .is_nccl = prefix_length(name, "nccl") > 0,
                                     .node = kernel->graphNodeId});
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
        const CUpti_ActivityMemcpy6 *copy = (const void *)record;
        ARRAY_PUSH(found, (activity){ACTIVITY_COPY, copy_name(copy), TIMES_OF(copy),
                                     .bytes = copy->bytes, .node = copy->graphNodeId});
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
        const CUpti_ActivityMemset4 *fill = (const void *)record;
        ARRAY_PUSH(found, (activity){ACTIVITY_FILL, "memset", TIMES_OF(fill), .bytes = fill->bytes,
                                     .node = fill->graphNodeId});
    } else if (record->kind == CUPTI_ACTIVITY_KIND_RUNTIME ||
               record->kind == CUPTI_ACTIVITY_KIND_DRIVER) {
        const CUpti_ActivityAPI *call = (const void *)record;
        const char *name = "an unknown call";
        cupti.GetCallbackName(record->kind == CUPTI_ACTIVITY_KIND_RUNTIME
                                  ? CUPTI_CB_DOMAIN_RUNTIME_API
                                  : CUPTI_CB_DOMAIN_DRIVER_API,
                              call->cbid, &name);
        if (!strstr(name, "EventQuery"))
            ARRAY_PUSH(found,
                       (activity){ACTIVITY_CALL, keep_name(name, call_name), TIMES_OF(call)});
    }
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

// A call comes before what it caused. A graph's nodes are numbered in the order of their capture.
static int compare_activities(const void *left, const void *right) {
    const activity *a = left;
    const activity *b = right;
    if (a->call != b->call)
        return ORDER(a->call, b->call);
    if ((a->kind == ACTIVITY_CALL) != (b->kind == ACTIVITY_CALL))
        return a->kind == ACTIVITY_CALL ? -1 : 1;
    return a->node != b->node ? ORDER(a->node, b->node) : ORDER(a->start, b->start);
}

// The driver's calls inside one of the runtime's bear its number, and are left out.
static void put_in_order(activity_list *found) {
    if (found->count)
        qsort(found->items, found->count, sizeof *found->items, compare_activities);
    size_t kept = 0;
    activity cause = {0};
    for (size_t i = 0; i < found->count; i++) {
        activity next = found->items[i];
        if (next.kind == ACTIVITY_CALL && next.call == cause.call)
            continue;
        if (next.kind == ACTIVITY_CALL)
            cause = next;
        next.ordered = cause.start;
        found->items[kept++] = next;
    }
    found->count = kept;
}

shoal_status tracer_stop(activity_list *found) {
    for (size_t i = 0; i < sizeof traced / sizeof *traced; i++)
        cupti.ActivityDisable(traced[i]);
    shoal_status status = check(cupti.ActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
    pthread_mutex_lock(&filled_lock);
    for (size_t i = 0; i < filled.count; i++) {
        const filled_buffer *buffer = &filled.items[i];
        CUpti_Activity *record = NULL;
        while (cupti.ActivityGetNextRecord(buffer->records, buffer->bytes, &record) ==
               CUPTI_SUCCESS)
            read_record(record, found);
        free(buffer->records);
    }
    filled.count = 0;
    pthread_mutex_unlock(&filled_lock);
    cupti.Finalize();
    put_in_order(found);
    return status;
}

#else

shoal_status tracer_start(void) {
    return FAIL(SHOAL_FAILED_PRECONDITION, "this build has no CUDA back end");
}

shoal_status tracer_stop(activity_list *found) {
    (void)found;
    return SHOAL_OK;
}

#endif
