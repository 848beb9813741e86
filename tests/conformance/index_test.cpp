#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "conformance/batch.h"
#include "conformance/fixture.h"

namespace shoal::conformance {
namespace {

using testing::ElementsAre;

// Whole numbers from -most to most, in place of all that is not NaN.
std::vector<float> rounded(std::vector<float> values, float most) {
  for (float& value : values) value = std::clamp(std::round(value * most / 2), -most, most);
  return values;
}

// Codes times their rows' scales, from row `first` on.
Result decoded(Result codes, const std::vector<float>& scales, int64_t first = 0) {
  for (size_t i = 0; i < codes.values.size(); ++i) codes.values[i] *= scales[i / codes.width];
  codes.values.erase(codes.values.begin(), codes.values.begin() + first * codes.width);
  return codes;
}

struct Indexer : IndexWorkload {
  int64_t rope = 64;

  Workload workload(const Batch& batch) const {
    Workload workload = batch.workload();
    workload.mla = MlaWorkload{{1, 512, 128, 128}, rope, batch.rows()};
    workload.index = *this;
    return workload;
  }

  // `reference` keeps FP32, so that a value on the edge between two codes may take either.
  Results store(Rig& rig, const Batch& batch, Pairing pairing) const {
    const DType type = rig.is_reference() ? DType::kF32 : DType::kFp8;
    const int64_t rows = batch.rows();
    Random random(1);
    const IndexStore op{
        .tokens = rig.list(batch.tokens),
        .query = rig.activations<3>({rows, heads, width}, batch.random_rows(random, heads * width)),
        .key = rig.activations<2>({rows, width}, random.normals(rows * width, 3, 2)),
        .gain = rig.list(random.normals(width, 0.2F, 1)),
        .bias = rig.list(random.normals(width, 0.5F)),
        .epsilon = 0.25F,
        .rope = batch.random_rope(rig, random, rope),
        .pairing = pairing,
        .cache = {rig.typed<3>(type, {batch.pages, batch.page_size, width}),
                  rig.floats<2>({batch.pages, batch.page_size}, {}, Strides::kDense)},
        .query_codes = rig.typed<3>(type, {rows, heads, width}),
        .head_weights = rig.floats<2>({rows, heads}, random.normals(rows * heads))};
    rig.run(op);
    const double variance = 2 * summing(width) + kFp8SubnormalVariance;
    return {decoded(rig.read("queries", op.query_codes, variance),
                    rig.read("weights", op.head_weights).values),
            decoded(rig.read("keys", op.cache.keys, variance),
                    rig.read("scales", op.cache.scales).values, batch.page_size)};
  }

