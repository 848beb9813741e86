#include "compute/cuda/sm90/attention/tiling.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <vector>

#include "compute/cuda/kernel/fragments.h"
#include "compute/cuda/runtime.h"
#include "compute/cuda/sm90/gemm/choice.h"

namespace shoal::cuda {
namespace {

constexpr int kH100Multiprocessors = 132;

class GpuTiling : public testing::Test {
 protected:
  int32_t draw(int32_t low, int32_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }

 private:
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): tests must repeat.
};

TEST_F(GpuTiling, BlocksVisitEachGemmTileOnce) {
  for (int trial = 0; trial < 200; ++trial) {
    const int32_t rows = draw(1, 70);
    const int32_t columns = draw(1, 20);
    std::set<int32_t> seen;
    for (int32_t block = 0; block < rows * columns; ++block) {
      const TileIndex tile = tile_of_block(block, rows, columns);
      ASSERT_TRUE(tile.row >= 0 && tile.row < rows && tile.column >= 0 && tile.column < columns);
      ASSERT_TRUE(seen.insert(tile.row * columns + tile.column).second);
    }
  }
}

TEST_F(GpuTiling, DecodeGetsTheSmallTileAndPrefillTheLarge) {
  const auto cut = [](int64_t rows, int64_t columns, int64_t steps) {
    return choose_cut({rows, columns, steps, 1, true}, kH100Multiprocessors);
  };
  EXPECT_EQ(cut(1, 7168, 16), GemmCut{kSmallTile});
  EXPECT_GE(cut(1, 256, 112).spans(112), 8);  // R1's router has only 4 tiles.
  EXPECT_EQ(cut(128, 7168, 16).tile.rows, 64);
  EXPECT_EQ(cut(1024, 2048, 56).tile, kLargeTile);
  EXPECT_EQ(cut(4096, 7168, 128).tile, kHugeTile);
}

TEST_F(GpuTiling, EverySizeHasACutWhosePartialSumsFit) {
  for (int trial = 0; trial < 5000; ++trial) {
    const MatrixLayout weights{draw(1, 1100 << trial % 5), int64_t{16} * draw(1, 4096),
                               trial % 2 == 0 ? WeightFormat::kBlockFp8 : WeightFormat::kBF16};
    const int64_t rows = draw(1, 2 << trial % 13);
    const int64_t steps = steps_of(weights);
    const int sms = draw(1, kH100Multiprocessors);
    const GemmCut fixed = choose_fixed_cut(rows, weights, sms);
    ASSERT_EQ(fixed.span_steps, choose_fixed_cut(1, weights, kH100Multiprocessors).span_steps);
    for (const GemmCut& cut : {fixed, choose_cut({rows, weights.rows, steps, 1, true}, sms)}) {
      ASSERT_GT(cut.tile.rows, 0);
      if (cut.spans(steps) == 1 || cut.in_turn) continue;
      ASSERT_LE(cut.spans(steps) * round_up(rows, cut.tile.rows) *
                    round_up(weights.rows, cut.tile.columns),
                GemmScratch::kPartialSums);
    }
  }
}

TEST_F(GpuTiling, ExpertsGetTheTileOfTheRowsThatTheyExpect) {
  const auto tile = [](int64_t held, int64_t tokens, int64_t routed) {
    return choose_expert_cut({held, 7168, 2048}, tokens, 8, routed, kH100Multiprocessors).tile;
  };
  EXPECT_EQ(tile(5, 3072, 384).rows, 64);     // Kimi-K2's decode on 96 ranks: 64 rows each.
  EXPECT_EQ(tile(32, 128, 256), kSmallTile);  // R1's on 8: 4 rows each.
  EXPECT_EQ(tile(32, 16384, 256), kHugeTile);
}

// A kernel numbers tiles, and the TMA rows, in 32 bits. Only offsets in bytes exceed them.
TEST_F(GpuTiling, TheLargestExpertCallsHaveTilesThatAreEachVisitedOnce) {
  const FfnShape experts{384, 7168, 2048, WeightFormat::kBlockFp8};
  const MatrixLayout weights = gate_up_layout(experts);
  ASSERT_GT(weights.bytes(), int64_t{1} << 33);
  ASSERT_LT(weights.rows, int64_t{1} << 31);
  const int64_t pairs = kRowsPerPass * kMaxTopK;
  for (const GemmTile& tile : {kSmallTile, kBroadTile, kHugeTile}) {
    const auto rows = static_cast<int32_t>(max_grouped_tiles(pairs, experts.count, tile.rows));
    const auto columns = static_cast<int32_t>(experts.hidden / tile.columns);
    std::vector<int> visits(int64_t{rows} * columns);
    for (int32_t number = 0; number < std::ssize(visits); ++number) {
      const TileIndex index = tile_of_block(number, rows, columns);
      ++visits.at(int64_t{index.row} * columns + index.column);
    }
    EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
  }
}

TEST_F(GpuTiling, NoRoutingNeedsMoreTilesThanAreReserved) {
  for (int trial = 0; trial < 2000; ++trial) {
    const int32_t experts = draw(1, 40);
    const int64_t tile_rows = int64_t{16} << draw(0, 3);
    int64_t pairs = 0;
    int64_t tiles = 0;
    for (int32_t expert = 0; expert < experts; ++expert) {
      // One row past a whole tile is the worst case.
      const int64_t rows = trial % 2 == 0 ? draw(0, 3) * tile_rows + 1 : draw(0, 300);
      pairs += rows;
      tiles += ceil_div(rows, tile_rows);
    }
    const int64_t launched = max_grouped_tiles(pairs, experts, tile_rows);
    ASSERT_LE(tiles, launched);
    ASSERT_TRUE(trial % 2 == 1 || tiles == launched);
    ASSERT_LE(launched, max_grouped_tiles(pairs, experts, kSmallestTileRows));
  }
}

TEST_F(GpuTiling, QueryTilesOfRaggedSequencesNeverShareANumber) {
  for (int trial = 0; trial < 2000; ++trial) {
    const int32_t group = draw(1, 128);
    const int32_t tile_rows = 16 << draw(0, 3);
    const int32_t sequences = draw(1, 12);
    int32_t tokens = 0;
    int64_t next_free = 0;
    for (int32_t index = 0; index < sequences; ++index) {
      const Sequence sequence{.first_token = tokens, .tokens = draw(0, 1 + trial % 100)};
      const int64_t first = first_query_tile(sequence, index, group, tile_rows);
      ASSERT_GE(first, next_free);
      next_free = first + query_tiles(sequence, group, tile_rows);
      tokens += sequence.tokens;
    }
    ASSERT_LE(next_free, query_tile_numbers(tokens, sequences, group, tile_rows));
  }
}

// Shared memory serves eight lanes' 16 bytes at once if they lie in different banks.
TEST_F(GpuTiling, MatrixLoadsHaveNoBankConflicts) {
  for (int step = 0; step < kPanelSteps; ++step) {
    for (int first_lane = 0; first_lane < kWarpSize; first_lane += 8) {
      std::set<int> banks;
      for (int lane = first_lane; lane < first_lane + 8; ++lane) {
        const Place place = source_of_a(lane);
        banks.insert(chunk_index(place.row, 2 * step + place.column) % kPanelChunks);
      }
      EXPECT_EQ(banks.size(), 8U);
    }
  }
}

}  // namespace
}  // namespace shoal::cuda
