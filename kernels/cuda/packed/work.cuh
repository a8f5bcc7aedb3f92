// What one launch multiplies, and a block's job in it.
//
// Along x, blocks take runs of weight rows. Along y they take parties of input rows: first those of
// the dense matrices, which are all rows in order, and then those of the routed experts.
#pragma once

#include "cuda/packed/rows.cuh"
#include "cuda/products/visits.cuh"

namespace packed {

constexpr int NARROW_INPUTS = 8, WIDE_INPUTS = 128; // of a party
constexpr int WIDE_ROWS = 128;                      // of weights, in a block
constexpr int PANEL_COLUMNS = 64;                   // of the wide kernel's inputs

struct work {
    int count; // input rows
    // The products are the shared expert's gate, which has its `up`, or the routed experts' gates.
    // Their outputs are the activations.
    bool gated;

    tensor input;
    int product_count, dense_parties;
    product products[LINEAR_MAX_PRODUCTS];
    matrix upcoming;

    // The narrow kernel's slots are the pairs themselves.
    experts_args experts;
    visit_plan plan;
    tensor routed_input, routed_output;
    // If set, the narrow kernel's outputs lie here, and its last blocks add them up (terms.cuh).
    float *letters;
};

// What only the host knows of the routed matrices.
struct work_size {
    int routed_rows, routed_cols, routed_parties;
};

// False, and nothing is launched, unless the experts are small, alike, and have a few rows.
bool ran_whole_layer(device *dev, const experts_args &args);

void launch_narrow(device *dev, const work &all, work_size size);
// Its inputs are made by `interleave`, and so are its activations.
void launch_wide(device *dev, const work &all, work_size size);

static inline tensor interleaved_shape(int width) {
    return {nullptr, ELEMENT_BF16, ROUND_UP(width, PANEL_COLUMNS)};
}

void interleave(device *dev, int count, tensor input, tensor interleaved);

static inline int dense_blocks(const work &all, int block_rows) {
    int blocks = 0;
    for (int i = 0; i < all.product_count; i++)
        blocks += CEIL_DIV(all.products[i].weight.rows, block_rows);
    return blocks;
}

static inline dim3 grid_of(const work &all, work_size size, int dense_rows, int routed_rows) {
    return dim3(MAX(dense_blocks(all, dense_rows), CEIL_DIV(size.routed_rows, routed_rows)),
                all.dense_parties + size.routed_parties);
}

// The experts' cache rewrites the table between products, so L1 may hold an older copy.
__device__ __forceinline__ expert entry_of(const expert *entry) {
    uint64_t words[sizeof(expert) / sizeof(uint64_t)];
#pragma unroll
    for (int i = 0; i < sizeof words / sizeof *words; i++)
        words[i] = __ldcg(reinterpret_cast<const uint64_t *>(entry) + i);
    expert found;
    memcpy(&found, words, sizeof found);
    return found;
}

__device__ __forceinline__ float activation(float gate, float up, float limit) {
    float2 clamped = clamp_gate_and_up(gate, up, limit);
    return __fdividef(clamped.x, 1 + __expf(-clamped.x)) * clamped.y;
}

// In shared memory.
template <int Inputs>
struct job {
    matrix matrices[2]; // the second only if gated
    int first_row;      // of them
    int count;          // 0 if the block has nothing to do
    tensor input, output;
    int sources[Inputs], targets[Inputs]; // rows of those
    float weights[Inputs];
    matrix later; // read soon after these

    // This, take_routed and add_pair are for the block's first warp.
    __device__ __forceinline__ void take_dense(const work &all, int block_rows) {
        int index = 0, block = blockIdx.x, first = blockIdx.y * Inputs;
        for (; index < all.product_count; index++) {
            int blocks = CEIL_DIV(all.products[index].weight.rows, block_rows);
            if (block < blocks)
                break;
            block -= blocks;
        }
        for (int i = threadIdx.x; i < Inputs; i += WARP) {
            sources[i] = targets[i] = first + i;
            weights[i] = 1;
        }
        if (threadIdx.x > 0)
            return;
        count = index < all.product_count ? min(Inputs, all.count - first) : 0;
        index = min(index, all.product_count - 1);
        matrices[0] = all.products[index].weight;
        matrices[1] = all.experts.shared.up;
        first_row = block * block_rows;
        input = all.input;
        output = all.products[index].output;
        later = all.upcoming;
    }

    // `id` is only used if there are rows.
    __device__ __forceinline__ void take_routed(const work &all, int block_rows, int id, int rows) {
        if (threadIdx.x > 0)
            return;
        first_row = blockIdx.x * block_rows;
        count = 0;
        if (!rows)
            return;
        expert host = entry_of(all.experts.table + id);
        matrices[0] = all.gated ? host.gate : host.down;
        matrices[1] = host.up;
        input = all.routed_input;
        output = all.routed_output;
        later = all.gated ? host.down : matrix{};
        count =
            host.gate.data && first_row < (all.gated ? host.gate.rows : host.down.rows) ? rows : 0;
    }

    __device__ __forceinline__ void add_pair(const work &all, int index, int pair, int slot) {
        sources[index] = all.gated ? pair / all.experts.pick_count : slot;
        targets[index] = slot;
        weights[index] = all.gated ? all.experts.weights[pair] : 1;
    }

    // In 16-byte pieces, from the input's start.
    __device__ __forceinline__ unsigned input_row(int index) const {
        return (unsigned)sources[index] * (input.width / 8);
    }

    __device__ __forceinline__ float activate(int index, float gate, float up, float limit) const {
        return activation(gate, up, limit) * weights[index];
    }
};

} // namespace packed
