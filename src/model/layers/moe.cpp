// Routed experts, and any shared expert.

#include <algorithm>

#include "model/layers/kinds.h"

namespace shoal {
namespace {

class MoeSublayer final : public FfnSublayer {
 public:
  MoeSublayer(const MoeSpec& spec, const WeightDeclarer& weights)
      : routing_(spec.routing),
        moe_(*weights.model().moe),
        layer_(weights.layer()),
        hidden_(weights.model().hidden),
        ranks_(weights.layout().ranks),
        choices_(choices_per_rank(weights.layout(), moe_.top_k)),
        gathers_(weights.layout().exchange == ExpertExchange::kGather) {
    const TensorNames::Moe& names = weights.model().names.moe;
    const Layout& layout = weights.layout();
    router_ = weights.unquantized({{names.router, moe_.experts}}, hidden_);
    if (spec.router_bias) router_bias_ = weights.vector(names.router_bias, moe_.experts);
    if (spec.routes_by_token) {
      experts_of_token_ =
          weights.ids(names.experts_of_token, weights.model().vocab, moe_.top_k, moe_.experts);
    }
    const balance::Placement placement = layout.placement_of(layer_, moe_.experts);
    const auto own = placement.begin() + layout.slots().first;
    experts_ = weights.ffns(names.experts, spec.width, layout.expert_tp, spec.limit,
                            {own, own + layout.experts_per_rank});
    if (spec.shared_width == 0) return;
    const bool splits = gathers_ && weights.model().quantization.splits(spec.shared_width, ranks_);
    shared_ = weights.ffns(names.shared, spec.shared_width, splits ? ranks_ : 1, spec.limit);
    shared_stays_apart_ = gathers_ && !splits;
  }

  const Ffns* experts() const override { return experts_.get(); }

  void declare_calls(const StepLimits& limits, Workload& workload) const override {
    add_call(workload.matrices, router_->shape());
    if (shared_) add_call(workload.dense_ffns, shared_->shape());
    const int64_t arriving = ranks_ * limits.round_tokens();
    add_call(workload.moe,
             {experts_->shape(), moe_.experts, moe_.top_k, std::max(limits.tokens, arriving),
              arriving * choices_, routing_, experts_of_token_.shape[0] > 0});
  }

  void declare_buffers(SharedBuffers& buffers) override {
    const int64_t tokens = buffers.limits().tokens;
    place(logits_, buffers.named("router logits"), {tokens, moe_.experts});
    place(slots_, buffers.named("expert slots"), {tokens, moe_.top_k});
    place(slot_weights_, buffers.named("expert weights"), {tokens, moe_.top_k});
    if (shared_stays_apart_) shared_rows_ = buffers.rows("shared expert rows", hidden_);
    if (!gathers_) return;
    place(results_, buffers.sizing().activation_type(), buffers.named("expert rows"),
          {tokens, moe_.top_k, hidden_});
  }

  LayerCoroutine run(const Pass& pass) const override {
    const FfnRows group = group_rows(pass);
    const Spread spread = gathers_ ? Spread::kEveryRow : Spread::kDispatch;
    if (shared_stays_apart_) {
      pass.ops.run(FeedForward{group.in, shared_.get(), apart(pass), group.rounded});
    }
    for (const FfnTile& tile : pass.comm.enter_ffn(spread, group)) {
      route(pass, tile);
      co_await LayerCoroutine::Pause{};
      run_experts(pass);
      co_await LayerCoroutine::Pause{};
      combine(pass, tile);
    }
    pass.comm.leave_ffn(spread, group);
  }

  Activations<2> apart(const Pass& pass) const override { return pass.live(shared_rows_); }

 private:
  bool combines_shared() const { return shared_ && !shared_stays_apart_; }

  void route(const Pass& pass, const FfnTile& tile) const {
    const int64_t rows = tile.count();
    const auto logits = logits_.rows(0, rows);
    const auto slots = pass.lasting(slots_).rows(0, rows);
    if (rows > 0) {
      pass.ops.run(Linear{tile.in, router_.get(), {}, logits});
      pass.ops.run(Route{tile.tokens, logits, router_bias_, routing_,
                         pass.tables.slot_of_expert[layer_], slots,
                         pass.lasting(slot_weights_).rows(0, rows), experts_of_token_});
    }
    pass.comm.start_dispatch(tile, slots, results_.rows(0, rows));
    if (combines_shared() && rows > 0) {
      pass.ops.run(FeedForward{tile.in, shared_.get(), tile.out, tile.rounded});
    }
  }

  void run_experts(const Pass& pass) const {
    const ExpertWork work = pass.comm.wait_dispatch(pass.tables.slot_tokens[layer_]);
    const auto first_slot = static_cast<int32_t>(pass.comm.layout().slots().first);
    pass.ops.run(RunExperts{work.in, work.slots, experts_.get(), first_slot, work.out, work.rounded,
                            work.in_rows});
    pass.comm.start_return();
  }

  void combine(const Pass& pass, const FfnTile& tile) const {
    const ExpertResults results = pass.comm.wait_return();
    const int64_t rows = tile.count();
    if (rows == 0) return;
    pass.ops.run(Combine{
        results.rows, pass.lasting(slots_).rows(0, rows), pass.lasting(slot_weights_).rows(0, rows),
        combines_shared() ? tile.out : Activations<2>{}, tile.out, results.places});
  }

  RoutingRule routing_;
  MoeConfig moe_;
  int64_t layer_;
  int64_t hidden_;
  int64_t ranks_;
  int64_t choices_;  // The most that a token can have on this rank.
  bool gathers_;
  bool shared_stays_apart_ = false;

  std::unique_ptr<Matrix> router_;
  Vector router_bias_;
  View<const int32_t, 2> experts_of_token_;
  std::unique_ptr<Ffns> experts_;
  std::unique_ptr<Ffns> shared_;

  Activations<2> shared_rows_;  // Null unless it stays apart.
  View<float, 2> logits_;
  View<int32_t, 2> slots_;
  View<float, 2> slot_weights_;
  Activations<3> results_;  // [tokens, top_k, hidden], unless tokens are dispatched
};

}  // namespace

void check_split(const MoeSpec& spec, SplitCheck& check) { check.expert_width(spec.width); }

std::unique_ptr<FfnSublayer> declare_sublayer(const MoeSpec& spec, const WeightDeclarer& weights) {
  return std::make_unique<MoeSublayer>(spec, weights);
}

}  // namespace shoal
