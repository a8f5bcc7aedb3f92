// A narrow product's input, on its way to shared memory.
//
// It is BF16 for BF16 weights. For weights with scales it is FP16 with a power of two for each A8
// group, which holds A8 exactly, and BF16 down to 2^-25 of its group's peak.
//
// A unit is eight consecutive inputs. For MXFP4 it is staged as the pairs (0, 4), (1, 5), (2, 6),
// (3, 7): the order in which E2M1 codes leave a word most cheaply.
#pragma once

#include "cuda/products/narrow_job.cuh"

namespace narrow {

__device__ __forceinline__ void sync_multipliers() {
    wait_at(1, THREADS);
}

// threadIdx.x, read afresh. Otherwise the compiler works out early all that depends on it alone,
// and keeps that in registers which the multiplying loop needs.
__device__ __forceinline__ unsigned own_thread() {
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

__device__ __forceinline__ uint32_t bits_of(__half2_raw pair) {
    return pair.x | (uint32_t)pair.y << 16;
}

__device__ __forceinline__ uint32_t e4m3_to_f16(uint16_t pair) {
    return bits_of(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
}

// e4m3_group_scale of a unit and the 15 in the neighbouring lanes. Magnitudes order as their bits
// do, and a peak's fraction passes E4M3_MAX's exactly when the addition carries.
__device__ __forceinline__ float group_scale(uint4 unit) {
    constexpr uint32_t MAGNITUDES = 0x7fff7fff, LEAST_PEAK = 0x38d1; // 1e-4
    uint32_t peaks =
        __vmaxu2(__vimax3_u16x2(unit.x & MAGNITUDES, unit.y & MAGNITUDES, unit.z & MAGNITUDES),
                 unit.w & MAGNITUDES);
    uint32_t peak = max(max(peaks >> 16, peaks & 0xffff), LEAST_PEAK);
    bool upper = threadIdx.x % WARP >= WARP / 2;
    uint32_t low = __reduce_max_sync(ALL_LANES, upper ? 0 : peak),
             high = __reduce_max_sync(ALL_LANES, upper ? peak : 0);
    return __uint_as_float(((((upper ? high : low) + 0x1f) & 0x7f80) - (8 << 7)) << 16);
}

__device__ __forceinline__ uint4 scaled_unit(uint4 unit, float scale, bool quantise, bool paired) {
    float inverse = __uint_as_float(0x7f000000u - __float_as_uint(scale));
    const uint32_t words[] = {unit.x, unit.y, unit.z, unit.w};
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float2 x = unpack_bf16(
            paired ? __byte_perm(words[i / 2], words[2 + i / 2], i % 2 ? 0x7632 : 0x5410)
                   : words[i]);
        x = {x.x * inverse, x.y * inverse};
        pairs[i] = quantise ? e4m3_to_f16(pack_e4m3(x.x, x.y)) : bits_of(__float22half2_rn(x));
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

__device__ __forceinline__ float squares_of(uint4 unit) {
    float4 low = unpack_bf16(uint2{unit.x, unit.y}), high = unpack_bf16(uint2{unit.z, unit.w});
    return dot(low, low) + dot(high, high);
}

__device__ __forceinline__ float inverse_rms_of(float squares, int units, const settings &common) {
    return rsqrtf(__fdividef(squares, 8 * units) + common.norm_epsilon);
}

__device__ __forceinline__ uint4 normed(uint4 unit, const float4 (&gains)[2], float inverse_rms) {
    float4 low = gains[0] * (inverse_rms * unpack_bf16(uint2{unit.x, unit.y})),
           high = gains[1] * (inverse_rms * unpack_bf16(uint2{unit.z, unit.w}));
    return {pack_bf16(low.x, low.y), pack_bf16(low.z, low.w), pack_bf16(high.x, high.y),
            pack_bf16(high.z, high.w)};
}

// `row` is where row n is staged.
__device__ __forceinline__ void stage_unit(uint8_t *memory, const settings &common, uint4 *row,
                                           int n, int unit, uint4 values, float scale) {
    row[unit] = values;
    if (unit % (A8_GROUP / 8) == 0)
        reinterpret_cast<float *>(
            memory + common.input_scales)[unit / (A8_GROUP / 8) * NARROW_ROWS + n] = scale;
}

// The rows are there for FP8, and MXFP4 wants only another order. Loading them again would take
// microseconds, behind the weights that are on their way.
__device__ __forceinline__ void reorder_rows(uint8_t *staged, int cols, int rows) {
#pragma unroll 1
    for (int unit = own_thread(); unit < cols / 8; unit += THREADS)
#pragma unroll 2
        for (int n = 0; n < rows; n++) {
            uint4 &place = reinterpret_cast<uint4 *>(staged + n * staged_row_bytes(cols))[unit];
            uint4 x = place;
            place = {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632),
                     __byte_perm(x.y, x.w, 0x5410), __byte_perm(x.y, x.w, 0x7632)};
        }
    sync_multipliers();
}

// For one row. Everything here is on the path from one kernel to the next, so the constructor does
// what it can before the kernel's wait.
template <bool MayNorm>
class input_stager {
  public:
    __device__ __forceinline__ input_stager(const job &work, const settings &common,
                                            uint8_t *memory)
        : common(common), memory(memory), units(work.cols / 8), format(work.format),
          row(reinterpret_cast<const uint4 *>(
              work.input + (work.input_by_slot ? work.slots[0] : 0) * work.input_width)) {
        load_gains(threadIdx.x);
    }

    __device__ __forceinline__ void run() {
        uint4 values = load(threadIdx.x);
#pragma unroll 1
        for (int unit = threadIdx.x; unit < ROUND_UP(units, WARP); unit += THREADS) {
            float inverse_rms = MayNorm && common.norm_gain ? measure() : 0;
            uint4 next = load(unit + THREADS);
            if (MayNorm && common.norm_gain)
                values = normed(values, gains, inverse_rms);
            load_gains(unit + THREADS);
            float scale = group_scale(values);
            if (format != MATRIX_BF16)
                values = scaled_unit(values, scale, common.quantise, format == MATRIX_MXFP4);
            if (unit < units)
                stage_unit(memory, common, reinterpret_cast<uint4 *>(memory + common.input), 0,
                           unit, values, scale);
            values = next;
        }
        sync_multipliers();
    }

  private:
    __device__ __forceinline__ uint4 load(int unit) const {
        return unit < units ? row[unit] : uint4{};
    }

    __device__ __forceinline__ void load_gains(int unit) {
        if (MayNorm && common.norm_gain && unit < units)
            for (int i = 0; i < 2; i++)
                gains[i] = reinterpret_cast<const float4 *>(common.norm_gain)[2 * unit + i];
    }

    // Each warp reads the whole row, which is quicker than a barrier for the rows that are normed.
    __device__ __forceinline__ float measure() const {
        float squares = 0;
#pragma unroll 1
        for (int base = threadIdx.x % WARP; base < units; base += 4 * WARP) {
            uint4 x[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                x[i] = load(base + i * WARP);
#pragma unroll
            for (uint4 unit : x)
                squares += squares_of(unit);
        }
        return inverse_rms_of(warp_sum(squares), units, common);
    }

    const settings &common;
    uint8_t *const memory;
    const int units;
    const matrix_format format;
    const uint4 *const row;
    float4 gains[2] = {};
};

} // namespace narrow
