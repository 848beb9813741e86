#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "conformance/batch.h"
#include "conformance/fixture.h"

namespace shoal::conformance {
namespace {

// The standard deviation of a scaled score: enough that a few keys stand out.
constexpr float kScoreSpread = 1.5F;

float softmax_scale(int64_t key_width) {
  return kScoreSpread / std::sqrt(static_cast<float>(key_width));
}

// An error in a score is a relative error in that key's weight, which may then be rounded too.
// `entries` is the variance of the keys and values themselves.
double attention_variance(const Precision& precision, int64_t key_width, int64_t keys,
                          double entries = 0) {
  return kScoreSpread * kScoreSpread * (precision.product(key_width) + entries) +
         precision.product(keys) + entries;
}

// All but the reserved page, whose contents are arbitrary. Stores are compared with a `reference`
// that keeps FP32, so that a value on the edge between two FP8 codes may take either.
Result read_cache(Rig& rig, const KvLayer& cache, const Fp8Entry& entry, double variance) {
  const auto [pages, page_size, width] = cache.shape;
  Result result{"cache", {}, entry.values(), cache.type, variance + kFp8SubnormalVariance};
  if (cache.type == DType::kFp8) {
    const View<float, 2> words(reinterpret_cast<float*>(cache.data),
                               {pages * page_size, width / 4});
    const std::vector<float> raw = rig.read("cache", words).values;
    result.values.resize(pages * page_size * entry.values());
    for (int64_t slot = 0; slot < pages * page_size; ++slot) {
      entry.read(reinterpret_cast<const std::byte*>(raw.data()) + slot * width,
                 &result.values[slot * entry.values()]);
    }
  } else {
    result = rig.read("cache", cache, variance);
  }
  result.values.erase(result.values.begin(), result.values.begin() + page_size * entry.values());
  return result;
}

// Makes one value of the last sequence's first key NaN, if there is another sequence to compare.
std::vector<float> cache_with_fault(const Batch& batch, Random& random, int64_t width,
                                    int64_t column) {
  std::vector<float> cache = batch.random_cache(random, width);
  const int64_t last = std::ssize(batch.sequences) - 1;
  if (last > 0 && batch.sequences[last].length > 0)
    cache[batch.slot(last, 0) * width + column] = kNan;
  return cache;
}

struct Mla {
  MlaUpShape up;
  int64_t rope;
  bool fp8 = false;
  int64_t top_k = 0;  // 0: dense.

  Fp8Entry layout() const { return Fp8Entry::mla(up.latent, rope); }
  int64_t entry() const { return up.latent + rope; }
  int64_t query() const { return up.nope + rope; }

  Workload workload(const Batch& batch) const {
    Workload workload = batch.workload();
    workload.mla = MlaWorkload{up, rope, batch.rows()};
    workload.fp8_cache = fp8;
    if (top_k > 0) workload.index = IndexWorkload{1, 128, top_k};
    return workload;
  }

  Activations<3> rows(Rig& rig, const Batch& batch, Random& random, int64_t width) const {
    return rig.activations<3>({batch.rows(), up.heads, width},
                              batch.random_rows(random, up.heads * width));
  }

  Results store(Rig& rig, const Batch& batch) const {
    Random random(1);
    const MlaStore op{.tokens = rig.list(batch.tokens),
                      .query = rows(rig, batch, random, query()),
                      .compressed = rig.activations<2>({batch.rows(), entry()},
                                                       batch.random_rows(random, entry())),
                      .gain = rig.list(random.normals(up.latent, 0.2F, 1)),
                      .epsilon = 0.25F,
                      .rope = batch.random_rope(rig, random, rope),
                      .cache = batch.place_cache(rig, layout(), fp8 && !rig.is_reference())};
    rig.run(op);
    return {rig.read("query", op.query, summing(2)),
            read_cache(rig, op.cache, layout(), summing(up.latent))};
  }

