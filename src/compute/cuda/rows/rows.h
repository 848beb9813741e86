#pragma once

// Ops that treat each row on its own.

#include "compute/cuda/queue.h"
#include "compute/ops/attention_ops.h"
#include "compute/ops/dense_ops.h"
#include "compute/ops/stream_ops.h"

namespace shoal::cuda {

void launch_embed(Queue& queue, const Embed& op, const BF16* table);
void launch_add_norm(Queue& queue, const AddNorm& op);
void launch_mix_streams(Queue& queue, const MixStreams& op);
void launch_rms_norm(Queue& queue, const RmsNorm& op);
void launch_qk_squares(Queue& queue, const QkSquares& op);
void launch_qk_norm(Queue& queue, const QkNorm& op);
// out[i] = in[indices[i]], or in[i] if `indices` is null.
void launch_copy_rows(Queue& queue, View<const BF16, 3> in, const int32_t* indices,
                      View<BF16, 3> out);

}  // namespace shoal::cuda
