#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "compute/ops/weights.h"
#include "simt.h"

namespace shoal::cuda {

SHOAL_DEVICE float fast_exp(float x) { return fast_exp2(x * std::numbers::log2e_v<float>); }
SHOAL_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }
SHOAL_DEVICE float silu(float x) { return x * sigmoid(x); }
SHOAL_DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

class GluFunction {
 public:
  constexpr explicit GluFunction(const Glu& glu)
      : limit_(glu.limit > 0 ? glu.limit : std::numeric_limits<float>::infinity()),
        gate_scale_(glu.gate_bound > 0 ? 1 / glu.gate_bound : 0),
        up_scale_(glu.up_bound > 0 ? 1 / glu.up_bound : 0),
        bounds_(glu.gate_bound * glu.up_bound) {}

  // Calls use(join), where join(gate, up) has no branch.
  SHOAL_DEVICE void with(const auto& use) const {
    if (bounds_ > 0) {
      use([&](float gate, float up) {
        return bounds_ * fast_tanh(gate * gate_scale_) * sigmoid(gate) * fast_tanh(up * up_scale_);
      });
    } else {
      use([&](float gate, float up) {
        return silu(at_most(gate, limit_)) * at_least(at_most(up, limit_), -limit_);
      });
    }
  }

 private:
  float limit_;
  float gate_scale_;  // These three are SiTU's.
  float up_scale_;
  float bounds_;
};

}  // namespace shoal::cuda
