// What the conformance suite cannot know to ask: the CUDA kernels' tiles, passes and limits.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "compute/conformance/batch.h"
#include "compute/conformance/fixture.h"
#include "compute/conformance/scenarios.h"
#include "compute/cuda/sm90/gemm/choice.h"

namespace shoal::conformance {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using testing::IsNan;
using testing::Not;
using testing::ThrowsMessage;

constexpr WeightFormat kFormats[] = {WeightFormat::kBF16, WeightFormat::kBlockFp8};
constexpr int64_t kTwoPasses = cuda::kRowsPerPass + 90;

class GpuKernels : public BackendTest {
 protected:
  // `run(first, count, out)` computes those rows. All rows at once must give the same bits as each
  // of the `parts` alone, which get smaller tiles.
  template <int Rank, class Run>
  static void expect_parts_equal_whole(Rig& rig, const Shape<Rank>& shape,
                                       const std::vector<Shape<2>>& parts, const Run& run) {
    const auto values_of = [&](int64_t first, int64_t count) {
      Shape<Rank> part = shape;
      part[0] = count;
      const Activations<Rank> out = rig.activations<Rank>(part, {}, Strides::kDense);
      run(first, count, out);
      return rig.read("out", out).values;
    };
    const std::vector<float> whole = values_of(0, shape[0]);
    ASSERT_TRUE(std::ranges::all_of(whole, [](float value) { return std::isfinite(value); }));
    for (const auto [first, count] : parts) {
      const std::vector<float> part = values_of(first, count);
      EXPECT_TRUE(std::equal(part.begin(), part.end(), &whole[first * part.size() / count]))
          << count << " rows from " << first;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(, GpuKernels, testing::Values("cuda"), backend_name);

// Sized so that an H100 gives the parts every tile. The second shape's scale blocks are ragged.
TEST_P(GpuKernels, LinearGivesTheSameBitsInEveryTileAndPass) {
  for (const MatrixShape& shape : {MatrixShape{{500}, 144, WeightFormat::kBF16},
                                   MatrixShape{{200, 72}, 144, WeightFormat::kBlockFp8},
                                   MatrixShape{{500}, 144, WeightFormat::kBlockFp8},
                                   MatrixShape{{264}, 144, WeightFormat::kNvfp4}}) {
    if (!tests_all() && shape.rows() == 500) continue;  // The next case has their kernels.
    Workload workload = workload_of(kTwoPasses);
    workload.deterministic = true;
    workload.matrices = {shape};
    Rig rig = *open(workload);
    Random random(1);
    const Matrix* weight = rig.random_weights(shape, random);
    const auto in = rig.activations<2>({kTwoPasses, 144}, random.normals(kTwoPasses * 144));
    expect_parts_equal_whole<2>(rig, {kTwoPasses, shape.rows()},
                                {{0, 1}, {77, 50}, {kTwoPasses - 900, 900}, {9, 1700}, {30, 3300}},
                                [&](int64_t first, int64_t count, const Activations<2>& out) {
                                  rig.run(Linear{in.rows(first, count), weight, {}, out});
                                });
  }
}

// Three tiles of 128 rows leave one block of a pair idle, and the last columns fill no tile.
TEST_P(GpuKernels, EveryTileGivesTheSameBitsForTheSameSpans) {
  constexpr int64_t kTokens = 270;
  const auto results = [&](WeightFormat format, const cuda::GemmCut& cut) {
    const int64_t hidden = format == WeightFormat::kBF16 ? 320 : 640;
    const FfnShape ffn{1, hidden, 128, format, format == WeightFormat::kBlockFp8 ? Glu{} : kSitu};
    const MatrixShape shape{{328}, hidden, format};
    Workload workload = workload_of(kTokens);
    workload.matrices = {shape};
    workload.dense_ffns = {ffn};
    Rig rig(open_cuda_device(cuda_module_path(), 0, {.forced_cut = &cut}), workload, {});
    Random random(12);
    const auto in = rig.activations<2>({kTokens, hidden}, random.normals(kTokens * hidden));
    const Linear linear{
        in, rig.random_weights(shape, random), {}, rig.activations<2>({kTokens, 328})};
    const FeedForward gated{in, rig.random_weights(ffn, random), rig.activations<2>(in.shape)};
    rig.run(linear);
    rig.run(gated);
    return std::array{rig.read("linear", linear.out).values, rig.read("ffn", gated.out).values};
  };
  using namespace cuda;
  for (const WeightFormat format : {WeightFormat::kRowFp8, WeightFormat::kInt4}) {
    EXPECT_TRUE(results(format, {kHugeTile}) == results(format, {kMediumTile}));
  }
  for (const WeightFormat format : kFormats) {
    const auto whole = results(format, {kBroadTile});
    for (const GemmTile& tile : {kLargeTile, kHugeTile}) {
      EXPECT_TRUE(results(format, {.tile = tile, .paired = true}) == whole) << tile.columns;
    }
    const auto in_turn = results(format, {kLargeTile, 2, true, true});
    for (const GemmTile& tile : {kMediumTile, kBroadTile}) {
      EXPECT_TRUE(results(format, {tile, 2}) == in_turn) << tile.columns;
    }
  }
}

// The parts have a block for each span, and then one that takes them in turn. The last span is
// short.
TEST_P(GpuKernels, ANarrowMatrixGivesTheSameBitsWhoeverSumsItsSpans) {
  constexpr int64_t kTokens = 140;
  const std::vector<Shape<2>> parts{{7, 1}, {100, 20}};
  for (const auto& [format, hidden] : {std::pair<WeightFormat, int64_t>{WeightFormat::kBF16, 1096},
                                       {WeightFormat::kBlockFp8, 2176}}) {
    const MatrixShape shape{{72}, hidden, format};
    const FfnShape ffn{1, hidden, 128, format};
    ASSERT_GT(cuda::choose_fixed_cut(1, cuda::layout_of(shape), 1).span_steps, 0);
    ASSERT_GT(cuda::choose_fixed_cut(1, cuda::gate_up_layout(ffn), 1).span_steps, 0);
    Workload workload = workload_of(kTokens);
    workload.deterministic = true;
    workload.matrices = {shape};
    workload.dense_ffns = {ffn};
    Rig rig = *open(workload);
    Random random(10);
    const Matrix* weight = rig.random_weights(shape, random);
    const Ffns* ffns = rig.random_weights(ffn, random);
    const auto in = rig.activations<2>({kTokens, hidden}, random.normals(kTokens * hidden));
    expect_parts_equal_whole<2>(rig, {kTokens, 72}, parts,
                                [&](int64_t first, int64_t count, const Activations<2>& out) {
                                  rig.run(Linear{in.rows(first, count), weight, {}, out});
                                });
    expect_parts_equal_whole<2>(rig, in.shape, parts,
                                [&](int64_t first, int64_t count, const Activations<2>& out) {
                                  rig.run(FeedForward{in.rows(first, count), ffns, out});
                                });
  }
}

// A wait between two ops keeps them in kernels of their own.
TEST_P(GpuKernels, OpsThatShareAKernelGiveTheBitsThatTheyGiveApart) {
  const MlaUpShape up{3, 512, 128, 128, WeightFormat::kBlockFp8};
  const MatrixShape projection{{64}, 384, WeightFormat::kBlockFp8};
  const auto results = [&](int64_t tokens, bool apart) {
    Workload workload = workload_of(tokens);
    workload.matrices = {projection};
    Rig rig = *open(workload);
    const auto between = [&] {
      if (apart) wait_for(rig.device());
    };
    Random random(11);
    const auto attended = rig.activations<2>({tokens, 384});
    const MlaValues values{rig.activations<3>({tokens, 3, 512}, random.normals(tokens * 1536)),
                           rig.random_weights(up, random), attended.split_heads(3)};
    const Linear linear{
        attended, rig.random_weights(projection, random), {}, rig.activations<2>({tokens, 64})};
    rig.run(values);
    between();
    rig.run(linear);
    std::vector all{rig.read("attended", attended).values, rig.read("out", linear.out).values};
    for (const Result& result : combine_and_norm(rig, {tokens, 3, 4240}, between)) {
      all.push_back(result.values);
    }
    return all;
  };
  for (const int64_t tokens : {1, 21}) EXPECT_EQ(results(tokens, false), results(tokens, true));
}

// With a width of whole scale blocks, the widest tile rounds its own output.
TEST_P(GpuKernels, FfnsGiveTheSameBitsInEveryTileAndPass) {
  const std::vector<Shape<2>> parts{{5, 1}, {100, 70}, {kTwoPasses - 2100, 2100}};
  for (const auto& [format, dense_width, expert_width, power_of_two] :
       {std::tuple{WeightFormat::kBF16, 144, 80, false},
        std::tuple{WeightFormat::kBlockFp8, 144, 80, false},
        std::tuple{WeightFormat::kBlockFp8, 256, 128, false},
        std::tuple{WeightFormat::kBlockFp8, 256, 128, true}}) {
    if (!tests_all() && dense_width == 256 && !power_of_two) continue;
    const FfnShape dense{1, 48, dense_width, format};
    const FfnShape experts{3, 48, expert_width, format};
    Workload workload = workload_of(kTwoPasses);
    workload.deterministic = true;
    workload.power_of_two_scales = power_of_two;
    workload.dense_ffns = {dense};
    workload.moe = {MoeWorkload{experts, 3, 2, kTwoPasses}};
    Rig rig = *open(workload);
    Random random(2);
    const auto in = rig.activations<2>({kTwoPasses, 48}, random.normals(kTwoPasses * 48));

    const Ffns* weights = rig.random_weights(dense, random);
    expect_parts_equal_whole<2>(rig, {kTwoPasses, 48}, parts,
                                [&](int64_t first, int64_t count, const Activations<2>& out) {
                                  rig.run(FeedForward{in.rows(first, count), weights, out});
                                });

    weights = rig.random_weights(experts, random);
    std::vector<int32_t> choices(2 * kTwoPasses);
    for (int32_t& slot : choices) slot = random.below(experts.count);
    const View<int32_t, 2> slots(rig.list(choices).data, {kTwoPasses, 2});
    expect_parts_equal_whole<3>(
        rig, {kTwoPasses, 2, 48}, parts,
        [&](int64_t first, int64_t count, const Activations<3>& out) {
          rig.run(RunExperts{in.rows(first, count), slots.rows(first, count), weights, 0, out});
        });
  }
}

// The wider rows end inside a run, after more than one turn of a block's threads.
TEST_P(GpuKernels, GemmsReadANormsRoundedRowsInPlaceOfTheirInputWithTheSameBits) {
  constexpr int64_t kTokens = 5;
  for (const auto& [hidden, power_of_two] : {std::pair<int64_t, bool>{4240, false}, {256, true}}) {
    const MatrixShape matrix{{16}, hidden, WeightFormat::kBlockFp8};
    const FfnShape ffn{1, hidden, 16, WeightFormat::kBlockFp8};
    Workload workload = workload_of(kTokens);
    workload.matrices = {matrix};
    workload.moe = {MoeWorkload{ffn, 1, 1, kTokens}};
    workload.power_of_two_scales = power_of_two;
    Rig rig = *open(workload);
    Random random(9);
    const Matrix* weight = rig.random_weights(matrix, random);
    const Ffns* ffns = rig.random_weights(ffn, random);
    const View<int32_t, 2> slots(rig.list(std::vector<int32_t>(kTokens)).data, {kTokens, 1});
    const auto gemms_of = [&](const Activations<2>& in, const RoundedRows& rounded) {
      const Linear linear{in, weight, {}, rig.activations<2>({kTokens, 16}), rounded};
      const FeedForward dense{in, ffns, rig.activations<2>(in.shape), rounded};
      const auto rows = rig.activations<3>({kTokens, 1, in.shape[1]}, {}, Strides::kDense);
      rig.run(linear);
      rig.run(dense);
      rig.run(RunExperts{in, slots, ffns, 0, rows, rounded});
      return std::array{rig.read("linear", linear.out).values, rig.read("dense", dense.out).values,
                        rig.read("experts", rows).values};
    };

    const Shape<2> shape{kTokens, hidden};
    const auto gain = rig.floats<1>({hidden}, random.normals(hidden));
    for (const bool in_place : {false, true}) {
      const RoundedRows rounded{
          rig.typed<2>(DType::kFp8, shape).as<Fp8>(),
          rig.floats<2>({kTokens, ceil_div(hidden, kFp8Block)}, {}, Strides::kDense)};
      const auto normed = rig.activations<2>(shape, random.normals(kTokens * hidden));
      if (in_place) {
        rig.run(RmsNorm{normed.split_heads(1), gain, 1e-6F, rounded});
      } else {
        const auto residual = rig.floats<2>(shape, random.normals(kTokens * hidden));
        rig.run(AddNorm{residual, {}, gain, 1e-6F, normed, rounded});
      }
      EXPECT_EQ(gemms_of(rig.activations<2>(shape), rounded), gemms_of(normed, {}));
    }
  }
}

// The last `count` tokens before row `first + count` of a batch's only sequence, as a step.
Sequences chunk_of(Rig& rig, const Batch& batch, int64_t first, int64_t count) {
  Sequence chunk = batch.sequences[0];
  chunk.length -= static_cast<int32_t>(chunk.tokens - first - count);
  chunk.tokens = static_cast<int32_t>(count);
  return {rig.list<Sequence>({chunk}), rig.list(batch.page_list), count};
}

// The last token sees a span that the first does not, and one block takes both. All the sparse rows
// together read a widened copy of the cache.
TEST_P(GpuKernels, DeterministicAttentionGivesTheSameBitsInAnyBatch) {
  constexpr int64_t kTokens = 34;
  const Batch batch({{kTokens, 2 * cuda::kSpanKeys + 10}}, 16);
  const std::vector<Shape<2>> parts{{0, 1}, {12, 4}, {kTokens - 1, 1}};
  Workload workload = batch.workload();
  workload.deterministic = true;
  workload.gqa = {GqaWorkload{6, 2, 128}};
  workload.mla = {MlaWorkload{{3, 512, 128, 128}, 64, kTokens}};
  workload.mla.push_back({workload.mla[0].up, 64, kTokens, 140});
  workload.fp8_cache = true;
  Rig rig = *open(workload);
  Random random(3);
  const auto expect_same = [&]<class Op>(int64_t heads, int64_t value, const Fp8Entry& entry,
                                         bool fp8, View<int32_t, 2> selected = {}) {
    const int64_t key = entry.width + entry.plain;
    const auto query =
        rig.activations<3>({kTokens, heads, key}, batch.random_rows(random, heads * key));
    const KvLayer cache =
        batch.place_cache(rig, entry, fp8, batch.random_cache(random, entry.values()));
    expect_parts_equal_whole<3>(rig, {kTokens, heads, value}, parts,
                                [&](int64_t first, int64_t count, const Activations<3>& out) {
                                  Op op{query.rows(first, count), cache,
                                        chunk_of(rig, batch, first, count), 0.1F, out};
                                  if constexpr (std::is_same_v<Op, MlaDecode>) {
                                    op.selected = selected.rows(first, count);
                                  }
                                  rig.run(op);
                                });
  };
  expect_same.operator()<GqaAttention>(6, 128, Fp8Entry::gqa(2, 128), false);
  expect_same.operator()<MlaDecode>(3, 512, Fp8Entry::mla(512, 64), false);
  expect_same.operator()<MlaDecode>(3, 512, Fp8Entry::mla(512, 64), true,
                                    batch.random_selection(rig, random, 140));
}

// Padding moves a sequence's cuts, and enough of it makes the blocks' shares longer than a stretch.
// Beside a long row, the sequence is not cut at all. The first head weighs all keys alike and their
// values cancel, so its result is rounding error alone, which any other order of sums would change.
TEST_P(GpuKernels, DeterministicAttentionGivesTheSameBitsWhereverItsKeysAreCut) {
  constexpr int32_t kLength = (2 * cuda::kStretchSpans + 3) * cuda::kSpanKeys + 70;
  constexpr int32_t kMuch = 11'000;
  const Batch batch({{1, kLength}}, 16);
  Workload workload = batch.workload();
  workload.deterministic = true;
  workload.gqa = {GqaWorkload{2, 1, 64}};
  Rig rig = *open(workload);
  Random random(10);
  std::vector<float> entries = batch.random_cache(random, 128);
  for (int64_t position = 0; position < kLength / 2; ++position) {
    for (int64_t column = 64; column < 128; ++column) {
      float& value = entries[batch.slot(0, position) * 128 + column];
      value = std::ldexp(value, random.below(20));
      entries[batch.slot(0, kLength - 1 - position) * 128 + column] = -value;
    }
  }
  const KvLayer cache = rig.cache({batch.pages, 16, 128}, entries);
  std::vector<float> one = random.normals(128);
  std::fill_n(one.begin(), 64, 0);
  std::vector<float> queries;
  for (int32_t row = 0; row <= kMuch; ++row) queries.insert(queries.end(), one.begin(), one.end());
  const auto query = rig.activations<3>({kMuch + 1, 2, 64}, queries);

  const auto attend = [&](int32_t before, int32_t after, int32_t padding_tokens = 1) {
    const int32_t rows = before + 1 + after;
    std::vector<Sequence> sequences;
    for (int32_t row = 0; row < rows; row += sequences.back().tokens) {
      sequences.push_back(row == before ? Sequence{row, 1, kLength, batch.sequences[0].first_page}
                                        : Sequence{row, padding_tokens});
    }
    const GqaAttention op{query.rows(0, rows),
                          cache,
                          {rig.list(sequences), rig.list(batch.page_list), padding_tokens},
                          0.1F,
                          rig.activations<3>({rows, 2, 64})};
    rig.run(op);
    const std::vector<float> all = rig.read("out", op.out).values;
    const auto own = all.begin() + int64_t{before} * 128;
    return std::vector(own, own + 128);
  };
  const std::vector<float> whole = attend(kMuch, 0, kMuch);
  EXPECT_THAT(whole, Each(Not(IsNan())));
  for (const auto& [before, after] : {std::pair{0, 0}, {1500, 0}, {kMuch, 0}, {0, kMuch}}) {
    EXPECT_EQ(attend(before, after), whole) << before << " rows before and " << after << " after";
  }
}

TEST_P(GpuKernels, PowerOfTwoScalesRoundSmallWholeNumbersExactly) {
  const MatrixShape shape{{64}, 128, WeightFormat::kBlockFp8};
  std::vector<float> values(128);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 16);
  const auto product = [&](bool power_of_two_scales, float first) {
    Workload workload = workload_of(1);
    workload.matrices = {shape};
    workload.power_of_two_scales = power_of_two_scales;
    Rig rig = *open(workload);
    Random random(8);
    HostMatrix weights(random, 64, 128, DType::kFp8);
    for (int64_t row = 0; row < 64; ++row) weights.set(row, 0, 0);
    values[0] = first;  // It meets a weight of zero, so it can only change the scale.
    const Linear op{rig.activations<2>({1, 128}, values),
                    rig.pack(shape, std::span(&weights, 1)),
                    {},
                    rig.activations<2>({1, 64})};
    rig.run(op);
    return rig.read("out", op.out).values;
  };
  EXPECT_EQ(product(true, 0), product(true, 100));
  EXPECT_NE(product(false, 0), product(false, 100));
}

TEST_P(GpuKernels, MlaPrefillGivesTheSameBitsInAnyNumberOfPasses) {
  constexpr int64_t kTokens = 8;
  const Batch batch({{kTokens, 80}}, 16);
  const MlaUpShape up{5, 512, 128, 128, WeightFormat::kBlockFp8};
  const auto run_with_room_for = [&](int64_t step_tokens, int64_t heads_at_once) {
    Workload workload = batch.workload();
    workload.max_tokens = step_tokens;
    workload.mla = {MlaWorkload{up, 64, 1}};
    EXPECT_EQ(cuda::AttentionScratch(workload).expanded_rows / 80, heads_at_once);
    Rig rig = *open(workload);
    Random random(4);
    const MlaPrefill op{
        rig.activations<3>({kTokens, 5, 192}, batch.random_rows(random, up.heads * 192)),
        rig.cache({batch.pages, 16, 576}, batch.random_cache(random, 576)),
        rig.list(batch.page_list).rows(batch.sequences[0].first_page, 5),
        80,
        rig.random_weights(up, random),
        0.1F,
        rig.activations<3>({kTokens, 5, 128})};
    rig.run(op);
    return rig.read("out", op.out).values;
  };
  EXPECT_EQ(run_with_room_for(kTokens, 2), run_with_room_for(80, 5));
}

// A first step leaves the scratch full of tiles, and of partial results that are NaN.
TEST_P(GpuKernels, OpsIgnoreWhatEarlierOnesLeftInScratch) {
  const FfnShape shape{4, 64, 64};
  const Batch batch({{1, 1000}}, 16);
  Workload workload = batch.workload();
  workload.gqa = {GqaWorkload{2, 1, 64}};
  workload.moe = {MoeWorkload{shape, 4, 1, 4}};
  Rig rig = *open(workload);
  Random random(7);
  const auto attend = [&](const std::vector<float>& cache, int32_t length) {
    const Sequence sequence{0, 1, length, batch.sequences[0].first_page};
    const GqaAttention op{rig.activations<3>({1, 2, 64}, random.normals(128)),
                          rig.cache({batch.pages, 16, 128}, cache),
                          {rig.list<Sequence>({sequence}), rig.list(batch.page_list)},
                          0.1F,
                          rig.activations<3>({1, 2, 64})};
    rig.run(op);
    return rig.read("out", op.out).values;
  };
  EXPECT_THAT(attend({}, 1000), Each(IsNan()));
  EXPECT_THAT(attend(batch.random_cache(random, 128), 130), Each(Not(IsNan())));

  const Ffns* weights = rig.random_weights(shape, random);
  const auto run_experts = [&](const std::vector<int32_t>& slots) {
    const RunExperts op{rig.activations<2>({4, 64}, random.normals(256)),
                        {rig.list(slots).data, {4, 1}},
                        weights,
                        0,
                        rig.activations<3>({4, 1, 64}, {}, Strides::kDense)};
    rig.run(op);
    return rig.read("out", op.out).values;
  };
  EXPECT_THAT(run_experts({0, 1, 2, 3}), Each(Not(IsNan())));
  EXPECT_THAT(run_experts(std::vector(4, kNoSlot)), Each(IsNan()));  // Left as it was.
}

// Two rows whose stride puts the second past element 2^31, in the input and in the output.
TEST_P(GpuKernels, GemmsReachRowsPastTwoBillionElements) {
  constexpr int64_t kStride = (int64_t{1} << 31) + 1024;
  for (const WeightFormat format : kFormats) {
    const MatrixShape shape{{64}, 64, format};
    Workload workload = workload_of(2);
    workload.matrices = {shape};
    Rig rig = *open(workload);
    Random random(5);
    const Matrix* weight = rig.random_weights(shape, random);
    const auto in = rig.activations<2>({2, 64}, random.normals(128));
    const auto near = rig.activations<2>({2, 64});
    rig.run(Linear{in, weight, {}, near});

    const Buffer memory = rig.device().allocate(2 * (kStride + 128));
    const Activations<2> far(memory.get(), DType::kBF16, Extents<2>{{2, 128}, {kStride, 1}});
    const auto both = rig.list<int32_t>({0, 1});
    const auto fetched = rig.activations<2>({2, 64});
    rig.run(GatherRows{in, both, far.slice(1, 0, 64)});
    rig.run(Linear{far.slice(1, 0, 64), weight, {}, far.slice(1, 64, 64)});
    rig.run(GatherRows{far.slice(1, 64, 64), both, fetched});
    EXPECT_EQ(rig.read("far", fetched).values, rig.read("near", near).values);
  }
}

TEST_P(GpuKernels, WeightsLargerThanTheStagingBuffersArriveWhole) {
  constexpr int64_t kHidden = 4096;
  constexpr int64_t kVocab = 5000;  // 39 MiB, so the first buffer is used again.
  Rig rig = *open(workload_of(3));
  std::vector<BF16> table(kVocab * kHidden);
  for (int64_t row = 0; row < kVocab; ++row) {
    std::fill_n(&table[row * kHidden], kHidden, to_bf16(static_cast<float>(row % 251)));
  }
  const auto weight = rig.device().pack(MatrixShape{{kVocab}, kHidden}, [&](int64_t /*part*/) {
    return MatrixSource{reinterpret_cast<std::byte*>(table.data()), WeightFormat::kBF16, kVocab,
                        kHidden, kHidden};
  });
  std::vector<StepToken> tokens;
  std::vector<float> expected;
  for (const TokenId token : {7, 2500, 4999}) {
    tokens.push_back({TokenRef::known(token)});
    expected.insert(expected.end(), kHidden, static_cast<float>(token % 251));
  }
  const Embed op{
      rig.list(tokens), {}, weight.get(), rig.integers<2>({1, 16}), rig.floats<2>({3, kHidden})};
  rig.run(op);
  EXPECT_EQ(rig.read("rows", op.residual).values, expected);
}

TEST_P(GpuKernels, ACallThatKernelsCannotTakeIsRefusedByNameAndShape) {
  Rig rig = *open(workload_of(4));
  Random random(6);
  const auto rows = rig.activations<2>({500, 136}, random.normals(int64_t{500} * 136));
  const auto out = rig.activations<2>({500, 64});
  const Matrix* weight =
      rig.random_weights(MatrixShape{{64}, 128, WeightFormat::kBlockFp8}, random);
  EXPECT_THAT([&] { rig.run(Linear{rows.slice(1, 1, 128), weight, {}, out}); },
              ThrowsMessage<Error>(
                  AllOf(HasSubstr("Linear (500 tokens, 128 in, 64 out)"), HasSubstr("16 bytes"))));
  EXPECT_THAT([&] { rig.run(Linear{rows.slice(1, 0, 128), weight, {}, out}); },
              ThrowsMessage<Error>(AllOf(HasSubstr("Linear (500 tokens"), HasSubstr("scratch"))));
}

}  // namespace
}  // namespace shoal::conformance
