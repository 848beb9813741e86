#include "bench/gpu/batch.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace shoal::bench {

int64_t Batch::longest() const { return std::ranges::max(lengths); }

int64_t Batch::keys(int64_t most) const {
  int64_t sum = 0;
  for (const int64_t length : lengths) sum += std::min(length, most);
  return sum;
}

int64_t Batch::pages() const {
  int64_t sum = 0;
  for (const int64_t length : lengths) sum += ceil_div(length, page_size);
  return sum;
}

std::vector<Sequence> Batch::sequences() const {
  std::vector<Sequence> all;
  int64_t first_page = 0;
  for (const int64_t length : lengths) {
    all.push_back({static_cast<int32_t>(std::ssize(all) * tokens), static_cast<int32_t>(tokens),
                   static_cast<int32_t>(length), first_page});
    first_page += ceil_div(length, page_size);
  }
  return all;
}

Sequences Batch::place(Arrays& arrays) const {
  const std::vector<Sequence> all = sequences();
  std::vector<PageId> page_list(pages());
  int32_t next = 0;
  for (int64_t page = 0; page * page_size < longest(); ++page) {
    for (const Sequence& sequence : all) {
      if (page * page_size < sequence.length)
        page_list[sequence.first_page + page] = PageId{next++};
    }
  }
  return {arrays.list(all), arrays.list(page_list), tokens};
}

View<int32_t, 2> Batch::spread_selection(Arrays& arrays, int64_t top_k, int64_t ratio) const {
  std::vector<int32_t> selected;
  for_each_position([&](int64_t position) {
    const int64_t stretch = std::max<int64_t>((position + 1) / ratio / top_k, 1);
    for (int64_t k = 0; k < top_k; ++k) {
      selected.push_back(static_cast<int32_t>(k * stretch + mix_bits(selected.size()) % stretch));
    }
  });
  return {arrays.list(selected).data, {rows(), top_k}};
}

Batch chunk_of(int64_t tokens, int64_t length) {
  return {fmt::format("{} tokens of {}", tokens, length), {length}, tokens};
}

Batch equal_lengths(int64_t sequences, int64_t keys) {
  return {fmt::format("{} x {}", sequences, keys), std::vector(sequences, keys)};
}

Batch one_long(int64_t keys, int64_t others, int64_t other_keys) {
  Batch batch = equal_lengths(others, other_keys);
  batch.name = fmt::format("{} among {}", keys, batch.name);
  batch.lengths.insert(batch.lengths.begin() + others / 2, keys);
  return batch;
}

Batch spread_lengths(int64_t sequences, int64_t shortest, int64_t longest) {
  Batch batch{fmt::format("{} of {} to {}", sequences, shortest, longest)};
  const double range = static_cast<double>(longest) / static_cast<double>(shortest);
  for (int64_t i = 0; i < sequences; ++i) {
    const double place = std::fmod(static_cast<double>(i) * std::numbers::phi, 1);
    batch.lengths.push_back(std::llround(static_cast<double>(shortest) * std::pow(range, place)));
  }
  return batch;
}

std::vector<Batch> batches(const GpuOptions& options, std::vector<Batch> real) {
  if (options.rehearse) return {one_long(256, 2, 70), spread_lengths(3, 70, 256)};
  return real;
}

}  // namespace shoal::bench
