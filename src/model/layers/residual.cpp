#include "model/layers/residual.h"

namespace shoal {

ResidualNorm::ResidualNorm(const WeightDeclarer& weights, const std::string& norm,
                           const std::string& connection, bool is_last)
    : gain_(weights.gain(norm, weights.model().hidden)), epsilon_(weights.model().norm_epsilon) {
  const ModelConfig& model = weights.model();
  if (!model.streams) return;
  const int64_t count = model.streams->count;
  const int64_t logits = is_last ? count : count * (count + 2);
  connection_ = {weights.floats(connection + "fn", logits, model.residual_width()),
                 weights.vector(connection + "base", logits),
                 weights.vector(connection + "scale", is_last ? 1 : 3), model.streams->epsilon,
                 model.streams->rounds};
}

void ResidualNorm::run(const Pass& pass, const Addends& addends) const {
  const Workspace& space = pass.space;
  const auto residual = pass.live(space.residual);
  const auto normed = pass.live(space.normed);
  const RoundedRows rounded = pass.live(space.rounded);
  if (connection_) {
    pass.ops.run(MixStreams{residual, addends.delta, addends.apart, addends.mixes,
                            pass.live(space.coefficients), *connection_, gain_, epsilon_, normed,
                            rounded});
    return;
  }
  pass.ops.run(AddNorm{residual, addends.delta, gain_, epsilon_, normed, rounded});
  if (addends.apart.data == nullptr) return;
  pass.ops.run(AddNorm{residual, addends.apart, gain_, epsilon_, normed, rounded});
}

}  // namespace shoal
