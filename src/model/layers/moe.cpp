// Routed experts, and any shared expert.

#include <algorithm>

#include "model/layers/kinds.h"

namespace shoal {
namespace {

// A pass of experts has room for so many tokens that each have all that they can on this rank. That
// is enough rows for an expert to hide the reading of its weights.
constexpr int64_t kPassTokens = 8192;

// Under an all-reduce, ranks share the shared expert's width if it divides.
int64_t shared_ways(const MoeSpec& spec, const WeightDeclarer& weights) {
  const Layout& layout = weights.layout();
  const bool splits = layout.exchange == ExpertExchange::kGather &&
                      weights.model().quantization.splits(spec.shared_width, layout.ranks);
  return splits ? layout.ranks : 1;
}

class MoeSublayer final : public FfnSublayer {
 public:
  // With latent rows, it has no shared expert, and leaves the experts' sum at that width.
  MoeSublayer(const MoeSpec& spec, const WeightDeclarer& weights)
      : routing_(spec.routing),
        moe_(*weights.model().moe),
        layer_(weights.layer()),
        hidden_(weights.model().hidden),
        row_width_(spec.latent > 0 ? spec.latent : hidden_),
        ranks_(weights.layout().ranks),
        choices_(std::min(moe_.top_k, weights.layout().experts_per_rank)),
        gathers_(weights.layout().exchange == ExpertExchange::kGather) {
    const TensorNames::Moe& names = weights.model().names.moe;
    const Layout& layout = weights.layout();
    if (layer_ < weights.model().layer_count())
      place_in_stage_ = layer_ - layout.layers_of(layout.stage, weights.model()).first;
    router_ = weights.unquantized({{names.router, moe_.experts}}, hidden_);
    if (spec.router_bias) router_bias_ = weights.vector(names.router_bias, moe_.experts);
    if (spec.routes_by_token) {
      experts_of_token_ =
          weights.ids(names.experts_of_token, weights.model().vocab, moe_.top_k, moe_.experts);
    }
    const balance::Placement placement = layout.placement_of(layer_, moe_.experts);
    const auto own = placement.begin() + layout.slots().first;
    experts_ = weights.experts({own, own + layout.experts_per_rank}, row_width_, spec.width,
                               layout.expert_tp);
    if (spec.latent > 0) down_ = weights.unquantized({{names.latent_down, spec.latent}}, hidden_);
    if (spec.latent > 0 || spec.shared_width == 0) return;
    shared_ = weights.ffn(names.shared, spec.shared_width, shared_ways(spec, weights));
    shared_stays_apart_ = gathers_ && shared_ways(spec, weights) < ranks_;
    if (spec.shared_gate) shared_gate_ = weights.unquantized({{names.shared_gate, 1}}, hidden_);
  }

  const Ffns* experts() const override { return experts_.get(); }

  void declare_calls(const StepLimits& limits, Workload& workload) const override {
    add_fp32_call(workload, *router_);
    if (down_) add_call(workload.matrices, down_->shape());
    if (shared_gate_) {
      add_fp32_call(workload, *shared_gate_);
      add_call(workload.gates, {1, hidden_, GateFunction::kSigmoid, false, /*one_gate=*/true});
    }
    if (shared_) add_call(workload.dense_ffns, shared_->shape());
    // A pass takes a low-latency or deterministic round whole, and else one rank's part or more.
    const int64_t normal = ranks_ * limits.normal_tokens;
    const int64_t arriving =
        std::max({ranks_ * limits.low_latency_tokens, limits.normal_tokens,
                  workload.deterministic ? normal : std::min(normal, kPassTokens)});
    add_call(workload.moe,
             {experts_->shape(), moe_.experts, moe_.top_k, std::max(limits.tokens, arriving),
              arriving * choices_, routing_, experts_of_token_.shape[0] > 0});
  }

  void declare_buffers(SharedBuffers& buffers) override {
    const int64_t tokens = buffers.limits().tokens;
    place(logits_, buffers.named("router logits"), {tokens, moe_.experts});
    place(slots_, buffers.named("expert slots"), {tokens, moe_.top_k});
    place(slot_weights_, buffers.named("expert weights"), {tokens, moe_.top_k});
    if (buffers.limits().records_experts && place_in_stage_ >= 0)
      place(chosen_, buffers.named("chosen experts"), {tokens, moe_.top_k});
    if (shared_stays_apart_) shared_rows_ = buffers.rows("shared expert rows", hidden_);
    if (shared_gate_) place(shared_logits_, buffers.named("shared expert gate"), {tokens, 1});
    if (down_) latent_ = buffers.rows("latent rows", row_width_);
    if (!gathers_) return;
    place(results_, buffers.sizing().activation_type(), buffers.named("expert rows"),
          {tokens, moe_.top_k, row_width_});
  }

