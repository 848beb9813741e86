// The indexer's scan. Tokens are taken a few at a time: threads share their keys tile by tile to
// score them, and then take a token each to choose its best. A token that follows a shortlist
// scores only the listed keys.

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "compute/cpu/cache_reader.h"

namespace shoal::cpu {
namespace {

// Orders as the score does. -0 ties with 0.
uint32_t rank_of(float score) {
  const uint32_t bits = score == 0 ? 0 : std::bit_cast<uint32_t>(score);
  return (bits & 0x80000000) != 0 ? ~bits : bits | 0x80000000;
}

// Finds the lowest rank that is kept, a byte at a time from the top, and then lists those kept.
void keep_best(std::span<const float> scores, View<int32_t, 1> out) {
  uint32_t lowest = 0;
  uint32_t known = 0;
  int64_t ties = out.shape[0];  // How many to keep of those that match `lowest` in the known bits.
  for (int shift = 24; shift >= 0; shift -= 8) {
    std::array<int32_t, 256> counts{};
    for (const float score : scores) {
      const uint32_t rank = rank_of(score);
      if ((rank & known) == lowest) ++counts[rank >> shift & 0xFF];
    }
    uint32_t byte = 0xFF;
    for (; counts[byte] < ties; --byte) ties -= counts[byte];
    lowest |= byte << shift;
    known |= 0xFFU << shift;
  }
  int32_t* next = out.data;
  for (int32_t position = 0; position < std::ssize(scores); ++position) {
    const uint32_t rank = rank_of(scores[position]);
    if (rank > lowest || (rank == lowest && ties-- > 0)) *next++ = position;
  }
}

class Scan {
 public:
  Scan(const Context& context, const IndexSelect& op) : context_(context), op_(op) {}

  // Whether a shortlist leaves out some of so many keys.
  bool is_narrowed(int64_t keys) const {
    const Shortlist& list = op_.shortlist;
    return list.blocks.data != nullptr && keys > list.blocks.shape[1] * list.block_keys;
  }

  void add(int64_t token, int64_t keys, const PageId* pages) {
    SHOAL_CHECK(keys <= context_.scratch.index_scores.shape[1],
                "{} keys exceed the reserved workload", keys);
    Row& row = rows_[count_++] = {token, keys, pages};
    if (const Shortlist& list = op_.shortlist; is_narrowed(keys) && !list.is_made) {
      const int64_t last = list.blocks.shape[1] - 1;
      row.listed = list.blocks[token].data;
      row.keys = last * list.block_keys +
                 std::min(list.block_keys, keys - row.listed[last] * list.block_keys);
    }
    if (count_ == context_.scratch.index_scores.shape[0]) flush();
  }

  void flush() {
    ThreadPool& pool = context_.pool;
    pool.for_each(count_, [&](int64_t row, int worker) { stage_query(row, worker); });
    for (int64_t first = 0, end = 0; first < count_; first = end) {
      while (end < count_ && rows_[end].pages == rows_[first].pages &&
             rows_[end].listed == rows_[first].listed) {
        ++end;
      }
      const int64_t keys =
          std::ranges::max(std::span(&rows_[first], end - first), {}, &Row::keys).keys;
      pool.for_each(ceil_div(keys, kPanelRows), [&](int64_t panel, int worker) {
        const int64_t first_key = panel * kPanelRows;
        score(first, end, first_key, std::min(kPanelRows, keys - first_key), worker);
      });
    }
    pool.for_each_uneven(count_, [&](int64_t row, int /*worker*/) { choose(row); });
    count_ = 0;
  }

 private:
  struct Row {
    int64_t token;
    int64_t keys;
    const PageId* pages;
    const int32_t* listed = nullptr;  // With these blocks, `keys` counts only theirs.
  };

  int64_t position_of(const Row& row, int64_t key) const {
    const int64_t block = op_.shortlist.block_keys;
    return row.listed == nullptr ? key : row.listed[key / block] * block + key % block;
  }

