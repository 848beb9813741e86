#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "compute/ops/attention_ops.h"
#include "compute/ops/moe_ops.h"
#include "compute/ops/weights.h"

namespace shoal {

// Every allocation starts at a multiple of this, and is counted as a whole number of them.
inline constexpr int64_t kAllocationAlignment = 256;

// RmsNorm.
struct NormWorkload {
  int64_t groups = 0;
  int64_t width = 0;

  bool operator==(const NormWorkload&) const = default;
};

struct MlaWorkload {
  MlaUpShape up;
  int64_t rope = 0;
  int64_t max_absorbed_tokens = 0;  // Rows of one MlaDecode call.
  int64_t top_k = 0;                // Unless 0, MlaDecode is sparse and MlaPrefill is not called.
  int64_t group = 1;                // See MlaDecode. top_k counts groups.

  bool operator==(const MlaWorkload&) const = default;
};

struct GqaWorkload {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t unrotated = 0;   // The last values of each head, which RoPE leaves.
  int64_t norm_ranks = 0;  // Whose sums QkNorm adds. 0: it is not called.

  int64_t rope() const { return head_dim - unrotated; }
  bool operator==(const GqaWorkload&) const = default;
};

struct IndexWorkload {
  int64_t heads = 0;
  int64_t width = 0;
  int64_t top_k = 0;
  int64_t rope = 0;
  int64_t max_tokens = 0;  // Rows of one IndexSelect call.
  Pairing pairing{};
  int64_t ratio = 1;
  bool pooled = ratio > 1;       // PoolKeys stores the keys, and a query's last values are rotated.
  int64_t shortlist_blocks = 0;  // Above 0, it makes or follows a Shortlist.
  int64_t block_keys = 0;
  bool makes_shortlist = false;

  bool operator==(const IndexWorkload&) const = default;
};

struct WindowWorkload {
  int64_t heads = 0;
  int64_t width = 0;
  int64_t rope = 0;
  int64_t window_tokens = 0;
  int64_t ratio = 0;       // 0: there are no pooled entries.
  int64_t top_k = 0;       // 0: every pooled entry is read.
  int64_t max_tokens = 0;  // Rows of one WindowAttention call.
  bool norms_query = true;
  bool takes_tokens = false;  // See WindowAttention.

  bool operator==(const WindowWorkload&) const = default;
};

struct PoolWorkload {
  int64_t width = 0;
  int64_t rope = 0;
  int64_t ratio = 0;
  int64_t series = 1;
  bool for_index = false;
  int64_t max_tokens = 0;  // Rows of one PoolKeys call.
  bool in_slots = false;   // It has no window pages, and its norm comes first.
  bool keeps_unrotated = false;

  bool operator==(const PoolWorkload&) const = default;
};

// ShortConv, over the queries, keys and values, and then DeltaRule.
struct DeltaWorkload {
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t key_width = 0;
  int64_t value_width = 0;
  float lower_bound = 0;  // Below 0, each key channel has a decay.

  int64_t channels() const { return 2 * key_heads * key_width + heads * value_width; }
  int64_t decays() const { return lower_bound < 0 ? key_width : 1; }
  int64_t log_width() const { return key_width + value_width + decays(); }
  bool operator==(const DeltaWorkload&) const = default;
};

struct GateWorkload {
  int64_t groups = 0;
  int64_t width = 0;
  GateFunction function{};
  bool norms = false;
  bool one_gate = false;  // For each group.

  bool operator==(const GateWorkload&) const = default;
};

// LookUpNgrams and AddNgrams.
struct NgramWorkload {
  int64_t longest = 0;
  int64_t heads = 0;
  int64_t width = 0;

  bool operator==(const NgramWorkload&) const = default;
};

struct MergeWorkload {
  int64_t parts = 1;
  int64_t width = 0;
  bool adds = false;

  bool operator==(const MergeWorkload&) const = default;
};

struct MoeWorkload {
  FfnShape experts;  // Those on this rank. Their rows may be narrower than the model's.
  int64_t routed_experts = 0;
  int64_t top_k = 0;
  int64_t max_tokens = 0;       // Rows of one RunExperts call.
  int64_t dispatched_rows = 0;  // Or this many from other ranks, each for one expert.
  RoutingRule rule;
  bool routes_by_token = false;

  bool operator==(const MoeWorkload&) const = default;
};

// The calls that a back end will get: a list for each kind, with each shape at its largest.
struct Workload {
  int64_t max_tokens = 0;
  int64_t max_length = 0;
  int64_t max_logit_rows = 0;
  int64_t hidden = 0;
  int64_t vocab = 0;
  // Each shape given to Linear with up to max_tokens rows. The output head is not among them, and
  // may get more: it can serve every attention group's logit rows at once.
  std::vector<MatrixShape> matrices;
  std::vector<FfnShape> dense_ffns;
  std::vector<NormWorkload> norms;
  std::vector<MlaWorkload> mla;
  std::vector<GqaWorkload> gqa;
  std::vector<MoeWorkload> moe;
  std::vector<IndexWorkload> index;
  bool fp8_cache = false;
  bool deterministic = false;        // A row's bits must not depend on the other rows.
  bool power_of_two_scales = false;  // For a GEMM's input, if the back end rounds it to FP8.
  std::vector<WindowWorkload> window;
  std::vector<PoolWorkload> pools;
  int64_t streams = 0;    // Above 0, MixStreams is called.
  int64_t snapshots = 0;  // Above 0, MixSnapshots is called, with room for so many.
  std::vector<DeltaWorkload> delta;
  std::vector<GateWorkload> gates;
  std::vector<MergeWorkload> merges;
  std::vector<MatrixShape> fp32_matrices;  // Those of `matrices` whose output is FP32.
  bool delays_reads = false;               // MixStreams has `reads`.
  std::vector<NgramWorkload> ngrams;
  int64_t low_rank = 0;  // Above 0, AddLowRank is called, and FFNs may be tapped.
};

// Layers that make the same call list it once.
template <class Call>
void add_call(std::vector<Call>& calls, const Call& call) {
  if (std::ranges::count(calls, call) == 0) calls.push_back(call);
}

// What a back end needs, known without its hardware or its libraries. The memory plan is the sum
// of these figures, and Device::allocated_bytes() must come to exactly that sum.
class Sizing {
 public:
  virtual ~Sizing() = default;

  virtual DType activation_type() const = 0;
  virtual DType cache_type() const = 0;
  // Whether the input of a GEMM with FP8 weights is itself rounded to FP8.
  virtual bool quantizes_activations() const = 0;

  // Throws an Error that names the first shape that the back end lacks.
  virtual void check_supported(const Workload& workload) const = 0;

  // All are multiples of kAllocationAlignment. A format that the back end lacks throws an Error.
  virtual int64_t packed_bytes(const MatrixShape& shape) const = 0;
  virtual int64_t packed_bytes(const FfnShape& shape) const = 0;
  virtual int64_t packed_bytes(const MlaUpShape& shape) const = 0;
  virtual int64_t scratch_bytes(const Workload& workload) const = 0;
};

}  // namespace shoal
