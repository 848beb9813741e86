#include "model/plan/exchange.h"

#include <algorithm>
#include <utility>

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

int64_t bytes_of(const auto& declare) {
  int64_t bytes = 0;
  declare([&](int64_t more) {
    bytes += round_up(more, kAllocationAlignment);
    return nullptr;
  });
  return bytes;
}

// A node that has lost ranks leaves each of the others more origins. Rounds then shrink to keep to
// the same memory, unless sending straight costs less than the further rounds would.
void add_relays(const Layout& layout, RoundShape& shape) {
  int64_t nodes = 0;
  int64_t smallest = layout.ranks;
  int64_t largest = 0;
  for (int64_t rank = 0; rank < layout.ranks; rank += layout.node_ranks(rank).count) {
    ++nodes;
    smallest = std::min(smallest, layout.node_ranks(rank).count);
    largest = std::max(largest, layout.node_ranks(rank).count);
  }
  if (nodes == 1 || largest == 1) return;
  const int64_t origins = ceil_div(layout.ranks, smallest);
  const int64_t tokens = shape.tokens * nodes / origins;
  if (2 * tokens <= shape.tokens) return;
  shape.tokens = tokens;
  shape.origins = origins;
  shape.node_ranks = largest;
}

// Each of a normal round's arrays is made from the one before, and then that one is free. So two
// regions serve by turns. In a low-latency round, peers write while this rank still reads.
void declare_rows(RoundBuffers& buffers, const Allocate& allocate) {
  const RoundShape& shape = buffers.shape;
  std::vector<std::pair<std::byte**, int64_t>> arrays;
  const auto messages = [&](View<std::byte, 2>& view, int64_t count) {
    view = {nullptr, {count, shape.format.bytes()}};
    arrays.emplace_back(&view.data, view.elements());
  };
  const auto rows = [&](Activations<2>& view, int64_t count) {
    view = {nullptr, shape.type, {count, shape.format.hidden}};
    arrays.emplace_back(&view.data, view.elements() * size_of(shape.type));
  };
  const int64_t top_k = shape.format.top_k;
  const int64_t arriving = shape.ranks * shape.tokens;
  const int64_t sent = shape.tokens * std::min(top_k, shape.ranks);
  const int64_t relayed = shape.origins * shape.tokens;
  const int64_t copies = relayed * std::min(top_k, shape.node_ranks);
  messages(buffers.outgoing, shape.low_latency ? arriving : sent);
  if (shape.relays()) {
    messages(buffers.relay_inbox, relayed);
    messages(buffers.relay_outgoing, copies);
  }
  messages(buffers.inbox, arriving);
  rows(buffers.replies, shape.ranks * shape.replies_to(shape.room_for(shape.tokens)));
  if (shape.relays()) {
    rows(buffers.relay_returned, copies);
    rows(buffers.relay_replies, relayed);
  }
  rows(buffers.returned, shape.sums ? sent : shape.tokens * top_k);

  const size_t regions = shape.low_latency ? arrays.size() : 2;
  for (size_t region = 0; region < regions; ++region) {
    int64_t bytes = 0;
    for (size_t i = region; i < arrays.size(); i += regions)
      bytes = std::max(bytes, arrays[i].second);
    std::byte* memory = allocate(bytes);
    for (size_t i = region; i < arrays.size(); i += regions) *arrays[i].first = memory;
  }
}

}  // namespace

RoundShape round_shape(const MemoryPlan& plan, const Sizing& sizing, bool low_latency) {
  const Layout& layout = plan.layout;
  if (layout.exchange == ExpertExchange::kGather) return {};
  const MoeWorkload& moe = plan.workload.moe[0];  // The layers agree in all that is read of it.
  const DType type = sizing.activation_type();
  const bool fp8 = dispatches_fp8(plan.workload, sizing);
  RoundShape shape{
      .format = {moe.experts.hidden, fp8 ? DType::kFp8 : type, moe.top_k},
      .type = type,
      .ranks = layout.ranks,
      .slots_per_rank = layout.experts_per_rank,
      .tokens = low_latency ? plan.limits.low_latency_tokens : plan.limits.normal_tokens,
      .sums = !plan.workload.deterministic,
      .low_latency = low_latency};
  if (shape.sums && !low_latency) add_relays(layout, shape);
  return shape;
}

