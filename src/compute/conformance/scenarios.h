#pragma once

// Each of these fills a rig with seeded inputs of a given shape, runs ops on it and reads their
// results. The conformance cases and the check at start-up share them.

#include "compute/conformance/batch.h"

namespace shoal::conformance {

inline constexpr WeightFormat kBf16 = WeightFormat::kBF16;
inline constexpr WeightFormat kFp8 = WeightFormat::kBlockFp8;
// Bounds that bend many gates and ups of unit size.
inline constexpr Glu kSitu{.gate_bound = 1, .up_bound = 2};

// Given four rows or more, the second has one NaN and the third one infinity.
std::vector<float> rows_with_faults(Random& random, int64_t rows, int64_t width);

// Room for the rounded rows that a norm writes beside its output.
class RoundedOutput {
 public:
  RoundedOutput(Rig& rig, const Shape<2>& shape);

  RoundedRows rows() const;
  // A back end that does not round gives its plain output, to compare with.
  Result read(const Activations<2>& plain, double variance) const;

 private:
  Rig& rig_;
  bool rounds_;
  Activations<2> codes_;
  View<float, 2> scales_;
};

Workload workload_with(int64_t tokens, const MatrixShape& shape);
// With streams, it also asks for the resolved tokens. With no hidden size, it has no table.
Results embed(Rig& rig, const Batch& batch, int64_t vocab, int64_t hidden, int64_t streams = 0,
              WeightFormat format = WeightFormat::kBF16);
// Of a few adapters with ranks up to `rank`, of which the first has none. Its values have about
// the size of the input's.
LowRank random_low_rank(Rig& rig, Random& random, const Shape<3>& matrices_rows_columns,
                        int64_t rank);
RowAdapters random_adapters(Rig& rig, Random& random, int64_t tokens);
// With `top_k` above 0 they are experts, of which the rank holds some.
Results adapted_ffns(Rig& rig, const FfnShape& shape, int64_t tokens, int64_t top_k, int64_t rank);
Results add_norm(Rig& rig, int64_t tokens, int64_t hidden, bool with_delta);
Results rms_norm(Rig& rig, const Shape<3>& shape);
Results rounded_norms(Rig& rig, int64_t width);
Results gather_rows(Rig& rig, int64_t width, const std::vector<int32_t>& indices);  // Of 9 rows.
Workload workload_with(int64_t tokens, const GateWorkload& call);
Results gate(Rig& rig, int64_t tokens, const GateWorkload& call);
Workload workload_with(int64_t tokens, const MergeWorkload& call);
Results merge_rows(Rig& rig, int64_t tokens, const MergeWorkload& call);
Results widen_logits(Rig& rig, int64_t vocab);

constexpr auto with_fp8_cache(auto attention) {
  attention.fp8 = true;
  return attention;
}

// One MixStreams call.
struct Mixing {
  enum class Delta { kNone, kMixed, kWithApart, kAdded };
  enum class Reads { kOwn, kDelayed, kFirst };

  int64_t streams;
  int64_t hidden;
  Delta delta = Delta::kMixed;
  bool is_last = false;  // Its connection only reads.
  bool rounds_rows = false;
  Reads reads = Reads::kOwn;
  int32_t rounds = 3;  // So few that one more or fewer would show.

  Workload workload(int64_t tokens) const;

  // With Delta::kMixed the output overwrites the delta.
  MixStreams place(Rig& rig, int64_t tokens, uint64_t seed = 1) const;

  Results mix(Rig& rig, int64_t tokens, uint64_t seed = 1) const;
};

// One MixSnapshots call.
struct Snapshots {
  int64_t hidden;
  int64_t room;
  int64_t count;
  bool sets_aside = false;
  int64_t deltas = 1;  // The output overwrites a single one. The second is `apart`.
  bool keeps_mixture = false;
  bool rounds_rows = false;

  Workload workload(int64_t tokens) const;

  Results mix(Rig& rig, int64_t tokens) const;
};

struct Mla {
  MlaUpShape up;
  int64_t rope;
  bool fp8 = false;
  int64_t top_k = 0;  // 0: dense.
  int64_t group = 1;
  int64_t low_rank = 0;  // Above 0, prefills have adapters.

  Fp8Entry layout() const { return Fp8Entry::mla(up.latent, rope); }
  int64_t entry() const { return up.latent + rope; }
  int64_t query() const { return up.nope + rope; }

  Workload workload(const Batch& batch) const;

  Activations<3> rows(Rig& rig, const Batch& batch, Random& random, int64_t width) const;

  Results store(Rig& rig, const Batch& batch) const;

  Results project(Rig& rig, const Batch& batch) const;

  Results decode(Rig& rig, const Batch& batch) const;

  // Runs each sequence in turn, the last one, which may hold the fault, first.
  Results prefill(Rig& rig, const Batch& batch) const;
};

struct Gqa : GqaWorkload {
  bool fp8 = false;

  Fp8Entry layout() const { return Fp8Entry::gqa(kv_heads, head_dim); }
  int64_t entry() const { return 2 * kv_heads * head_dim; }

  Workload workload(const Batch& batch) const;

  Activations<3> rows(Rig& rig, const Batch& batch, Random& random, int64_t count) const;