  LayerCoroutine run(const Pass& pass) const override { return run(pass, group_rows(pass)); }

  LayerCoroutine run(const Pass& pass, FfnRows group) const {
    const Spread spread = gathers_ ? Spread::kEveryRow : Spread::kDispatch;
    if (shared_stays_apart_) run_shared(pass, group, apart(pass));
    const View<int32_t, 2> chosen = pass.lasting(chosen_);
    const bool records = chosen.data != nullptr;
    for (const FfnTile& tile : pass.comm.enter_ffn(spread, group)) {
      const auto slots = pass.lasting(slots_).rows(0, tile.count());
      const auto weights = pass.lasting(slot_weights_).rows(0, tile.count());
      const Activations<2> shared = combines_shared() ? tile.out : Activations<2>{};
      const int64_t first = gathers_ ? 0 : tile.tokens.data - group.tokens.data;
      const auto experts = records ? chosen.rows(first, tile.count()) : chosen;
      const FfnTile routed = route(pass, tile, slots, weights, experts);
      if (records && gathers_) record(pass, spread, tile.tokens, experts);
      const RowAdapters adapters = pass.tables.adapters.of(tile.tokens);
      const Activations<3> results = results_.rows(0, gathers_ ? tile.count() : 0);
      if (gathers_) {
        run_experts(pass, {routed.in, slots, nullptr, 0, results, routed.rounded}, adapters);
      } else {
        pass.comm.dispatch(routed, slots, weights, adapters);
      }
      // Meanwhile tokens travel, or the CPU runs offloaded experts.
      if (combines_shared() && tile.count() > 0) run_shared(pass, tile, tile.out);
      if (gathers_) {
        pass.ops.run(Combine{results, slots, weights, shared, tile.out});
        continue;
      }
      co_await LayerCoroutine::Pause{};
      pass.comm.serve([&](const RunExperts& op) { run_experts(pass, op, op.taps.adapters); });
      co_await LayerCoroutine::Pause{};
      pass.comm.combine(shared, tile.out);
    }
    pass.comm.leave_ffn(spread, group);
    if (records && !gathers_) record(pass, spread, group.tokens, chosen.rows(0, group.count()));
  }

  Activations<2> apart(const Pass& pass) const override { return pass.live(shared_rows_); }

 private:
  bool combines_shared() const { return shared_ && !shared_stays_apart_; }

  // Gives the rows that the experts take.
  FfnTile route(const Pass& pass, const FfnTile& tile, View<int32_t, 2> slots,
                View<float, 2> weights, View<int32_t, 2> experts) const {
    const int64_t rows = tile.count();
    const auto logits = logits_.rows(0, rows);
    if (rows > 0) {
      pass.apply(Linear{tile.in, router_.get(), {}, logits}, tile.tokens);
      pass.ops.run(Route{tile.tokens, logits, router_bias_, routing_,
                         pass.tables.slot_of_expert[layer_], slots, weights, experts_of_token_,
                         experts});
    }
    FfnTile sent = tile;
    if (down_) {
      sent.in = latent_.rows(0, rows);
      sent.rounded = {};
      if (rows > 0) pass.apply(Linear{tile.in, down_.get(), {}, sent.in}, tile.tokens);
    }
    return sent;
  }

  void record(const Pass& pass, Spread spread, View<const StepToken, 1> tokens,
              View<int32_t, 2> experts) const {
    const View<int32_t, 3>& all = pass.kv.experts;
    pass.comm.record_experts(spread, tokens, experts,
                             {all.data + place_in_stage_ * moe_.top_k,
                              Extents<2>{{all.shape[0], moe_.top_k}, {all.stride[0], 1}}});
  }

  void run_shared(const Pass& pass, const FfnRows& rows, const Activations<2>& out) const {
    pass.apply(FeedForward{rows.in, shared_.get(), out, rows.rounded}, rows.tokens);
    if (!shared_gate_) return;
    const Activations<2> logits = shared_logits_.rows(0, rows.count());
    pass.apply(Linear{rows.in, shared_gate_.get(), {}, logits}, rows.tokens);
    pass.ops.run(Gate{out.split_heads(1), logits.split_heads(1), GateFunction::kSigmoid});
  }

