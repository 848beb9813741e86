#pragma once

// Residuals that are more than one sum: several streams, joined by manifold-constrained
// hyper-connections, or a sum that is set aside every few layers.

#include "compute/ops/dense_ops.h"

namespace shoal {

inline constexpr int64_t kMaxStreams = 4;

// How a sublayer reads n streams and writes back to them. A token's logits are `weight` times its
// streams, laid end to end and RMS-normed without a gain. They have up to three parts, and each
// part is multiplied by its own `scale` before `base` is added.
//  - n to read with: sigmoid + epsilon.
//  - n to write with: 2 * sigmoid.
//  - n x n to mix with: a softmax of each row + epsilon. Then `rounds` times, each column is
//    divided by its sum + epsilon, and between two of those so is each row.
// The model's last connection only reads, and has only the first part.
struct HyperConnection {
  View<const float, 2> weight;  // [n * (n + 2), n * hidden] or [n, n * hidden], dense
  View<const float, 1> base;    // One for each of those rows.
  View<const float, 1> scale;   // [3] or [1]
  float epsilon = 0;
  int32_t rounds = 0;

  constexpr bool writes() const { return scale.shape[0] == 3; }
};

// AddNorm for streams. All of it is FP32, and a token's result never depends on the other rows.
//  1. With a delta, let d = delta + apart. Stream k becomes write[k] * d plus the sum over j of
//     mix[j, k] * stream j. If `mixes` is false, d is simply added to each stream.
//  2. out = RMS norm of the streams' sum, weighted as `next` reads them.
//  3. If `next` writes, its weights for that replace those in `coefficients`.
//
// With `reads`, each sublayer reads as the connection before it said. Step 2 then takes its weights
// from there, or the first stream alone if `starts`, and step 3 also leaves `next`'s there.
struct MixStreams {
  View<float, 2> residual;    // [tokens, n * hidden], dense
  ConstActivations<2> delta;  // [tokens, hidden] or null
  ConstActivations<2> apart;  // [tokens, hidden] or null
  bool mixes = true;
  View<float, 2> coefficients;  // [tokens, n + n * n], dense: write, then mix
  HyperConnection next;
  View<const float, 1> gain;  // [hidden]
  float epsilon = 0;          // Of both norms.
  Activations<2> out;         // [tokens, hidden]; may be `delta` itself
  RoundedRows rounded;
  View<float, 2> reads;  // [tokens, n], dense, or null
  bool starts = false;

  constexpr int64_t streams() const { return residual.shape[1] / gain.shape[0]; }
};

inline constexpr int64_t kMaxSnapshots = 15;

// AddNorm for attention residuals. All of it is FP32, and a token's result never depends on the
// other rows.
//  1. residual += delta + apart.
//  2. The first `count` snapshots and the residual each get a score: score_weight . RMS norm with
//     score_gain. Their mixture is weighted by the softmax of those, and `out` is its RMS norm.
//  3. If `sets_aside`, the residual becomes snapshot `count`, and then zero.
struct MixSnapshots {
  View<float, 2> residual;    // [tokens, hidden]
  ConstActivations<2> delta;  // [tokens, hidden] or null
  ConstActivations<2> apart;  // [tokens, hidden] or null; only with a delta
  View<float, 3> snapshots;   // [tokens, at most kMaxSnapshots, hidden], dense
  int64_t count = 0;
  bool sets_aside = false;
  View<const float, 1> score_gain;    // [hidden]
  View<const float, 1> score_weight;  // [hidden]
  View<const float, 1> gain;          // [hidden]
  float epsilon = 0;                  // Of all the norms.
  Activations<2> out;                 // [tokens, hidden]; may be `delta` itself
  RoundedRows rounded;
  Activations<2> mixture;  // [tokens, hidden] or null: gets it before the norm
};

}  // namespace shoal
