#pragma once

#include "compute/ops/batch.h"
#include "compute/ops/low_rank.h"
#include "compute/ops/view.h"
#include "compute/ops/weights.h"

namespace shoal {

// [positions, width], dense: the cosines of width / 2 angles, then their sines.
using RopeTable = View<const float, 2>;

// Which of n values rotate together: (2i, 2i + 1), or (i, i + n / 2).
enum class Pairing { kInterleaved, kHalfSplit };

// Rotates the last `rope` values of each query head in place, and stores [norm(latent); rotated
// key] at each token's slot. Pairs are interleaved. `rope` may be 0.
struct MlaStore {
  View<const StepToken, 1> tokens;
  Activations<3> query;            // [tokens, heads, nope + rope]
  ConstActivations<2> compressed;  // [tokens, latent + rope]
  View<const float, 1> gain;       // [latent]
  float epsilon = 0;
  RopeTable rope;
  KvLayer cache;
};

// Moves queries into the latent space: out = [transpose(W_UK) nope part; rope part].
struct MlaAbsorb {
  ConstActivations<3> query;  // [tokens, heads, nope + rope]
  const MlaUp* weights = nullptr;
  Activations<3> out;  // [tokens, heads, latent + rope]
};

// Attends causally over the compressed cache: the absorbed form, for few tokens a sequence.
struct MlaDecode {
  ConstActivations<3> query;  // [tokens, heads, latent + rope]
  KvLayer cache;              // Already holds this step's tokens.
  Sequences sequences;
  float softmax_scale = 0;  // Includes the YaRN correction.
  Activations<3> out;       // [tokens, heads, latent]
  // From IndexSelect: each token reads only these positions. With null data it reads them all.
  View<const int32_t, 2> selected;
  // Above 1, they are groups of so many positions, and a token also reads its unfinished group.
  int64_t group = 1;

  // For the token in `row`, which is at `position`: how many keys it reads, and where key j is.
  constexpr int64_t selected_keys(int64_t position) const {
    return selected_groups(position) * group + (position + 1) % group;
  }
  constexpr int64_t selected_key(int64_t row, int64_t position, int64_t j) const {
    const bool is_open = j / group == selected_groups(position);
    return (is_open ? (position + 1) / group : selected[row][j / group]) * group + j % group;
  }
  constexpr int64_t selected_groups(int64_t position) const {
    const int64_t complete = (position + 1) / group;
    return selected.shape[1] < complete ? selected.shape[1] : complete;
  }
};

// Ends the absorbed form: out = W_UV in, head by head.
struct MlaValues {
  ConstActivations<3> in;  // [tokens, heads, latent]
  const MlaUp* weights = nullptr;
  Activations<3> out;  // [tokens, heads, value]
};

// The expanded form, for many tokens of one sequence: rebuilds each head's keys and values from
// the cache, in tiles, and attends causally. Never captured, so its length is a host value.
struct MlaPrefill {
  ConstActivations<3> query;  // [tokens, heads, nope + rope]: the last positions before `length`
  KvLayer cache;              // Already holds this step's tokens.
  View<const PageId, 1> pages;
  int64_t length = 0;
  const MlaUp* weights = nullptr;
  float softmax_scale = 0;
  Activations<3> out;  // [tokens, heads, value]
  // If the weights have adapters: their one matrix, and in the first row the sequence's adapter.
  LowRank adapted;
  RowAdapters adapters;
};

// An RMS norm over all of a token's query heads, and one over all its key heads, in two halves so
// that ranks may share the heads. This one sums the squares of a rank's own.
struct QkSquares {
  ConstActivations<2> query;  // [tokens, heads * head_dim]
  ConstActivations<2> key;    // [tokens, kv_heads * head_dim]
  View<float, 2> out;         // [tokens, 2]: the query's, then the key's
};

// Norms them in place. A mean square is the ranks' sums, added in order, over ranks times the row's
// width. That holds too where each KV head is on several ranks.
struct QkNorm {
  Activations<2> query;
  Activations<2> key;
  View<const float, 3> squares;  // [ranks, tokens, 2]
  View<const float, 1> query_gain;
  View<const float, 1> key_gain;
  float epsilon = 0;

  // `part` is 0 for the query and 1 for the key.
  constexpr float mean_square(int64_t token, int64_t part) const {
    float sum = 0;
    for (int64_t rank = 0; rank < squares.shape[0]; ++rank) sum += squares[rank][token][part];
    return sum / static_cast<float>(squares.shape[0] * (part == 0 ? query.shape[1] : key.shape[1]));
  }
};

// Rotates queries in place, and stores rotated keys and plain values at each token's slot. Only a
// head's first values turn, as many as the table is wide, and their pairs are half-split.
struct GqaStore {
  View<const StepToken, 1> tokens;
  Activations<3> query;       // [tokens, heads, head_dim]
  ConstActivations<3> key;    // [tokens, kv_heads, head_dim]
  ConstActivations<3> value;  // [tokens, kv_heads, head_dim]
  RopeTable rope;
  KvLayer cache;
};

// Causal grouped-query attention for both phases. Head h reads KV head h / (heads / kv_heads).
struct GqaAttention {
  ConstActivations<3> query;  // [tokens, heads, head_dim]
  KvLayer cache;              // Already holds this step's tokens.
  Sequences sequences;
  float softmax_scale = 0;
  Activations<3> out;  // [tokens, heads, head_dim]
};

}  // namespace shoal
