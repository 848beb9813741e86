#pragma once

#include "compute/cuda/deep_gemm/deep_gemm_ops.h"
#include "compute/cuda/fa3/fa3_attention.h"
#include "compute/cuda/queue.h"
#include "compute/ops/ops.h"

namespace shoal::cuda {

// Labels each op, checks what its kernels assume, and hands it to them. An op whose output the
// next often reads is held back, so that one kernel can do both, with the same bits.
class CudaOps final : public Ops {
 public:
  explicit CudaOps(Queue& queue) : queue_(queue) {}

  void set_workload(const Workload& workload, bool fa3, const DeepGemmUse& deep_gemm);

  void run(const Embed& op) override;
  void run(const AddNorm& op) override;
  void run(const MixStreams& op) override;
  void run(const MixSnapshots& op) override;
  void run(const RmsNorm& op) override;
  void run(const Gate& op) override;
  void run(const Linear& linear) override;
  void run(const FeedForward& op) override;
  void run(const AddLowRank& op) override;
  void run(const GatherRows& op) override;
  void run(const MergeRows& op) override;

  void run(const MlaStore& op) override;
  void run(const MlaAbsorb& op) override;
  void run(const MlaDecode& op) override;
  void run(const MlaValues& op) override;
  void run(const MlaPrefill& op) override;
  void run(const QkSquares& op) override;
  void run(const QkNorm& op) override;
  void run(const GqaStore& op) override;
  void run(const GqaAttention& op) override;
  void run(const WindowStore& op) override;
  void run(const PoolKeys& op) override;
  void run(const WindowAttention& op) override;
  void run(const IndexStore& op) override;
  void run(const IndexSelect& op) override;
  void run(const ShortConv& op) override;
  void run(const DeltaRule& op) override;
  void run(const LookUpNgrams& op) override;
  void run(const AddNgrams& op) override;

  void run(const Route& op) override;
  void run(const RunExperts& op) override;
  void run(const Combine& op) override;

  void run(const Sample& op) override;
  void run(const Logprobs& op) override;
  void run(const AcceptDrafts& op) override;
  void run(const WidenLogits& op) override;

 private:
  // Null unless it takes `op`.
  deep::DeepGemmOps* deep_gemm_for(const auto& op) {
    return deep_gemm_ && deep_gemm_->takes(op) ? &*deep_gemm_ : nullptr;
  }

  Queue& queue_;
  MoeWorkload routing_{.routed_experts = 1, .top_k = 1};
  AttentionScratch attention_{Workload{}};
  IndexScratch index_{Workload{}};
  DeltaScratch delta_{Workload{}};
  std::optional<Fa3Attention> fa3_;
  std::optional<deep::DeepGemmOps> deep_gemm_;
};

}  // namespace shoal::cuda
