#include "bench/gpu/peers/checks.h"

#include <fmt/format.h>

#include <cmath>
#include <stdexcept>

namespace shoal::bench {
namespace {

constexpr int kSpots = 12;

// Spot 0 is the first place and spot 1 the last. The others look random, anew for each axis.
int64_t place_of(int spot, int axis, int64_t size) {
  if (spot < 2) return spot * (size - 1);
  return static_cast<int64_t>(mix_bits(kSpots * axis + spot) % size);
}

void require_near(const char* what, double found, double expected, double tolerance) {
  if (tolerance > 0 && std::abs(found - expected) <= tolerance) return;
  throw std::runtime_error(fmt::format("{} is {:.5g}, and the host makes it {:.5g} within {:.2g}",
                                       what, found, expected, tolerance));
}

class Sum {
 public:
  void add(double term) {
    total_ += term;
    squares_ += term * term;
  }
  double total() const { return total_; }

  // A wrong result is off by about the root of the squares, and a right one by far under 1% of it.
  void require(const char* what, double found) const {
    require_near(what, found, total_, 0.02 * std::sqrt(squares_) + 0.01 * std::abs(total_));
  }

 private:
  double total_ = 0;
  double squares_ = 0;
};

template <class T>
std::vector<float> floats(Stream& stream, const T* array, int64_t count, int64_t rows = 1,
                          int64_t stride = 0) {
  const std::vector<T> codes = stream.download(array, count, rows, stride);
  std::vector<float> values(codes.size());
  std::ranges::transform(codes, values.begin(), [](T code) { return to_float(code); });
  return values;
}

std::vector<float> scaled(std::vector<float> values, const std::vector<float>& scales) {
  for (size_t i = 0; i < values.size(); ++i) values[i] *= scales[i / kFp8Block];
  return values;
}

std::vector<float> scales_of(Stream& stream, const RoundedInput& in, int64_t row) {
  const int64_t first = row / in.slab_rows * in.blocks() * in.scale_stride() + row % in.slab_rows;
  return floats(stream, in.scales + first, 1, in.blocks(), in.scale_stride());
}

std::vector<float> input_row(Stream& stream, const RoundedInput& in, int64_t row) {
  return scaled(floats(stream, in.codes + row * in.columns, in.columns),
                scales_of(stream, in, row));
}

// The rows of all groups are counted together.
std::vector<float> weight_row(Stream& stream, const Product& op, int64_t row) {
  const int64_t k = op.shape.k;
  if (!op.shape.fp8())
    return floats(stream, reinterpret_cast<const BF16*>(op.weights) + row * k, k);
  const int64_t blocks = k / kFp8Block;
  return scaled(floats(stream, reinterpret_cast<const Fp8*>(op.weights) + row * k, k),
                floats(stream, op.weight_scales + row / kFp8Block * blocks, blocks));
}

Sum dot(const float* a, const float* b, int64_t count) {
  Sum sum;
  for (int64_t i = 0; i < count; ++i) sum.add(static_cast<double>(a[i]) * b[i]);
  return sum;
}

}  // namespace

void check_rounding(Stream& stream, const BF16* in, const RoundedInput& out, bool swiglu) {
  const int64_t width = out.columns * (swiglu ? 2 : 1);
  for (int spot = 0; spot < kSpots; ++spot) {
    const int64_t row = place_of(spot, 0, out.rows);
    const std::vector<float> values = floats(stream, in + row * width, width);
    const std::vector<float> found = input_row(stream, out, row);
    const std::vector<float> scales = scales_of(stream, out, row);
    for (int64_t i = 0; i < out.columns; ++i) {
      double value = values[i];
      if (swiglu) value *= values[out.columns + i] / (1 + std::exp(-value));
      // FP8 is off by a sixteenth at most, or by half of its least step, which is 2^-9.
      require_near("a rounded value", found[i], value,
                   std::abs(value) / 16 + scales[i / kFp8Block] / 512);
    }
  }
}

void check_product(Stream& stream, const Product& op) {
  const ProductShape& shape = op.shape;
  for (int spot = 0; spot < kSpots; ++spot) {
    const int64_t row = place_of(spot, 0, shape.all_rows());
    const int64_t column = place_of(spot, 1, shape.n);
    const std::vector<float> in = shape.fp8() ? input_row(stream, op.rounded, row)
                                              : floats(stream, op.in + row * shape.k, shape.k);
    const std::vector<float> weights = weight_row(stream, op, row / shape.rows * shape.n + column);
    dot(in.data(), weights.data(), shape.k)
        .require("a product", floats(stream, op.out + row * shape.n + column, 1)[0]);
  }
}

void check_scores(Stream& stream, const deep::IndexCall& op) {
  constexpr int64_t kHeads = deep::kIndexHeads;
  constexpr int64_t kWidth = deep::kKeyWidth;
  constexpr int64_t kPage = deep::kPageKeys;
  const std::vector<int32_t> lengths = stream.download(op.lengths, op.queries);
  for (int spot = 0; spot < kSpots; ++spot) {
    const int64_t sequence = place_of(spot, 0, op.queries);
    const int64_t position = place_of(spot, 1, lengths[sequence]);
    const int32_t* page = op.page_table + sequence * op.table_stride + position / kPage;
    const int64_t entry = stream.download(page, 1)[0] * kPage + position % kPage;
    const auto key = floats(stream, op.keys + entry * kWidth, kWidth);
    const auto queries =
        floats(stream, op.query_codes + sequence * kHeads * kWidth, kHeads * kWidth);
    const auto weights = floats(stream, op.head_weights + sequence * kHeads, kHeads);
    const float scale = floats(stream, op.key_scales + entry, 1)[0];
    Sum score;
    for (int64_t head = 0; head < kHeads; ++head) {
      const double product = dot(&queries[head * kWidth], key.data(), kWidth).total();
      score.add(std::max(product, 0.0) * weights[head] * scale);
    }
    score.require("a score",
                  floats(stream, op.scores + sequence * op.score_stride + position, 1)[0]);
  }
}

void check_attention(Stream& stream, const PromptAttention& op, const BF16* expanded,
                     const BF16* rope) {
  constexpr int kRows = 4;  // Each reads up to a whole head.
  constexpr int64_t kNope = kValueWidth;
  constexpr int64_t kRope = kKeyWidth - kNope;
  const int64_t stride = op.value_stride;
  const auto ropes = floats(stream, rope, op.tokens * kRope);
  for (int spot = 0; spot < kRows; ++spot) {
    const int64_t keys = place_of(spot, 0, op.tokens) + 1;
    const int64_t head = place_of(spot, 1, op.heads);
    const int64_t row = (keys - 1) * op.heads + head;
    const auto query = floats(stream, static_cast<BF16*>(op.queries) + row * kKeyWidth, kKeyWidth);
    const auto entries = floats(stream, expanded + head * stride, stride, keys, op.heads * stride);
    std::vector<Sum> sums(kValueWidth);
    double all = 0;
    for (int64_t key = 0; key < keys; ++key) {
      const float* entry = &entries[key * stride];
      const double score = dot(query.data(), entry, kNope).total() +
                           dot(&query[kNope], &ropes[key * kRope], kRope).total();
      const double weight = std::exp(op.softmax_scale * score);
      all += weight;
      for (int64_t i = 0; i < kValueWidth; ++i) sums[i].add(weight * entry[kNope + i]);
    }
    const auto found = floats(stream, static_cast<BF16*>(op.out) + row * kValueWidth, kValueWidth);
    for (int64_t i = 0; i < kValueWidth; ++i) {
      // The only value of the first token may be exactly zero.
      if (found[i] != 0 || sums[i].total() != 0) sums[i].require("an output", all * found[i]);
    }
  }
}

}  // namespace shoal::bench