  Results project(Rig& rig, const Batch& batch) const {
    Random random(2);
    const MlaUp* weights = rig.random_weights(up, random);
    const MlaAbsorb absorb{rows(rig, batch, random, query()), weights,
                           rig.activations<3>({batch.rows(), up.heads, entry()})};
    const MlaValues values{rows(rig, batch, random, up.latent), weights,
                           rig.activations<3>({batch.rows(), up.heads, up.value})};
    rig.run(absorb);
    rig.run(values);
    return {rig.read("absorbed", absorb.out, rig.precision().head_product(up.nope, up.format)),
            rig.read("values", values.out, rig.precision().head_product(up.latent, up.format))};
  }

  Results decode(Rig& rig, const Batch& batch) const {
    Random random(3);
    const MlaDecode op{
        .query = rows(rig, batch, random, entry()),
        .cache = batch.place_cache(rig, layout(), fp8,
                                   cache_with_fault(batch, random, entry(), entry() - 1)),
        .sequences = batch.place(rig),
        .softmax_scale = softmax_scale(entry()),
        .out = rig.activations<3>({batch.rows(), up.heads, up.latent}),
        .selected = top_k > 0 ? batch.random_selection(rig, random, top_k) : View<int32_t, 2>{}};
    rig.run(op);
    return {rig.read("out", op.out,
                     attention_variance(rig.precision(), entry(), batch.workload().max_length))};
  }

  // Runs each sequence in turn, the last one, which may hold the fault, first.
  Results prefill(Rig& rig, const Batch& batch) const {
    Random random(4);
    const MlaUp* weights = rig.random_weights(up, random);
    const Activations<3> queries = rows(rig, batch, random, query());
    const KvLayer cache = batch.place_cache(rig, layout(), fp8,
                                            cache_with_fault(batch, random, entry(), entry() - 1));
    const View<PageId, 1> pages = rig.list(batch.page_list);
    const Activations<3> out = rig.activations<3>({batch.rows(), up.heads, up.value});
    for (int64_t i = std::ssize(batch.sequences) - 1; i >= 0; --i) {
      const auto [first, tokens, length, first_page] = batch.sequences[i];
      rig.run(MlaPrefill{queries.rows(first, tokens), cache,
                         pages.rows(first_page, ceil_div(length, batch.page_size)), length, weights,
                         softmax_scale(query()), out.rows(first, tokens)});
    }
    const Precision& precision = rig.precision();
    const double expanded =
        precision.head_product(up.latent, up.format) + rounding(precision.cache);
    return {rig.read(
        "out", out, attention_variance(precision, query(), batch.workload().max_length, expanded))};
  }
};

constexpr Mla real_mla(int64_t heads, WeightFormat format = WeightFormat::kBF16) {
  return {{heads, 512, 128, 128, format}, 64};
}

constexpr Mla odd_mla(int64_t heads, WeightFormat format = WeightFormat::kBF16) {
  return {{heads, 133, 27, 69, format}, 6};
}

// GLM-5's heads, which cut through the scale blocks of FP8 weights.
constexpr Mla glm_mla(WeightFormat format) { return {{3, 512, 192, 256, format}, 64, false, 64}; }

constexpr auto with_fp8_cache(auto attention) {
  attention.fp8 = true;
  return attention;
}

constexpr Mla sparse(Mla mla, int64_t top_k) {
  mla.top_k = top_k;
  return mla;
}

struct Gqa : GqaWorkload {
  bool fp8 = false;

  Fp8Entry layout() const { return Fp8Entry::gqa(kv_heads, head_dim); }
  int64_t entry() const { return 2 * kv_heads * head_dim; }

  Workload workload(const Batch& batch) const {
    Workload workload = batch.workload();
    workload.gqa = *this;
    workload.fp8_cache = fp8;
    return workload;
  }

  Activations<3> rows(Rig& rig, const Batch& batch, Random& random, int64_t count) const {
    return rig.activations<3>({batch.rows(), count, head_dim},
                              batch.random_rows(random, count * head_dim));
  }

