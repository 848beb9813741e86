#pragma once

// Each of these fills a rig with seeded inputs of a given shape, runs ops on it and reads their
// results. The conformance cases and the check at start-up share them.

#include "compute/conformance/batch.h"

namespace shoal::conformance {

inline constexpr WeightFormat kBf16 = WeightFormat::kBF16;
inline constexpr WeightFormat kFp8 = WeightFormat::kBlockFp8;

Workload workload_with(int64_t tokens, const MatrixShape& shape);
Results embed(Rig& rig, const Batch& batch, int64_t vocab, int64_t hidden);
Results add_norm(Rig& rig, int64_t tokens, int64_t hidden, bool with_delta);
Results rms_norm(Rig& rig, const Shape<3>& shape);
Results rounded_norms(Rig& rig, int64_t width);
Results gather_rows(Rig& rig, int64_t width, const std::vector<int32_t>& indices);  // Of 9 rows.

struct Mla {
  MlaUpShape up;
  int64_t rope;
  bool fp8 = false;
  int64_t top_k = 0;  // 0: dense.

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

struct Indexer : IndexWorkload {
  Workload workload(const Batch& batch) const;

  // `reference` keeps FP32, so that a value on the edge between two codes may take either.
  Results store(Rig& rig, const Batch& batch, Pairing pairs) const;

  // Small whole numbers and powers of two make every score exact, and a small `most` many equal.
  Results select(Rig& rig, const Batch& batch, float most) const;
};

struct Router {
  int64_t experts;
  int64_t top_k;
  RoutingRule rule;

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
