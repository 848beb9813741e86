#include <cmath>

#include "compute/cuda/kernel/reduce.cuh"
#include "compute/cuda/sampling/sampling.h"

namespace shoal::cuda {
namespace {

// A block a row. Each thread holds the best of its share of the logits, and only the thread whose
// best was just taken looks for another.
struct LogprobsKernel {
  static constexpr int kThreads = 1024;
  using Shared = BlockReducer<kThreads>;

  Logprobs op;

  SHOAL_DEVICE void run(Shared& block) const {
    const int64_t row = block_index().x;
    const float* logits = op.logits[row].data;
    const auto vocab = static_cast<int>(op.logits.shape[1]);
    Rank mine = highest_finite_rank<kThreads>(logits, vocab);
    const Rank highest = block.reduce(mine, Max());
    const bool finite = highest != kAboveAllRanks;
    const float largest = finite ? logits[index_of(highest)] : 0;
    float sum = 0;
    for_each_value<kThreads>(logits, vocab,
                             [&](float logit, int /*token*/) { sum += expf(logit - largest); });
    sum = block.reduce(sum, Sum());
    const float normalizer = finite ? largest + logf(sum) : kNaN;

    for (int64_t i = thread_index(); i < op.queries.shape[0]; i += kThreads) {
      const LogprobQuery& query = op.queries[i];
      if (query.row != row) continue;
      op.answers[i] = logits[query.token.resolve(op.last_sampled_tokens.data)] - normalizer;
    }

    for (int64_t place = 0; finite && place < op.top_tokens.shape[1]; ++place) {
      if (block.reduce(mine, Max()) != mine) continue;
      op.top_tokens[row][place] = index_of(mine);
      op.top_logprobs[row][place] = logits[index_of(mine)] - normalizer;
      mine = highest_rank_below<kThreads>(mine, logits, vocab);
    }
  }
};

}  // namespace

void launch_logprobs(Queue& queue, const Logprobs& op) {
  launch(queue, {op.logits.shape[0]}, LogprobsKernel{op});
}

}  // namespace shoal::cuda