  Results store(Rig& rig, const Batch& batch) const {
    Random random(5);
    const GqaStore op{.tokens = rig.list(batch.tokens),
                      .query = rows(rig, batch, random, heads),
                      .key = rows(rig, batch, random, kv_heads),
                      .value = rows(rig, batch, random, kv_heads),
                      .rope = batch.random_rope(rig, random, head_dim),
                      .cache = batch.place_cache(rig, layout(), fp8 && !rig.is_reference())};
    rig.run(op);
    return {rig.read("query", op.query, summing(2)),
            read_cache(rig, op.cache, layout(), summing(2))};
  }

  Results attend(Rig& rig, const Batch& batch) const {
    Random random(6);
    const GqaAttention op{
        .query = rows(rig, batch, random, heads),
        .cache = batch.place_cache(rig, layout(), fp8, cache_with_fault(batch, random, entry(), 0)),
        .sequences = batch.place(rig),
        .softmax_scale = softmax_scale(head_dim),
        .out = rig.activations<3>({batch.rows(), heads, head_dim})};
    rig.run(op);
    return {rig.read("out", op.out,
                     attention_variance(rig.precision(), head_dim, batch.workload().max_length))};
  }
};

constexpr Gqa kOddGqa{{6, 2, 22}};
constexpr Gqa kSmolGqa{{9, 3, 64}};
constexpr Gqa kQwenGqa{{16, 2, 128}};
constexpr Gqa kUngrouped{{2, 2, 64}};

Batch mixed_step(int64_t page_size) {
  return {{{37, 70}, kPadding, {1, 1}, {5, 5}, {1, 129}, kPadding}, page_size};
}

// Lengths on both sides of page and tile boundaries.
Batch decode_step(int64_t page_size) {
  return {{{1, 1}, {1, 16}, kPadding, {1, 65}, {1, 128}, {3, 130}, {1, 517}, kPadding, {1, 140}},
          page_size};
}

TEST_P(Conformance, MlaStoreRotatesQueriesAndFillsOnlyTheStepsSlots) {
  for (const auto& [mla, page_size] : {std::pair{odd_mla(3), 5},
                                       {real_mla(16), 16},
                                       {real_mla(2), 64},
                                       {glm_mla(WeightFormat::kBF16), 16},
                                       {with_fp8_cache(odd_mla(3)), 5},
                                       {with_fp8_cache(real_mla(2)), 16}}) {
    const Batch batch = mixed_step(page_size);
    expect_like_reference(mla.workload(batch), [&](Rig& rig) { return mla.store(rig, batch); });
  }
}

TEST_P(Conformance, GqaStoreRotatesQueriesAndFillsOnlyTheStepsSlots) {
  for (const auto& [gqa, page_size] : {std::pair{kOddGqa, 5},
                                       {kSmolGqa, 16},
                                       {kQwenGqa, 64},
                                       {with_fp8_cache(kOddGqa), 5},
                                       {with_fp8_cache(kSmolGqa), 16},
                                       {with_fp8_cache(kQwenGqa), 64}}) {
    const Batch batch = mixed_step(page_size);
    expect_like_reference(gqa.workload(batch), [&](Rig& rig) { return gqa.store(rig, batch); });
  }
}

TEST_P(Conformance, MlaAbsorbAndValuesUseEachHeadsWeights) {
  constexpr WeightFormat kFp8 = WeightFormat::kBlockFp8;
  for (const Mla& mla :
       {odd_mla(3), odd_mla(4, kFp8), real_mla(2), real_mla(2, kFp8), glm_mla(kFp8),
        odd_mla(3, WeightFormat::kInt8), real_mla(1, WeightFormat::kInt8)}) {
    for (const Batch& batch : {Batch({{1, 1}}, 16), Batch({{130, 130}, kPadding}, 16)}) {
      SCOPED_TRACE(fmt::format("latent {}, {} rows", mla.up.latent, batch.rows()));
      expect_like_reference(mla.workload(batch), [&](Rig& rig) { return mla.project(rig, batch); });
    }
  }
}

TEST_P(Conformance, MlaDecodeAttendsOverEachSequencesOwnPages) {
  for (const auto& [mla, page_size] :
       {std::pair{odd_mla(3), 1}, {odd_mla(5), 7}, {real_mla(16), 16}, {real_mla(2), 64}}) {
    SCOPED_TRACE(fmt::format("pages of {}", page_size));
    const Batch batch = decode_step(page_size);
    expect_like_reference(mla.workload(batch), [&](Rig& rig) { return mla.decode(rig, batch); });
  }
}

TEST_P(Conformance, SparseMlaDecodeReadsOnlyTheSelectedKeys) {
  for (const Mla& mla : {sparse(odd_mla(3), 21), sparse(real_mla(2), 140), sparse(real_mla(70), 70),
                         sparse(with_fp8_cache(real_mla(20)), 140)}) {
    SCOPED_TRACE(fmt::format("{} heads", mla.up.heads));
    const auto top_k = static_cast<int32_t>(mla.top_k);
    const Batch batch({{1, 1}, kPadding, {4, top_k + 2}, {2, 517}, {1, 30}}, 16);
    expect_like_reference(mla.workload(batch), [&](Rig& rig) { return mla.decode(rig, batch); });
  }
}

TEST_P(Conformance, AttentionReadsAnFp8Cache) {
  const Batch prompts({{19, 70}, {3, 130}, {2, 9}}, 16);
  for (const Batch& batch : {decode_step(7), prompts}) {
    for (const Mla& mla : {with_fp8_cache(odd_mla(3)), with_fp8_cache(real_mla(2))}) {
      expect_like_reference(mla.workload(batch), [&](Rig& rig) { return mla.decode(rig, batch); });
    }
    for (const Gqa& gqa :
         {with_fp8_cache(kOddGqa), with_fp8_cache(kSmolGqa), with_fp8_cache(Gqa{{4, 2, 128}})}) {
      expect_like_reference(gqa.workload(batch), [&](Rig& rig) { return gqa.attend(rig, batch); });
    }
  }
  for (const Mla& mla : {with_fp8_cache(odd_mla(3)), with_fp8_cache(real_mla(2))}) {
    expect_like_reference(mla.workload(prompts),
                          [&](Rig& rig) { return mla.prefill(rig, prompts); });
  }
}

TEST_P(Conformance, DeterministicAttentionTakesMoreTokensThanItsScratchHolds) {
  const Batch batch({{7, 1027}, kPadding, {1, 300}, {6, 43}}, 16);
  const Mla mla = real_mla(3);
  Workload workload = mla.workload(batch);
  workload.deterministic = true;
  if (GetParam() == "cuda") workload.max_tokens = 5;
  expect_like_reference(workload, [&](Rig& rig) { return mla.decode(rig, batch); });
}

TEST_P(Conformance, MlaDecodeTakesOneLongSequenceOrManyHeads) {
  for (const auto& [mla, chunk] : {std::pair{real_mla(4), Chunk{1, 4100}},
                                   {real_mla(128), {2, 150}},
                                   {odd_mla(3), {90, 300}}}) {
    const Batch batch({chunk}, 16);
    expect_like_reference(mla.workload(batch), [&](Rig& rig) { return mla.decode(rig, batch); });
  }
}

TEST_P(Conformance, MlaPrefillAttendsCausallyAfterACachedPrefix) {
  constexpr WeightFormat kFp8 = WeightFormat::kBlockFp8;
  for (const auto& [mla, page_size] : {std::pair{odd_mla(7), 5},
                                       {odd_mla(2, kFp8), 16},
                                       {odd_mla(2, WeightFormat::kInt8), 16},
                                       {real_mla(2), 16},
                                       {real_mla(1, kFp8), 64}}) {
    SCOPED_TRACE(fmt::format("{} heads, pages of {}", mla.up.heads, page_size));
    const Batch batch({{1, 1}, {33, 33}, {150, 261}, {3, 9}}, page_size);
    expect_like_reference(mla.workload(batch), [&](Rig& rig) { return mla.prefill(rig, batch); });
  }
}

TEST_P(Conformance, MlaPrefillTakesAPrefixFarLongerThanItsChunk) {
  for (const auto& [mla, chunk] :
       {std::pair{odd_mla(1), Chunk{200, 2200}}, {real_mla(2), {20, 600}}}) {
    const Batch batch({chunk}, 16);
    expect_like_reference(mla.workload(batch), [&](Rig& rig) { return mla.prefill(rig, batch); });
  }
}

TEST_P(Conformance, GqaAttentionServesPrefillAndDecodeTogether) {
  for (const auto& [gqa, page_size] :
       {std::pair{kOddGqa, 1}, {kOddGqa, 7}, {kSmolGqa, 16}, {kQwenGqa, 64}, {kUngrouped, 16}}) {
    for (const Batch& batch :
         {decode_step(page_size), Batch({{140, 200}, {1, 300}, {70, 70}, {2, 9}}, page_size)}) {
      SCOPED_TRACE(
          fmt::format("head_dim {}, pages of {}, {} rows", gqa.head_dim, page_size, batch.rows()));
      expect_like_reference(gqa.workload(batch), [&](Rig& rig) { return gqa.attend(rig, batch); });
    }
  }
}

TEST_P(Conformance, GqaAttentionTakesOneLongSequenceOrManyShortOnes) {
  for (const Batch& batch : {Batch({{1, 4100}}, 16), Batch(std::vector<Chunk>(400, {1, 3}), 4)}) {
    expect_like_reference(kSmolGqa.workload(batch),
                          [&](Rig& rig) { return kSmolGqa.attend(rig, batch); });
  }
}

TEST_P(Conformance, AttentionFindsOneKeyWhoseScoreOverflowsExp) {
  constexpr int64_t kWidth = 64;
  const Batch batch({{1, 700}, {1, 700}, {1, 700}}, 16);
  expect_like_reference(Gqa{{1, 1, kWidth}}.workload(batch), [&](Rig& rig) -> Results {
    Random random(7);
    const std::vector<float> queries = batch.random_rows(random, kWidth);
    std::vector<float> cache = batch.random_cache(random, 2 * kWidth);
    for (int64_t s = 0; s < 3; ++s) {
      std::copy_n(&queries[s * kWidth], kWidth, &cache[batch.slot(s, s * 349) * 2 * kWidth]);
    }
    const GqaAttention op{rig.activations<3>({3, 1, kWidth}, queries),
                          rig.cache({batch.pages, 16, 2 * kWidth}, cache), batch.place(rig), 8,
                          rig.activations<3>({3, 1, kWidth})};
    rig.run(op);
    return {rig.read("out", op.out, rig.precision().product(1))};
  });
}

TEST_P(Conformance, StoresAndAttentionReplayOnAnotherBatch) {
  const Batch first({{1, 3}, {1, 20}, kPadding, kPadding}, 16, 80);
  const Batch second({{1, 900}, kPadding, {1, 1}, {1, 130}}, 16, 80);
  const auto expect_replay = [&](const auto& attention, auto scenario) {
    expect_replay_like_reference(
        attention.workload(second), [&](Rig& rig) { return (attention.*scenario)(rig, first); },
        [&](Rig& rig) { return (attention.*scenario)(rig, second); });
  };
  expect_replay(real_mla(4), &Mla::store);
  expect_replay(real_mla(4), &Mla::project);
  expect_replay(real_mla(4), &Mla::decode);
  expect_replay(sparse(with_fp8_cache(real_mla(4)), 140), &Mla::decode);
  expect_replay(kSmolGqa, &Gqa::store);
  expect_replay(kSmolGqa, &Gqa::attend);
}

}  // namespace
}  // namespace shoal::conformance
