#pragma once

#include <algorithm>

#include "base/arithmetic.h"

namespace shoal {

// The prompt tokens that a step takes while so many are to be computed. n chunks pass s stages in
// the time of n + s - 1, so 20 for each later stage waste 5%. A chunk of under a quarter of the
// most would spend too long reading weights.
inline int64_t chunk_in_stages(int64_t tokens, int64_t most, int64_t stages) {
  return stages == 1 ? most : std::clamp(tokens / (20 * (stages - 1)), ceil_div(most, 4), most);
}

}  // namespace shoal
