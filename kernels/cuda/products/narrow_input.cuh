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

// Everything here is on the path from one kernel to the next, so the constructor does what it can
// before the kernel's wait.
template <bool MayNorm>
class input_stager {
  public:
    __device__ __forceinline__ input_stager(const job &work, const settings &common,
                                            uint8_t *memory)
        : work(work), common(common), memory(memory), units(work.cols / 8),
          padded(ROUND_UP(units, WARP)), format(work.format), first(place_of(threadIdx.x)) {
        load_gains(first);
    }

    __device__ __forceinline__ void run() {
        place now = first;
        uint4 unit = now.from ? *now.from : uint4{};
#pragma unroll 1
        for (int index = threadIdx.x; index < common.count * padded;) {
            float inverse_rms = MayNorm && common.norm_gain ? measure(now.n) : 0;
            place next = place_of(index += THREADS);
            uint4 next_unit = next.from ? *next.from : uint4{};
            if (MayNorm && common.norm_gain)
                unit = normed(unit, inverse_rms);
            load_gains(next);
            float scale = group_scale(unit);
            if (format != MATRIX_BF16)
                unit = scaled_unit(unit, scale, common.quantise, format == MATRIX_MXFP4);
            if (now.from) {
                reinterpret_cast<uint4 *>(memory + common.input +
                                          now.n * staged_row_bytes(8 * units))[now.unit] = unit;
                if (now.unit % (A8_GROUP / 8) == 0)
                    reinterpret_cast<float *>(
                        memory +
                        common.input_scales)[now.unit / (A8_GROUP / 8) * NARROW_ROWS + now.n] =
                        scale;
            }
            now = next;
            unit = next_unit;
        }
        sync_multipliers();
    }

  private:
    struct place {
        int n, unit;
        const uint4 *from; // NULL for none
    };

    __device__ __forceinline__ const uint4 *row(int index) const {
        return reinterpret_cast<const uint4 *>(work.input + index * work.input_width);
    }

    // A warp's units are all of one row.
    __device__ __forceinline__ place place_of(int index) const {
        int n = 0;
#pragma unroll
        for (int i = 1; i < NARROW_ROWS; i++)
            n += index >= i * padded;
        int unit = index - n * padded, slot = work.input_by_slot ? work.slots[n] : n;
        return {n, unit,
                n < common.count && unit < units && slot >= 0 ? row(slot) + unit : nullptr};
    }

    __device__ __forceinline__ void load_gains(const place &at) {
        if (MayNorm && common.norm_gain && at.from)
            for (int i = 0; i < 2; i++)
                gains[i] = reinterpret_cast<const float4 *>(common.norm_gain)[2 * at.unit + i];
    }

    // Each warp reads the whole row, which is quicker than a barrier for the rows that are normed.
    __device__ __forceinline__ float measure(int n) const {
        float squares = 0;
        const uint4 *values = row(n);
#pragma unroll 1
        for (int base = threadIdx.x % WARP; base < units; base += 4 * WARP) {
            uint4 x[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                x[i] = base + i * WARP < units ? values[base + i * WARP] : uint4{};
#pragma unroll
            for (uint4 unit : x) {
                float4 low = unpack_bf16(uint2{unit.x, unit.y}),
                       high = unpack_bf16(uint2{unit.z, unit.w});
                squares += dot(low, low) + dot(high, high);
            }
        }
        return rsqrtf(__fdividef(warp_sum(squares), 8 * units) + common.norm_epsilon);
    }

    __device__ __forceinline__ uint4 normed(uint4 unit, float inverse_rms) const {
        float4 low = gains[0] * (inverse_rms * unpack_bf16(uint2{unit.x, unit.y})),
               high = gains[1] * (inverse_rms * unpack_bf16(uint2{unit.z, unit.w}));
        return {pack_bf16(low.x, low.y), pack_bf16(low.z, low.w), pack_bf16(high.x, high.y),
                pack_bf16(high.z, high.w)};
    }

    const job &work;
    const settings &common;
    uint8_t *const memory;
    const int units, padded;
    const matrix_format format;
    const place first;
    float4 gains[2] = {};
};

} // namespace narrow
