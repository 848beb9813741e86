#pragma once

#include "compute/cuda/kernel/vectors.cuh"
#include "compute/ops/moe_ops.h"

namespace shoal::cuda {

// Combine, eight values at a time.
struct CombinedRows {
  static CombinedRows of(const Combine& op) {
    return {op, op.rows.as<BF16>().data, op.shared.as<BF16>(), op.out.as<BF16>()};
  }

  Combine op;
  const BF16* rows;
  View<const BF16, 2> shared;
  View<BF16, 2> out;

  // Gives them as they are stored.
  SHOAL_DEVICE Chunk store(int64_t token, int64_t column) const {
    Vector sum{};
    SHOAL_UNROLL_BY(4)
    for (int k = 0; k < op.slots.shape[1]; ++k) {
      if (op.slots[token][k] == kNoSlot) continue;
      add_scaled(sum, op.weights[token][k],
                 load_vector(rows + op.row_of(token, k) * out.shape[1] + column));
    }
    if (shared.data != nullptr) add_scaled(sum, 1, load_vector(&shared[token][column]));
    const Chunk chunk = to_chunk(sum);
    *reinterpret_cast<Chunk*>(&out[token][column]) = chunk;
    return chunk;
  }
};

}  // namespace shoal::cuda