ExchangeBuffers declare_exchange(const MemoryPlan& plan, const Sizing& sizing,
                                 const Allocate& allocate) {
  ExchangeBuffers buffers;
  const Layout& layout = plan.layout;
  if (layout.ranks == 1) return buffers;
  declare_sums(plan, sizing.activation_type(), allocate, buffers);
  if (layout.head_tp > 1 && layout.is_last_stage())
    declare_head(plan, sizing.activation_type(), allocate, buffers);
  if (layout.counts_load) {
    place(buffers.slot_tokens, allocate,
          {layout.expert_groups, plan.model.layer_count(), layout.experts_per_rank});
  }
  if (layout.moves_experts) {
    int64_t bytes = 0;
    for (const MoeWorkload& moe : plan.workload.moe)
      bytes = std::max(bytes, sizing.packed_bytes(moe.experts));
    place(buffers.arriving, allocate, {bytes + plan.expert_adapter_bytes});
  }
  return buffers;
}

InboxLists declare_lists(const RoundShape& shape, int64_t choices, const Allocate& allocate) {
  InboxLists lists;
  const int64_t messages = std::min(choices, shape.ranks * shape.tokens);
  place(lists.slots, allocate, {choices});
  place(lists.rows, allocate, {choices});
  place(lists.places, allocate, {messages, shape.format.top_k});
  place(lists.weights, allocate, {messages, shape.format.top_k});
  place(lists.scales, allocate, {messages, shape.format.scales()});
  if (shape.sums) place(lists.results, shape.type, allocate, {choices, shape.format.hidden});
  return lists;
}

InboxLists declare_lists(const MemoryPlan& plan, const Sizing& sizing, const Allocate& allocate) {
  if (plan.layout.exchange == ExpertExchange::kGather) return {};
  RoundShape widest = round_shape(plan, sizing, /*low_latency=*/true);
  widest.tokens = plan.limits.round_tokens();
  const int64_t choices = plan.workload.moe[0].dispatched_rows;
  InboxLists lists = declare_lists(widest, choices, allocate);
  if (plan.expert_adapter_bytes > 0) place(lists.adapters, allocate, {choices});
  return lists;
}

// Sized for the worst case, in which every rank's tokens choose this rank's experts.
RoundBuffers declare_round(const RoundShape& shape, const Allocate& allocate) {
  RoundBuffers buffers{.shape = shape};
  if (shape.tokens == 0) return buffers;
  const int64_t top_k = shape.format.top_k;
  declare_rows(buffers, allocate);
  place(buffers.sent, allocate, {shape.ranks});
  place(buffers.received, allocate, {shape.ranks, shape.node_ranks});
  place(buffers.addresses, allocate, {shape.tokens, top_k});
  place(buffers.message_rows, allocate, {shape.tokens, top_k});
  place(buffers.places, allocate, {shape.tokens, top_k});
  place(buffers.parts, allocate, {shape.ranks});
  if (!shape.relays()) return buffers;
  place(buffers.node_starts, allocate, {shape.ranks});
  // A node of n ranks leaves each of them under 1 + ranks / n origins, with 1 + n entries each.
  place(buffers.relay_ends_and_starts, allocate, {2 * (shape.ranks + shape.node_ranks)});
  place(buffers.relay_rows, allocate, {shape.origins * shape.tokens, top_k});
  return buffers;
}

int64_t round_bytes(const RoundShape& shape) {
  return bytes_of([&](const Allocate& count) { declare_round(shape, count); });
}

int64_t exchange_bytes(const MemoryPlan& plan, const Sizing& sizing) {
  const int64_t lane =
      round_bytes(round_shape(plan, sizing, false)) + round_bytes(round_shape(plan, sizing, true));
  return plan.limits.lanes * lane + bytes_of([&](const Allocate& count) {
           declare_exchange(plan, sizing, count);
           declare_lists(plan, sizing, count);
         });
}

Allocate carve(std::byte*& next) {
  return [&next](int64_t bytes) {
    return std::exchange(next, next + round_up(bytes, kAllocationAlignment));
  };
}

}  // namespace shoal
