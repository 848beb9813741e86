// The paths of the kernels for windows, pooled keys and streams that conformance cases leave out.

#include <gtest/gtest.h>

#include "compute/conformance/scenarios.h"
#include "compute/cuda/gpu_ops_test.h"

namespace shoal::conformance {
namespace {

constexpr Window window_of(int64_t heads, int64_t tokens, int64_t ratio, int64_t top_k = 0) {
  return {{heads, 512, 64, tokens, ratio, top_k}};
}

class GpuWindowOps : public GpuOpsTest {
 protected:
  static void expect_attention(const Window& window, const std::vector<Chunk>& chunks) {
    const WindowBatch batch(chunks, 128, window.window_tokens);
    expect_agreement(fmt::format("{} heads, window {}", window.heads, window.window_tokens),
                     window.workload(batch), [&](Rig& rig) { return window.attend(rig, batch); });
  }
};

INSTANTIATE_TEST_SUITE_P(, GpuWindowOps, testing::Values("cuda"), backend_name);

// With 3 heads a tile has parts of 22 tokens, whose windows of 43 would just fill a tile of keys.
TEST_P(GpuWindowOps, TokensOfOneTileShareARingOfAnySize) {
  expect_attention(window_of(1, 2, 0), {{70, 200}});
  expect_attention(window_of(3, 42, 8), {{70, 139}});
  expect_attention(with_fp8_cache(window_of(3, 44, 0)), {{70, 139}});
  expect_attention(window_of(96, 64, 128), {{3, 129}});
}

// Padding gives each SM a unit, and some a second one.
TEST_P(GpuWindowOps, APrefillThatFillsTheGpuTakesItsTokensWhole) {
  expect_attention(with_fp8_cache(window_of(2, 128, 4, 70)), {{3, 300}, {132, 0}, {4, 5}});
}

// Only the last tokens of the long sequences see a second span. The parts' keys are cut among other
// blocks than the whole's, and share their tiles with other tokens.
TEST_P(GpuWindowOps, DeterministicAttentionGivesTheSameBitsInAnyBatch) {
  constexpr int32_t kTokens = 10;
  for (const auto& [window, length] : {std::pair{window_of(8, 128, 128), 41'093},
                                       {window_of(24, 128, 0), 133},
                                       {with_fp8_cache(window_of(2, 128, 4, 512)), 1543}}) {
    const WindowBatch batch({{kTokens, length}}, 128, 128);
    Workload workload = window.workload(batch);
    workload.deterministic = true;
    Rig rig = *open(workload);
    const WindowAttention all = window.place(rig, batch);
    const auto attend = [&](int64_t first, int64_t count) {
      WindowAttention op = all;
      op.query = op.query.rows(first, count);
      op.selected = op.selected.rows(first, count);
      op.sequences = batch.place_part(rig, first, count);
      op.out = rig.activations<3>(op.query.shape);
      rig.run(op);
      return rig.read("out", op.out);
    };
    const Result whole = attend(0, kTokens);
    for (const auto [first, count] : {Shape<2>{0, 1}, {3, 4}, {kTokens - 1, 1}}) {
      EXPECT_TRUE(has_same_bits(attend(first, count), whole, first, window.heads * window.width))
          << window.heads << " heads, from row " << first;
    }
  }
}

// The state that the first sequence reads loses its slot to a position in another block's run.
TEST_P(GpuWindowOps, PoolKeysTakesAnyRatioAndLargePages) {
  const WindowBatch batch({{300, 303}, {9, 24}, kPadding, {20, 275}, {140, 140}, {3, 257}}, 256, 2);
  for (const Pooling& pooling : {Pooling{{512, 64, 128, 1}}, Pooling{{128, 64, 1, 1, true}},
                                 Pooling{{128, 64, 2, 2, true}}, Pooling{{128, 64, 32, 2, true}}}) {
    expect_agreement(fmt::format("{} series, ratio {}", pooling.series, pooling.ratio),
                     pooling.workload(batch), [&](Rig& rig) { return pooling.pool(rig, batch); });
  }
}

// The last slice has 8 columns, and the norm's threads take more turns than they keep.
TEST_P(GpuWindowOps, MixStreamsTakesAWideRowThatEndsInsideASlice) {
  const Mixing mixing{.streams = 4, .hidden = 8200, .delta = Mixing::Delta::kWithApart};
  expect_agreement("hidden 8200", mixing.workload(2), [&](Rig& rig) { return mixing.mix(rig, 2); });
}

// Of all the rows, a block takes several batches, of which the last is short.
TEST_P(GpuWindowOps, MixStreamsGivesTheSameBitsInAnyBatch) {
  constexpr int64_t kTokens = 75;
  const Mixing mixing{4, 4096};
  Rig rig = *open(mixing.workload(kTokens));
  const MixStreams all = mixing.place(rig, kTokens);
  const std::vector<float> values = Random(5).normals(all.residual.elements());
  const auto mix = [&](int64_t first, int64_t count) {
    const auto rows_from = [&](int64_t width) {
      return std::span(values).subspan(first * width, count * width);
    };
    const auto floats = [&](int64_t width) {
      return rig.floats<2>({count, width}, rows_from(width), Strides::kDense);
    };
    MixStreams op = all;
    op.residual = floats(all.residual.shape[1]);
    op.coefficients = floats(all.coefficients.shape[1]);
    op.delta = op.out = rig.activations<2>({count, mixing.hidden}, rows_from(mixing.hidden));
    rig.run(op);
    return Results{rig.read("residual", op.residual), rig.read("coefficients", op.coefficients),
                   rig.read("out", op.out)};
  };
  const Results whole = mix(0, kTokens);
  for (const auto [first, count] : {Shape<2>{7, 1}, {kTokens - 13, 13}}) {
    const Results part = mix(first, count);
    for (size_t i = 0; i < part.size(); ++i) {
      EXPECT_TRUE(has_same_bits(part[i], whole[i], first, part[i].width))
          << part[i].name << " from row " << first;
    }
  }
}

}  // namespace
}  // namespace shoal::conformance
