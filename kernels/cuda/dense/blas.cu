// The library's matrices are column-major: it computes sums' = layer x input', with the layer as
// its transposed A. That is the one arrangement in which it takes 8-bit formats.
#include "cuda/dense/blas.cuh"

#include "kernels/journal.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <string>

constexpr size_t WORKSPACE_BYTES = 32 << 20; // what the library recommends for Hopper
// A call's matrices stay below 2^31 elements, whichever kernel it is given to.
constexpr size_t MOST_ELEMENTS = (size_t(1) << 31) - 1;
constexpr int ROW_UNIT = 256;
constexpr uint32_t ALIGNMENT = 16;

// The library is loaded at the first product, since linking it adds 0.2 s to every rank's start.
// Its header's Init functions are inline calls of the internal ones.
#define BLAS_FUNCTIONS(X)                                                                          \
    X(Create)                                                                                      \
    X(Destroy)                                                                                     \
    X(GetStatusString)                                                                             \
    X(Matmul)                                                                                      \
    X(MatmulAlgoGetHeuristic)                                                                      \
    X(MatmulDescInit_internal)                                                                     \
    X(MatmulDescSetAttribute)                                                                      \
    X(MatmulPreferenceInit_internal)                                                               \
    X(MatmulPreferenceSetAttribute)                                                                \
    X(MatrixLayoutInit_internal)

static struct {
#define FUNCTION_FIELD(name) decltype(&cublasLt##name) name;
    BLAS_FUNCTIONS(FUNCTION_FIELD)
} lt;

