#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "conformance/batch.h"
#include "conformance/fixture.h"

namespace shoal::conformance {
namespace {

using testing::ElementsAre;

Workload workload_with(int64_t rows, int64_t vocab) {
  Workload workload = workload_of(rows);
  workload.max_logit_rows = rows;
  workload.max_length = 256;
  workload.vocab = vocab;
  return workload;
}

// One Sample call, built a row at a time. Row i has seat i + 1.
class Draws {
 public:
  explicit Draws(int64_t vocab) : vocab_(vocab) {}

  void add(SamplingRow row, const std::vector<float>& logits,
           const std::vector<TokenId>& history = {0}, const std::vector<LogitBias>& biases = {}) {
    row.seat = static_cast<int32_t>(rows_.size() + 1);
    row.length = static_cast<int32_t>(history.size());
    row.first_bias = static_cast<int32_t>(biases_.size());
    row.biases = static_cast<int32_t>(biases.size());
    rows_.push_back(row);
    logits_.insert(logits_.end(), logits.begin(), logits.end());
    biases_.insert(biases_.end(), biases.begin(), biases.end());
    histories_.push_back(history);
  }

  // Masks the row last added. The bits past the vocabulary stay as they are in `words`.
  void mask(const std::vector<MaskWord>& words) {
    rows_.back().mask = static_cast<int32_t>(std::ssize(masks_) / mask_words(vocab_));
    masks_.insert(masks_.end(), words.begin(), words.end());
  }

  void add_padding() {
    add({}, std::vector<float>(vocab_, kNan), {});
    rows_.back() = {};
  }

  Workload workload() const { return workload_with(std::ssize(rows_), vocab_); }

  // Returns the tokens, the seats and the logits. The lists are padded to at least `capacity`.
  Results run(Rig& rig, int64_t capacity = 1) const {
    constexpr TokenId kWildToken = 0x7FFF7FFF;
    std::vector<Chunk> chunks;
    chunks.reserve(rows_.size());
    for (const SamplingRow& row : rows_) chunks.push_back({1, row.length});
    const Batch batch(chunks, 16, capacity);
    std::vector<SamplingRow> rows = rows_;
    std::vector<TokenId> pool(batch.pages * 16, kWildToken);
    for (int64_t i = 0; i < batch.rows(); ++i) {
      rows[i].first_page = batch.sequences[i].first_page;
      for (int64_t p = 0; p < rows[i].length; ++p) pool[batch.slot(i, p)] = histories_[i][p];
    }
    std::vector<LogitBias> biases = biases_;
    biases.resize(std::max(std::ssize(biases), capacity), {kWildToken, kNan});
    const Shape<2> mask_shape{batch.rows(), mask_words(vocab_)};
    std::vector<MaskWord> masks = masks_;
    masks.resize(mask_shape[0] * mask_shape[1]);

    const View<float, 2> logits = rig.floats<2>({batch.rows(), vocab_}, logits_);
    const Sample op{.logits = logits,
                    .rows = rig.list(rows),
                    .biases = rig.list(biases),
                    .masks = {rig.list(masks).data, mask_shape},
                    .pages = rig.list(batch.page_list),
                    .token_pool = {rig.list(pool).data, Shape<2>{batch.pages, 16}},
                    .sampled_by_seat = rig.integers<1>({batch.rows() + 2}),
                    .out = rig.integers<1>({batch.rows()})};
    rig.run(op);
    return {rig.read("tokens", op.out), rig.read("seats", op.sampled_by_seat),
            rig.read("logits", logits)};
  }

