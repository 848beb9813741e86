#pragma once

// The way from one sublayer to the next: through one residual stream, or several.

#include "model/layers/pass.h"
#include "model/layers/weight_declarer.h"

namespace shoal {

// What a sublayer has left for the residual. With no delta, nothing.
struct Addends {
  Activations<2> delta;
  Activations<2> apart;  // See FfnSublayer::apart().
  bool mixes = true;     // See MixStreams.
};

// The norm before a sublayer, or after the last.
class ResidualNorm {
 public:
  ResidualNorm() = default;
  // `connection` is one of TensorNames::connections. The last is followed by no sublayer.
  ResidualNorm(const WeightDeclarer& weights, const std::string& norm,
               const std::string& connection, bool is_last = false);

  // Updates space.residual, and writes its norm to space.normed.
  void run(const Pass& pass, const Addends& addends) const;

 private:
  Vector gain_;
  float epsilon_ = 0;
  std::optional<HyperConnection> connection_;
};

}  // namespace shoal
