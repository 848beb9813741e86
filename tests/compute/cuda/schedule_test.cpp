// Attention's schedule, run as the kernels run it, with no keys behind it.

#include "compute/cuda/attention/schedule.cuh"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "compute/cuda/attention/partials.cuh"

namespace shoal::cuda {
namespace {

constexpr int kRows = 64;
// H100 SXM, H200 and H800 SXM; H100 and H800 PCIe; H20.
constexpr int32_t kSmCounts[] = {132, 114, 78};

using Pieces = std::vector<std::vector<Piece>>;  // Of each block.

struct Call {
  std::vector<int32_t> lengths;
  int32_t heads = 16;
  int32_t kv_heads = 1;
  int32_t tokens = 1;  // Of each sequence.
  int32_t top_k = 0;
};

Pieces pieces_of(const Call& call, int32_t blocks, int32_t grain) {
  std::vector<Sequence> sequences;
  int32_t tokens = 0;
  for (const int32_t length : call.lengths) {
    sequences.push_back({tokens, call.tokens, length});
    tokens += call.tokens;
  }
  const Schedule<kRows> schedule{
      .pass = {{sequences.data(), std::array{std::ssize(sequences)}}, {}, 0, tokens},
      .group = call.heads / call.kv_heads,
      .kv_heads = call.kv_heads,
      .top_k = call.top_k,
      .grain = grain,
      .blocks = blocks};
  Pieces pieces(blocks);
  static ThreadBlock warp;
  for (int32_t block = 0; block < blocks; ++block) {
    warp.run({block}, kWarpSize, 0, [&](void* /*shared*/) {
      Cursor cursor = schedule.seek(block);
      if (lane_index() != 0) return;
      for (Piece piece; (piece = schedule.next(block, cursor)).rows > 0;) {
        pieces[block].push_back(piece);
      }
    });
  }
  return pieces;
}

// In key tiles. Every piece costs what a unit does, since it loads queries and stores results.
struct Load {
  double busiest = 0;
  double mean = 0;

  explicit Load(const Pieces& pieces) {
    for (const std::vector<Piece>& own : pieces) {
      double work = 0;
      for (const Piece& piece : own) work += kUnitCost + piece.end_tile - piece.first_tile;
      busiest = std::max(busiest, work);
      mean += work / static_cast<double>(pieces.size());
    }
  }
};

class GpuSchedule : public testing::Test {
 protected:
  int32_t draw(int32_t low, int32_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }

  // Equal, even, spread over many sizes, or a few long among short ones. Some have padding.
  Call draw_call() {
    Call call{.heads = std::array{16, 64, 128}[draw(0, 2)]};
    if (draw(0, 3) == 0) call.tokens = draw(2, 4);
    if (draw(0, 4) == 0) call.kv_heads = 4;
    if (call.kv_heads == 1 && draw(0, 4) == 0) call.top_k = 2048;
    const int32_t kind = draw(0, 3);
    const int32_t usual = draw(4, 512 << draw(0, 6));
    call.lengths.resize(draw(1, 1 << draw(0, 9)));
    for (int32_t& length : call.lengths) {
      length = std::array{usual, draw(4, usual), draw(4, 4 << draw(0, 15)),
                          draw(0, 30) == 0 ? draw(60'000, 163'840) : usual}[kind];
    }
    call.lengths.resize(call.lengths.size() + (draw(0, 2) == 0 ? draw(1, 7) : 0));
    return call;
  }

