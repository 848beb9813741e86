#include <gmock/gmock.h>

#include <cmath>

#include "base/error.h"
#include "conformance/batch.h"
#include "conformance/fixture.h"

namespace shoal::conformance {
namespace {

constexpr WeightFormat kBf16 = WeightFormat::kBF16;
constexpr WeightFormat kFp8 = WeightFormat::kBlockFp8;
constexpr WeightFormat kInt8 = WeightFormat::kInt8;
constexpr WeightFormat kInt4 = WeightFormat::kInt4;

// Given four rows or more, the second has one NaN and the third one infinity.
std::vector<float> rows_with_faults(Random& random, int64_t rows, int64_t width) {
  std::vector<float> values = random.normals(rows * width);
  if (rows >= 4) {
    values[width + random.below(width)] = kNan;
    values[2 * width + random.below(width)] = kInfinity;
  }
  return values;
}

Workload workload_with(int64_t tokens, const MatrixShape& shape) {
  Workload workload = workload_of(tokens);
  workload.matrices = {shape};
  return workload;
}

Results embed(Rig& rig, const Batch& batch, int64_t vocab, int64_t hidden) {
  Random random(1);
  const Matrix* table = rig.random_weights(MatrixShape{{vocab}, hidden}, random);
  std::vector<StepToken> tokens = batch.tokens;
  for (StepToken& token : tokens) {
    if (token.is_padding()) continue;
    token.token = token.position % 3 == 0 ? TokenRef::last_sampled(token.position % 2)
                                          : TokenRef::known(random.below(vocab));
  }
  const Embed op{.tokens = rig.list(tokens),
                 .sampled_by_seat = rig.list<TokenId>({static_cast<TokenId>(vocab - 1), 7}),
                 .table = table,
                 .token_pool = rig.integers<2>({batch.pages, batch.page_size}),
                 .residual = rig.floats<2>({batch.rows(), hidden})};
  rig.run(op);
  return {rig.read("residual", op.residual), rig.read("token pool", op.token_pool)};
}

TEST_P(Conformance, EmbedCopiesRowsAndRecordsTokens) {
  const Batch batch({{40, 50}, kPadding, {1, 4}, {3, 3}, kPadding}, 16);
  for (const auto [vocab, hidden] : {Shape<2>{131, 37}, {1000, 1024}}) {
    Workload workload = batch.workload();
    workload.vocab = vocab;
    workload.hidden = hidden;
    expect_like_reference(workload, [&](Rig& rig) { return embed(rig, batch, vocab, hidden); });
  }
}

TEST_P(Conformance, EmbedReplaysOnAnotherBatch) {
  const Batch first({{1, 5}, kPadding, kPadding}, 16, 12);
  const Batch second({{1, 40}, {1, 17}, {1, 1}}, 16, 12);
  expect_replay_like_reference(
      second.workload(), [&](Rig& rig) { return embed(rig, first, 128, 128); },
      [&](Rig& rig) { return embed(rig, second, 128, 128); });
}

TEST_P(Conformance, AddNormUpdatesTheResidualAndNormalisesIt) {
  for (const auto [tokens, hidden] : {Shape<2>{1, 37}, {5, 576}, {9, 7168}}) {
    for (const bool with_delta : {false, true}) {
      SCOPED_TRACE(fmt::format("{} x {}, delta {}", tokens, hidden, with_delta));
      Workload workload = workload_of(tokens);
      workload.hidden = hidden;
      expect_like_reference(workload, [&](Rig& rig) -> Results {
        Random random(2);
        AddNorm op{
            .residual = rig.floats<2>({tokens, hidden}, rows_with_faults(random, tokens, hidden)),
            .gain = rig.list(random.normals(hidden, 0.2F, 1)),
            .epsilon = 0.25F,
            .out = rig.activations<2>({tokens, hidden})};
        if (with_delta)
          op.delta = rig.activations<2>({tokens, hidden}, random.normals(tokens * hidden));
        rig.run(op);
        return {rig.read("residual", op.residual), rig.read("out", op.out, summing(hidden))};
      });
    }
  }
}

TEST_P(Conformance, RmsNormTreatsEachGroupAlone) {
  for (const Shape<3> shape : {Shape<3>{5, 3, 21}, {9, 32, 128}, {4, 1, 1536}, {1, 9, 64}}) {
    SCOPED_TRACE(testing::PrintToString(shape));
    const auto [tokens, groups, width] = shape;
    Workload workload = workload_of(tokens);
    workload.hidden = width;
    expect_like_reference(workload, [&](Rig& rig) -> Results {
      Random random(3);
      const RmsNorm op{rig.activations<3>(shape, rows_with_faults(random, tokens * groups, width)),
                       rig.list(random.normals(width, 0.2F, 1)), 0.25F};
      rig.run(op);
      return {rig.read("values", op.values, summing(width))};
    });
  }
}

TEST_P(Conformance, GatherRowsCopiesInAnyOrder) {
  for (const int64_t width : {37, 7168}) {
    Workload workload = workload_of(9);
    workload.hidden = width;
    const auto gather = [&](const std::vector<int32_t>& indices) {
      return [=](Rig& rig) -> Results {
        const GatherRows op{rig.activations<2>({9, width}, Random(4).normals(9 * width)),
                            rig.list(indices), rig.activations<2>({6, width})};
        rig.run(op);
        return {rig.read("out", op.out)};
      };
    };
    expect_like_reference(workload, gather({8, 0, 3, 3, 7, 1}));
    expect_replay_like_reference(workload, gather({0, 1, 2, 3, 4, 5}), gather({8, 0, 3, 3, 7, 1}));
  }
}

// Multiplies by one matrix for each number of rows, with a bias every other time.
Results linear(Rig& rig, const MatrixShape& shape, const std::vector<int64_t>& row_counts) {
  Random random(5);
  const Matrix* weight = rig.random_weights(shape, random);
  Results results;
  for (const int64_t tokens : row_counts) {
    Linear op{.in = rig.activations<2>({tokens, shape.columns},
                                       rows_with_faults(random, tokens, shape.columns)),
              .weight = weight,
              .out = rig.activations<2>({tokens, shape.rows()})};
    if (results.size() % 2 == 1) op.bias = rig.list(random.normals(shape.rows(), 0.5F));
    rig.run(op);
    results.push_back(rig.read(fmt::format("{} rows", tokens), op.out,
                               rig.precision().product(shape.columns, shape.format)));
  }
  return results;
}

TEST_P(Conformance, LinearTakesAnyShapeAndNumberOfRows) {
  for (const MatrixShape& shape : {MatrixShape{{67}, 37, kBf16},
                                   {{1, 70, 131}, 259, kBf16},
                                   {{67}, 37, kFp8},
                                   {{130, 3, 65}, 259, kFp8},
                                   {{200, 72}, 272, kBf16},
                                   {{200, 72}, 272, kFp8},
                                   {{256, 128}, 1024, kBf16},
                                   {{128, 576}, 512, kFp8},
                                   {{67}, 37, kInt8},
                                   {{130, 3, 65}, 259, kInt8},
                                   {{67}, 5, kInt4},
                                   {{130, 3, 65}, 291, kInt4}}) {
    SCOPED_TRACE(fmt::format("{} x {} {}", shape.rows(), shape.columns, format_name(shape.format)));
    expect_like_reference(workload_with(70, shape), [&](Rig& rig) {
      return linear(rig, shape, {70, 1, 2, 3, 4, 5, 6, 7, 17, 33});
    });
  }
}

TEST_P(Conformance, LinearTakesMoreRowsThanAnyTile) {
  for (const MatrixShape& shape :
       {MatrixShape{{72}, 144, kBf16}, {{72}, 144, kFp8}, {{72}, 144, kInt4}}) {
    expect_like_reference(workload_with(1300, shape),
                          [&](Rig& rig) { return linear(rig, shape, {257, 1300}); });
  }
}

TEST_P(Conformance, LinearWritesFp32LogitsOfAnyVocabulary) {
  for (const auto [tokens, vocab] : {Shape<2>{1, 1003}, {19, 1003}, {19, 2048}}) {
    Workload workload = workload_of(tokens);
    workload.max_logit_rows = tokens;
    workload.vocab = vocab;
    const int64_t hidden = workload.hidden;
    expect_like_reference(workload, [&](Rig& rig) -> Results {
      Random random(6);
      const Linear op{.in = rig.activations<2>({tokens, hidden}, random.normals(tokens * hidden)),
                      .weight = rig.random_weights(MatrixShape{{vocab}, hidden}, random),
                      .out = rig.floats<2>({tokens, vocab}, {}, Strides::kDense)};
      rig.run(op);
      // BF16 activations need no further rounding, so this shows that the output is truly FP32.
      const Precision& precision = rig.precision();
      const bool rounds = precision.operand != precision.activation;
      return {rig.read("logits", op.out, rounds ? precision.product(hidden) : summing(hidden))};
    });
  }
}

// As it does when it serves several attention groups.
TEST_P(Conformance, TheOutputHeadTakesMoreRowsThanAStepHas) {
  const Workload workload = workload_of(5);
  const MatrixShape head{{workload.vocab}, workload.hidden};
  expect_like_reference(workload, [&](Rig& rig) { return linear(rig, head, {6, 40}); });
}

TEST_P(Conformance, PackingRoundsWiderSourcesToBf16) {
  const MatrixShape shape{{72, 136, 8}, 136, kBf16};
  expect_like_reference(workload_with(3, shape), [&](Rig& rig) -> Results {
    Random random(7);
    const HostMatrix parts[] = {{random, 72, 136, DType::kF32},
                                {random, 136, 136, DType::kF16},
                                {random, 8, 136, DType::kBF16}};
    const Linear op{.in = rig.activations<2>({3, 136}, random.normals(3 * shape.columns)),
                    .weight = rig.pack(shape, parts),
                    .out = rig.activations<2>({3, shape.rows()})};
    rig.run(op);
    return {rig.read("out", op.out, rig.precision().product(136) + rounding(DType::kBF16))};
  });
}

// Inputs of 127 or -127 are their own codes, and give the largest sums that there can be.
TEST_P(Contract, IntegerCodesKeepTheirValuesAndNeverSaturate) {
  constexpr int64_t kColumns = 128;
  constexpr int64_t kRows = 256;
  for (const WeightFormat format : {kInt8, kInt4}) {
    const MatrixShape shape{{kRows}, kColumns, format};
    std::optional<Rig> rig = open(workload_with(2, shape));
    if (!rig) continue;
    const int64_t bits = bits_of(format);
    const int64_t row_bytes = kColumns * bits / 8;
    std::vector<std::byte> bytes(kRows * row_bytes);
    for (int64_t i = 0; i < std::ssize(bytes); ++i)
      bytes[i] = static_cast<std::byte>(i / row_bytes);
    const std::vector<float> scales(kRows, 0.5F);
    const MatrixSource source{
        .data = bytes.data(),
        .rows = kRows,
        .columns = kColumns,
        .row_stride = kColumns,
        .integers = {bits, kColumns, reinterpret_cast<const std::byte*>(scales.data()), DType::kF32,
                     1}};
    const std::unique_ptr<Matrix> weight =
        rig->device().pack(shape, [&](int64_t /*part*/) { return source; });
    std::vector<float> inputs(2 * kColumns, 127);
    for (int64_t i = 0; i < kColumns; i += 2) inputs[kColumns + i] = -127;
    const Linear op{.in = rig->activations<2>({2, kColumns}, inputs),
                    .weight = weight.get(),
                    .out = rig->activations<2>({2, kRows})};
    rig->run(op);
    const std::vector<float> out = rig->read("out", op.out).values;
    for (int row = 0; row < kRows; ++row) {
      const int even = bits == 8 ? row - row / 128 * 256 : row % 16 - 8;
      const int odd = bits == 8 ? even : row / 16 - 8;
      EXPECT_EQ(out[row], 32 * 127 * (odd + even)) << row;
      EXPECT_EQ(out[kRows + row], 32 * 127 * (odd - even)) << row;
    }
  }
}

TEST_P(Contract, EveryFp8CodeKeepsItsValue) {
  constexpr int64_t kColumns = 16;
  constexpr int64_t kRows = 256;
  const MatrixShape shape{{kRows}, kColumns, kFp8};
  std::optional<Rig> rig = open(workload_with(kColumns, shape));
  if (!rig) return;
  const auto code_at = [](int64_t row, int64_t column) {
    const auto code = static_cast<Fp8>((row + column) % 256);
    return std::isnan(to_float(code)) ? Fp8{} : code;
  };
  std::vector<Fp8> codes(kRows * kColumns);
  for (int64_t i = 0; i < std::ssize(codes); ++i) codes[i] = code_at(i / kColumns, i % kColumns);
  const float scales[] = {2, 0.25F};
  const std::unique_ptr<Matrix> weight = rig->device().pack(shape, [&](int64_t /*part*/) {
    return MatrixSource{reinterpret_cast<const std::byte*>(codes.data()),
                        DType::kFp8,
                        kRows,
                        kColumns,
                        kColumns,
                        scales,
                        1};
  });

  for (const int64_t tokens : {int64_t{2}, kColumns}) {
    std::vector<float> identity(tokens * kColumns);
    std::vector<float> expected;
    for (int64_t t = 0; t < tokens; ++t) {
      identity[t * kColumns + t] = 1;
      for (int64_t row = 0; row < kRows; ++row) {
        expected.push_back(to_float(code_at(row, t)) * scales[row / kFp8Block]);
      }
    }
    const Linear op{.in = rig->activations<2>({tokens, kColumns}, identity),
                    .weight = weight.get(),
                    .out = rig->activations<2>({tokens, kRows})};
    rig->run(op);
    EXPECT_EQ(rig->read("out", op.out).values, expected);
  }
}

TEST_P(Contract, ANanWeightReachesTheOutput) {
  for (const WeightFormat format : {kBf16, kFp8}) {
    for (const float nan : {kNan, -kNan}) {
      const MatrixShape shape{{256}, 256, format};
      std::optional<Rig> rig = open(workload_with(1, shape));
      if (!rig) continue;
      Random random(8);
      HostMatrix matrix(random, 256, 256, source_type(format));
      matrix.set(200, 131, nan);
      const Linear op{.in = rig->activations<2>({1, 256}, random.normals(256)),
                      .weight = rig->pack(shape, {&matrix, 1}),
                      .out = rig->activations<2>({1, 256})};
      rig->run(op);
      const std::vector<float> out = rig->read("out", op.out).values;
      EXPECT_THAT(out[200], testing::IsNan());
      EXPECT_TRUE(std::isfinite(out[0]));
    }
  }
}

TEST_P(Conformance, FeedForwardTakesAnyShapeAndNumberOfRows) {
  const std::vector<int64_t> few{40, 1, 3, 9};
  for (const auto& [shape, row_counts] : {std::pair{FfnShape{1, 37, 67, kBf16}, few},
                                          {{1, 131, 259, kFp8}, few},
                                          {{1, 131, 259, kInt8}, few},
                                          {{1, 131, 259, kInt4}, few},
                                          {{1, 144, 208, kFp8}, few},
                                          {{1, 512, 384, kBf16}, few},
                                          {{1, 512, 384, kFp8}, few},
                                          {{1, 64, 72, kBf16}, {1100}}}) {
    SCOPED_TRACE(fmt::format("{} x {} {}", shape.hidden, shape.width, format_name(shape.format)));
    Workload workload = workload_of(row_counts[0]);
    workload.dense_ffns = {shape};
    expect_like_reference(workload, [&](Rig& rig) {
      Random random(9);
      const Ffns* weights = rig.random_weights(shape, random);
      Results results;
      for (const int64_t tokens : row_counts) {
        const Shape<2> rows{tokens, shape.hidden};
        const FeedForward op{
            rig.activations<2>(rows, rows_with_faults(random, tokens, shape.hidden)), weights,
            rig.activations<2>(rows)};
        rig.run(op);
        results.push_back(
            rig.read(fmt::format("{} rows", tokens), op.out, rig.precision().ffn(shape)));
      }
      return results;
    });
  }
}

TEST_P(Conformance, FeedForwardTakesGatesThatOverflowExp) {
  const FfnShape shape{1, 128, 256, kBf16};
  Workload workload = workload_of(2);
  workload.dense_ffns = {shape};
  expect_like_reference(workload, [&](Rig& rig) -> Results {
    Random random(10);
    const FeedForward op{rig.activations<2>({2, 128}, random.normals(256, 1000)),
                         rig.random_weights(shape, random), rig.activations<2>({2, 128})};
    rig.run(op);
    return {rig.read("out", op.out, rig.precision().ffn(shape))};
  });
}

}  // namespace
}  // namespace shoal::conformance
