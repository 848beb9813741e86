// One gated FFN for every token.

#include "model/layers/kinds.h"

namespace shoal {
namespace {

class DenseFfnSublayer final : public FfnSublayer {
 public:
  DenseFfnSublayer(std::unique_ptr<Ffns> weights, int64_t ways)
      : weights_(std::move(weights)), spread_(ways > 1 ? Spread::kEveryRow : Spread::kShare) {}

  void declare_calls(const StepLimits& /*limits*/, Workload& workload) const override {
    add_call(workload.dense_ffns, weights_->shape());
  }

  LayerCoroutine run(const Pass& pass) const override {
    const FfnRows group = group_rows(pass);
    for (const FfnTile& tile : pass.comm.enter_ffn(spread_, group)) {
      pass.apply(FeedForward{tile.in, weights_.get(), tile.out, tile.rounded}, tile.tokens);
    }
    pass.comm.leave_ffn(spread_, group);
    co_return;
  }

 private:
  std::unique_ptr<Ffns> weights_;
  Spread spread_;
};

}  // namespace

void check_split(const DenseFfnSpec& spec, SplitCheck& check) { check.dense_width(spec.width); }

std::unique_ptr<FfnSublayer> declare_sublayer(const DenseFfnSpec& spec,
                                              const WeightDeclarer& weights) {
  const int64_t ways = weights.layout().dense_tp;
  return dense_ffn(weights.ffn(weights.model().names.dense_ffn, spec.width, ways), ways);
}

std::unique_ptr<FfnSublayer> dense_ffn(std::unique_ptr<Ffns> weights, int64_t ways) {
  return std::make_unique<DenseFfnSublayer>(std::move(weights), ways);
}

}  // namespace shoal
