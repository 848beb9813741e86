#pragma once

// The inner loops, compiled once for each instruction set. Everything above them is plain C++.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "compute/cpu/cpu_layout.h"
#include "compute/ops/recurrent_ops.h"

namespace shoal::cpu {

// A GEMM's input rows, [blocks, rows, kBlockColumns], so that a pass over them is sequential.
// They are FP32, or BF16 where the instruction set multiplies BF16 pairs. For weights with short
// groups they are rounded to 8 bits, with a scale for each group.
struct Operands {
  void* data = nullptr;
  int64_t rows = 0;
  WeightFormat weights = WeightFormat::kBF16;  // That they will meet.
};

// No BF16 dot product can take these weights.
constexpr bool exceeds_bf16(WeightFormat format) {
  return has_codes_of(format, DType::kF16) || has_codes_of(format, DType::kF32);
}

// A float panel is [strips, columns / 2, strip_rows, 2], where a strip is two vectors of rows. An
// odd last column is paired with zeros. Reading all strips at once gives the memory system several
// streams. F16 and F32 have no pairs, and are [strips, columns, strip_rows].
struct PanelLayout {
  int64_t strip_rows;
  int64_t columns;
  bool has_pairs = true;

  constexpr int64_t strip_elements() const { return strip_rows * round_up(columns, 2); }
  constexpr int64_t row_offset(int64_t row) const {
    return row / strip_rows * strip_elements() + row % strip_rows * (has_pairs ? 2 : 1);
  }
  constexpr int64_t column_offset(int64_t column) const {
    return has_pairs ? (column & ~int64_t{1}) * strip_rows + (column & 1) : column * strip_rows;
  }
  constexpr int64_t index(int64_t row, int64_t column) const {
    return row_offset(row) + column_offset(column);
  }
};

// kPanelRows rows of a matrix.
struct Panel {
  const void* data = nullptr;
  int64_t columns = 0;
  const float* scales = nullptr;     // See panel_scale_count().
  int64_t stored_columns = columns;  // A GEMM may use only the first of them.
  WeightFormat format = WeightFormat::kBF16;
  // What the caller reads soon, for a GEMM to fetch meanwhile: a panel much like this one, or else,
  // if this one is BF16, some lines.
  const void* next = nullptr;
  std::span<const void* const> upcoming;
};

// The tokens that precede one in falling order of logit, with ties to the lowest id.
struct Precedence {
  int64_t count = 0;
  double weight = 0;
};

// The largest tile of dot_rows(), whose sums fit in 16 registers beside their factors.
inline constexpr int64_t kDotRows = 4;
inline constexpr int64_t kDotWeightRows = 3;

// A block of one head of DeltaRule, for some columns of its state.
struct DeltaBlock {
  struct Entry {
    const float* key;
    float* u;
    const float* decay;
  };

  View<const float, 2> state;  // [key width, columns], before the block
  bool is_cold = false;        // It is not in the cache yet.
  bool has_channel_decays = false;
  std::array<Entry, kStateBlock> entries;
};

struct DeltaToken {
  const float* query;
  float query_scale;
  float strength;  // After its sigmoid.
  const float* value;
  float* out;
};

struct LowRankRow {
  const float* in = nullptr;
  float* out = nullptr;
};

// Counts are in elements, and no kernel reads or writes past them.
struct Kernels {
  std::string_view instruction_set;
  int64_t strip_rows;

  // Writes a row from `column`, a multiple of kPanelRows, and zeros to the end of the
  // GEMM's last step.
  void (*store_operands)(const float* in, int64_t count, Operands out, int64_t row, int64_t column);
  // That a row takes in each block of Operands.
  int64_t (*operand_bytes)(WeightFormat weights);
  // out[row, 0..63] = in[row] * transpose(panel). A value's terms are summed in an order that no
  // other row affects. FP8 takes at most kBatchRows rows.
  void (*multiply)(Operands in, const Panel& panel, float* out, int64_t out_stride);

