#pragma once

// Calls that are all DeepGEMM's, and that between them reach each of its kernels on 132 SMs.

#include <cmath>

#include "compute/conformance/scenarios.h"
#include "compute/conformance/suite.h"

namespace shoal::conformance::deep {

struct Call {
  std::string name;
  Workload workload;
  Scenario scenario;
  Scenario captured;  // If it is set, `scenario` replays its graph.
};

struct Input {
  Activations<2> rows;
  RoundedRows rounded;
};

// Runs of 128 differ in size, and the second row has a NaN. FP8 holds each value exactly.
inline Input input_of(Rig& rig, Random& random, const Shape<2>& shape, bool rounded) {
  const auto [rows, width] = shape;
  std::vector<float> codes(rows * width);
  std::vector<float> scales(rows * width / kFp8Block);
  for (float& code : codes) code = static_cast<float>(random.below(15) - 7);
  for (float& scale : scales) scale = std::ldexp(1.0F, -1 - random.below(3));
  codes[width + 5] = kNan;
  std::vector<float> values = codes;
  for (size_t i = 0; i < values.size(); ++i) values[i] *= scales[i / kFp8Block];
  Input input{rig.activations<2>(shape, values)};
  if (rounded && !rig.is_reference()) {
    input.rounded = {rig.typed<2>(DType::kFp8, shape, codes).as<Fp8>(),
                     rig.floats<2>({rows, width / kFp8Block}, scales, Strides::kDense)};
  }
  return input;
}

inline Call linear_call(const char* name, int64_t tokens, const MatrixShape& shape, bool rounded) {
  return {name, workload_with(tokens, shape), [=](Rig& rig) -> Results {
            Random random(1);
            const Input in = input_of(rig, random, {tokens, shape.columns}, rounded);
            const Linear op{in.rows,
                            rig.random_weights(shape, random),
                            {},
                            rig.activations<2>({tokens, shape.rows()}),
                            in.rounded};
            rig.run(op);
            return {rig.read("out", op.out, rig.precision().gemm(shape.columns, kFp8))};
          }};
}

inline Call feed_forward_call(const char* name, bool rounded, const Glu& glu) {
  constexpr int64_t kTokens = 70;
  const FfnShape shape{1, 256, 384, kFp8, glu};
  Workload workload = workload_of(kTokens);
  workload.dense_ffns = {shape};
  workload.power_of_two_scales = rounded;
  return {name, workload, [=](Rig& rig) -> Results {
            Random random(2);
            const Input in = input_of(rig, random, {kTokens, shape.hidden}, rounded);
            const FeedForward op{in.rows, rig.random_weights(shape, random),
                                 rig.activations<2>(in.rows.shape), in.rounded};
            rig.run(op);
            return {rig.read("out", op.out, rig.precision().ffn(shape))};
          }};
}

// This rank's slots start at 2. Each slot of `counts` is chosen that often, and no other is.
inline Scenario experts_scenario(const MoeWorkload& moe,
                                 const std::vector<std::pair<int32_t, int64_t>>& counts) {
  return [=](Rig& rig) -> Results {
    const bool dispatched = moe.dispatched_rows > 0;
    const Shape<2> choices =
        dispatched ? Shape<2>{moe.dispatched_rows, 1} : Shape<2>{moe.max_tokens, moe.top_k};
    const int64_t rows = dispatched ? 40 : moe.max_tokens;
    Random random(3);
    const Ffns* weights = rig.random_weights(moe.experts, random);
    const Input in = input_of(rig, random, {rows, moe.experts.hidden}, dispatched);
    std::vector<int32_t> slots(choices[0] * choices[1], kNoSlot);
    std::vector<int32_t> in_rows(slots.size(), std::numeric_limits<int32_t>::max());
    std::vector<int32_t> places = random.permutation(std::ssize(slots));
    for (const auto& [slot, count] : counts) {
      for (int64_t i = 0; i < count; ++i, places.pop_back()) {
        slots[places.back()] = slot;
        in_rows[places.back()] = random.below(rows);
      }
    }
    RunExperts op{.slots = {rig.list(slots).data, choices},
                  .weights = weights,
                  .first_slot = 2,
                  .out = rig.activations<3>({choices[0], choices[1], moe.experts.hidden}, {},
                                            Strides::kDense),
                  .rounded = in.rounded};
    if (!in.rounded.exist()) op.in = in.rows;
    if (dispatched) op.in_rows = rig.list(in_rows);
    rig.run(op);
    return {rig.read("out", op.out, rig.precision().ffn(moe.experts))};
  };
}

inline Workload workload_with(const MoeWorkload& moe) {
  Workload workload = workload_of(1);
  workload.moe = {moe};
  return workload;
}

inline Call index_call(const char* name, int64_t heads, int64_t page_size, int64_t tokens_a_pass,
                       int64_t ratio = 1) {
  const Indexer indexer{{heads, 128, 40 / ratio, 64, 0, Pairing::kInterleaved, ratio}};
  const auto select = [=](const std::vector<Chunk>& chunks) {
    return [=](Rig& rig) { return indexer.select(rig, Batch(chunks, page_size, 40), 4); };
  };
  Workload workload = indexer.workload(Batch({{1, 900}}, page_size));
  workload.index[0].max_tokens = tokens_a_pass;
  return {name, workload, select({{1, 900}, kPadding, {1, 40}, {1, 41}, {1, 257}}),
          select({{1, 3}, {1, 70}, kPadding, kPadding, kPadding})};
}

inline std::vector<Call> calls() {
  const MatrixShape wide{{5632, 136}, 128, kFp8};
  const MoeWorkload few{{6, 256, 128, kFp8}, 9, 4, 150};
  const MoeWorkload many{{70, 256, 128, kFp8}, 72, 8, 600};
  const MoeWorkload inbox{{3, 512, 128, kFp8, {.limit = 1}}, 6, 4, 0, 300};
  return {
      linear_call("LinearInSmallTiles", 67, {{200}, 2304, kFp8}, false),
      linear_call("LinearInMediumTiles", 129, wide, false),
      linear_call("LinearInLargeTiles", 321, wide, false),
      linear_call("LinearOfRoundedRows", 67, {{72}, 2304, kFp8}, true),
      linear_call("LinearInTwoPasses", 8195, {{8}, 128, kFp8}, true),
      feed_forward_call("FeedForward", false, {}),
      feed_forward_call("FeedForwardOfRoundedRowsWithALimit", true, {.limit = 1}),
      feed_forward_call("FeedForwardWithSitu", false, kSitu),
      {"ExpertsReplayedOnAnotherRouting", workload_with(few),
       experts_scenario(few, {{0, 30}, {3, 128}, {4, 1}, {6, 261}, {8, 30}}),
       experts_scenario(few, {{2, 200}, {7, 5}})},
      {"ExpertsWithNoRows", workload_with(few), experts_scenario(few, {{1, 30}})},
      {"ManyExperts", workload_with(many), experts_scenario(many, {{2, 9}, {66, 130}, {71, 3}})},
      {"ExpertsOfDispatchedRows", workload_with(inbox),
       experts_scenario(inbox, {{2, 140}, {4, 17}})},
      index_call("IndexScores", 64, 64, 5),
      index_call("IndexScoresOfLargePagesInPasses", 32, 128, 2),
      index_call("IndexScoresOfPooledKeys", 64, 256, 5, 4)};
}

}  // namespace shoal::conformance::deep
