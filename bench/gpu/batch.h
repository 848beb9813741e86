#pragma once

#include <string>
#include <vector>

#include "bench/gpu/arrays.h"
#include "bench/gpu/stopwatch.h"

namespace shoal::bench {

// Sequences whose pages alternate.
struct Batch {
  std::string name;
  std::vector<int64_t> lengths;
  int64_t tokens = 1;  // Of each.
  int64_t page_size = 64;

  int64_t rows() const { return std::ssize(lengths) * tokens; }
  int64_t longest() const;
  int64_t keys(int64_t most) const;  // Counts at most `most` of each sequence.
  int64_t pages() const;
  std::vector<Sequence> sequences() const;
  Sequences place(Arrays& arrays) const;
  // Of entries that stand for `ratio` positions, a token takes one from each of top_k equal
  // stretches.
  View<int32_t, 2> spread_selection(Arrays& arrays, int64_t top_k, int64_t ratio) const;

  void for_each_position(const auto& visit) const {
    for (const int64_t length : lengths) {
      for (int64_t position = length - tokens; position < length; ++position) visit(position);
    }
  }
};

Batch chunk_of(int64_t tokens, int64_t length);
Batch equal_lengths(int64_t sequences, int64_t keys);
Batch one_long(int64_t keys, int64_t others, int64_t other_keys);
// As many in each doubling of the length, in a fixed order that looks random.
Batch spread_lengths(int64_t sequences, int64_t shortest, int64_t longest);
// A rehearsal has two small ones in their place.
std::vector<Batch> batches(const GpuOptions& options, std::vector<Batch> real);

}  // namespace shoal::bench
