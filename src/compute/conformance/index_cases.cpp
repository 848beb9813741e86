#include <algorithm>
#include <cmath>

#include "compute/conformance/scenarios.h"
#include "compute/conformance/suite.h"

namespace shoal::conformance {
namespace {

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

// Each token's last block and some others. What is not listed is far out of range.
View<int32_t, 2> random_shortlist(Rig& rig, Random& random, const Batch& batch,
                                  const IndexWorkload& call) {
  const int64_t most = call.shortlist_blocks;
  std::vector<int32_t> lists(batch.rows() * most, 1 << 30);
  for (int64_t t = 0; t < batch.rows(); ++t) {
    const int64_t blocks = ceil_div((batch.tokens[t].position + 1) / call.ratio, call.block_keys);
    if (batch.tokens[t].is_padding() || blocks == 0) continue;
    std::vector<int32_t> listed = random.permutation(blocks - 1);
    listed.resize(std::min(blocks, most) - 1);
    listed.push_back(static_cast<int32_t>(blocks - 1));
    std::ranges::sort(listed);
    std::ranges::copy(listed, &lists[t * most]);
  }
  return {rig.list(lists).data, {batch.rows(), most}};
}

constexpr Indexer kOddIndexer{{3, 16, 21, 6}};
constexpr Indexer kDeepSeekIndexer{{64, 128, 130, 64}};
constexpr Indexer kFewHeads{{3, 128, 40, 64}};

void index_store_norms_rotates_mixes_and_rounds(Trial& trial) {
  const Batch batch({{9, 70}, kPadding, {1, 1}, {1, 129}}, 16);
  for (const Indexer& indexer : {kOddIndexer, kDeepSeekIndexer, kFewHeads}) {
    for (const Pairing pairing : {Pairing::kInterleaved, Pairing::kHalfSplit}) {
      trial.expect_like_reference(indexer.workload(batch),
                                  [&](Rig& rig) { return indexer.store(rig, batch, pairing); });
    }
  }
}

void index_select_keeps_exactly_the_best_keys_of_each_token(Trial& trial) {
  for (const auto& [indexer, page_size] :
       {std::pair{kOddIndexer, 5}, {kDeepSeekIndexer, 64}, {kFewHeads, 16}}) {
    const auto top_k = static_cast<int32_t>(indexer.top_k);
    const Batch decode({{1, 1}, {1, top_k}, kPadding, {1, top_k + 1}, {1, 517}}, page_size);
    const Batch prefill({{37, top_k + 30}, kPadding, {3, 257}, {1, 200}}, page_size);
    for (const Batch& batch : {decode, prefill}) {
      trial.describe(fmt::format("{} heads, {} rows", indexer.heads, batch.rows()));
      trial.expect_like_reference(indexer.workload(batch),
                                  [&](Rig& rig) { return indexer.select(rig, batch, 4); });
    }
  }
}

void index_select_breaks_ties_alike_in_a_long_sequence(Trial& trial) {
  const Batch batch({{2, 9000}}, 64);
  for (const int64_t top_k : {2048, 6000}) {
    const Indexer indexer{{2, 128, top_k, 64}};
    trial.expect_like_reference(indexer.workload(batch),
                                [&](Rig& rig) { return indexer.select(rig, batch, 1); });
  }
}

void index_select_takes_more_tokens_than_its_scratch_holds(Trial& trial) {
  const Batch batch({{7, 90}, {1, 300}, {6, 43}}, 16);
  Workload workload = kFewHeads.workload(batch);
  workload.max_tokens = workload.index[0].max_tokens = 3;
  trial.expect_like_reference(workload, [&](Rig& rig) { return kFewHeads.select(rig, batch, 4); });
}

// The first positions have no entry yet, and a page of 5 tokens holds just one.
void the_indexer_takes_pooled_keys(Trial& trial) {
  for (const auto& [indexer, page_size] :
       {std::pair{Indexer{{3, 16, 21, 6, 0, Pairing::kInterleaved, 5}}, 5},
        {Indexer{{64, 128, 40, 64, 0, Pairing::kInterleaved, 4}}, 128},
        {Indexer{{32, 128, 40, 0, 0, Pairing::kInterleaved, 4}}, 64}}) {
    const auto full = static_cast<int32_t>(indexer.top_k * indexer.ratio);
    const Batch decode({{1, 1}, {1, full + 3}, kPadding, {1, full + 5}, {1, 1031}}, page_size);
    const Batch prefill({{6, 6}, {19, full + 14}, kPadding, {3, 517}}, page_size);
    for (const Batch& batch : {decode, prefill}) {
      trial.describe(fmt::format("{} heads, {} rows", indexer.heads, batch.rows()));
      trial.expect_like_reference(indexer.workload(batch), [&](Rig& rig) {
        Results results = indexer.store(rig, batch, indexer.pairing);
        results.push_back(indexer.select(rig, batch, 4)[0]);
        return results;
      });
    }
  }
}

// Lengths on both sides of top_k and of a whole shortlist, and last blocks of every size.
void index_select_makes_and_follows_a_shortlist(Trial& trial) {
  for (const bool makes : {true, false}) {
    for (const auto& [indexer, page_size] :
         {std::pair{Indexer{{3, 16, 21, 6, 0, Pairing::kInterleaved, 2, true, 9, 3, makes}}, 10},
          {Indexer{{32, 128, 40, 64, 0, Pairing::kInterleaved, 1, true, 12, 8, makes}}, 64}}) {
      const auto whole =
          static_cast<int32_t>(indexer.shortlist_blocks * indexer.block_keys * indexer.ratio);
      const Batch decode({{1, 1}, {1, 45}, kPadding, {1, whole}, {1, whole + 2}, {1, 1031}},
                         page_size);
      const Batch prefill({{6, 6}, {19, whole + 14}, kPadding, {3, 517}}, page_size);
      for (const Batch& batch : {decode, prefill}) {
        trial.describe(
            fmt::format("{} heads, {} rows, made {}", indexer.heads, batch.rows(), makes));
        trial.expect_like_reference(indexer.workload(batch),
                                    [&](Rig& rig) { return indexer.select(rig, batch, 2); });
      }
    }
  }
}

void the_indexer_replays_on_another_batch(Trial& trial) {
  const Batch first({{1, 3}, {1, 20}, kPadding, kPadding}, 16, 80);
  const Batch second({{1, 900}, kPadding, {1, 1}, {1, 130}}, 16, 80);
  const auto scenario = [](const Batch& batch) {
    return [&batch](Rig& rig) {
      Results results = kFewHeads.store(rig, batch, Pairing::kHalfSplit);
      results.push_back(kFewHeads.select(rig, batch, 4)[0]);
      return results;
    };
  };
  trial.expect_replay_like_reference(kFewHeads.workload(second), scenario(first), scenario(second));
}

}  // namespace

Workload Indexer::workload(const Batch& batch) const {
  Workload workload = batch.workload();
  workload.index.emplace_back(*this).max_tokens = batch.rows();
  return workload;
}

IndexCache empty_index(Rig& rig, const Batch& batch, int64_t width) {
  const DType type = rig.is_reference() ? DType::kF32 : DType::kFp8;
  return {rig.typed<3>(type, {batch.pages, batch.page_size, width}),
          rig.floats<2>({batch.pages, batch.page_size}, {}, Strides::kDense)};
}

Result read_index(Rig& rig, const IndexCache& cache, double variance) {
  return decoded(rig.read("keys", cache.keys, variance + kFp8SubnormalVariance),
                 rig.read("scales", cache.scales).values, cache.keys.shape[1]);
}

Results Indexer::store(Rig& rig, const Batch& batch, Pairing pairs) const {
  const int64_t rows = batch.rows();
  const IndexCache cache = empty_index(rig, batch.pooled(ratio), width);
  Random random(1);
  IndexStore op{
      .tokens = rig.list(batch.tokens),
      .query = rig.activations<3>({rows, heads, width}, batch.random_rows(random, heads * width)),
      .rope = batch.random_rope(rig, random, rope),
      .pairing = pairs,
      .cache = cache,
      .query_codes = rig.typed<3>(cache.keys.type, {rows, heads, width}),
      .head_weights = rig.floats<2>({rows, heads}, random.normals(rows * heads)),
      .first_rotated = pooled ? width - rope : 0};
  if (!pooled) {
    op.key = rig.activations<2>({rows, width}, random.normals(rows * width, 3, 2));
    op.gain = rig.list(random.normals(width, 0.2F, 1));
    op.bias = rig.list(random.normals(width, 0.5F));
    op.epsilon = 0.25F;
  }
  rig.run(op);
  const double variance = 2 * summing(width);
  return {decoded(rig.read("queries", op.query_codes, variance + kFp8SubnormalVariance),
                  rig.read("weights", op.head_weights).values),
          read_index(rig, cache, variance)};
}

Results Indexer::select(Rig& rig, const Batch& batch, float most) const {
  const int64_t rows = batch.rows();
  const Batch keys = batch.pooled(ratio);
  Random random(2);
  std::vector<float> scales = rounded(keys.random_cache(random, 1), 1);
  for (float& scale : scales) scale = std::exp2(scale - 7);
  IndexSelect op{
      .query_codes = rig.typed<3>(DType::kFp8, {rows, heads, width},
                                  rounded(batch.random_rows(random, heads * width), most)),
      .head_weights = rig.floats<2>({rows, heads}, rounded(batch.random_rows(random, heads), most)),
      .cache = {rig.typed<3>(DType::kFp8, {keys.pages, keys.page_size, width},
                             rounded(keys.random_cache(random, width), most)),
                rig.floats<2>({keys.pages, keys.page_size}, scales, Strides::kDense)},
      .sequences = batch.place(rig),
      .selected = rig.integers<2>({rows, top_k}),
      .ratio = ratio,
      .shortlist = {.block_keys = block_keys, .is_made = makes_shortlist}};
  if (makes_shortlist) {
    op.shortlist.blocks = rig.integers<2>({rows, shortlist_blocks});
  } else if (shortlist_blocks > 0) {
    op.shortlist.blocks = random_shortlist(rig, random, batch, *this);
  }
  rig.run(op);
  Results results{rig.read("selected", op.selected)};
  if (makes_shortlist) results.push_back(rig.read("shortlist", op.shortlist.blocks));
  return results;
}

std::vector<Case> index_cases() {
  return {SHOAL_CASE(index_store_norms_rotates_mixes_and_rounds),
          SHOAL_CASE(index_select_keeps_exactly_the_best_keys_of_each_token),
          SHOAL_CASE(index_select_breaks_ties_alike_in_a_long_sequence),
          SHOAL_CASE(index_select_takes_more_tokens_than_its_scratch_holds),
          SHOAL_CASE(the_indexer_takes_pooled_keys),
          SHOAL_CASE(index_select_makes_and_follows_a_shortlist),
          SHOAL_CASE(the_indexer_replays_on_another_batch)};
}

}  // namespace shoal::conformance
