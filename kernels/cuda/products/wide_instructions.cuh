// wgmma with the weights in registers, on its 64-row side, and tokens in shared memory.
#pragma once

#include "cuda/warpgroup.cuh"

namespace wide {

#define MULTIPLY_AS(kind, operands, add_operand, last, ...)                                        \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " add_operand                                 \
                 ", 0; wgmma.mma_async.sync.aligned." kind " " operands ", add, 1, 1" last "; }"   \
                 : __VA_ARGS__                                                                     \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(tokens), "r"((int)add)              \
                 : "memory")

#define MULTIPLY(n, operands, add_operand, ...)                                                    \
    do {                                                                                           \
        if constexpr (E4m3)                                                                        \
            MULTIPLY_AS("m64n" #n "k32.f32.e4m3.e4m3", operands, add_operand, "", __VA_ARGS__);    \
        else                                                                                       \
            MULTIPLY_AS("m64n" #n "k16.f32.bf16.bf16", operands, add_operand, ", 0", __VA_ARGS__); \
    } while (0)

constexpr int WIDEST_STEP = 64; // tokens; it reaches the full rate

// The description of a later token and step; the low word alone changes.
__device__ __forceinline__ uint64_t moved(uint64_t tokens, int token, int step) {
    return tokens >> 32 << 32 | (uint32_t)tokens + (token * 128 + 32 * step) / 16;
}

// One step: 32 bytes of each token. s[4 j + 2 h + e] is of this thread's weight row h and token
// 8 j + 2 (lane % 4) + e. a.x and a.z are of row 0, and a.y and a.w of row 1.
template <bool E4m3, int Tokens>
__device__ __forceinline__ void multiply_step(float *s, uint4 a, uint64_t tokens, bool add) {
    static_assert(Tokens == 16 || Tokens == 32 || Tokens == 64);
    if constexpr (Tokens == 16)
        MULTIPLY(16, "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12", "%13",
                 FOUR_SUMS(s, 0), FOUR_SUMS(s, 4));
    else if constexpr (Tokens == 32)
        MULTIPLY(32,
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
                 "{%16, %17, %18, %19}, %20",
                 "%21", SIXTEEN_SUMS(s, 0));
    else if constexpr (Tokens == 64)
        MULTIPLY(64,
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "
                 "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
                 "{%32, %33, %34, %35}, %36",
                 "%37", SIXTEEN_SUMS(s, 0), SIXTEEN_SUMS(s, 16));
}

#undef MULTIPLY
#undef MULTIPLY_AS

} // namespace wide
