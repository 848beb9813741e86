#include "model/layers/residual.h"

#include <cmath>

namespace shoal {
namespace {

HyperConnection declare_connection(const WeightDeclarer& weights, const std::string& name,
                                   bool is_last) {
  const StreamsConfig& streams = *weights.model().streams;
  const int64_t width = weights.model().residual_width();
  const int64_t count = streams.count;
  // The sigmoid of this base is 1 / count. Delayed reads take no weights from it.
  if (is_last && (streams.end_in_mean || streams.delay_reads)) {
    return {{weights.constant(0, count * width).data, {count, width}},
            weights.constant(-std::log(static_cast<float>(count - 1)), count),
            weights.constant(0, 1)};
  }
  const int64_t logits = is_last ? count : count * (count + 2);
  return {weights.floats(name + "fn", logits, width), weights.vector(name + "base", logits),
          weights.vector(name + "scale", is_last ? 1 : 3), streams.epsilon, streams.rounds};
}

}  // namespace

ResidualNorm::ResidualNorm(const WeightDeclarer& weights, const std::string& norm, Before before)
    : gain_(weights.gain(norm, weights.model().hidden)), epsilon_(weights.model().norm_epsilon) {
  const ModelConfig& model = weights.model();
  const TensorNames::Connections& names = model.names.connections;
  const std::string& name = before == Before::kAttention ? names.attention
                            : before == Before::kFfn     ? names.ffn
                                                         : names.last;
  const int64_t layer = weights.layer();
  if (layer < model.layer_count() ? model.streams.has_value() : model.mtp_has_streams()) {
    connection_ = declare_connection(weights, name, before == Before::kHead);
    starts_ = before == Before::kAttention && (layer == 0 || layer == model.layer_count());
  } else if (model.snapshot_period > 0) {
    const int64_t started =
        before == Before::kHead ? model.layer_count() : layer + (before == Before::kFfn ? 1 : 0);
    snapshots_ = {weights.gain(name + "norm", model.hidden),
                  weights.vector(name + "proj.weight", model.hidden),
                  model.snapshots_before(started),
                  before == Before::kAttention && layer % model.snapshot_period == 0};
  }
}

void ResidualNorm::run(const Pass& pass, const Addends& addends,
                       const Activations<2>& feature) const {
  const Workspace& space = pass.space;
  const auto residual = pass.live(space.residual);
  const auto normed = pass.live(space.normed);
  const RoundedRows rounded = pass.live(space.rounded);
  if (snapshots_) {
    pass.ops.run(MixSnapshots{residual, addends.delta, addends.apart, pass.live(space.snapshots),
                              snapshots_->count, snapshots_->sets_aside, snapshots_->score_gain,
                              snapshots_->score_weight, gain_, epsilon_, normed, rounded, feature});
    return;
  }
  if (connection_) {
    pass.ops.run(MixStreams{residual, addends.delta, addends.apart, addends.mixes,
                            pass.live(space.coefficients), *connection_, gain_, epsilon_, normed,
                            rounded, pass.live(space.reads), starts_});
  } else {
    pass.ops.run(AddNorm{residual, addends.delta, gain_, epsilon_, normed, rounded});
    if (addends.apart.data != nullptr)
      pass.ops.run(AddNorm{residual, addends.apart, gain_, epsilon_, normed, rounded});
  }
  if (feature.data != nullptr) pass.ops.run(MergeRows{residual, feature});
}

}  // namespace shoal