  // Small whole numbers and powers of two make every score exact, and a small `most` many equal.
  Results select(Rig& rig, const Batch& batch, float most) const {
    const int64_t rows = batch.rows();
    Random random(2);
    std::vector<float> scales = rounded(batch.random_cache(random, 1), 1);
    for (float& scale : scales) scale = std::exp2(scale - 7);
    const IndexSelect op{
        .query_codes = rig.typed<3>(DType::kFp8, {rows, heads, width},
                                    rounded(batch.random_rows(random, heads * width), most)),
        .head_weights =
            rig.floats<2>({rows, heads}, rounded(batch.random_rows(random, heads), most)),
        .cache = {rig.typed<3>(DType::kFp8, {batch.pages, batch.page_size, width},
                               rounded(batch.random_cache(random, width), most)),
                  rig.floats<2>({batch.pages, batch.page_size}, scales, Strides::kDense)},
        .sequences = batch.place(rig),
        .selected = rig.integers<2>({rows, top_k})};
    rig.run(op);
    return {rig.read("selected", op.selected)};
  }
};

constexpr Indexer kOddIndexer{{3, 16, 21}, 6};
constexpr Indexer kDeepSeekIndexer{{64, 128, 130}};
constexpr Indexer kFewHeads{{3, 128, 40}};

TEST_P(Conformance, IndexStoreNormsRotatesMixesAndRounds) {
  const Batch batch({{9, 70}, kPadding, {1, 1}, {1, 129}}, 16);
  for (const Indexer& indexer : {kOddIndexer, kDeepSeekIndexer, kFewHeads}) {
    for (const Pairing pairing : {Pairing::kInterleaved, Pairing::kHalfSplit}) {
      expect_like_reference(indexer.workload(batch),
                            [&](Rig& rig) { return indexer.store(rig, batch, pairing); });
    }
  }
}

TEST_P(Conformance, IndexSelectKeepsExactlyTheBestKeysOfEachToken) {
  for (const auto& [indexer, page_size] :
       {std::pair{kOddIndexer, 5}, {kDeepSeekIndexer, 64}, {kFewHeads, 16}}) {
    const auto top_k = static_cast<int32_t>(indexer.top_k);
    const Batch decode({{1, 1}, {1, top_k}, kPadding, {1, top_k + 1}, {1, 517}}, page_size);
    const Batch prefill({{37, top_k + 30}, kPadding, {3, 257}, {1, 200}}, page_size);
    for (const Batch& batch : {decode, prefill}) {
      SCOPED_TRACE(fmt::format("{} heads, {} rows", indexer.heads, batch.rows()));
      expect_like_reference(indexer.workload(batch),
                            [&](Rig& rig) { return indexer.select(rig, batch, 4); });
    }
  }
}

TEST_P(Conformance, IndexSelectBreaksTiesAlikeInALongSequence) {
  const Batch batch({{2, 9000}}, 64);
  for (const int64_t top_k : {2048, 6000}) {
    const Indexer indexer{{2, 128, top_k}};
    expect_like_reference(indexer.workload(batch),
                          [&](Rig& rig) { return indexer.select(rig, batch, 1); });
  }
}

TEST_P(Conformance, IndexSelectTakesMoreTokensThanItsScratchHolds) {
  const Batch batch({{7, 90}, {1, 300}, {6, 43}}, 16);
  Workload workload = kFewHeads.workload(batch);
  workload.max_tokens = workload.mla->max_absorbed_tokens = 3;
  expect_like_reference(workload, [&](Rig& rig) { return kFewHeads.select(rig, batch, 4); });
}

TEST_P(Conformance, TheIndexerReplaysOnAnotherBatch) {
  const Batch first({{1, 3}, {1, 20}, kPadding, kPadding}, 16, 80);
  const Batch second({{1, 900}, kPadding, {1, 1}, {1, 130}}, 16, 80);
  const auto scenario = [](const Batch& batch) {
    return [&batch](Rig& rig) {
      Results results = kFewHeads.store(rig, batch, Pairing::kHalfSplit);
      results.push_back(kFewHeads.select(rig, batch, 4)[0]);
      return results;
    };
  };
  expect_replay_like_reference(kFewHeads.workload(second), scenario(first), scenario(second));
}

TEST_P(Contract, IndexSelectClipsEachHeadAtZeroAndGivesTiesToTheEarliestKey) {
  constexpr int64_t kWidth = 128;
  const Batch batch({{1, 7}}, 16);
  std::optional<Rig> rig = open(Indexer{{2, kWidth, 4}}.workload(batch));
  // Head h reads value h of a key, so a score is max(0, first) - max(0, second).
  std::vector<float> query(2 * kWidth);
  query[0] = query[kWidth + 1] = 1;
  const float pairs[][2] = {{1, 3}, {-9, 0}, {2, 0}, {0, 0}, {0, -9}, {3, 2}, {0, 1}};
  std::vector<float> keys(batch.pages * 16 * kWidth);
  for (int64_t j = 0; j < 7; ++j) std::ranges::copy(pairs[j], &keys[batch.slot(0, j) * kWidth]);
  const IndexSelect op{
      rig->typed<3>(DType::kFp8, {1, 2, kWidth}, query),
      rig->floats<2>({1, 2}, std::vector<float>{1, -1}),
      {rig->typed<3>(DType::kFp8, {batch.pages, 16, kWidth}, keys),
       rig->floats<2>({batch.pages, 16}, std::vector<float>(batch.pages * 16, 1), Strides::kDense)},
      batch.place(*rig),
      rig->integers<2>({1, 4})};
  rig->run(op);
  EXPECT_THAT(rig->read("selected", op.selected).values, ElementsAre(1, 2, 3, 5));
}

}  // namespace
}  // namespace shoal::conformance
