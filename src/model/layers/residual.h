#pragma once

// The way from one sublayer to the next: through one residual stream, several, or one with
// snapshots.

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
  static constexpr int64_t kStreamKernels = 4;  // What streams add to a layer in a decode graph.

  enum class Before { kAttention, kFfn, kHead };

  ResidualNorm() = default;
  ResidualNorm(const WeightDeclarer& weights, const std::string& norm, Before before);

  // Updates space.residual, and writes its norm to space.normed. Any `feature` gets the hidden
  // state before that norm: of several streams, their mean.
  void run(const Pass& pass, const Addends& addends, const Activations<2>& feature = {}) const;

 private:
  struct Snapshots {
    Vector score_gain;
    Vector score_weight;
    int64_t count = 0;
    bool sets_aside = false;
  };

  Vector gain_;
  float epsilon_ = 0;
  std::optional<HyperConnection> connection_;
  bool starts_ = false;  // No connection comes before it.
  std::optional<Snapshots> snapshots_;
};

}  // namespace shoal
