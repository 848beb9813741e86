#include "plan/exchange.h"

#include "base/arithmetic.h"

namespace shoal {
namespace {

constexpr int64_t kNormalRoundRows = 16384;
constexpr int64_t kAlternatingBuffers =
    2;                        // A peer may send the next round while this one is read.
constexpr int64_t kWord = 4;  // A scale, a slot, a routing weight or a logit.

}  // namespace

int64_t received_rows(const Layout& layout, const StepLimits& limits, const PlanOptions& options) {
  // The ranks of an attention group each send their own share of its tokens.
  const int64_t share = ceil_div(limits.tokens, layout.attention_tp);
  const int64_t low_latency = std::min(share, options.dispatch_tokens);
  const int64_t normal = std::min(share, ceil_div(kNormalRoundRows, layout.ranks));
  switch (layout.exchange) {
    case ExpertExchange::kGather:
      return 0;
    case ExpertExchange::kNormal:
      return layout.ranks * normal;
    case ExpertExchange::kLowLatency:
      return layout.ranks * low_latency;
    case ExpertExchange::kAuto:
      break;
  }
  return layout.ranks * std::max(normal, low_latency);
}

int64_t exchange_bytes(const Plan& plan, const PlanOptions& options, const Sizing& sizing) {
  const ModelConfig& model = plan.model;
  const Layout& layout = plan.layout;
  const int64_t row = model.hidden * size_of(sizing.activation_type());
  const int64_t top_k = model.moe ? model.moe->top_k : 0;
  int64_t bytes = 0;

  // Parts that are split over all ranks see every group's tokens, and give partial sums for them.
  const bool gathers =
      layout.dense_tp > 1 || (model.moe && layout.exchange == ExpertExchange::kGather);
  if (layout.attention_groups > 1 && gathers) {
    bytes += layout.attention_groups * plan.limits.tokens * (2 * row + 2 * top_k * kWord);
  }

  // A token comes once, however many of its experts are here, and leaves as one row for each.
  const bool sends_fp8 = model.block_fp8 && sizing.quantizes_activations();
  const int64_t sent_row =
      sends_fp8 ? model.hidden + ceil_div(model.hidden, kFp8Block) * kWord : row;
  bytes += received_rows(layout, plan.limits, options) *
           (kAlternatingBuffers * (sent_row + top_k * kWord) +
            std::min(top_k, layout.experts_per_rank) * row);

  if (layout.head_tp > 1) {
    const int64_t rows = plan.limits.logit_rows * (layout.head_tp / layout.attention_tp);
    bytes += rows * (row + head_rows(model.vocab, layout.head_tp) * kWord);
  }
  if (options.rebalance_experts && plan.workload.moe && layout.ranks > 1) {
    bytes += sizing.packed_bytes(plan.workload.moe->experts);  // One layer's, while they move.
  }
  return round_up(bytes, kAllocationAlignment);
}

}  // namespace shoal
