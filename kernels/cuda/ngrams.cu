// The table is on the host, and a step's tokens are known only on the device. So a kernel orders
// the rows, the host copies them out, and two more kernels bring them over and decode them.
#include "cuda/primitives.cuh"

namespace {

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS)
    order_rows(const __grid_constant__ look_up_ngrams_args args,
               const __grid_constant__ ngram_hashes hashes, table_order *order, int32_t *rows) {
    start_next();
    wait_for_inputs();
    int count = args.batch.count * hashes.heads, own = blockIdx.x * THREADS + threadIdx.x;
    if (own == 0)
        order->count = count;
    if (own < count)
        rows[own] = ngram_row(&args, &hashes, own / hashes.heads, own % hashes.heads);
}

__global__ void __launch_bounds__(THREADS) bring_rows(const uint4 *from, uint4 *to, int pieces) {
    start_next();
    wait_for_inputs();
    if (int own = blockIdx.x * THREADS + threadIdx.x; own < pieces)
        to[own] = __ldcv(from + own);
}

// Grid: rows, then runs of THREADS columns.
__global__ void __launch_bounds__(THREADS)
    decode_rows(const __grid_constant__ look_up_ngrams_args args, table_format stored,
                void *found) {
    start_next();
    wait_for_inputs();
    int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    size_t first = (size_t)row * (args.output.width / stored.cols);
    if (column < args.output.width)
        tensor_store(args.output, row, column,
                     table_load(stored, found, first + column / stored.cols, column % stored.cols));
    if (column == 0)
        keep_token(&args, row);
}

// Grid: rows, then streams. Each thread writes only what it alone reads.
__global__ void __launch_bounds__(THREADS)
    gate_values(const __grid_constant__ add_ngrams_args args) {
    start_next();
    wait_for_inputs();
    int row = blockIdx.x, width = args.values.width, first = blockIdx.y * width;
    float score = 0, key_squares = 0, query_squares = 0, value_squares = 0;
    for (int column = 4 * threadIdx.x; column < width; column += 4 * THREADS) {
        int at = first + column;
        float4 key = load4(args.keys, row, at), query = load4(args.streams, row, at);
        float4 value = load4(args.values, row, column);
        score += dot(key * floats4(args.key_gain + at), query * floats4(args.query_gain + at));
        key_squares += dot(key, key);
        query_squares += dot(query, query);
        value_squares += dot(value, value);
    }
    auto inverse_rms = [&](float squares) { return rsqrtf(squares / width + args.epsilon); };
    score = block_sum(score) * rsqrtf((float)width);
    score *= inverse_rms(block_sum(key_squares));
    float gate = ngram_gate(score * inverse_rms(block_sum(query_squares)));
    float scale = inverse_rms(gate * gate * block_sum(value_squares));
    for (int column = 4 * threadIdx.x; column < width; column += 4 * THREADS) {
        int at = first + column;
        float4 value = gate * load4(args.values, row, column);
        store4(args.streams, row, at, load4(args.streams, row, at) + value);
        store4(args.keys, row, at, floats4(args.value_gain + at) * (scale * value));
    }
}

// The grid of these two is rows, then runs of 4 * THREADS columns.
__global__ void __launch_bounds__(THREADS)
    add_convolution(const __grid_constant__ add_ngrams_args args) {
    start_next();
    wait_for_inputs();
    int row = blockIdx.x, column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    batch_row own = args.batch.rows[row];
    if (column >= args.keys.width)
        return;
    float4 x[NGRAM_KERNEL];
#pragma unroll
    for (int term = 0; term < NGRAM_KERNEL; term++) {
        int back = NGRAM_REACH - term * NGRAM_TOKENS;
        x[term] = back > own.position ? float4{}
                  : back <= own.back  ? load4(args.keys, row - back, column)
                                      : load4(ngram_ring(&args),
                                              ngram_place(own.slot, own.position - back), column);
    }
    const float4 *kernels = &floats4(args.kernel + column * NGRAM_KERNEL);
    store4(args.streams, row, column,
           load4(args.streams, row, column) + silu4(convolve4(kernels, x)));
}

__global__ void __launch_bounds__(THREADS) keep_rows(const __grid_constant__ add_ngrams_args args) {
    start_next();
    wait_for_inputs();
    int row = blockIdx.x, column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    for (int tapped = 0; column < args.keys.width && tapped <= (args.taps != nullptr); tapped++) {
        batch_row own = (tapped ? args.taps : args.batch.rows)[row];
        if (own.position >= 0 && own.ahead < NGRAM_SLOTS)
            store4(ngram_ring(&args), ngram_place(own.slot, own.position), column,
                   load4(args.keys, row, column));
    }
}

} // namespace

void cuda_look_up_ngrams(device *dev, const look_up_ngrams_args *args) {
    const host_table *table = args->table;
    int rows = args->batch.count, ordered = rows * args->hashes->heads;
    int pieces =
        CEIL_DIV(ordered * format_bytes(table->stored.format, table->stored.cols), sizeof(uint4));
    uint4 *found;
    if (!SCRATCH(dev, {&found, pieces * sizeof *found}) || !rows)
        return;
    launch(dev, order_rows, {CEIL_DIV(ordered, THREADS), THREADS}, *args, *args->hashes,
           table->order, table->order->rows);
    launch_on_host(
        dev, [](const void *given) { host_table_read(static_cast<const host_table *>(given)); },
        table);
    launch(dev, bring_rows, {CEIL_DIV(pieces, THREADS), THREADS},
           static_cast<const uint4 *>(table->order->found), found, pieces);
    launch(dev, decode_rows, {dim3(rows, CEIL_DIV(args->output.width, THREADS)), THREADS}, *args,
           table->stored, found);
}

void cuda_add_ngrams(device *dev, const add_ngrams_args *args) {
    launch(dev, gate_values, {dim3(args->batch.count, STREAMS), THREADS}, *args);
    launch_shape columns = {dim3(args->batch.count, CEIL_DIV(args->keys.width, 4 * THREADS)),
                            THREADS};
    launch(dev, add_convolution, columns, *args);
    launch(dev, keep_rows, columns, *args);
}
