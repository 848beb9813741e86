#pragma once

#include <limits>
#include <numbers>

#include "simt.h"

namespace shoal::cuda {

SHOAL_DEVICE float fast_exp(float x) { return fast_exp2(x * std::numbers::log2e_v<float>); }
SHOAL_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }

class SwiGlu {
 public:
  // As in FfnShape.
  constexpr explicit SwiGlu(float limit)
      : limit_(limit > 0 ? limit : std::numeric_limits<float>::infinity()) {}

  SHOAL_DEVICE float operator()(float gate, float up) const {
    gate = at_most(gate, limit_);
    return gate * sigmoid(gate) * at_least(at_most(up, limit_), -limit_);
  }

 private:
  float limit_;
};

}  // namespace shoal::cuda
