#pragma once

// The kernels on either side of a transfer between ranks.

#include "base/arithmetic.h"
#include "ops/view.h"

namespace shoal {

// out = parts[0] + parts[1] + ..., in that order, in FP32.
struct SumParts {
  ConstActivations<3> parts;  // [ranks, rows, hidden]
  Activations<2> out;         // [rows, hidden]
};

// Where part `index` starts, when parts of `width` cover `total`. The last ones overlap.
constexpr int64_t first_of_part(int64_t index, int64_t width, int64_t total) {
  return index * width < total - width ? index * width : total - width;
}

// Puts each rank's slice of the logits at first_of_part(). Overlapping parts hold equal values.
struct JoinColumns {
  View<const float, 3> parts;  // [ranks, rows, width]
  View<float, 2> out;          // [rows, vocab]
};

// One token on its way to one expert: its values, their scales if they are FP8, and the slot.
struct MessageFormat {
  int64_t hidden = 0;
  DType type = DType::kF32;

  constexpr int64_t scales() const { return type == DType::kFp8 ? ceil_div(hidden, kFp8Block) : 0; }
  constexpr int64_t scales_offset() const { return round_up(hidden * size_of(type), 16); }
  constexpr int64_t slot_offset() const { return scales_offset() + 4 * scales(); }
  constexpr int64_t bytes() const { return round_up(slot_offset() + 4, 16); }
};

// Writes a message for each choice of a slot, grouped by the rank that holds it, with no gaps and
// in any order within a rank. FP8 is rounded as a product would round its input.
struct PackMessages {
  ConstActivations<2> in;        // [tokens, hidden]; there may be no tokens
  View<const int32_t, 2> slots;  // [tokens, top_k], dense
  int32_t slots_per_rank = 0;
  MessageFormat format;
  View<std::byte, 2> messages;  // [tokens * top_k, format.bytes()], dense
  View<int32_t, 1> counts;      // [ranks]
  View<int32_t, 2> places;      // [tokens, top_k], dense: each choice's message; any for kNoSlot
};

// Lists what RunExperts needs beside the values, which it reads in place. Entries past a rank's
// count get kNoSlot.
struct OpenMessages {
  View<const std::byte, 3> inbox;  // [ranks, capacity, format.bytes()], dense
  View<const int32_t, 1> counts;   // [ranks]
  MessageFormat format;
  View<int32_t, 1> slots;  // [ranks * capacity]
  View<float, 2> scales;   // [ranks * capacity, format.scales()], dense
};

// Adds to each of this rank's expert slots the tokens that chose it.
struct CountSlots {
  View<const int32_t, 2> slots;  // Dense. Other ranks' and kNoSlot are passed over.
  int32_t first_slot = 0;
  View<int32_t, 1> counts;  // [this rank's slots]
};

// Queued with a device's Ops, and under the same rules.
class ExchangeOps {
 public:
  virtual ~ExchangeOps() = default;
  virtual void run(const SumParts& op) = 0;
  virtual void run(const JoinColumns& op) = 0;
  virtual void run(const PackMessages& op) = 0;
  virtual void run(const OpenMessages& op) = 0;
  virtual void run(const CountSlots& op) = 0;
};

}  // namespace shoal
