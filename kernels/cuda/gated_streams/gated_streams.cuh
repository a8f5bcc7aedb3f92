// The two forms of gate_streams, and what they share.
#pragma once

#include "cuda/primitives.cuh"

bool can_fuse(const gate_streams_args &args);
void gate_fused(device *dev, const gate_streams_args &args);

__device__ __forceinline__ float share_of(const gate_streams_args &args, int row, int stream) {
    return args.entry == ENTRY_INJECTED ? args.shares[row * STREAMS + stream] : 1;
}

// Some columns of a BF16 stream and of the branch. Nothing is converted yet, so that many such
// loads overlap.
template <typename Streams, typename Branch>
struct entering {
    Streams streams = {};
    Branch branch = {};

    __device__ void load(const gate_streams_args &args, int row, int stream, int column) {
        int width = args.branch.width;
        if (args.entry != ENTRY_FIRST)
            streams = *reinterpret_cast<const Streams *>(
                static_cast<const uint16_t *>(args.streams.data) +
                (row * STREAMS + stream) * width + column);
        if (args.entry != ENTRY_NONE)
            branch = *reinterpret_cast<const Branch *>(
                static_cast<const float *>(args.branch.data) + row * width + column);
    }
};

struct eight_floats {
    float4 low, high;
};

// As the stream will hold them.
__device__ __forceinline__ eight_floats entered(const entering<uint4, eight_floats> &parts,
                                                float share) {
    const auto &[streams, branch] = parts;
    return {round_to(ELEMENT_BF16, unpack_bf16(uint2{streams.x, streams.y}) + share * branch.low),
            round_to(ELEMENT_BF16, unpack_bf16(uint2{streams.z, streams.w}) + share * branch.high)};
}

__device__ __forceinline__ uint4 pack_bf16(float4 low, float4 high) {
    return {pack_bf16(low.x, low.y), pack_bf16(low.z, low.w), pack_bf16(high.x, high.y),
            pack_bf16(high.z, high.w)};
}
