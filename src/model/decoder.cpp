#include "model/decoder.h"

#include "model/attention.h"

namespace shoal {
namespace {

RoutingRule routing_rule(const MoeConfig& moe) {
  return {.scoring = moe.sigmoid ? Scoring::kSigmoid : Scoring::kSoftmax,
          .groups = static_cast<int32_t>(moe.groups),
          .kept_groups = static_cast<int32_t>(moe.kept_groups),
          .group_score =
              moe.method == MoeConfig::Method::kNoAuxTc ? GroupScore::kTopTwoSum : GroupScore::kMax,
          .normalize = moe.normalize,
          .scale = static_cast<float>(moe.scale)};
}

}  // namespace

Decoder::Decoder(ModelConfig model, ModelWeights weights)
    : model_(std::move(model)),
      weights_(std::move(weights)),
      routing_(model_.moe ? routing_rule(*model_.moe) : RoutingRule{}) {}

void Decoder::forward(const Pass& pass) const {
  const auto residual = pass.live(pass.space.residual);
  const auto normed = pass.live(pass.space.normed);
  const auto delta = pass.live(pass.space.delta);
  const auto add_and_norm = [&](const ConstActivations<2>& added, const Vector& gain) {
    pass.ops.run(AddNorm{residual, added, gain, model_.norm_epsilon, normed});
  };

  pass.ops.run(Embed{pass.tokens, pass.tables.sampled_by_seat, weights_.embedding.get(),
                     pass.kv.tokens, residual});
  for (int64_t i = 0; i < model_.layers; ++i) {
    const LayerWeights& layer = weights_.layers[i];
    add_and_norm(i == 0 ? Activations<2>{} : delta, layer.attention_gain);
    attend(model_, layer.attention, pass.kv.layers[i], pass);
    add_and_norm(delta, layer.ffn_gain);
    if (layer.dense) {
      pass.ops.run(FeedForward{normed, layer.dense.get(), delta});
      pass.comm.sum(SplitPart::kDenseFfn, delta);
    } else {
      route(layer.moe, pass);
      run_experts(layer.moe, pass);
      combine(layer.moe, pass);
    }
  }
  add_and_norm(delta, weights_.final_gain);
}

void Decoder::route(const MoeWeights& weights, const Pass& pass) const {
  const Workspace& space = pass.space;
  const auto normed = pass.live(space.normed);
  const auto logits = pass.live(space.router_logits);
  const auto slots = pass.live(space.expert_slots);
  pass.ops.run(Linear{normed, weights.router.get(), {}, logits});
  pass.ops.run(Route{pass.tokens, logits, weights.router_bias, routing_, pass.tables.slot_of_expert,
                     slots, pass.live(space.expert_weights)});
  pass.comm.start_dispatch({normed, slots, pass.live(space.expert_rows)});
  if (weights.shared) {
    pass.ops.run(FeedForward{normed, weights.shared.get(), pass.live(space.delta)});
  }
}

void Decoder::run_experts(const MoeWeights& weights, const Pass& pass) {
  const ExpertWork work = pass.comm.wait_dispatch();
  pass.ops.run(RunExperts{work.in, work.slots, weights.experts.get(), 0, work.out});
  pass.comm.start_return();
}

void Decoder::combine(const MoeWeights& weights, const Pass& pass) {
  const Workspace& space = pass.space;
  const auto delta = pass.live(space.delta);
  pass.comm.wait_return();
  pass.ops.run(Combine{pass.live(space.expert_rows), pass.live(space.expert_slots),
                       pass.live(space.expert_weights), weights.shared ? delta : Activations<2>{},
                       delta});
}

void Decoder::logits(Ops& ops, const Workspace& space, View<const int32_t, 1> token_rows) const {
  const auto input = space.head_input.rows(0, token_rows.shape[0]);
  ops.run(GatherRows{space.normed, token_rows, input});
  ops.run(Linear{input, weights_.head.get(), {}, space.logits.rows(0, token_rows.shape[0])});
}

}  // namespace shoal
