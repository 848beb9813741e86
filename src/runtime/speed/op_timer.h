#pragma once

#include "compute/ops/device.h"
#include "runtime/speed/routing.h"
#include "runtime/speed/timeline.h"

namespace shoal::speed {

// Adds the time that each op would take to a timeline, and computes nothing. Of an op's memory it
// reads only the sequences. An op whose kernel has no rate throws an Error.
class OpTimer final : public Ops, public ExchangeOps {
 public:
  explicit OpTimer(Timeline& timeline) : timeline_(timeline), rates_(timeline.rates) {}

  void run(const Embed& op) override;
  void run(const AddNorm& op) override;
  void run(const MixStreams& op) override;
  void run(const MixSnapshots& op) override;
  void run(const RmsNorm& op) override;
  void run(const Gate& op) override;
  void run(const Linear& op) override;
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

  void run(const SumParts& op) override;
  void run(const JoinColumns& op) override;
  void run(const PackMessages& op) override;
  void run(const RelayMessages& op) override;
  void run(const OpenMessages& op) override;
  void run(const CountSlots& op) override;
  void run(const StoreExperts& op) override;

 private:
  // Some calls of one kernel.
  struct Work {
    double seconds = 0;  // Without their latency.
    double bytes = 0;    // The least that they read and write.
  };

  struct Gemm {
    WeightFormat format;
    int64_t weights;
    double rows;
    int64_t row_values;  // Of its inputs and outputs.
    double row_bytes;    // Those that reach memory.
    int64_t launches = 1;
    std::optional<double> bytes_a_weight;  // The mean, if its parts may differ in format.
  };

  // Layers are mostly alike, so the last RunExperts is often the next.
  struct ExpertMemo {
    ExpertDraw draw;
    FfnShape shape;
    Work work;
  };

  static Work work_of(const Gemm& call, const KernelRate& rate);
  static Gemm gemm_of(const FfnShape& shape, double rows, DType type);
  template <class In, class Out>
  static Gemm gemm_of(WeightFormat format, int64_t weights, const In& in, const Out& out);

  const KernelRate& kernel(const std::string& name) const;
  const KernelRate& gemm_rate(WeightFormat format);
  const KernelRate& attention_rate(AttentionKind kind, const KvLayer& cache);

  // Of the busiest holder of `held` experts, where each rank has so many holders.
  Work expert_work(const RunExperts& op, int64_t held, int64_t holders, const KernelRate& rate,
                   ExpertMemo& last) const;
  void spend(Part part, double latency_seconds, const Work& work);
  void row_op(double bytes) { timeline_.row_op(bytes); }
  void gemm(Part part, const Gemm& call);
  template <class Op>
  void attend_to_all(const Op& op, AttentionKind kind, int64_t kv_heads);
  template <class Op, class Keys>
  void attend_to_some(const Op& op, const KvLayer& cache, const Keys& keys_at);

  Timeline& timeline_;
  const Rates& rates_;
  std::map<WeightFormat, const KernelRate*> gemm_rates_;
  std::map<std::pair<AttentionKind, bool>, const KernelRate*> attention_rates_;
  ExpertMemo gpu_experts_;
  ExpertMemo host_experts_;
};

}  // namespace shoal::speed
