#include "model/plan/exchange.h"

#include <algorithm>

namespace shoal {
namespace {

void declare_sums(const MemoryPlan& plan, DType type, const Allocate& allocate,
                  ExchangeBuffers& buffers) {
  const Layout& layout = plan.layout;
  const auto& moe = plan.model.moe;
  const bool gathers =
      layout.attention_groups > 1 && ((plan.model.has_dense_layers() && layout.dense_tp > 1) ||
                                      (moe && layout.exchange == ExpertExchange::kGather));
  if (!gathers && layout.attention_tp == 1) return;
  const int64_t share = ceil_div(plan.limits.tokens, layout.attention_tp);
  const int64_t rows =
      (gathers ? layout.ranks : layout.attention_tp) * std::max(share, kRowsSummedEverywhere);
  place(buffers.staging, type, allocate, {rows, plan.model.hidden});
  if (!gathers) return;
  place(buffers.all_tokens, allocate, {rows});
  place(buffers.partial, type, allocate, {rows, plan.model.hidden});
}

void declare_head(const MemoryPlan& plan, DType type, const Allocate& allocate,
                  ExchangeBuffers& buffers) {
  const int64_t ways = plan.layout.head_tp;
  const int64_t rows = plan.limits.logit_rows;
  const int64_t groups = ways / plan.layout.attention_tp;
  const int64_t width = head_rows(plan.model.vocab, ways);
  if (groups > 1) place(buffers.head_input, type, allocate, {groups * rows, plan.model.hidden});
  place(buffers.logit_slice, allocate, {groups * rows, width});
  place(buffers.logit_parts, allocate, {ways, rows, width});
}

// Every layer's tokens travel in one format.
bool dispatches_fp8(const Workload& workload, const Sizing& sizing) {
  const auto fp8 = [](const MoeWorkload& moe) { return has_fp8_codes(moe.experts.format); };
  if (!sizing.quantizes_activations() || std::ranges::none_of(workload.moe, fp8)) return false;
  if (std::ranges::all_of(workload.moe, fp8)) return true;
  throw invalid(
      "only some layers have FP8 experts, and an all-to-all sends every layer's tokens in one "
      "format",
      "drop --moe-a2a-backend, or serve a checkpoint whose experts all have one format");
}

int64_t bytes_of(const auto& declare, const MemoryPlan& plan, const Sizing& sizing) {
  int64_t bytes = 0;
  declare(plan, sizing, [&](int64_t more) {
    bytes += round_up(more, kAllocationAlignment);
    return nullptr;
  });
  return bytes;
}

}  // namespace

ExchangeBuffers declare_exchange(const MemoryPlan& plan, const Sizing& sizing,
                                 const Allocate& allocate) {
  ExchangeBuffers buffers;
  const Layout& layout = plan.layout;
  if (layout.ranks == 1) return buffers;
  declare_sums(plan, sizing.activation_type(), allocate, buffers);
  if (layout.head_tp > 1) declare_head(plan, sizing.activation_type(), allocate, buffers);
  if (layout.counts_load) {
    place(buffers.slot_tokens, allocate,
          {layout.expert_groups, plan.model.layer_count(), layout.experts_per_rank});
  }
  if (layout.moves_experts) {
    int64_t bytes = 0;
    for (const MoeWorkload& moe : plan.workload.moe)
      bytes = std::max(bytes, sizing.packed_bytes(moe.experts));
    place(buffers.arriving, allocate, {bytes});
  }
  return buffers;
}

// Sized for the worst case, in which every rank's tokens choose this rank's experts.
RoundBuffers declare_round(const MemoryPlan& plan, const Sizing& sizing, const Allocate& allocate) {
  RoundBuffers buffers;
  if (plan.layout.exchange == ExpertExchange::kGather) return buffers;
  const MoeWorkload& moe = plan.workload.moe[0];  // The layers agree in all that is read of it.
  const int64_t hidden = moe.experts.hidden;
  const int64_t tokens = plan.limits.round_tokens();
  const DType type = sizing.activation_type();
  const bool fp8 = dispatches_fp8(plan.workload, sizing);
  const MessageFormat& format =
      buffers.format = {hidden, fp8 ? DType::kFp8 : type, choices_per_rank(plan.layout, moe.top_k)};
  const int64_t arriving = plan.layout.ranks * tokens;
  place(buffers.sent, allocate, {plan.layout.ranks});
  place(buffers.received, allocate, {plan.layout.ranks});
  place(buffers.outgoing, allocate,
        {tokens * std::min(moe.top_k, plan.layout.ranks), format.bytes()});
  place(buffers.message_places, allocate, {tokens, moe.top_k});
  place(buffers.places, allocate, {tokens, moe.top_k});
  place(buffers.inbox, allocate, {arriving, format.bytes()});
  place(buffers.inbox_slots, allocate, {moe.dispatched_rows});
  place(buffers.inbox_rows, allocate, {moe.dispatched_rows});
  place(buffers.inbox_scales, allocate, {arriving, format.scales()});
  place(buffers.results, type, allocate, {moe.dispatched_rows, 1, hidden});
  place(buffers.returned, type, allocate, {tokens, moe.top_k, hidden});
  return buffers;
}

int64_t round_bytes(const MemoryPlan& plan, const Sizing& sizing) {
  return bytes_of(declare_round, plan, sizing);
}

int64_t exchange_bytes(const MemoryPlan& plan, const Sizing& sizing) {
  return bytes_of(declare_exchange, plan, sizing) + plan.limits.lanes * round_bytes(plan, sizing);
}

}  // namespace shoal
