// The paths of hybrid models' kernels that conformance cases leave out.

#include <gtest/gtest.h>

#include "compute/conformance/scenarios.h"
#include "compute/cuda/cuda_sizing.h"
#include "compute/cuda/gpu_ops_test.h"

namespace shoal::conformance {
namespace {

class GpuHybridOps : public GpuOpsTest {};

INSTANTIATE_TEST_SUITE_P(, GpuHybridOps, testing::Values("cuda"), backend_name);

// Both long sequences start in their logs. A pass ends inside the first, and the next has blocks of
// both.
TEST_P(GpuHybridOps, DeltaRuleTakesLongSequencesInPasses) {
  const StateBatch batch({{{1, 20}, 16}, {{75, 99}, 0}, {{1, 1}}, {{40, 73}, 16}}, 32);
  const Recurrence layer{{2, 1, 128, 128}};
  Workload workload = layer.workload(batch);
  workload.max_tokens = 63;
  ASSERT_EQ(cuda::DeltaScratch(workload).blocks, 5 * layer.heads);
  expect_agreement("passes", workload, [&](Rig& rig) { return layer.advance(rig, batch); });
}

// As it does when its sequences fill the GPU. Here it has no scratch.
TEST_P(GpuHybridOps, DeltaRuleTakesALongSequenceInOneKernel) {
  const StateBatch batch({{{60, 80}, 16}, {{20, 0}}}, 32);
  const Recurrence layer{{1, 1, 128, 128, kLeastLogDecay}};
  Workload workload = layer.workload(batch);
  workload.max_tokens = 1;
  expect_agreement("one kernel", workload, [&](Rig& rig) { return layer.advance(rig, batch); });
}

TEST_P(GpuHybridOps, ANanSpoilsNoEarlierTokenOfItsBlock) {
  const StateBatch batch({{{14, 14}}}, 16);
  const Recurrence layer{{1, 1, 128, 128}};
  const int64_t channels = layer.channels();
  for (const int64_t column : {int64_t{130}, channels - 1, channels, channels + 1}) {
    expect_agreement(fmt::format("input {}", column), layer.workload(batch), [&](Rig& rig) {
      DeltaRule op = layer.place_rule(rig, batch);
      std::vector<float> inputs = Random(4).normals(batch.rows() * layer.input_width());
      inputs[9 * layer.input_width() + column] = kNan;
      layer.feed(rig, inputs, op);
      rig.run(op);
      Result out = rig.read("out", op.out, 5 * rig.precision().fp32_gemm(128 + kStateBlock));
      out.width = std::ssize(out.values);
      return Results{out};
    });
  }
}

// A wait between the two keeps them in kernels of their own.
TEST_P(GpuHybridOps, AGateRoundsItsRowsForTheNextGemmWithTheSameBits) {
  constexpr int64_t kTokens = 3;
  const MatrixShape projection{{64}, 512, kFp8};
  const auto results = [&](int64_t groups, bool norms, bool apart) {
    Rig rig = *open(workload_with(kTokens, projection));
    Random random(1);
    const auto rows = [&] {
      return rig.activations<2>({kTokens, 512}, random.normals(kTokens * 512));
    };
    const Activations<2> values = rows();
    Gate gate{values.split_heads(groups), rows().split_heads(groups), GateFunction::kSilu};
    if (norms) gate.gain = rig.list(random.normals(512 / groups));
    const Linear linear{
        values, rig.random_weights(projection, random), {}, rig.activations<2>({kTokens, 64})};
    rig.run(gate);
    if (apart) wait_for(rig.device());
    rig.run(linear);
    return std::array{rig.read("gated", values).values, rig.read("out", linear.out).values};
  };
  for (const auto& [groups, norms] : {std::pair{4, true}, {2, true}, {2, false}, {8, true}}) {
    EXPECT_EQ(results(groups, norms, false), results(groups, norms, true)) << groups;
  }
}

// Tiles of 128 rows end inside a token, and both warpgroups have rows.
TEST_P(GpuHybridOps, HeadsOf256ComeInGroupsOfAnySize) {
  const Batch batch({{23, 80}, {1, 130}}, 16);
  for (const Gqa& gqa : {Gqa{{6, 1, 256, 192}}, with_fp8_cache(Gqa{{12, 1, 256, 192}})}) {
    expect_agreement(fmt::format("{} heads", gqa.heads), gqa.workload(batch),
                     [&](Rig& rig) { return gqa.attend(rig, batch); });
  }
}

// Only the unfinished groups reach into a second tile of keys, and the last token has none.
TEST_P(GpuHybridOps, AnEarlierTokenMayReadMoreKeysThanTheLast) {
  const Batch batch({{4, 100}}, 16);
  for (const int64_t rope : {0, 64}) {
    const Mla mla{{3, 512, 256, 256}, rope, rope > 0, 16, 4};
    expect_agreement(fmt::format("rope {}", rope), mla.workload(batch),
                     [&](Rig& rig) { return mla.decode(rig, batch); });
  }
}

// The last tokens see a second span, and of the groups only those with an unfinished one do.
TEST_P(GpuHybridOps, DeterministicAttentionGivesTheSameBitsInAnyBatch) {
  constexpr int64_t kTokens = 5;
  const auto expect_same = [&](auto all, const WindowBatch& batch, Rig& rig) {
    const auto attend = [&](int64_t first, int64_t count) {
      auto op = all;
      op.query = op.query.rows(first, count);
      if constexpr (requires { op.selected; }) op.selected = op.selected.rows(first, count);
      op.sequences = batch.place_part(rig, first, count);
      op.out = rig.activations<3>(op.query.shape);
      rig.run(op);
      return rig.read("out", op.out);
    };
    const Result whole = attend(0, kTokens);
    for (const auto [first, count] : {Shape<2>{0, 1}, {2, 2}}) {
      EXPECT_TRUE(
          has_same_bits(attend(first, count), whole, first, all.query.elements() / kTokens));
    }
  };
  const WindowBatch batch({{kTokens, cuda::kSpanKeys + 4}}, 16, 0);
  const Gqa gqa{{2, 1, 256, 192}};
  const Mla mla{{2, 512, 256, 256}, 0, false, cuda::kSpanKeys / 4, 4};
  Workload workload = mla.workload(batch);
  workload.gqa = {gqa};
  workload.deterministic = true;
  Rig rig = *open(workload);
  Random random(2);
  const KvLayer cache =
      batch.place_cache(rig, mla.layout(), false, batch.random_cache(random, 512));
  expect_same(GqaAttention{gqa.rows(rig, batch, random, 2), cache, {}, 0.06F}, batch, rig);
  expect_same(MlaDecode{.query = mla.rows(rig, batch, random, 512),
                        .cache = cache,
                        .softmax_scale = 0.04F,
                        .selected = batch.pooled(4).random_selection(rig, random, mla.top_k),
                        .group = 4},
              batch, rig);
}

// Kimi-K3's 96, on 32 to 4 ranks. Drafts make tiles end inside a token.
TEST_P(GpuHybridOps, MlaTakesHeadsThatFillNoTile) {
  const Batch batch({{4, 70}, {1, 9}}, 16);
  for (const int64_t heads : {3, 6, 12, 24}) {
    const Mla mla{{heads, 512, 128, 128}, 64};
    expect_agreement(fmt::format("{} heads", heads), mla.workload(batch),
                     [&](Rig& rig) { return mla.decode(rig, batch); });
  }
}

TEST_P(GpuHybridOps, RouteTakesTheirNumbersOfExperts) {
  constexpr int64_t kTokens = 9;
  for (const Router& router :
       {Router{512, 10, {.normalize = true}},
        Router{288, 8, {Scoring::kSigmoid, 1, 1, GroupScore::kTopTwoSum, true, 2.5F}}}) {
    expect_agreement(fmt::format("{} experts", router.experts), router.workload(kTokens),
                     [&](Rig& rig) {
                       return router.route(rig, Random(3).normals(kTokens * router.experts), {});
                     });
  }
}

}  // namespace
}  // namespace shoal::conformance