  void run_experts(const Pass& pass, RunExperts op, RowAdapters adapters) const {
    op.weights = experts_.get();
    op.first_slot = static_cast<int32_t>(pass.comm.layout().slots().first);
    pass.comm.count_load(op.slots, pass.tables.slot_tokens[layer_]);
    pass.tables.adapters.run(pass.ops, adapters, op);
  }

  RoutingRule routing_;
  MoeConfig moe_;
  int64_t layer_;
  int64_t place_in_stage_ = -1;  // A drafter's layer has none.
  int64_t hidden_;
  int64_t row_width_;  // Of routed experts.
  int64_t ranks_;
  int64_t choices_;  // The most that a token can have on this rank.
  bool gathers_;
  bool shared_stays_apart_ = false;

  std::unique_ptr<Matrix> router_;
  Vector router_bias_;
  View<const int32_t, 2> experts_of_token_;
  std::unique_ptr<Ffns> experts_;
  std::unique_ptr<Matrix> down_;  // To latent rows.
  std::unique_ptr<Ffns> shared_;
  std::unique_ptr<Matrix> shared_gate_;

  Activations<2> shared_rows_;  // Null unless it stays apart.
  View<float, 2> shared_logits_;
  Activations<2> latent_;
  View<float, 2> logits_;
  View<int32_t, 2> slots_;
  View<float, 2> slot_weights_;
  View<int32_t, 2> chosen_;  // Null unless its experts are recorded.
  Activations<3> results_;   // [tokens, top_k, row width], unless tokens are dispatched
};

// Routed experts on latent rows. Their norm needs every rank's part of the sum, so what comes of it
// stays apart, and the shared expert is a dense FFN beside it.
class LatentMoeSublayer final : public FfnSublayer {
 public:
  LatentMoeSublayer(const MoeSpec& spec, const WeightDeclarer& weights)
      : routed_(spec, weights), epsilon_(weights.model().norm_epsilon) {
    const TensorNames::Moe& names = weights.model().names.moe;
    const int64_t ways = shared_ways(spec, weights);
    gain_ = weights.gain(names.latent_norm, spec.latent);
    up_ = weights.unquantized({{names.latent_up, weights.model().hidden}}, spec.latent);
    shared_ = dense_ffn(weights.ffn(names.shared, spec.shared_width, ways), ways);
  }

  const Ffns* experts() const override { return routed_.experts(); }

  void declare_calls(const StepLimits& limits, Workload& workload) const override {
    routed_.declare_calls(limits, workload);
    shared_->declare_calls(limits, workload);
    add_call(workload.norms, {1, gain_.shape[0]});
    add_call(workload.matrices, up_->shape());
  }

  void declare_buffers(SharedBuffers& buffers) override {
    routed_.declare_buffers(buffers);
    sums_ = buffers.rows("latent sums", gain_.shape[0]);
    widened_ = buffers.rows("shared expert rows", up_->shape().rows());
  }

  LayerCoroutine run(const Pass& pass) const override {
    FfnRows group = group_rows(pass);
    group.out = pass.live(pass.lasting(sums_));
    for (LayerCoroutine routed = routed_.run(pass, group); routed.advance();)
      co_await LayerCoroutine::Pause{};
    shared_->run(pass).finish();
    pass.ops.run(RmsNorm{group.out.split_heads(1), gain_, epsilon_});
    pass.apply(Linear{group.out, up_.get(), {}, apart(pass)});
  }

  Activations<2> apart(const Pass& pass) const override { return pass.live(widened_); }

 private:
  MoeSublayer routed_;
  float epsilon_;
  Vector gain_;
  std::unique_ptr<Matrix> up_;
  std::unique_ptr<FfnSublayer> shared_;

  Activations<2> sums_;
  Activations<2> widened_;
};

}  // namespace

void check_split(const MoeSpec& spec, SplitCheck& check) {
  if (spec.own_experts == 0) check.expert_width(spec.width);
}

std::unique_ptr<FfnSublayer> declare_sublayer(const MoeSpec& spec, const WeightDeclarer& weights) {
  if (spec.own_experts > 0) return own_experts(spec, weights);
  if (spec.latent == 0) return std::make_unique<MoeSublayer>(spec, weights);
  SHOAL_CHECK(spec.shared_width > 0 && !spec.shared_gate);
  return std::make_unique<LatentMoeSublayer>(spec, weights);
}

}  // namespace shoal
