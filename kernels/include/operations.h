// The operations. op_NAME(device, &(NAME_args){...}) runs cpu_NAME or cuda_NAME; the header that
// declares NAME_args defines what it computes.
//
// On the CPU, a row's result does not depend on the other rows or on the number of threads.
#pragma once

#include "attention.h"
#include "block_attention.h"
#include "cut_runs.h"
#include "delta_net.h"
#include "dense.h"
#include "device.h"
#include "dispatch.h"
#include "drafter_inputs.h"
#include "drafts.h"
#include "expert_cache.h"
#include "experts.h"
#include "fill.h"
#include "frames.h"
#include "full_attention.h"
#include "linear.h"
#include "ngrams.h"
#include "peer.h"
#include "pick_slots.h"
#include "redraw.h"
#include "residual.h"
#include "sample.h"
#include "sparse_attention.h"
#include "step.h"
#include "waveform.h"

#define OPERATIONS(X)                                                                              \
    X(begin_step)                                                                                  \
    X(cut_runs)                                                                                    \
    X(gather_rows)                                                                                 \
    X(copy_spans)                                                                                  \
    X(add_norm)                                                                                    \
    X(mix_streams)                                                                                 \
    X(gate_streams)                                                                                \
    X(look_up_ngrams)                                                                              \
    X(add_ngrams)                                                                                  \
    X(delta_net)                                                                                   \
    X(store_blocks)                                                                                \
    X(select_blocks)                                                                               \
    X(block_attention)                                                                             \
    X(linear)                                                                                      \
    X(feed_rows)                                                                                   \
    X(dense)                                                                                       \
    X(widen_layers)                                                                                \
    X(route)                                                                                       \
    X(pick_slots)                                                                                  \
    X(claim_experts)                                                                               \
    X(fetch_experts)                                                                               \
    X(experts)                                                                                     \
    X(await_lane)                                                                                  \
    X(pack_rows)                                                                                   \
    X(unpack_rows)                                                                                 \
    X(combine_rows)                                                                                \
    X(peer_collect)                                                                                \
    X(peer_deliver)                                                                                \
    X(peer_await)                                                                                  \
    X(store_kv)                                                                                    \
    X(paged_attention)                                                                             \
    X(store_entries)                                                                               \
    X(select_entries)                                                                              \
    X(sparse_attention)                                                                            \
    X(full_attention)                                                                              \
    X(commit_rings)                                                                                \
    X(sample)                                                                                      \
    X(seed_tallies)                                                                                \
    X(redraw)                                                                                      \
    X(begin_draft)                                                                                 \
    X(enter_drafts)                                                                                \
    X(accept_drafts)                                                                               \
    X(spread_rows)                                                                                 \
    X(keep_streams)                                                                                \
    X(recall_streams)                                                                              \
    X(mean_streams)                                                                                \
    X(layer_norm)                                                                                  \
    X(stitch_frames)                                                                               \
    X(fold_kernel)                                                                                 \
    X(convolve)                                                                                    \
    X(snake)                                                                                       \
    X(fill_random)

#ifdef __cplusplus
extern "C" {
#endif

#define DECLARE_OPERATION(name) void op_##name(device *dev, const name##_args *args);
OPERATIONS(DECLARE_OPERATION)
#undef DECLARE_OPERATION

#ifdef __cplusplus
}
#endif
