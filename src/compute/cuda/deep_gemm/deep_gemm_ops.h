#pragma once

#include <vector>

#include "compute/cuda/deep_gemm/glue.h"
#include "compute/cuda/deep_gemm/launcher.h"
#include "compute/cuda/deep_gemm/scratch.h"
#include "compute/cuda/packed_weights.h"
#include "compute/ops/index_ops.h"

namespace shoal::cuda::deep {

// The ops that DeepGEMM can run. It is for a GPU that is_built_for(), and loads the kernels.
class DeepGemmOps {
 public:
  DeepGemmOps(Queue& queue, const Workload& workload, const DeepGemmUse& use);

  bool takes(const Linear& op) const;
  bool takes(const FeedForward& op) const;
  bool takes(const RunExperts& op) const;
  bool takes(const IndexSelect& op) const;

  // These three take one pass of an op's rows.
  void run(const Linear& op);
  void run(const FeedForward& op);
  void run(const RunExperts& op);
  void run(const IndexSelect& op);

 private:
  // The experts' groups, or none for a dense GEMM.
  struct Groups {
    const GemmKernel* kernel = nullptr;
    int64_t count = 1;
    const int32_t* ends = nullptr;
    LiveRows live;
  };

  bool has_every_sm() const;
  const GemmKernel& dense_kernel(int64_t rows, int64_t n) const;
  Operand dense_input(const ConstActivations<2>& in, const RoundedRows& rounded, Operand room);
  void multiply(const Operand& in, const MatrixView& weights, const Groups& groups,
                View<BF16, 2> out);
  void run_gated(const Operand& in, const PackedFfns& ffns, const Groups& groups,
                 std::byte* scratch, View<BF16, 2> out);

  Queue& queue_;
  DeepGemmUse use_;
  MoeWorkload routing_;
  ScoreScratch scores_;
  Launcher launcher_;
  std::vector<GemmKernel> gemms_;  // Those for this GPU.
  std::vector<IndexKernels> indexers_;
};

}  // namespace shoal::cuda::deep
