#include "model/decoder.h"

#include <utility>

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
  pass.ops.run(Embed{pass.tokens, pass.tables.sampled_by_seat, weights_.embedding.get(),
                     pass.kv.tokens, pass.live(pass.space.residual)});
  run_layers({0, model_.layers}, weights_.final_gain, pass);
}

void Decoder::run_layers(Range layers, const Vector& final_gain, const Pass& pass) const {
  const auto residual = pass.live(pass.space.residual);
  const auto normed = pass.live(pass.space.normed);
  const auto delta = pass.live(pass.space.delta);
  const auto add_and_norm = [&](const ConstActivations<2>& added, const Vector& gain) {
    pass.ops.run(AddNorm{residual, added, gain, model_.norm_epsilon, normed});
  };

  pass.comm.begin(pass.tokens);
  for (int64_t i = layers.first; layers.holds(i); ++i) {
    const LayerWeights& layer = weights_.layers[i];
    add_and_norm(i == layers.first ? Activations<2>{} : delta, layer.attention_gain);
    attend(model_, layer.attention, pass.kv.layers[i], pass);
    add_and_norm(delta, layer.ffn_gain);
    feed_forward(layer, pass);
  }
  add_and_norm(delta, final_gain);
}

void Decoder::feed_forward(const LayerWeights& layer, const Pass& pass) const {
  const Layout& layout = pass.comm.layout();
  const FfnRows group{pass.tokens, pass.live(pass.space.normed), pass.live(pass.space.delta)};
  const Spread spread = layer.dense ? (layout.dense_tp > 1 ? Spread::kEveryRow : Spread::kShare)
                        : layout.exchange == ExpertExchange::kGather ? Spread::kEveryRow
                                                                     : Spread::kDispatch;
  const Ffns* shared = layer.moe.shared.get();
  if (shared != nullptr && spread == Spread::kEveryRow && layout.shared_expert_tp < layout.ranks) {
    // It is whole on every rank, so it stays out of their sum. This norm's output is not read.
    pass.ops.run(FeedForward{group.in, std::exchange(shared, nullptr), group.out});
    pass.ops.run(AddNorm{pass.live(pass.space.residual), group.out, layer.ffn_gain,
                         model_.norm_epsilon, group.out});
  }
  for (const FfnTile& tile : pass.comm.enter_ffn(spread, group)) {
    if (layer.dense) {
      pass.ops.run(FeedForward{tile.in, layer.dense.get(), tile.out});
    } else {
      route(layer.moe, shared, tile, pass);
      run_experts(layer.moe, pass);
      combine(shared, tile, pass);
    }
  }
  pass.comm.leave_ffn(spread, group);
}

void Decoder::route(const MoeWeights& weights, const Ffns* shared, const FfnTile& tile,
                    const Pass& pass) const {
  const Workspace& space = pass.space;
  const int64_t rows = tile.count();
  const auto logits = space.router_logits.rows(0, rows);
  const auto slots = space.expert_slots.rows(0, rows);
  if (rows > 0) {
    pass.ops.run(Linear{tile.in, weights.router.get(), {}, logits});
    pass.ops.run(Route{tile.tokens, logits, weights.router_bias, routing_,
                       pass.tables.slot_of_expert, slots, space.expert_weights.rows(0, rows)});
  }
  pass.comm.start_dispatch(tile, slots, space.expert_rows.rows(0, rows));
  if (shared != nullptr && rows > 0) pass.ops.run(FeedForward{tile.in, shared, tile.out});
}

void Decoder::run_experts(const MoeWeights& weights, const Pass& pass) {
  const ExpertWork work = pass.comm.wait_dispatch();
  const auto first_slot = static_cast<int32_t>(pass.comm.layout().slots().first);
  pass.ops.run(
      RunExperts{work.in, work.slots, weights.experts.get(), first_slot, work.out, work.in_scales});
  pass.comm.start_return();
}

void Decoder::combine(const Ffns* shared, const FfnTile& tile, const Pass& pass) {
  const ExpertResults results = pass.comm.wait_return();
  const int64_t rows = tile.count();
  if (rows == 0) return;
  pass.ops.run(Combine{results.rows, pass.space.expert_slots.rows(0, rows),
                       pass.space.expert_weights.rows(0, rows),
                       shared != nullptr ? tile.out : Activations<2>{}, tile.out, results.places});
}

void Decoder::logits(Ops& ops, Comm& comm, const Workspace& space,
                     View<const int32_t, 1> token_rows, std::span<const int64_t> group_rows) const {
  const int64_t rows = token_rows.shape[0];
  const auto input = space.head_input.rows(0, rows);
  const auto logits = space.logits.rows(0, rows);
  if (rows > 0) ops.run(GatherRows{space.normed, token_rows, input});
  const auto [in, out] = comm.enter_head(input, logits, group_rows);
  if (in.shape[0] > 0) ops.run(Linear{in, weights_.head.get(), {}, out});
  comm.leave_head(logits, group_rows);
}

}  // namespace shoal
