#pragma once

#include "compute/ops/attention_ops.h"
#include "compute/ops/dense_ops.h"
#include "compute/ops/draft_ops.h"
#include "compute/ops/index_ops.h"
#include "compute/ops/moe_ops.h"
#include "compute/ops/ngram_ops.h"
#include "compute/ops/recurrent_ops.h"
#include "compute/ops/sampling_ops.h"
#include "compute/ops/stream_ops.h"
#include "compute/ops/window_ops.h"

namespace shoal {

// The operations that a model is made of. Calls take effect in order and may return early.
// They never allocate device memory or wait, and all may be captured unless they say otherwise.
// Activations have the back end's activation type and may have any strides unless called dense.
// On CUDA their rows start at multiples of 16 bytes, but for a GEMM's output and the logits.
// Every op has at least one row.
class Ops {
 public:
  virtual ~Ops() = default;

  virtual void run(const Embed& op) = 0;
  virtual void run(const AddNorm& op) = 0;
  virtual void run(const MixStreams& op) = 0;
  virtual void run(const MixSnapshots& op) = 0;
  virtual void run(const RmsNorm& op) = 0;
  virtual void run(const Gate& op) = 0;
  virtual void run(const Linear& op) = 0;
  virtual void run(const FeedForward& op) = 0;
  virtual void run(const AddLowRank& op) = 0;
  virtual void run(const GatherRows& op) = 0;
  virtual void run(const MergeRows& op) = 0;

  virtual void run(const MlaStore& op) = 0;
  virtual void run(const MlaAbsorb& op) = 0;
  virtual void run(const MlaDecode& op) = 0;
  virtual void run(const MlaValues& op) = 0;
  virtual void run(const MlaPrefill& op) = 0;
  virtual void run(const QkSquares& op) = 0;
  virtual void run(const QkNorm& op) = 0;
  virtual void run(const GqaStore& op) = 0;
  virtual void run(const GqaAttention& op) = 0;
  virtual void run(const WindowStore& op) = 0;
  virtual void run(const PoolKeys& op) = 0;
  virtual void run(const WindowAttention& op) = 0;
  virtual void run(const IndexStore& op) = 0;
  virtual void run(const IndexSelect& op) = 0;
  virtual void run(const ShortConv& op) = 0;
  virtual void run(const DeltaRule& op) = 0;
  virtual void run(const LookUpNgrams& op) = 0;
  virtual void run(const AddNgrams& op) = 0;

  virtual void run(const Route& op) = 0;
  virtual void run(const RunExperts& op) = 0;
  virtual void run(const Combine& op) = 0;

  virtual void run(const Sample& op) = 0;
  virtual void run(const Logprobs& op) = 0;
  virtual void run(const AcceptDrafts& op) = 0;
  virtual void run(const WidenLogits& op) = 0;
};

}  // namespace shoal
