#pragma once

#include <cmath>

#include "compute/cpu/kernels/kernels.h"
#include "compute/cpu/thread_pool.h"
#include "compute/ops/ops.h"

namespace shoal::cpu {

// What an op works with.
struct Context {
  const Kernels& kernels;
  ThreadPool& pool;
  const Scratch& scratch;
};

inline float sigmoid(float value) { return 1 / (1 + std::exp(-value)); }

class CpuOps final : public Ops {
 public:
  explicit CpuOps(const Context& context) : context_(context) {}

  // row_ops.cpp
  void run(const Embed& op) override;
  void run(const AddNorm& op) override;
  void run(const RmsNorm& op) override;
  void run(const Gate& op) override;
  void run(const GatherRows& op) override;
  void run(const MergeRows& op) override;
  void run(const Combine& op) override;
  void run(const AcceptDrafts& op) override;
  void run(const WidenLogits& op) override;

  // mix_streams.cpp
  void run(const MixStreams& op) override;

  // mix_snapshots.cpp
  void run(const MixSnapshots& op) override;

  // low_rank.cpp
  void run(const AddLowRank& op) override;

  // gemms.cpp
  void run(const Linear& op) override;
  void run(const FeedForward& op) override;
  void run(const RunExperts& op) override;
  void run(const MlaAbsorb& op) override;
  void run(const MlaValues& op) override;

  // cache_stores.cpp
  void run(const MlaStore& op) override;
  void run(const QkSquares& op) override;
  void run(const QkNorm& op) override;
  void run(const GqaStore& op) override;
  void run(const WindowStore& op) override;
  void run(const IndexStore& op) override;

  // short_conv.cpp
  void run(const ShortConv& op) override;

  // delta_rule.cpp
  void run(const DeltaRule& op) override;

  // pool_keys.cpp
  void run(const PoolKeys& op) override;

  // index_select.cpp
  void run(const IndexSelect& op) override;

  // paged_attention.cpp
  void run(const MlaDecode& op) override;
  void run(const GqaAttention& op) override;
  void run(const WindowAttention& op) override;

  // mla_prefill.cpp
  void run(const MlaPrefill& op) override;

  // ngrams.cpp
  void run(const LookUpNgrams& op) override;
  void run(const AddNgrams& op) override;

  // routing.cpp
  void run(const Route& op) override;

  // sampling.cpp
  void run(const Sample& op) override;
  void run(const Logprobs& op) override;

 private:
  Context context_;
};

}  // namespace shoal::cpu
