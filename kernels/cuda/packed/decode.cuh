// A run of 16 weights, as BF16 pairs in the order of their columns.
//
// Each weight is rounded once, from about float32; NVFP4's are exact. They lack factor_of(matrix).
// Bit operations have half the rate of multiplications, and so set the time.
#pragma once

#include "cuda/primitives.cuh"

namespace packed {

using run_pairs = uint32_t[RUN_COLUMNS / 2];
using run_words = uint32_t[RUN_COLUMNS / 4]; // a byte for each column

constexpr uint32_t EACH_BYTE = 0x01010101;

// Their codes are read as subnormal numbers, and BF16 cannot hold a scale that makes up for it all.
constexpr float NVFP4_LACKS = 0x1p8f, Q2_0_LACKS = 0x1p24f;

// Routed experts move, so L1 may hold another's factor.
__device__ __forceinline__ float factor_of(const matrix &weight) {
    return weight.format == MATRIX_NVFP4
               ? NVFP4_LACKS * __ldcg(reinterpret_cast<const float *>(weight.scales))
           : weight.format == MATRIX_Q2_0 ? Q2_0_LACKS
                                          : 1;
}

__device__ __forceinline__ uint32_t sixteen_bits_at(const uint8_t *at) {
    return *reinterpret_cast<const uint16_t *>(at);
}

__device__ __forceinline__ float half_at(const uint8_t *at) {
    return __half2float(*reinterpret_cast<const __half *>(at));
}

// Unless `at` is aligned to 16 bytes it need only be even, and whole words are read.
template <bool Aligned>
__device__ __forceinline__ void load_words(const uint8_t *at, run_words &words) {
    if constexpr (Aligned) {
        uint4 all = *reinterpret_cast<const uint4 *>(at);
        words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
    } else {
        uint32_t skew = reinterpret_cast<uintptr_t>(at) % 4;
        const uint32_t *whole = reinterpret_cast<const uint32_t *>(at - skew);
#pragma unroll
        for (int i = 0; i < 4; i++)
            words[i] = __funnelshift_r(whole[i], i < 3 || skew ? whole[i + 1] : 0, 8 * skew);
    }
}

// Adds a field's bits to the codes, from bit `place` up. A dense field has one bit for each.
template <bool Aligned>
__device__ __forceinline__ void add_field(const uint8_t *block, code_field field, int place,
                                          run_words &codes) {
    if (!field.bits)
        return;
    run_words words;
    if (field.dense) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            words[i] = (sixteen_bits_at(block + field.at) >> 4 * i & 15) * 0x00204081;
    } else {
        load_words<Aligned>(block + field.at, words);
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        codes[i] |= (words[i] >> field.shift & ((1u << field.bits) - 1) * EACH_BYTE) << place;
}

__device__ __forceinline__ uint32_t iq4_levels(uint32_t codes) {
    uint32_t nibbles = permute_bytes(codes | codes >> 4, 0, 0x0020), places = nibbles & 0x7777;
    uint32_t low = permute_bytes((uint32_t)IQ4_LOW_LEVELS, IQ4_LOW_LEVELS >> 32, places);
    uint32_t high = permute_bytes((uint32_t)IQ4_HIGH_LEVELS, IQ4_HIGH_LEVELS >> 32, places);
    return permute_bytes(low, high, 0x3210 | (nibbles >> 1 & 0x4444));
}

// A code becomes a float by being put in the mantissa of 128, or of 32768 if it has 8 bits. The
// multiply-add that scales it takes that away again.
template <matrix_format Format, bool Aligned>
__device__ __forceinline__ void decode_block(const uint8_t *block, int column, run_pairs &pairs) {
    constexpr bool LEVELS = Format == MATRIX_IQ4_NL || Format == MATRIX_IQ4_XS;
    constexpr bool SIGNED = LEVELS || Format == MATRIX_Q8_0;
    constexpr uint32_t BASE = SIGNED ? 0x47000000 : 0x43000000, PLACE = SIGNED ? 4 : 8;
    block_run run = block_run_at(Format, block, column);
    run_words codes = {};
    add_field<Aligned>(block, run.low, 0, codes);
    add_field<Aligned>(block, run.high, run.low.bits, codes);
    float scale = half_at(block + run.unit_at) * (float)run.scale;
    float offset = -scale * (SIGNED ? 32768 + 128 : 128 + run.zero);
    if (run.floor_at)
        offset -= half_at(block + run.floor_at) * (float)run.floor;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t word = LEVELS ? iq4_levels(codes[i]) : codes[i];
        word ^= SIGNED ? 0x80 * EACH_BYTE : 0;
        auto weight = [&](uint32_t byte) {
            uint32_t selectors = (0x7654 & ~(15u << PLACE)) | byte << PLACE;
            return fmaf(scale, __uint_as_float(permute_bytes(word, BASE, selectors)), offset);
        };
        pairs[2 * i] = pack_bf16(weight(0), weight(1));
        pairs[2 * i + 1] = pack_bf16(weight(2), weight(3));
    }
}

