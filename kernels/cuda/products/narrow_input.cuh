// A narrow product's input, on its way to shared memory.
#pragma once

#include "cuda/products/narrow_job.cuh"

namespace narrow {

__device__ __forceinline__ void sync_multipliers() {
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

// Where a staged row keeps its `unit`-th eight inputs; the swap spreads a quad over the banks.
__device__ __forceinline__ int staged_unit(int unit) {
    return unit ^ (unit >> 3 & 1);
}

// Rounds eight inputs to A8, with the 15 neighbouring lanes that hold the rest of their group.
__device__ __forceinline__ void quantise_group(float (&values)[8]) {
    float peak = 0;
#pragma unroll
    for (float value : values)
        peak = fmaxf(peak, fabsf(value));
    float scale = e4m3_group_scale(warp_max<A8_GROUP / 8>(peak));
    float inverse = __uint_as_float(0x7f000000u - __float_as_uint(scale));
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        float2 rounded = unpack_e4m3(pack_e4m3(values[i] * inverse, values[i + 1] * inverse));
        values[i] = rounded.x * scale;
        values[i + 1] = rounded.y * scale;
    }
}

// Norms and quantises a job's input into shared memory, as BF16, which holds A8 exactly.
__device__ __forceinline__ void stage_input(const job &work, const settings &common,
                                            uint8_t *staged) {
    constexpr int BATCH = 4; // loads in flight a thread
    __shared__ float inverse_rms[NARROW_ROWS];
    int units = work.cols / 8, total = common.count * units;
    auto row_of = [&](int n) {
        return reinterpret_cast<const uint4 *>(
            work.input + (size_t)(work.input_by_slot ? work.slots[n] : n) * work.input_width);
    };

    if (common.norm_gain) {
        int n = threadIdx.x / WARP;
        if (n < common.count) {
            float squares = 0;
#pragma unroll 4
            for (int unit = threadIdx.x % WARP; unit < units; unit += WARP) {
                uint4 x = row_of(n)[unit];
                float4 low = unpack_bf16(uint2{x.x, x.y}), high = unpack_bf16(uint2{x.z, x.w});
                squares += dot(low, low) + dot(high, high);
            }
            squares = warp_sum(squares);
            if (threadIdx.x % WARP == 0)
                inverse_rms[n] = rsqrtf(squares / work.cols + common.norm_epsilon);
        }
        sync_multipliers();
    }

    for (int base = threadIdx.x / WARP * WARP; base < total; base += BATCH * THREADS) {
        uint4 loaded[BATCH];
        int rows[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int index = base + i * THREADS + threadIdx.x % WARP;
            int n = common.count == 1 ? 0 : min(index / units, common.count - 1);
            rows[i] = index < total && (!work.input_by_slot || work.slots[n] >= 0) ? n : -1;
            loaded[i] = rows[i] >= 0 ? row_of(n)[index - n * units] : uint4{};
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (!__any_sync(ALL_LANES, rows[i] >= 0))
                continue;
            int n = rows[i], unit = base + i * THREADS + threadIdx.x % WARP - n * units;
            float4 low = unpack_bf16(uint2{loaded[i].x, loaded[i].y}),
                   high = unpack_bf16(uint2{loaded[i].z, loaded[i].w});
            if (common.norm_gain && n >= 0) {
                const float4 *gain = reinterpret_cast<const float4 *>(common.norm_gain) + 2 * unit;
                low = round_to(ELEMENT_BF16, gain[0] * (inverse_rms[n] * low));
                high = round_to(ELEMENT_BF16, gain[1] * (inverse_rms[n] * high));
            }
            float v[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            if (work.quantise)
                quantise_group(v);
            if (n >= 0)
                reinterpret_cast<uint4 *>(staged +
                                          n * staged_row_bytes(work.cols))[staged_unit(unit)] = {
                    pack_bf16(v[0], v[4]), pack_bf16(v[1], v[5]), pack_bf16(v[2], v[6]),
                    pack_bf16(v[3], v[7])};
        }
    }
    sync_multipliers();
}

} // namespace narrow
