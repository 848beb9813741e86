#include "compute/host/host_exchange_ops.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "compute/ops/message_ops.h"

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

void HostExchangeOps::run(const PackMessages& op) {
  const std::span counts(op.counts.data, op.counts.shape[0]);
  std::ranges::fill(counts, RoundCount{});
  for (int64_t choice = 0; choice < op.slots.elements(); ++choice) {
    const RoundCount count = op.count_of(choice);
    RoundCount before{};
    if (count.choices > 0) {
      const auto add = [](int32_t& total, int32_t more) {
        return std::exchange(total, total + more);
      };
      before = {add(counts[op.rank_of(choice)].messages, count.messages),
                add(counts[op.rank_of(choice)].choices, count.choices),
                add(counts[op.destination_of(choice)].packed, count.packed)};
    }
    op.number(choice, count, before);
  }

  std::vector<RoundCount> starts(counts.size());
  RoundCount lower{};
  for (int32_t rank = 0; rank < std::ssize(counts); ++rank) {
    starts[rank] = op.start_of(rank, lower);
    lower.choices += counts[rank].choices;
    lower.packed += counts[rank].packed;
  }
  for (int64_t choice = 0; choice < op.slots.elements(); ++choice) {
    op.place(choice, starts.data());
    if (op.message_rows.data[choice] == kNoMessage) continue;
    const int64_t token = choice / op.format.top_k;
    std::byte* message = op.messages[op.message_rows.data[choice]].data;
    std::memcpy(message, op.in.as<float>()[token].data, op.format.hidden * sizeof(float));
    std::memcpy(message + op.format.address_offset(), op.addresses[token].data,
                op.format.top_k * sizeof(ExpertChoice));
  }
}

void HostExchangeOps::run(const RelayMessages& op) {
  for (int64_t message = 0; message < op.in.shape[0]; ++message) {
    for (int64_t k = 0; k < op.rows.shape[1]; ++k) {
      const int32_t row = op.rows[message][k] = op.row_of(message, k);
      if (row != kNoMessage) std::memcpy(op.out[row].data, op.in[message].data, op.in.shape[1]);
    }
  }
}

void HostExchangeOps::run(const OpenMessages& op) {
  std::fill_n(op.slots.data, op.slots.elements(), kNoSlot);
  std::fill_n(op.places.data, op.places.elements(), kNoSlot);
  for (int32_t part = 0; part < op.parts.shape[0]; ++part) op.open(op.part(part), 0, 1);
}

void HostExchangeOps::run(const Combine& op) {
  const auto [tokens, hidden] = op.out.shape;
  std::vector<float> sums(hidden);  // Not `out`, which may hold the shared expert's row.
  const auto add = [&](const float* row, float weight) {
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * row[i];
  };
  for (int64_t t = 0; t < tokens; ++t) {
    std::ranges::fill(sums, 0.0F);
    for (int64_t k = 0; k < op.slots.shape[1]; ++k) {
      if (op.slots[t][k] == kNoSlot) continue;
      add(op.rows.as<float>().data + op.row_of(t, k) * hidden, op.weight_of(t, k));
    }
    if (op.shared.data != nullptr) add(op.shared.as<float>()[t].data, 1);
    std::ranges::copy(sums, op.out.as<float>()[t].data);
  }
}

void HostExchangeOps::run(const CountSlots& op) {
  for (const int32_t slot : std::span(op.slots.data, op.slots.elements())) {
    const int32_t own = slot - op.first_slot;
    if (own >= 0 && own < op.counts.shape[0]) ++op.counts[own];
  }
}

void HostExchangeOps::run(const StoreExperts& op) {
  for (int64_t t = 0; t < op.tokens.shape[0]; ++t)
    std::copy_n(op.experts[t].data, op.experts.shape[1], op.record[op.tokens[t].slot].data);
}

}  // namespace shoal
