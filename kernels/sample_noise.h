// The noise of Gumbel-max sampling, for both back ends. A stored seed gives the same text only as
// long as these functions stay as they are.
#pragma once

#include "kernels/formats.h"

// SplitMix64: its step, and its output function.
#define NOISE_STEP 0x9e3779b97f4a7c15ull

HOST_DEVICE uint64_t noise_scramble(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebull;
    return bits ^ (bits >> 31);
}

// What the tokens of one draw share. `position` is that of the token being drawn.
HOST_DEVICE uint64_t noise_key(uint64_t seed, int32_t position) {
    return noise_scramble(noise_scramble(seed + NOISE_STEP) + NOISE_STEP * (uint32_t)position);
}

HOST_DEVICE uint32_t noise_bits(uint64_t key, int32_t token) {
    return (uint32_t)(noise_scramble(key + NOISE_STEP * (uint32_t)token) >> 32);
}

// -log(-log(1 - v)) for a uniform v. The large values, which let a rare token win, come from small
// v, where floats are dense; -log(-log(u)) would cut that tail off at a chance of 2^-24.
HOST_DEVICE float noise_value(uint32_t bits) {
    float v = ((float)bits + 0.5f) * 0x1p-32f;
    return -logf(-log1pf(-MIN(v, 0x1.fffffep-1f)));
}

// In the order of logit / temperature + noise, but no temperature is too small for it.
HOST_DEVICE float noisy_logit(float logit, float temperature, float noise) {
    return fmaf(temperature, noise, logit);
}