__device__ __forceinline__ uint32_t multiply_add_bf16(uint32_t pair, uint32_t factors,
                                                      uint32_t terms) {
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(pair), "r"(factors), "r"(terms));
    return result;
}

// Code c, alone in the lowest bits of a BF16, is c 2^-133. Four bits higher it is 16 times that.
__device__ __forceinline__ void decode_q2_0(const uint8_t *block, int column, run_pairs &pairs) {
    constexpr float LOW_STEP = 0x1p109f; // 2^133 / Q2_0_LACKS
    auto times = [unit = half_at(block)](float by) { return pack_bf16(unit * by, unit * by); };
    uint32_t low_step = times(LOW_STEP), high_step = times(LOW_STEP / 16);
    uint32_t least = times(-1 / Q2_0_LACKS);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t codes = sixteen_bits_at(block + 2 + column / 4 + i / 2 * 2);
        // A byte of four codes, and in the upper half the same byte less its first code.
        uint32_t both = permute_bytes(codes, codes << 14, i % 2 ? 0x7711 : 0x6600);
        pairs[2 * i] = multiply_add_bf16(both & 0x00030003, low_step, least);
        pairs[2 * i + 1] = multiply_add_bf16(both & 0x00300030, high_step, least);
    }
}

// With its sign on top, and its other bits across the end of the exponent, an E2M1 code is a BF16
// of 2^-126 times its value. It has 2 significant bits and E4M3 has 4, so their product is exact.
__device__ __forceinline__ void decode_nvfp4(const uint8_t *codes, uint8_t scale_code,
                                             run_pairs &pairs) {
    constexpr uint32_t TO_BOTH_PLACES = 1 << 12 | 1 << 6, BITS_USED = 0x81c081c0;
    float scale = unpack_e4m3(scale_code).x * (0x1p126f / NVFP4_LACKS);
    uint32_t scales = pack_bf16(scale, scale);
    uint2 words = *reinterpret_cast<const uint2 *>(codes);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        uint32_t word = i < 4 ? words.x : words.y;
        uint32_t both = permute_bytes(word & 15 * EACH_BYTE, word >> 4 & 15 * EACH_BYTE,
                                      0x8480 + 0x0101 * (i % 4));
        pairs[i] = multiply_bf16(both * TO_BOTH_PLACES & BITS_USED, scales);
    }
}

__device__ __forceinline__ void decode_fp8(const uint8_t *codes, float scale, run_pairs &pairs) {
    run_words words;
    load_words<true>(codes, words);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float2 values = unpack_e4m3((uint16_t)(words[i / 2] >> i % 2 * 16));
        pairs[i] = pack_bf16(scale * values.x, scale * values.y);
    }
}

template <matrix_format Format>
__device__ __forceinline__ void decode_halves(const uint8_t *halves, run_pairs &pairs) {
#pragma unroll
    for (int part = 0; part < 2; part++) {
        run_words words;
        load_words<true>(halves + 16 * part, words);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            auto widened = [&](int shift) {
                return __half2float(__ushort_as_half((uint16_t)(words[i] >> shift)));
            };
            pairs[4 * part + i] =
                Format == MATRIX_BF16 ? words[i] : pack_bf16(widened(0), widened(16));
        }
    }
}

} // namespace packed
