#include <algorithm>

#include "compute/reference/reference_ops.h"

namespace shoal::reference {

void add_low_rank(const LowRank& factors, int64_t matrix, int32_t adapter, const float* in,
                  int64_t first_row, View<float, 1> out) {
  std::vector<float> narrow(factors.rank_of(adapter));
  if (narrow.empty()) return;
  const View<const float, 2> down = factors.down.as<float>()[matrix][adapter - 1];
  const View<const float, 2> up = factors.up.as<float>()[matrix][adapter - 1];
  for (int64_t r = 0; r < std::ssize(narrow); ++r) narrow[r] = dot(down[r].data, in, down.shape[1]);
  for (int64_t i = 0; i < out.shape[0]; ++i) {
    float sum = 0;
    for (int64_t r = 0; r < std::ssize(narrow); ++r) sum += narrow[r] * up[r][first_row + i];
    out[i] += sum;
  }
}

void ReferenceOps::run(const AddLowRank& op) {
  for (int64_t t = 0; t < op.out.shape[0]; ++t) {
    for (int64_t group = 0; group < op.out.shape[1]; ++group) {
      const int64_t matrix = op.matrix_of(t, group);
      if (matrix < 0) continue;
      for (const LowRank& part : std::span(op.parts).first(op.part_count)) {
        const auto out = op.out.as<float>()[t][group].rows(part.first_row, part.up.shape[3]);
        if (op.replaces) std::fill_n(out.data, out.shape[0], 0.0F);
        add_low_rank(part, matrix, op.adapters[t][0], op.in.as<float>()[op.row_of(t)][group].data,
                     0, out);
      }
    }
  }
}

}  // namespace shoal::reference
