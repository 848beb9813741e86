#pragma once

// What one layer is made of, as plain data. Each kind has a file in model/layers.

#include <optional>
#include <variant>

#include "compute/ops/moe_ops.h"
#include "model/spec/rope_config.h"

namespace shoal {

// Sparse attention's key selector.
struct IndexerSpec {
  int64_t heads = 0;
  int64_t head_dim = 0;
  bool interleaved_rope = false;

  bool operator==(const IndexerSpec&) const = default;
};

// Multi-head latent attention.
struct MlaSpec {
  int64_t heads = 0;
  int64_t query_rank = 0;  // 0: queries come straight from the hidden state.
  int64_t latent = 0;
  int64_t nope = 0;
  int64_t rope = 0;
  int64_t value = 0;
  int64_t top_k = 0;  // The keys that each token reads. 0: all of them.
  // A sparse layer with none reads the keys that the last indexer with its top_k chose.
  std::optional<IndexerSpec> indexer;

  bool operator==(const MlaSpec&) const = default;
};

// What one RMS norm of a token's queries, or of its keys, covers.
enum class QkNormSpan { kNone, kEachHead, kAllHeads };

// Grouped-query attention.
struct GqaSpec {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t unrotated = 0;  // The last values of each head, which RoPE leaves.
  bool qkv_bias = false;
  bool out_bias = false;
  QkNormSpan qk_norm = QkNormSpan::kNone;

  bool operator==(const GqaSpec&) const = default;
};

// Attention over the last few tokens, and over entries that each pool a group of tokens. A token
// has one vector, which is key and value for every head.
struct WindowSpec {
  int64_t heads = 0;
  int64_t query_rank = 0;
  int64_t width = 0;
  int64_t rope = 0;
  int64_t window_tokens = 0;
  int64_t out_groups = 0;  // Of heads. Each is projected to out_rank values by itself.
  int64_t out_rank = 0;
  int64_t ratio = 0;  // The tokens in a group. 0: nothing is pooled.
  // With an indexer, groups overlap and each token reads top_k entries. Without, it reads them all.
  std::optional<IndexerSpec> indexer;
  int64_t top_k = 0;

  bool operator==(const WindowSpec&) const = default;
};

struct DenseFfnSpec {
  int64_t width = 0;

  bool operator==(const DenseFfnSpec&) const = default;
};

// The number of experts is the model's: see MoeConfig.
struct MoeSpec {
  int64_t width = 0;
  int64_t shared_width = 0;  // 0: no shared expert.
  RoutingRule routing;
  bool router_bias = false;
  bool routes_by_token = false;  // A table of token ids picks the experts.
  float limit = 0;               // See FfnShape.

  bool operator==(const MoeSpec&) const = default;
};

using AttentionSpec = std::variant<MlaSpec, GqaSpec, WindowSpec>;
using FfnSpec = std::variant<DenseFfnSpec, MoeSpec>;

struct LayerSpec {
  AttentionSpec attention;
  FfnSpec ffn;
  std::optional<RopeConfig> rope;  // In place of the model's.

  bool has_experts() const { return std::holds_alternative<MoeSpec>(ffn); }
  bool operator==(const LayerSpec&) const = default;
};

}  // namespace shoal