  void choose(int64_t index) const {
    const Row& row = rows_[index];
    const std::span scores(context_.scratch.index_scores[index].data, row.keys);
    const View<int32_t, 1> selected = op_.selected[row.token];
    keep_best(scores, selected);
    for (int32_t& key : std::span(selected.data, selected.shape[0]))
      key = static_cast<int32_t>(position_of(row, key));
    const Shortlist& list = op_.shortlist;
    if (!list.is_made || !is_narrowed(row.keys)) return;
    // The blocks' scores replace the first of the keys'.
    const int64_t last = (row.keys - 1) / list.block_keys;
    for (int64_t block = 0; block < last; ++block)
      scores[block] = context_.kernels.max(&scores[block * list.block_keys], list.block_keys);
    scores[last] = INFINITY;
    keep_best(scores.first(last + 1), list.blocks[row.token]);
  }

  int64_t heads() const { return op_.query_codes.shape[1]; }
  int64_t width() const { return op_.query_codes.shape[2]; }
  Operands query(int64_t row) const {
    return {&context_.scratch.index_queries[row * heads() * round_up(width(), kBlockColumns)],
            heads()};
  }

  void stage_query(int64_t row, int worker) const {
    const Kernels& kernels = context_.kernels;
    const WorkerScratch& scratch = context_.scratch.workers[worker];
    for (int64_t head = 0; head < heads(); ++head) {
      const Fp8* codes = op_.query_codes.as<Fp8>()[rows_[row].token][head].data;
      kernels.widen_codes(codes, 1, width(), scratch.widened.data());
      kernels.widen(scratch.widened.data(), width(), scratch.row.data());
      kernels.store_operands(scratch.row.data(), width(), query(row), head, 0);
    }
  }

  // One panel of keys, for the rows from `first` to `end`, which share them. A row may get scores
  // past its own keys, and ignores them.
  void score(int64_t first, int64_t end, int64_t first_key, int64_t count, int worker) const {
    const Kernels& kernels = context_.kernels;
    const WorkerScratch& scratch = context_.scratch.workers[worker];
    TileRows keys{};
    for (int64_t key = 0; key < count; ++key) {
      const int64_t slot = slot_of(rows_[first].pages, op_.cache.keys.shape[1],
                                   position_of(rows_[first], first_key + key));
      BF16* widened = &scratch.widened[key * width()];
      // A power of two passes exactly through the product and max(0, x).
      kernels.widen_codes(op_.cache.keys.as<Fp8>().data + slot * width(),
                          op_.cache.scales.data[slot], width(), widened);
      keys[key] = widened;
    }
    kernels.pack_rows(std::span(keys).first(count), width(), scratch.tile.keys.data());
    for (int64_t row = first; row < end; ++row) {
      kernels.multiply(query(row), {scratch.tile.keys.data(), width()}, scratch.sums.data(),
                       kPanelRows);
      kernels.weigh_positive(scratch.sums.data(), op_.head_weights[rows_[row].token].data, heads(),
                             &context_.scratch.index_scores[row][first_key]);
    }
  }

  const Context& context_;
  const IndexSelect& op_;
  std::array<Row, kIndexRows> rows_{};
  int64_t count_ = 0;
};

}  // namespace

void CpuOps::run(const IndexSelect& op) {
  Scan scan(context_, op);
  for (const Sequence& sequence : std::span(op.sequences.rows.data, op.sequences.rows.shape[0])) {
    for (int64_t t = 0; t < sequence.tokens && sequence.length > 0; ++t) {
      const int64_t token = sequence.first_token + t;
      const int64_t keys = (sequence.length - sequence.tokens + t + 1) / op.ratio;
      if (op.shortlist.is_made && !scan.is_narrowed(keys)) {
        int32_t* blocks = op.shortlist.blocks[token].data;
        std::iota(blocks, blocks + ceil_div(keys, op.shortlist.block_keys), 0);
      }
      if (keys > op.selected.shape[1]) {
        scan.add(token, keys, &op.sequences.pages[sequence.first_page]);
      } else {
        std::iota(op.selected[token].data, op.selected[token].data + keys, 0);
      }
    }
  }
  scan.flush();
}

}  // namespace shoal::cpu
