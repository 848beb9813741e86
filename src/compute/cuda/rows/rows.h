#pragma once

// Ops that treat each row on its own.

#include "compute/cuda/queue.h"
#include "compute/ops/attention_ops.h"
#include "compute/ops/dense_ops.h"
#include "compute/ops/ngram_ops.h"
#include "compute/ops/stream_ops.h"

namespace shoal::cuda {

void launch_embed(Queue& queue, const Embed& op);
void launch_add_norm(Queue& queue, const AddNorm& op);
void launch_mix_streams(Queue& queue, const MixStreams& op);
void launch_mix_snapshots(Queue& queue, const MixSnapshots& op);
void launch_look_up_ngrams(Queue& queue, const LookUpNgrams& op);
void launch_add_ngrams(Queue& queue, const AddNgrams& op);
void launch_rms_norm(Queue& queue, const RmsNorm& op);
// If `rounded` exist, they get the result as [tokens, groups * width], whose groups are whole runs.
void launch_gate(Queue& queue, const Gate& op, const RoundedRows& rounded);
void launch_merge_rows(Queue& queue, const MergeRows& op);
void launch_qk_squares(Queue& queue, const QkSquares& op);
void launch_qk_norm(Queue& queue, const QkNorm& op);
void launch_add_low_rank(Queue& queue, const AddLowRank& op);

// Joins the gate's and up's outputs, which are in taps.spare, with the taps' addends.
struct TappedGlu {
  FfnTaps taps;
  View<BF16, 2> out;                // [rows, width]
  const int32_t* places = nullptr;  // Each row's in the other taps, if that is not its own.
  const int32_t* live_rows = nullptr;
  int64_t rows_each = 1;  // For a token.
};
void launch_tapped_glu(Queue& queue, const TappedGlu& op, const Glu& glu);
// out[i] = in[indices[i]], or in[i] if `indices` is null.
void launch_copy_rows(Queue& queue, View<const BF16, 3> in, const int32_t* indices,
                      View<BF16, 3> out);

}  // namespace shoal::cuda
