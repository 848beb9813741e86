#pragma once

// What ops are told of LoRA adapters.

#include "compute/ops/batch.h"

namespace shoal {

inline constexpr int64_t kMaxLowRank = 512;

// Each row's adapter, as [rows, 1]. An adapter is its slot plus 1, and 0 is none.
using RowAdapters = View<const int32_t, 2>;

inline RowAdapters adapters_of(View<const StepToken, 1> tokens) {
  return {&tokens.data->adapter,
          Extents<2>{{tokens.shape[0], 1}, {sizeof(StepToken) / sizeof(int32_t), 1}}};
}

// One module's factors for every slot. An adapter adds transpose(up) * down to the weight, of which
// only the first ranks[slot] rows count. They have the back end's cache type.
struct LowRank {
  ConstActivations<4> down;      // [matrices, slots, most ranks, columns]
  ConstActivations<4> up;        // [matrices, slots, most ranks, rows]
  View<const int32_t, 2> ranks;  // [slots, 1]. Null stands for zeros.
  int64_t first_row = 0;         // Among the stacked outputs.

  constexpr int32_t rank_of(int32_t adapter) const {
    return adapter > 0 && adapter <= ranks.shape[0] ? ranks[adapter - 1][0] : 0;
  }
};

// Lets AddLowRank into a gated FFN. Its rows are those of the op's output. Of a row with no
// adapter, the first is not read and the second is not written.
struct FfnTaps {
  RowAdapters adapters;         // For the op's tokens. Null if it is not tapped.
  ConstActivations<2> addends;  // [rows, 2 * width]: to the gate's outputs, then to up's
  Activations<2> activated;     // [rows, width]: what down multiplies
  Activations<2> spare;         // [rows, 2 * width], dense, for a GPU's own use

  constexpr bool exist() const { return adapters.data != nullptr; }
  // For some tokens, each of which has `each` rows.
  constexpr FfnTaps of_tokens(int64_t first, int64_t count, int64_t each) const {
    if (!exist()) return *this;
    return {adapters.rows(first, count), addends.rows(first * each, count * each),
            activated.rows(first * each, count * each), spare.rows(0, count * each)};
  }
};

}  // namespace shoal