 private:
  int64_t vocab_;
  std::vector<SamplingRow> rows_;
  std::vector<float> logits_;
  std::vector<LogitBias> biases_;
  std::vector<MaskWord> masks_;
  std::vector<std::vector<TokenId>> histories_;
};

// Rows with random settings. Histories and biases name the likeliest tokens, so that they matter.
Draws varied_draws(int64_t rows, int64_t vocab, uint64_t seed) {
  Random random(seed);
  const auto one_of = [&]<class T>(std::initializer_list<T> choices) {
    return std::data(choices)[random.below(std::ssize(choices))];
  };
  Draws draws(vocab);
  for (int64_t i = 0; i < rows; ++i) {
    if (random.below(12) == 0) {
      draws.add_padding();
      continue;
    }
    std::vector<float> logits = random.normals(vocab, 2, one_of({0.0F, -9.0F}));
    std::vector<TokenId> likely(12);
    std::vector<LogitBias> biases;
    for (int64_t k = 0; k < 12; ++k) {
      likely[k] = static_cast<TokenId>(k * (vocab / 12) + random.below(vocab / 12));
      logits[likely[k]] += 6;
      if (i % 3 == 0 && k % 3 == 0)
        biases.push_back({likely[k], one_of({-kInfinity, -2.0F, 3.0F})});
    }
    std::vector<TokenId> history(1 + random.below(40));
    for (TokenId& token : history) token = likely[random.below(9)];
    draws.add({.temperature = one_of({0.0F, 0.3F, 1.0F, 1.0F, 2.5F}),
               .top_k = one_of({0, 0, 1, 5, 50, 1'000'000}),
               .top_p = one_of({1.0F, 1.0F, 0.95F, 0.5F, 0.01F}),
               .min_p = one_of({0.0F, 0.0F, 0.05F}),
               .repetition_penalty = one_of({1.0F, 1.0F, 1.7F, 0.6F}),
               .frequency_penalty = one_of({0.0F, 0.0F, 0.7F, -0.3F}),
               .presence_penalty = one_of({0.0F, 0.0F, 1.5F}),
               .prompt_length = 1 + random.below(std::ssize(history)),
               .seed = mix_bits(seed + i)},
              logits, history, biases);
    if (i % 4 != 1) continue;
    std::vector<MaskWord> mask(mask_words(vocab));
    for (MaskWord& word : mask) {
      word =
          one_of({MaskWord{0}, ~MaskWord{0}, static_cast<MaskWord>(mix_bits(random.below(999)))});
    }
    mask[likely[1] / kMaskWordBits] |= mask_bit(likely[1]);  // Never banned by a bias.
    draws.mask(mask);
  }
  return draws;
}

TEST_P(Conformance, SampleDrawsTheSameTokensUnderEverySetting) {
  for (const auto [rows, vocab] : {Shape<2>{300, 37}, {200, 1003}, {8, 163'840}}) {
    const Draws draws = varied_draws(rows, vocab, vocab);
    expect_like_reference(draws.workload(), [&](Rig& rig) { return draws.run(rig); });
  }
}

TEST_P(Conformance, SampleCutsThroughTiesAlike) {
  Draws draws(1003);
  Random random(1);
  for (uint64_t seed = 0; seed < 60; ++seed) {
    std::vector<float> logits(1003);
    for (float& logit : logits) logit = static_cast<float>(random.below(seed % 2 == 0 ? 1 : 3));
    draws.add({.temperature = 1, .top_k = seed % 3 == 0 ? 7 : 0, .top_p = 0.13F, .seed = seed},
              logits);
  }
  expect_like_reference(draws.workload(), [&](Rig& rig) { return draws.run(rig); });
}

TEST_P(Conformance, SampleReplaysOnAnotherBatch) {
  const Draws first = varied_draws(16, 1003, 2);
  const Draws second = varied_draws(16, 1003, 3);
  expect_replay_like_reference(
      first.workload(), [&](Rig& rig) { return first.run(rig, 100); },
      [&](Rig& rig) { return second.run(rig, 100); });
}

TEST_P(Contract, SampleAppliesPenaltiesAndBiasesAndGivesTiesToTheLowestId) {
  Draws draws(4);
  draws.add({}, {1, 5, 5, 2});
  draws.add({.temperature = 1e-30F}, {1, 2, 5, 4.99F});
  draws.add({.repetition_penalty = 2, .prompt_length = 2}, {5, 2, 0, 0}, {0, 0});  // Once only.
  draws.add({.repetition_penalty = 2, .prompt_length = 1}, {-1, -1.5F, -9, -9}, {0});
  draws.add({.frequency_penalty = 1, .prompt_length = 2}, {5, 6, 4.5F, 0}, {0, 0, 1, 1});
  draws.add({.presence_penalty = 1, .prompt_length = 1}, {0, 6, 4.5F, 0}, {3, 1, 1});
  draws.add({}, {9, 1, 2, 3}, {0}, {{0, -kInfinity}, {2, 1.5F}});
  std::optional<Rig> rig = open(draws.workload());
  if (!rig) return;
  EXPECT_THAT(draws.run(*rig)[0].values, ElementsAre(1, 2, 0, 1, 0, 1, 2));
}

// The penalty takes token 2's logit to infinity.
TEST_P(Contract, SampleTakesALogitThatAPenaltyOverflowsUnlessItIsForbidden) {
  const std::vector<float> logits{1, 90, 3e38F, 2};
  Draws draws(4);
  for (const float temperature : {0.0F, 1.0F}) {
    const SamplingRow row{
        .temperature = temperature, .repetition_penalty = 0.5F, .prompt_length = 1};
    draws.add(row, logits, {2});
    draws.add(row, logits, {2}, {{2, -kInfinity}});
  }
  std::optional<Rig> rig = open(draws.workload());
  if (!rig) return;
  EXPECT_THAT(draws.run(*rig)[0].values, ElementsAre(2, 1, 2, 1));
}

TEST_P(Contract, SampleDrawsOnlyWhatTheMaskAllows) {
  std::vector<float> logits(70);
  for (int token = 0; token < 70; ++token) logits[token] = -100 * static_cast<float>(token);
  Draws draws(70);
  draws.add({}, logits);
  draws.add({}, logits, {0}, {{0, 1e30F}});  // No bias outweighs a mask.
  draws.mask({0, 0b110, 0});
  draws.add({.temperature = 1, .top_k = 2, .top_p = 0.1F}, logits);  // Filters see what is left.
  draws.mask({0, 0, ~MaskWord{0} << 5});
  draws.add({}, logits, {0}, {{1, -kInfinity}});
  draws.mask({~MaskWord{1}, 0, 0});
  std::optional<Rig> rig = open(draws.workload());
  if (!rig) return;
  EXPECT_THAT(draws.run(*rig)[0].values, ElementsAre(0, 33, 69, 2));
}

TEST_P(Contract, SampleReportsANonFiniteLogitAndSkipsPadding) {
  Draws draws(1003);
  for (const float fault : {kNan, kInfinity, -kInfinity}) {
    std::vector<float> logits(1003);
    logits[fault > 0 ? 500 : 1002] = fault;
    draws.add({.temperature = fault < 0 ? 1.0F : 0.0F}, logits);
  }
  draws.add_padding();
  std::optional<Rig> rig = open(draws.workload());
  if (!rig) return;
  const Results results = draws.run(*rig);
  EXPECT_THAT(results[0].values,
              ElementsAre(kNonFiniteLogits, kNonFiniteLogits, kNonFiniteLogits, 0));
  const float untouched = results[1].values[0];
  EXPECT_THAT(results[1].values, ElementsAre(untouched, 0, 0, 0, untouched, untouched));
}

TEST_P(Contract, SampleFollowsTheExactDistribution) {
  constexpr int kDraws = 6000;
  const std::vector<double> p{0.05, 0.3, 0.02, 0.2, 0.08, 0.25, 0.1};
  struct Case {
    SamplingRow row;
    std::vector<int> kept;
  };
  for (const auto& [row, kept] : {Case{{.temperature = 1}, {0, 1, 2, 3, 4, 5, 6}},
                                  {{.temperature = 2}, {0, 1, 2, 3, 4, 5, 6}},
                                  {{.temperature = 1, .top_k = 3}, {1, 3, 5}},
                                  {{.temperature = 1, .top_p = 0.8F}, {1, 3, 5, 6}},
                                  {{.temperature = 0.5F, .top_p = 0.7F}, {1, 5}},
                                  {{.temperature = 1, .min_p = 0.2F}, {1, 3, 4, 5, 6}}}) {
    std::vector<float> logits(p.size());
    std::ranges::transform(p, logits.begin(), [](double value) { return std::log(value) + 3; });
    Draws draws(std::ssize(p));
    for (int i = 0; i < kDraws; ++i) {  // Draws must be independent across seeds and positions.
      SamplingRow seeded = row;
      seeded.seed = i / 10;
      draws.add(seeded, logits, std::vector<TokenId>(1 + i % 10));
    }
    std::optional<Rig> rig = open(draws.workload());
    if (!rig) continue;
    const std::vector<float> tokens = draws.run(*rig)[0].values;

    std::vector<double> weights(p.size());
    for (const int token : kept) weights[token] = std::pow(p[token], 1 / row.temperature);
    const double total = std::reduce(weights.begin(), weights.end());
    for (size_t token = 0; token < p.size(); ++token) {
      const double chance = weights[token] / total;
      const double deviation = std::sqrt(kDraws * chance * (1 - chance));  // A binomial's.
      const auto count = static_cast<double>(std::ranges::count(tokens, static_cast<float>(token)));
      EXPECT_NEAR(count, kDraws * chance, 4 * deviation)
          << "token " << token << " of " << kept.size() << " kept";
    }
  }
}

// Row 1 has many ties and row 2 a NaN.
Results logprobs(Rig& rig, int64_t vocab, int64_t top) {
  constexpr int64_t kRows = 4;
  Random random(4);
  std::vector<float> logits = random.normals(kRows * vocab, 3, 100);
  for (int64_t i = vocab; i < 2 * vocab; ++i) logits[i] = std::round(logits[i]);
  logits[3 * vocab - 1] = kNan;
  std::vector<LogprobQuery> queries{{3, TokenRef::last_sampled(1)}};
  for (int i = 0; i < 30; ++i)
    queries.push_back({random.below(kRows), TokenRef::known(random.below(vocab))});
  const Logprobs op{.logits = rig.floats<2>({kRows, vocab}, logits),
                    .queries = rig.list(queries),
                    .sampled_by_seat = rig.list<TokenId>({0, static_cast<TokenId>(vocab - 1)}),
                    .answers = rig.floats<1>({std::ssize(queries)}),
                    .top_tokens = rig.integers<2>({kRows, top}),
                    .top_logprobs = rig.floats<2>({kRows, top}, {}, Strides::kDense)};
  rig.run(op);

  // A log-probability has an absolute error: the rounding of a normaliser as large as 128, and the
  // relative error of the sum, which a back end must keep to that of some thousand terms.
  // So compare probabilities, one by one.
  const double variance = 128 * 128 * summing(1) + summing(1024);
  Results results{rig.read("answers", op.answers, variance)};
  if (top > 0) {
    results.push_back(rig.read("top log-probabilities", op.top_logprobs, variance));
  }
  for (Result& result : results) {
    result.width = 1;
    for (float& value : result.values) value = std::exp(value);
  }
  if (top > 0) results.push_back(rig.read("top tokens", op.top_tokens));
  for (size_t i = 1; i < results.size(); ++i) std::fill_n(&results[i].values[2 * top], top, 0.0F);
  return results;
}

TEST_P(Conformance, LogprobsAnswerQueriesAndRankTheTop) {
  for (const auto [vocab, top] :
       {Shape<2>{37, 0}, {37, 37}, {1003, 1}, {1003, 20}, {163'840, kMaxTopLogprobs}}) {
    SCOPED_TRACE(fmt::format("top {} of {}", top, vocab));
    expect_like_reference(workload_with(4, vocab),
                          [&](Rig& rig) { return logprobs(rig, vocab, top); });
  }
}

}  // namespace
}  // namespace shoal::conformance