// Gives the cause of a failure, or nothing.
static std::string load_library() {
    void *library = dlopen(CUBLASLT_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return dlerror();
#define LOAD_FUNCTION(name)                                                                        \
    if (!(lt.name = reinterpret_cast<decltype(lt.name)>(dlsym(library, "cublasLt" #name))))        \
        return dlerror();
    BLAS_FUNCTIONS(LOAD_FUNCTION)
    return "";
}

struct blas_state {
    cublasLtHandle_t handle;
    void *workspace;
};

void blas_close(blas_state *state) {
    if (!state)
        return;
    if (state->handle)
        lt.Destroy(state->handle);
    cudaFree(state->workspace);
    delete state;
}

static bool check(device *dev, cublasStatus_t status, const char *what) {
    if (status != CUBLAS_STATUS_SUCCESS)
        device_fail(dev, SHOAL_INTERNAL, "%s, cuBLASLt, %s: %s", dev->name, what,
                    lt.GetStatusString(status));
    return status == CUBLAS_STATUS_SUCCESS;
}

static blas_state *started(device *dev) {
    static const std::string missing = load_library();
    if (!missing.empty()) {
        device_fail(dev, SHOAL_FAILED_PRECONDITION,
                    "this model needs cuBLASLt, from the CUDA toolkit, on the library path: %s",
                    missing.c_str());
        return nullptr;
    }
    blas_state *&state = blas_of(dev);
    if (!state) {
        state = new blas_state{};
        if (check(dev, lt.Create(&state->handle), "starting") &&
            cudaMalloc(&state->workspace, WORKSPACE_BYTES) != cudaSuccess)
            device_fail(dev, SHOAL_RESOURCE_EXHAUSTED, "%s has no memory for cuBLASLt", dev->name);
    }
    return dev->failure == SHOAL_OK ? state : nullptr;
}

// The library's descriptions of one call, on the stack.
struct blas_call {
    cublasLtMatmulDescOpaque_t product;
    cublasLtMatrixLayoutOpaque_t layer, input, sums;
    cublasLtMatmulHeuristicResult_t choice;
};

template <typename Value>
static void set(blas_call &call, cublasLtMatmulDescAttributes_t attribute, Value value) {
    lt.MatmulDescSetAttribute(&call.product, attribute, &value, sizeof value);
}

static void describe(const blas_product &job, int count, const float *layer_scales,
                     const float *input_scales, blas_call &call) {
    static const cudaDataType formats[] = {CUDA_R_32F, CUDA_R_16BF, CUDA_R_8I, CUDA_R_8F_E4M3};
    static const cudaDataType sums[] = {CUDA_R_32F, CUDA_R_16BF, CUDA_R_32I};
    bool whole = job.type == SUMS_INT32;
    lt.MatmulDescInit_internal(&call.product, sizeof call.product,
                               whole ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                               whole ? CUDA_R_32I : CUDA_R_32F);
    set<int32_t>(call, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (job.scaling) {
        bool by_rows = job.scaling == SCALE_ROWS;
        set<int32_t>(call, CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
                     by_rows ? CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
                             : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
        set<int32_t>(call, CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
                     by_rows ? CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
                             : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
        set(call, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, layer_scales);
        set(call, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, input_scales);
    }
    cudaDataType format = formats[job.input.format];
    int rows = job.layer.rows, cols = job.layer.cols;
    lt.MatrixLayoutInit_internal(&call.layer, sizeof call.layer, format, cols, rows, cols);
    lt.MatrixLayoutInit_internal(&call.input, sizeof call.input, format, cols, count, cols);
    lt.MatrixLayoutInit_internal(&call.sums, sizeof call.sums, sums[job.type], rows, count, rows);
}

static bool choose(const blas_state *state, blas_call &call) {
    cublasLtMatmulPreferenceOpaque_t preference;
    lt.MatmulPreferenceInit_internal(&preference, sizeof preference);
    const uint64_t workspace_bytes = WORKSPACE_BYTES;
    lt.MatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                    &workspace_bytes, sizeof workspace_bytes);
    // A product that is not split is one kernel, as the journal counts it.
    const uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_NONE;
    lt.MatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                    &reductions, sizeof reductions);
    for (auto side :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
        lt.MatmulPreferenceSetAttribute(&preference, side, &ALIGNMENT, sizeof ALIGNMENT);
    int found = 0;
    return lt.MatmulAlgoGetHeuristic(state->handle, &call.product, &call.layer, &call.input,
                                     &call.sums, &call.sums, &preference, 1, &call.choice,
                                     &found) == CUBLAS_STATUS_SUCCESS &&
           found;
}

static int rows_a_call(const dense_layer &layer) {
    return int(MOST_ELEMENTS / MAX(layer.rows, layer.cols) / ROW_UNIT * ROW_UNIT);
}

bool blas_takes(device *dev, const blas_product &job) {
    const blas_state *state = started(dev);
    int most = rows_a_call(job.layer);
    if (job.scaling == SCALE_BLOCKS && job.count > most)
        return false; // a second call's scales would not be a run of memory
    for (int first = 0; state && first < job.count; first += most) {
        // The search wants scales that are set and aligned, and reads none.
        const float *scales = static_cast<const float *>(state->workspace);
        blas_call call;
        describe(job, MIN(most, job.count - first), scales, scales, call);
        if (!choose(state, call))
            return false;
    }
    return state != nullptr;
}

void blas_multiply(device *dev, const blas_product &job) {
    static const float real_factors[] = {1, 0};
    static const int32_t whole_factors[] = {1, 0};
    const blas_state *state = started(dev);
    bool whole = job.type == SUMS_INT32;
    const void *one = whole ? static_cast<const void *>(whole_factors) : real_factors;
    const void *zero = whole ? static_cast<const void *>(whole_factors + 1) : real_factors + 1;
    size_t input_bytes = dense_bytes(job.input.format, job.layer.cols);
    size_t sums_bytes = size_t(job.layer.rows) * (job.type == SUMS_BF16 ? 2 : 4);
    int most = rows_a_call(job.layer);
    for (int first = 0; state && !dev->measuring && first < job.count; first += most) {
        int count = MIN(most, job.count - first);
        blas_call call;
        describe(job, count, job.layer.scales, job.scaling ? job.input.scales + first : nullptr,
                 call);
        if (!choose(state, call)) {
            device_fail(dev, SHOAL_UNIMPLEMENTED,
                        "cuBLASLt has no product of %d rows with a matrix of %d by %d", count,
                        job.layer.rows, job.layer.cols);
            return;
        }
        void *sums = static_cast<char *>(job.sums) + first * sums_bytes;
        journal_count_launch(dev);
        check(dev,
              lt.Matmul(state->handle, &call.product, one, job.layer.data, &call.layer,
                        static_cast<char *>(job.input.data) + first * input_bytes, &call.input,
                        zero, sums, &call.sums, sums, &call.sums, &call.choice.algo,
                        state->workspace, WORKSPACE_BYTES, static_cast<cudaStream_t>(dev->stream)),
              "multiplying");
    }
}
