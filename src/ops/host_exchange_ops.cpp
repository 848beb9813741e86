#include "ops/host_exchange_ops.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <span>

#include "ops/moe_ops.h"

namespace shoal {

void HostExchangeOps::run(const SumParts& op) {
  const View<const float, 3> parts = op.parts.as<float>();
  const auto [ranks, rows, hidden] = parts.shape;
  for (int64_t row = 0; row < rows; ++row) {
    float* out = op.out.as<float>()[row].data;
    std::copy_n(parts[0][row].data, hidden, out);
    for (int64_t rank = 1; rank < ranks; ++rank) {
      std::transform(out, out + hidden, parts[rank][row].data, out, std::plus());
    }
  }
}

void HostExchangeOps::run(const JoinColumns& op) {
  const auto [ranks, rows, width] = op.parts.shape;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const int64_t first = first_of_part(rank, width, op.out.shape[1]);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(op.parts[rank][row].data, width, op.out[row].data + first);
    }
  }
}

// A counting sort, in which `counts` holds each rank's next free place for a while.
void HostExchangeOps::run(const PackMessages& op) {
  const std::span slots(op.slots.data, op.slots.elements());
  const std::span counts(op.counts.data, op.counts.shape[0]);
  std::ranges::fill(counts, 0);
  for (const int32_t slot : slots) {
    if (slot != kNoSlot) ++counts[slot / op.slots_per_rank];
  }
  std::exclusive_scan(counts.begin(), counts.end(), counts.begin(), 0);
  for (int64_t choice = 0; choice < std::ssize(slots); ++choice) {
    if (slots[choice] == kNoSlot) continue;
    op.places.data[choice] = counts[slots[choice] / op.slots_per_rank]++;
    std::byte* message = op.messages[op.places.data[choice]].data;
    std::memcpy(message, op.in.as<float>()[choice / op.slots.shape[1]].data,
                op.format.hidden * sizeof(float));
    std::memcpy(message + op.format.slot_offset(), &slots[choice], sizeof(int32_t));
  }
  std::adjacent_difference(counts.begin(), counts.end(), counts.begin());
}

void HostExchangeOps::run(const OpenMessages& op) {
  std::fill_n(op.slots.data, op.slots.shape[0], kNoSlot);
  for (int64_t rank = 0; rank < op.counts.shape[0]; ++rank) {
    for (int64_t i = 0; i < op.counts[rank]; ++i) {
      std::memcpy(&op.slots[rank * op.inbox.shape[1] + i],
                  op.inbox[rank][i].data + op.format.slot_offset(), sizeof(int32_t));
    }
  }
}

void HostExchangeOps::run(const CountSlots& op) {
  for (const int32_t slot : std::span(op.slots.data, op.slots.elements())) {
    const int32_t own = slot - op.first_slot;
    if (own >= 0 && own < op.counts.shape[0]) ++op.counts[own];
  }
}

}  // namespace shoal
