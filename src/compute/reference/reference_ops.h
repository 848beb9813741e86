#pragma once

#include <span>
#include <vector>

#include "compute/ops/device.h"
#include "compute/ops/fp8_cache.h"

namespace shoal::reference {

// A copy of a checkpoint's matrix, in the checkpoint's order.
struct PlainMatrix {
  Buffer memory;
  MatrixSource values;
  int64_t bytes = 0;

  std::span<std::byte> span() const { return {memory.get(), static_cast<size_t>(bytes)}; }
};

struct StackedMatrix final : Matrix {
  using Matrix::Matrix;
  std::vector<PlainMatrix> parts;
};

struct PlainFfns final : Ffns {
  struct One {
    PlainMatrix gate, up, down;
  };
  using Ffns::Ffns;
  std::vector<One> ffns;

  std::vector<std::span<std::byte>> memory_of(int64_t index) const override {
    return {ffns[index].gate.span(), ffns[index].up.span(), ffns[index].down.span()};
  }
};

struct PlainMlaUp final : MlaUp {
  using MlaUp::MlaUp;
  PlainMatrix matrix;
};

float dot(const float* a, const float* b, int64_t count);
void rms_norm(const float* in, View<const float, 1> gain, float epsilon, float* out);
std::vector<float> layer_norm(const float* in, View<const float, 1> gain, View<const float, 1> bias,
                              float epsilon);
void rotate(float* values, View<const float, 1> cos_sin, Pairing pairing);
void softmax(std::span<float> values);
float sigmoid(float value);
float log_add_exp(float a, float b);  // log(exp(a) + exp(b))
// out[t, r] = in[t] . weight[first_row + r], for each column r of out.
void multiply(View<const float, 2> in, const PlainMatrix& weight, int64_t first_row,
              View<float, 2> out);
// Row r is the taps' rows[r], of which a token has `each`.
void apply_ffn(View<const float, 2> in, const PlainFfns& ffns, int64_t index, View<float, 2> out,
               const FfnTaps& taps, std::span<const int64_t> rows, int64_t each);
// To `out`, from the matrix's rows that start at `first_row`.
void add_low_rank(const LowRank& factors, int64_t matrix, int32_t adapter, const float* in,
                  int64_t first_row, View<float, 1> out);
// In these two, `entry` gives the cache's shape whether or not it is FP8.
void store(const std::vector<float>& values, const Fp8Entry& entry, const KvLayer& cache,
           int64_t slot);
void load(const Fp8Entry& entry, const KvLayer& cache, int64_t slot, float* out);
// Steps 3 and 4 of IndexStore.
void store(const std::vector<float>& key, const IndexCache& cache, int64_t slot);
// Indices by falling value, with ties to the lowest index.
std::vector<int32_t> rank_descending(std::span<const float> values);
bool all_finite(View<const float, 1> values);

class ReferenceOps final : public Ops {
 public:
  void run(const Embed& op) override;
  void run(const AddNorm& op) override;
  void run(const MixStreams& op) override;
  void run(const MixSnapshots& op) override;
  void run(const RmsNorm& op) override;
  void run(const Gate& op) override;
  void run(const Linear& op) override;
  void run(const FeedForward& op) override;
  void run(const AddLowRank& op) override;
  void run(const GatherRows& op) override;
  void run(const MergeRows& op) override;

  void run(const MlaStore& op) override;
  void run(const MlaAbsorb& op) override;
  void run(const MlaDecode& op) override;
  void run(const MlaValues& op) override;
  void run(const MlaPrefill& op) override;
  void run(const QkSquares& op) override;
  void run(const QkNorm& op) override;
  void run(const GqaStore& op) override;
  void run(const GqaAttention& op) override;
  void run(const WindowStore& op) override;
  void run(const PoolKeys& op) override;
  void run(const WindowAttention& op) override;
  void run(const IndexStore& op) override;
  void run(const IndexSelect& op) override;
  void run(const ShortConv& op) override;
  void run(const DeltaRule& op) override;
  void run(const LookUpNgrams& op) override;
  void run(const AddNgrams& op) override;

  void run(const Route& op) override;
  void run(const RunExperts& op) override;
  void run(const Combine& op) override;

  void run(const Sample& op) override;
  void run(const Logprobs& op) override;
  void run(const AcceptDrafts& op) override;
  void run(const WidenLogits& op) override;
};

}  // namespace shoal::reference
