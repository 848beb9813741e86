// A drafter's experts, where they are not as many as the model's. The ranks that would split a
// dense FFN each hold some of them, and their outputs are added as that FFN's would be.

#include <algorithm>

#include "model/layers/kinds.h"

namespace shoal {
namespace {

class OwnExpertsSublayer final : public FfnSublayer {
 public:
  OwnExpertsSublayer(const MoeSpec& spec, const WeightDeclarer& weights)
      : spec_(spec),
        ways_(weights.layout().dense_tp),
        adds_shared_(weights.layout().rank % ways_ == 0) {
    const TensorNames::Moe& names = weights.model().names.moe;
    const int64_t hidden = weights.model().hidden;
    const int64_t each = ceil_div(spec.own_experts, ways_);
    const int64_t first = weights.layout().rank % ways_ * each;
    std::vector<int32_t> held(
        each);  // Slots past the last expert hold the first, and get no token.
    std::vector<int32_t> slots(spec.own_experts, kNoSlot);
    for (int32_t slot = 0; slot < std::min(each, spec.own_experts - first); ++slot) {
      held[slot] = static_cast<int32_t>(first + slot);
      slots[first + slot] = slot;
    }
    router_ = weights.unquantized({{names.router, spec.own_experts}}, hidden);
    router_bias_ = weights.vector(names.router_bias, spec.own_experts);
    slot_of_expert_ = weights.constant_ids(slots);
    experts_ = weights.experts(held, hidden, spec.width, 1);
    shared_ = weights.ffn(names.shared, spec.shared_width, 1);
  }

  void declare_calls(const StepLimits& limits, Workload& workload) const override {
    add_fp32_call(workload, *router_);
    add_call(workload.dense_ffns, shared_->shape());
    add_call(workload.moe, {experts_->shape(), spec_.own_experts, spec_.own_top_k, limits.tokens, 0,
                            spec_.routing});
  }

  void declare_buffers(SharedBuffers& buffers) override {
    const int64_t tokens = buffers.limits().tokens;
    place(logits_, buffers.named("router logits"), {tokens, spec_.own_experts});
    place(slots_, buffers.named("expert slots"), {tokens, spec_.own_top_k});
    place(slot_weights_, buffers.named("expert weights"), {tokens, spec_.own_top_k});
    place(results_, buffers.sizing().activation_type(), buffers.named("expert rows"),
          {tokens, spec_.own_top_k, experts_->shape().hidden});
  }

  LayerCoroutine run(const Pass& pass) const override {
    const FfnRows group = group_rows(pass);
    const Spread spread = ways_ > 1 ? Spread::kEveryRow : Spread::kShare;
    for (const FfnTile& tile : pass.comm.enter_ffn(spread, group)) {
      const auto own = [&](const auto& all) { return all.rows(0, tile.count()); };
      pass.ops.run(Linear{tile.in, router_.get(), {}, own(logits_)});
      pass.ops.run(Route{tile.tokens, own(logits_), router_bias_, spec_.routing, slot_of_expert_,
                         own(slots_), own(slot_weights_)});
      if (adds_shared_) pass.ops.run(FeedForward{tile.in, shared_.get(), tile.out, tile.rounded});
      pass.ops.run(
          RunExperts{tile.in, own(slots_), experts_.get(), 0, own(results_), tile.rounded});
      pass.ops.run(Combine{own(results_), own(slots_), own(slot_weights_),
                           adds_shared_ ? tile.out : Activations<2>{}, tile.out});
    }
    pass.comm.leave_ffn(spread, group);
    co_return;
  }

 private:
  MoeSpec spec_;
  int64_t ways_;
  bool adds_shared_;

  std::unique_ptr<Matrix> router_;
  Vector router_bias_;
  View<const int32_t, 1> slot_of_expert_;
  std::unique_ptr<Ffns> experts_;
  std::unique_ptr<Ffns> shared_;

  View<float, 2> logits_;
  View<int32_t, 2> slots_;
  View<float, 2> slot_weights_;
  Activations<3> results_;
};

}  // namespace

std::unique_ptr<FfnSublayer> own_experts(const MoeSpec& spec, const WeightDeclarer& weights) {
  return std::make_unique<OwnExpertsSublayer>(spec, weights);
}

}  // namespace shoal
