#pragma once

// Sparse attention's indexer, which chooses the keys that each token's MlaDecode reads.

#include "compute/ops/attention_ops.h"

namespace shoal {

// One layer's index keys, under the same page ids as its KvLayer. Both arrays are dense.
struct IndexCache {
  Activations<3> keys;    // [pages, page_size, width]: FP8, or on `reference` also FP32
  View<float, 2> scales;  // [pages, page_size]
};

// Makes index queries and keys ready to be scored, and stores each key at its token's slot.
//  1. The key gets a layer norm.
//  2. In the key and in each query head, as many values as `rope` is wide are rotated.
//  3. Each is multiplied by the orthonormal Walsh-Hadamard matrix, which spreads outliers.
//  4. If the cache is FP8, each is rounded with one power_of_two_scale(). Otherwise its scale is 1.
struct IndexStore {
  View<const StepToken, 1> tokens;
  ConstActivations<3> query;  // [tokens, heads, width]; the width is a power of two
  ConstActivations<2> key;    // [tokens, width], or null if PoolKeys stores the keys
  View<const float, 1> gain;
  View<const float, 1> bias;
  float epsilon = 0;
  RopeTable rope;
  Pairing pairing{};
  IndexCache cache;
  Activations<3> query_codes;   // [tokens, heads, width], dense, of the cache's type
  View<float, 2> head_weights;  // [tokens, heads]: each is multiplied by its query's scale
  int64_t first_rotated = 0;
};

// A first indexer may narrow the choice of later ones to some blocks of consecutive keys.
struct Shortlist {
  // [tokens, most]: min(most, the blocks that the token has keys in) block numbers, rising. Or
  // null.
  View<int32_t, 2> blocks;
  int64_t block_keys = 0;  // most * block_keys is at least top_k + block_keys.
  // Whether the op writes them, or else chooses only among their keys. A block's score is that of
  // its best key, the token's last block is always listed, and ties go to the lowest.
  bool is_made = false;
};

// A token gives each position j up to its own the score
//   scales[j] * sum over heads of head_weights[h] * max(0, query_codes[h] . keys[j]),
// and keeps the best top_k, with ties to the lowest position. With a NaN score the choice is
// arbitrary, but of valid positions.
struct IndexSelect {
  ConstActivations<3> query_codes;
  View<const float, 2> head_weights;
  IndexCache cache;  // Already holds this step's tokens.
  Sequences sequences;
  // [tokens, top_k]: min(top_k, position + 1) positions, rising. The rest is not written.
  View<int32_t, 2> selected;
  // Above 1, keys are pooled entries, of which position p has (p + 1) / ratio: perhaps none.
  int64_t ratio = 1;
  Shortlist shortlist;
};

}  // namespace shoal