 private:
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): tests must repeat.
};

TEST_F(GpuSchedule, PiecesCoverEachRowsKeysOnceAndAreCutOnlyAtTheGrain) {
  for (int trial = 0; trial < 100; ++trial) {
    const Call call = draw_call();
    const int32_t grain = trial % 2 == 0 ? 1 : kSpanTiles;
    const int32_t group = call.heads / call.kv_heads;
    std::map<std::pair<int64_t, int64_t>, int32_t> reached;  // By first token and head.
    int64_t rows = 0;
    for (const std::vector<Piece>& own : pieces_of(call, draw(1, 132), grain)) {
      for (const Piece& piece : own) {
        int32_t& tile = reached[{piece.token(0, group), piece.head(0, group)}];
        ASSERT_EQ(piece.first_tile, tile);
        ASSERT_EQ(piece.first_tile % grain, 0);
        ASSERT_TRUE(piece.first_tile == 0 || &piece == &own.front());
        tile = piece.end_tile;
        const int32_t length = piece.sequence.length;
        if (tile * kTileKeys >= (call.top_k > 0 ? std::min(call.top_k, length) : length) &&
            tile == piece.unit_tiles) {
          rows += piece.rows;
        } else {
          ASSERT_EQ(&piece, &own.back());
        }
      }
    }
    ASSERT_EQ(rows, std::ssize(call.lengths) * call.tokens * call.heads);
  }
}

// A cut costs a block one more load of queries, and falls on a whole grain. Below `least` tiles an
// SM, that alone is over 15% of the mean.
TEST_F(GpuSchedule, TheBusiestSmHasAtMost115PercentOfTheMeanWork) {
  for (const auto [grain, least] : {std::pair{1, 20}, {kSpanTiles, 67}}) {
    int large = 0;
    for (int trial = 0; trial < 220; ++trial) {
      const Call call = draw_call();
      for (const int32_t sms : kSmCounts) {
        const Load load(pieces_of(call, sms, grain));
        if (load.mean < least) {
          ASSERT_LE(load.busiest, std::max<double>(load.mean, grain + 1) + kUnitCost + grain);
        } else {
          ASSERT_LE(load.busiest, 1.15 * load.mean) << "trial " << trial << ", " << sms << " SMs";
          ++large;
        }
      }
    }
    EXPECT_GT(large, 100);
  }
}

TEST_F(GpuSchedule, OneLongSequenceAmongShortOnesAndAwkwardBatchesAreBalanced) {
  std::vector<int32_t> mixed(64, 4096);
  mixed[20] = 65'536;
  for (const std::vector<int32_t>& lengths :
       {mixed, std::vector(34, 8192), std::vector(67, 4096)}) {
    for (const int32_t sms : kSmCounts) {
      for (const int32_t heads : {16, 128}) {
        const Load load(pieces_of({lengths, heads}, sms, 1));
        EXPECT_LE(load.busiest, 1.03 * load.mean);
        const Load fixed(pieces_of({lengths, heads}, sms, kSpanTiles));
        EXPECT_LE(fixed.busiest, (lengths == mixed ? 1.15 : 1.2) * fixed.mean);
      }
    }
  }
}

TEST_F(GpuSchedule, TwoTilesOfASequencesHeadsReadItsKeysSideBySide) {
  const Pieces pieces = pieces_of({{9000, 300, 70'000}, 128}, 132, 1);
  for (size_t block = 0; block < pieces.size(); block += 2) {
    EXPECT_TRUE(std::ranges::equal(pieces[block], pieces[block + 1], [](Piece low, Piece high) {
      return low.sequence.first_token == high.sequence.first_token &&
             low.first_tile == high.first_tile && low.first_row + kRows == high.first_row;
    }));
  }
}

TEST_F(GpuSchedule, EverySpanEndsInASlotThatIsReserved) {
  for (int trial = 0; trial < 300; ++trial) {
    const Workload workload{.max_length = draw(1, 1 << draw(8, 20)),
                            .gqa = {GqaWorkload{1, 1, 64}},
                            .deterministic = true};
    const int64_t slots = AttentionScratch(workload).block_slots;
    Piece piece;
    piece.unit_tiles = piece.end_tile = key_tiles_of(static_cast<int32_t>(workload.max_length));
    const int32_t spans = spans_of(piece.unit_tiles);
    piece.first_tile = draw(0, std::min(spans - 1, 20)) * kSpanTiles;
    for (int32_t span = piece.first_tile / kSpanTiles; span < spans; ++span) {
      ASSERT_LT(ending_of_span(piece, span).left_in, slots);
    }
  }
}

}  // namespace
}  // namespace shoal::cuda
