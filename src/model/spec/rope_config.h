#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

namespace shoal {

struct RopeConfig {
  enum class Scaling { kNone, kLinear, kYarn, kLlama3, kNoRotation };

  double theta = 10000;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  int64_t original_length = 0;
  // YaRN. An mscale of 0 means that the config has none.
  double beta_fast = 32;
  double beta_slow = 1;
  double mscale = 0;
  double mscale_all_dim = 0;
  std::optional<double> attention_factor;
  bool truncate = true;
  // Llama 3.
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;

  // How much YaRN enlarges queries and keys, for one of the config's mscales.
  double yarn_magnitude(double scale) const {
    return factor <= 1 ? 1 : 0.1 * scale * std::log(factor) + 1;
  }

  bool operator==(const RopeConfig&) const = default;
};

}  // namespace shoal
