#pragma once

#include <cstdint>

namespace shoal::bench {

inline constexpr int64_t kHeadWidth = 128;

// The delta rule as it is defined, for one token and one head: it reads the state and writes it.
// Each vector is [kHeadWidth], and has had its norm or its activation.
struct SingleStep {
  const float* query;
  const float* key;
  const float* value;
  const float* decay;
  float strength;
  float* state;
  float* out;

  void run() const;
};

}  // namespace shoal::bench
