#pragma once

#include "cluster/transfer/pools.h"

namespace shoal::transfer {

inline constexpr int64_t kLongestGet = 4 << 20;  // So that a slow link still shows progress.

struct Get {
  const Read* read = nullptr;
  uint64_t from = 0;
  uint64_t into = 0;
  int64_t bytes = 0;
};

// Walks a pull's bytes by read, layer and page, and then by entry where it takes only parts of
// them.
class Cursor {
 public:
  bool done(const Pull& pull) const { return read_ == std::ssize(pull.reads); }

  Get next(const Pull& pull, const std::vector<Pool>& own) {
    const Read& read = pull.reads[read_];
    const Pool& into = own[read.into];
    const auto place = [&](const Pool& pool, int64_t first_layer, const std::vector<PageId>& pages,
                           int64_t offset) {
      return pool.address_of(first_layer + layer_, pages[page_]) + entry_ * pool.entry_bytes +
             offset;
    };
    const auto here = [&] {
      return Get{&read, place(read.from, read.from_layers.first, pull.from_pages, read.from_offset),
                 place(into, read.into_layer, pull.into_pages, read.into_offset), read.bytes};
    };
    Get get = here();
    if (read.bytes == into.entry_bytes && read.bytes == read.from.entry_bytes) {
      const int64_t page_bytes = read.bytes * into.entries;
      get.bytes = page_bytes;
      while (++page_ < std::ssize(pull.from_pages) && get.bytes < kLongestGet &&
             here().from == get.from + get.bytes && here().into == get.into + get.bytes) {
        get.bytes += page_bytes;
      }
    } else {
      ++entry_;
    }
    carry(entry_, into.entries, page_);
    carry(page_, std::ssize(pull.from_pages), layer_);
    carry(layer_, read.from_layers.count, read_);
    return get;
  }

 private:
  static void carry(int64_t& digit, int64_t base, int64_t& next) {
    if (digit < base) return;
    digit = 0;
    ++next;
  }

  int64_t read_ = 0;
  int64_t layer_ = 0;
  int64_t page_ = 0;
  int64_t entry_ = 0;
};

}  // namespace shoal::transfer
