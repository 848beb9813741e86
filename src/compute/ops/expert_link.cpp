#include "compute/ops/expert_link.h"

#include "compute/ops/fabric.h"

namespace shoal {
namespace {

// `count` values of each message, from `offset` on.
template <class T>
View<T, 2> field_of(const View<std::byte, 2>& messages, int64_t offset, int64_t count) {
  const auto [rows, bytes] = messages.shape;
  return {reinterpret_cast<T*>(messages.data + offset),
          Extents<2>{{rows, count}, {bytes / int64_t{sizeof(T)}, 1}}};
}

}  // namespace

std::unique_ptr<Window> Fabric::open_window(int64_t /*bytes*/) { return nullptr; }

PackMessages pack_op(const RoundBuffers& buffers, const Dispatch& tokens) {
  const int64_t count = tokens.slots.shape[0];
  SHOAL_CHECK(count <= tokens.most_tokens && tokens.most_tokens <= buffers.shape.tokens);
  return {.in = tokens.in,
          .slots = tokens.slots,
          .weights = tokens.weights,
          .slots_per_rank = static_cast<int32_t>(buffers.shape.slots_per_rank),
          .node_starts = buffers.node_starts,
          .format = buffers.shape.format,
          .messages = buffers.outgoing,
          .counts = buffers.sent,
          .addresses = buffers.addresses.rows(0, count),
          .message_rows = buffers.message_rows.rows(0, count),
          .places = buffers.places.rows(0, count),
          .adapters = tokens.adapters};
}

View<const ExpertChoice, 2> addresses_in(const View<std::byte, 2>& messages,
                                         const MessageFormat& format) {
  return field_of<const ExpertChoice>(messages, format.address_offset(), format.top_k);
}

InboxPass inbox_pass(const RoundBuffers& buffers, Range messages, Range choices,
                     int64_t most_tokens) {
  const RoundShape& shape = buffers.shape;
  const MessageFormat& format = shape.format;
  const InboxLists& lists = buffers.lists;
  SHOAL_CHECK(messages.count <= lists.places.shape[0] && choices.count <= lists.slots.shape[0]);
  const View<std::byte, 2> inbox = buffers.inbox.rows(messages.first, messages.count);
  const OpenMessages open{
      .addresses = addresses_in(inbox, format),
      .inbox_scales = field_of<const float>(inbox, format.scales_offset(), format.scales()),
      .room = shape.room_for(most_tokens),
      .first_slot = static_cast<int32_t>(buffers.rank * shape.slots_per_rank),
      .slots_per_rank = static_cast<int32_t>(shape.slots_per_rank),
      .slots = lists.slots.rows(0, choices.count),
      .rows = lists.rows.rows(0, choices.count),
      .places = lists.places.rows(0, messages.count),
      .weights = lists.weights.rows(0, messages.count),
      .scales = lists.scales.rows(0, messages.count),
      .adapters = lists.adapters.rows(0, choices.count)};

  const Activations<2> results = shape.sums ? lists.results.rows(0, choices.count)
                                            : buffers.replies.rows(choices.first, choices.count);
  RunExperts experts{.slots = {open.slots.data, {choices.count, 1}},
                     .first_slot = open.first_slot,
                     .out = results.split_heads(1),
                     .in_rows = open.rows,
                     .taps = {.adapters = {open.adapters.data, {choices.count, 1}}}};
  const Activations<2> values(
      inbox.data, format.type,
      Extents<2>{{messages.count, format.hidden}, {format.bytes() / size_of(format.type), 1}});
  if (format.type == DType::kFp8) {
    experts.rounded = {values.as<Fp8>(), open.scales};
  } else {
    experts.in = values;
  }
  if (!shape.sums) return {open, experts};
  return {open, experts,
          Combine{.rows = experts.out,
                  .slots = open.places,
                  .weights = open.weights,
                  .out = buffers.replies.rows(messages.first, messages.count),
                  .places = open.places}};
}

InboxPass whole_inbox(const RoundBuffers& buffers, int64_t most_tokens) {
  const int64_t ranks = buffers.shape.ranks;
  const RoundCount room = buffers.shape.room_for(most_tokens);
  InboxPass pass =
      inbox_pass(buffers, {0, ranks * room.messages}, {0, ranks * room.choices}, most_tokens);
  pass.open.parts.shape = {ranks};
  pass.open.counts = buffers.received.data;
  return pass;
}

Combine combine_op(const RoundBuffers& buffers, const Dispatch& tokens,
                   const ConstActivations<2>& shared, const Activations<2>& out) {
  const int64_t count = tokens.slots.shape[0];
  const Activations<3> rows = buffers.returned.split_heads(1);
  if (!buffers.shape.sums)
    return {rows, tokens.slots, tokens.weights, shared, out, buffers.places.rows(0, count)};
  const View<int32_t, 2> replies = buffers.message_rows.rows(0, count);
  return {.rows = rows, .slots = replies, .shared = shared, .out = out, .places = replies};
}

}  // namespace shoal