  // QkSquares, and QkNorm with the sums of `norm_ranks` ranks.
  Results norm(Rig& rig, const Batch& batch) const;

  Results store(Rig& rig, const Batch& batch) const;

  Results attend(Rig& rig, const Batch& batch) const;
};

// In these two, a batch's pages must hold whole groups.
struct Window : WindowWorkload {
  bool fp8 = false;

  Fp8Entry layout() const { return Fp8Entry::mla(width - rope, rope); }

  Workload workload(const Batch& batch) const;

  Results store(Rig& rig, const WindowBatch& batch) const;

  // If there are several sequences, the last may have at most a window of tokens.
  WindowAttention place(Rig& rig, const WindowBatch& batch) const;

  Results attend(Rig& rig, const WindowBatch& batch) const;
};

struct Pooling : PoolWorkload {
  bool fp8 = false;

  Workload workload(const Batch& batch) const;

  // The op on seeded rows, with a seeded state before each sequence and NaN in all the others.
  PoolKeys place(Rig& rig, const WindowBatch& batch) const;
  // The entries, the states, and any unrotated rows.
  Results read(Rig& rig, const PoolKeys& op) const;

  Results pool(Rig& rig, const WindowBatch& batch) const;
};

struct Indexer : IndexWorkload {
  Workload workload(const Batch& batch) const;

  // `reference` keeps FP32, so that a value on the edge between two codes may take either.
  Results store(Rig& rig, const Batch& batch, Pairing pairs) const;

  // Small whole numbers and powers of two make every score exact, and a small `most` many equal.
  // A shortlist that it makes is the second result.
  Results select(Rig& rig, const Batch& batch, float most) const;
};

struct Ngrams : NgramWorkload {
  int64_t streams;
  int64_t hidden;

  Workload workload(const Batch& batch) const;

  // From a small table in host memory, which `rig` keeps.
  Results look_up(Rig& rig, const Batch& batch, std::optional<WeightFormat> format = {}) const;

  Results add(Rig& rig, int64_t tokens) const;
};

struct Recurrence : DeltaWorkload {
  // Even heads forget at once, but for every other channel of head 2, and head 1 forgets nothing.
  // The last key head's keys all point much the same way.
  bool extreme = false;

  Workload workload(const Batch& batch) const;

  // A token's inputs are [query; key; value; decays; strengths].
  int64_t input_width() const { return channels() + heads * (decays() + 1); }
  std::vector<float> random_inputs(Random& random, const Batch& batch) const;

  // The ops on seeded inputs, with a seeded past for each sequence and NaN in all other state.
  ShortConv place_conv(Rig& rig, const StateBatch& batch) const;
  DeltaRule place_rule(Rig& rig, const StateBatch& batch) const;
  // These give an op other inputs, and a fresh output.
  void feed(Rig& rig, std::span<const float> inputs, ShortConv& op) const;
  void feed(Rig& rig, std::span<const float> inputs, DeltaRule& op) const;

  Results convolve(Rig& rig, const StateBatch& batch) const;
  Results advance(Rig& rig, const StateBatch& batch) const;
};

// An index cache with nothing in it, and its keys times their scales, less the reserved page.
IndexCache empty_index(Rig& rig, const Batch& batch, int64_t width);
Result read_index(Rig& rig, const IndexCache& cache, double variance);

struct Router {
  int64_t experts;
  int64_t top_k;
  RoutingRule rule;
  bool by_token = false;  // The table repeats an expert in many of its rows.

  Workload workload(int64_t tokens) const;

  // Returns the slots, then the weights. Expert e lives in slot 1000 + e.
  Results route(Rig& rig, const std::vector<float>& logits, const std::vector<float>& bias,
                const std::vector<int64_t>& padding = {}) const;
};

enum class Shared { kNone, kApart, kInPlace };
Results combine(Rig& rig, const Shape<3>& shape, Shared shared, uint64_t seed);
// As a layer ends. A back end may make one kernel of the two, unless `between` waits.
Results combine_and_norm(
    Rig& rig, const Shape<3>& shape, const std::function<void()>& between = [] {});

// One Sample call, built a row at a time. Row i has request index i + 1.
class Draws {
 public:
  explicit Draws(int64_t vocab) : vocab_(vocab) {}

  void add(SamplingRow row, const std::vector<float>& logits,
           const std::vector<TokenId>& history = {0}, const std::vector<LogitBias>& biases = {});

  // Masks the row last added. The bits past the vocabulary stay as they are in `words`.
  void mask(const std::vector<MaskWord>& words);

  void add_padding();

  Workload workload() const;

  // Returns the tokens, the request indices and the logits. The lists are padded to at least
  // `capacity`.
  Results run(Rig& rig, int64_t capacity = 1) const;

 private:
  int64_t vocab_;
  std::vector<SamplingRow> rows_;
  std::vector<float> logits_;
  std::vector<LogitBias> biases_;
  std::vector<MaskWord> masks_;
  std::vector<std::vector<TokenId>> histories_;
};

// Rows with random settings. Histories and biases name the likeliest tokens, so that they matter.
Draws varied_draws(int64_t rows, int64_t vocab, uint64_t seed);
// Row 1 has many ties and row 2 a NaN.
Results logprobs(Rig& rig, int64_t vocab, int64_t top);

}  // namespace shoal::conformance
