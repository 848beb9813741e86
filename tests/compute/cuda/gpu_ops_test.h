#pragma once

#include <algorithm>
#include <cmath>

#include "compute/conformance/fixture.h"

namespace shoal::conformance {

class GpuOpsTest : public BackendTest {
 protected:
  static void expect_agreement(const std::string& shape, const Workload& workload,
                               const Scenario& scenario) {
    Trial trial([] { return open_device(GetParam()); });
    trial.describe(shape);
    trial.expect_like_reference(workload, scenario);
    EXPECT_EQ(trial.opened, 1) << shape;
    for (const Mismatch& mismatch : trial.mismatches) ADD_FAILURE() << mismatch.text;
  }

  // `part` has the rows of `whole` from `first`.
  static bool has_same_bits(const Result& part, const Result& whole, int64_t first,
                            int64_t row_values) {
    return std::ranges::all_of(part.values, [](float value) { return std::isfinite(value); }) &&
           std::equal(part.values.begin(), part.values.end(), &whole.values[first * row_values]);
  }
};

}  // namespace shoal::conformance
