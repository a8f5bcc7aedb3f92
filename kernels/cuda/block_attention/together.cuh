// Attention for prompts, whose adjacent rows read the blocks that any of them has picked just once.
#pragma once

#include "cuda/attention/attention.cuh"

constexpr int TOGETHER_DIM = 256;

// For BF16, heads of TOGETHER_DIM, and at most 16 of them to a KV head.
bool pays_together(const device *dev, const block_attention_args &args, int group);
void attend_together(device *dev, const block_attention_args &args, int group);
