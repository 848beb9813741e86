// Attention residuals: a token reads a softmax mixture of its snapshots and its running sum.

#include <algorithm>
#include <array>

#include "base/error.h"
#include "compute/cpu/cpu_ops.h"

namespace shoal::cpu {

void CpuOps::run(const MixSnapshots& op) {
  const Kernels& kernels = context_.kernels;
  const auto [tokens, hidden] = op.residual.shape;
  SHOAL_CHECK(hidden <= std::ssize(context_.scratch.workers[0].row) && op.count <= kMaxSnapshots,
              "{} snapshots of {} exceed the reserved workload", op.count, hidden);
  const int64_t candidates = op.count + 1;
  context_.pool.for_each_row(tokens, candidates * hidden, [&](int64_t t, int worker) {
    float* sum = op.residual[t].data;
    for (const ConstActivations<2>& added : {op.delta, op.apart}) {
      if (added.data != nullptr) kernels.blend(sum, 1, added.as<float>()[t].data, 1, hidden, sum);
    }
    const auto candidate = [&](int64_t k) { return k < op.count ? op.snapshots[t][k].data : sum; };
    std::array<float, kMaxSnapshots + 1> weights;
    for (int64_t k = 0; k < candidates; ++k) {
      weights[k] = kernels.normed_dot(candidate(k), op.score_gain.data, op.epsilon,
                                      op.score_weight.data, hidden);
    }
    const auto total = static_cast<float>(kernels.exponentiate(
        weights.data(), kernels.max(weights.data(), candidates), 1, candidates, weights.data()));

    float* mixture = op.mixture.data != nullptr ? op.mixture.as<float>()[t].data
                                                : context_.scratch.workers[worker].row.data();
    kernels.scale(candidate(0), weights[0] / total, hidden, mixture);
    for (int64_t k = 1; k < candidates; ++k)
      kernels.blend(mixture, 1, candidate(k), weights[k] / total, hidden, mixture);
    kernels.rms_norm(mixture, op.gain.data, op.epsilon, hidden, op.out.as<float>()[t].data);
    if (!op.sets_aside) return;
    std::copy_n(sum, hidden, op.snapshots[t][op.count].data);
    std::fill_n(sum, hidden, 0.0F);
  });
}

}  // namespace shoal::cpu
