#include "compute/cuda/kernel/reduce.cuh"
#include "compute/cuda/moe/moe.h"

namespace shoal::cuda {
namespace {

// A counting sort in one block, in which thread e also looks after expert e.
struct GroupPairsKernel {
  static constexpr int kThreads = kMaxExperts;

  struct Shared {
    BlockReducer<kThreads> block;
    int32_t counters[kThreads];
  };

  RunExperts op;
  int32_t experts;
  int32_t tile_rows;
  SortedPairs sorted;

  // Calls visit(pair, expert) on this thread's share of the pairs that the rank holds.
  template <class Visit>
  SHOAL_DEVICE void for_local_pairs(const Visit& visit) const {
    const auto pairs = static_cast<int32_t>(op.slots.shape[0] * op.slots.shape[1]);
    for (int32_t pair = thread_index(); pair < pairs; pair += kThreads) {
      const int32_t expert = op.slots.data[pair] - op.first_slot;  // Negative for kNoSlot.
      if (expert >= 0 && expert < experts) visit(pair, expert);
    }
  }

  SHOAL_DEVICE void run(Shared& shared) const {
    const int32_t mine = thread_index();
    shared.counters[mine] = 0;
    sync_block();
    for_local_pairs([&](int32_t, int32_t expert) { atomic_add(&shared.counters[expert], 1); });
    sync_block();

    const int32_t rows = shared.counters[mine];
    const int32_t tiles = (rows + tile_rows - 1) / tile_rows;
    const auto row_scan = shared.block.scan(rows);
    const auto tile_scan = shared.block.scan(tiles);
    for (int32_t tile = 0; tile < tiles; ++tile) {
      const int32_t done = tile * tile_rows;
      sorted.tiles[tile_scan.before + tile] = {mine, row_scan.before + done,
                                               rows - done < tile_rows ? rows - done : tile_rows};
    }
    if (mine == 0) {
      *sorted.live_pairs = row_scan.total;
      *sorted.live_tiles = tile_scan.total;
    }

    shared.counters[mine] = row_scan.before;
    sync_block();
    const auto top_k = static_cast<int32_t>(op.slots.shape[1]);
    for_local_pairs([&](int32_t pair, int32_t expert) {
      const int32_t place = atomic_add(&shared.counters[expert], 1);
      sorted.pairs[place] = pair;
      sorted.tokens[place] = static_cast<int32_t>(op.row_of(pair / top_k));
    });
  }
};

}  // namespace

SortedPairs launch_sort_pairs(Queue& queue, const RunExperts& op, int32_t tile_rows,
                              std::byte* scratch) {
  const auto experts = static_cast<int32_t>(op.weights->shape().count);
  const SortScratch layout(op.slots.elements(), experts, tile_rows);
  const SortedPairs sorted{
      .tokens = region<int32_t>(scratch, layout.sorted_tokens),
      .pairs = region<int32_t>(scratch, layout.sorted_pairs),
      .tiles = {region<RowTile>(scratch, layout.tiles), std::array{layout.most_tiles}},
      .live_pairs = region<int32_t>(scratch, layout.live_pairs),
      .live_tiles = region<int32_t>(scratch, layout.live_tiles)};
  launch(queue, {1}, GroupPairsKernel{op, experts, tile_rows, sorted});
  return sorted;
}

}  // namespace shoal::cuda