  // Makes a panel of up to kPanelRows rows. Its other rows keep what they held.
  void (*pack_rows)(std::span<const BF16* const> rows, int64_t columns, BF16* panel);
  // Transposes up to kPanelRows columns, from `first`, into a panel of kTileKeys stored columns.
  void (*pack_transposed)(std::span<const BF16* const> rows, int64_t first, int64_t columns,
                          BF16* panel);

  void (*widen)(const BF16* in, int64_t count, float* out);
  void (*narrow)(const float* in, int64_t count, BF16* out);
  // out = codes * scale, exactly if that is a power of two. NaN codes need a NaN scale.
  void (*widen_codes)(const Fp8* codes, float scale, int64_t count, BF16* out);
  // out[0..63] = the sum over rows, in order, of weights[row] * max(0, in[row, 0..63]).
  void (*weigh_positive)(const float* in, const float* weights, int64_t rows, float* out);
  // out = a * a_scale + b * b_scale. Here and below, `out` may be an input.
  void (*blend)(const float* a, float a_scale, const float* b, float b_scale, int64_t count,
                float* out);
  void (*scale)(const float* in, float factor, int64_t count, float* out);
  float (*sum_of_squares)(const float* in, int64_t count);
  // out = in * factor * gain
  void (*normalize)(const float* in, float factor, const float* gain, int64_t count, float* out);
  void (*rms_norm)(const float* in, const float* gain, float epsilon, int64_t count, float* out);
  // weight . rms_norm(in)
  float (*normed_dot)(const float* in, const float* gain, float epsilon, const float* weight,
                      int64_t count);
  void (*glu)(const float* gate, const float* up, Glu glu, int64_t count, float* out);
  // values *= function(gates)
  void (*gate)(const float* gates, GateFunction function, int64_t count, float* values);

  // For each row, out += transpose(up) * (down * in).
  void (*add_low_rank)(std::span<const LowRankRow> rows, View<const BF16, 2> down,
                       View<const BF16, 2> up);

  // One token of ShortConv, from its inputs, the oldest first.
  void (*convolve)(std::span<const float* const, kConvTaps> inputs, View<const float, 2> weight,
                   float* out);
  // out = exp(bound * sigmoid(rate * (in + bias)))
  void (*bounded_decays)(const float* in, const float* bias, float rate, float bound, int64_t count,
                         float* out);
  // Writes u and the output of the tokens whose entries start at `first`. A token's sums have one
  // order, whichever others come with it. `factors` is DeltaScratch's.
  void (*extend_block)(const DeltaBlock& block, int64_t first, std::span<const DeltaToken> tokens,
                       float* factors);
  // Writes the state after a whole block, with the strides of the one before, which it may replace.
  void (*close_block)(const DeltaBlock& block, float* factors, float* next);

  // Step 1 of MixStreams, with a token's coefficients, on its [n, hidden] streams.
  void (*mix_streams)(const float* delta, const float* coefficients, View<float, 2> streams);
  // out = in * transpose(weights), in FP32, for up to kDotRows and kDotWeightRows rows. No sum
  // depends on the other rows.
  void (*dot_rows)(View<const float, 2> in, View<const float, 2> weights, View<float, 2> out);

  bool (*all_finite)(const float* in, int64_t count);
  float (*max)(const float* in, int64_t count);
  int64_t (*argmax)(const float* in, int64_t count);  // The lowest index. No input may be NaN.
  // out = exp((in - max) * factor), unless `out` is null. Returns the sum.
  double (*exponentiate)(const float* in, float max, float factor, int64_t count, float* out);
  // Adds values of weight exp(gate) to weighted means, and to the logarithms of their weights.
  void (*add_to_means)(const float* values, const float* gates, int64_t count, float* means,
                       float* logs);
  // Turns uniform draws into (logit - max) * factor - log(-log(draw)).
  void (*gumbel_scores)(const float* logits, float max, float factor, int64_t count, float* draws);
  // Measures what precedes `token`, and sets all other scores, its own too, to -infinity.
  Precedence (*keep_preceding)(const float* logits, const float* weights, int64_t count,
                               int64_t token, float* scores);
};

// Those that this machine can run, fastest first.
std::vector<Kernels> runnable_kernels();

}  // namespace shoal::cpu
