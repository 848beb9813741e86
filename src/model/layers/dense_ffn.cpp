// One gated FFN for every token.

#include "model/layers/kinds.h"

namespace shoal {
namespace {

class DenseFfnSublayer final : public FfnSublayer {
 public:
  DenseFfnSublayer(const DenseFfnSpec& spec, const WeightDeclarer& weights)
      : weights_(
            weights.ffns(weights.model().names.dense_ffn, spec.width, weights.layout().dense_tp)) {}

  void declare_calls(const StepLimits& /*limits*/, Workload& workload) const override {
    add_call(workload.dense_ffns, weights_->shape());
  }

  LayerCoroutine run(const Pass& pass) const override {
    const FfnRows group = group_rows(pass);
    const Spread spread = pass.comm.layout().dense_tp > 1 ? Spread::kEveryRow : Spread::kShare;
    for (const FfnTile& tile : pass.comm.enter_ffn(spread, group)) {
      pass.ops.run(FeedForward{tile.in, weights_.get(), tile.out, tile.rounded});
    }
    pass.comm.leave_ffn(spread, group);
    co_return;
  }

 private:
  std::unique_ptr<Ffns> weights_;
};

}  // namespace

void check_split(const DenseFfnSpec& spec, SplitCheck& check) { check.dense_width(spec.width); }

std::unique_ptr<FfnSublayer> declare_sublayer(const DenseFfnSpec& spec,
                                              const WeightDeclarer& weights) {
  return std::make_unique<DenseFfnSublayer>(spec, weights);
}

}  // namespace shoal
