#pragma once

// Checks the ops that multiply by weights, at a model's own shapes and at every number of rows that
// changes their tile. `reference` would take minutes over such calls. So the input repeats three
// seeded rows, and only some outputs of the first, a middle and the last row are compared.
//
// A CPU's kernels do not change with a matrix's height or the number of heads, so there those are
// cut short.

#include "compute/conformance/rig.h"

namespace shoal::check {

class GemmChecks {
 public:
  GemmChecks(conformance::Rig& rig, conformance::Rig& reference, conformance::Mismatches& found)
      : device_(rig.device()), precision_(rig.precision()), reference_(reference), found_(found) {}

  void linear(MatrixShape shape, int64_t most_rows, bool fp32_output);
  void feed_forward(FfnShape shape, int64_t most_rows);
  void experts(const MoeWorkload& moe);
  void mla_projections(const MlaWorkload& mla);

 private:
  // What `reference` gives for each seeded row, from one column on.
  struct Expected {
    int64_t first_column;
    conformance::Result result;
  };

  int64_t cut(int64_t size) const;
  std::vector<float> seeded_rows(int64_t width, float spread = 1);
  // `run` computes the first so many rows of `out`.
  void compare_rows(const std::string& op, const Activations<2>& out,
                    const std::vector<Expected>& expected, double variance,
                    const std::function<void(int64_t rows)>& run);

  Device& device_;
  conformance::Precision precision_;
  conformance::Rig& reference_;
  conformance::Mismatches& found_;
  conformance::Random random_{1};
};

}  // namespace shoal::check
