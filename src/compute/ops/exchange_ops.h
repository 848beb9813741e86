#pragma once

// The kernels on either side of a transfer between ranks.

#include "base/arithmetic.h"
#include "compute/ops/moe_ops.h"
#include "compute/ops/view.h"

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

// See message_ops.h.
struct PackMessages;
struct RelayMessages;
struct OpenMessages;

// Adds to each of this rank's expert slots the tokens that chose it.
struct CountSlots {
  View<const int32_t, 2> slots;  // Dense. Other ranks' and kNoSlot are passed over.
  int32_t first_slot = 0;
  View<int32_t, 1> counts;  // [this rank's slots]
};

// Keeps each token's experts beside its cache entry: record[token.slot] = experts[t].
struct StoreExperts {
  View<const StepToken, 1> tokens;
  View<const int32_t, 2> experts;  // [tokens, top_k], dense
  View<int32_t, 2> record;         // [pages * page_size, top_k]
};

// Queued with a device's Ops, and under the same rules. They use no scratch and no thread pool, so
// they may also run aside.
class ExchangeOps {
 public:
  virtual ~ExchangeOps() = default;
  virtual void run(const SumParts& op) = 0;
  virtual void run(const JoinColumns& op) = 0;
  virtual void run(const PackMessages& op) = 0;
  virtual void run(const RelayMessages& op) = 0;
  virtual void run(const OpenMessages& op) = 0;
  virtual void run(const Combine& op) = 0;
  virtual void run(const CountSlots& op) = 0;
  virtual void run(const StoreExperts& op) = 0;
};

}  // namespace shoal
