#pragma once

// Which window pages a request needs. A row reads those of the `window_tokens` positions before its
// first, and writes those of its own.

#include <algorithm>

#include "base/arithmetic.h"

namespace shoal {

// The index, among its request's, of the first page that a row starting at `position` reads.
constexpr int64_t first_window_page(int64_t position, int64_t window_tokens, int64_t page_size) {
  return std::max<int64_t>(position - window_tokens, 0) / page_size;
}

// With this many, a request of any length makes progress. Each running request claims as many, so a
// pool for n of them has n times this. Longer prefill chunks and drafts use what is left.
constexpr int64_t least_window_pages(int64_t window_tokens, int64_t page_size) {
  return window_tokens == 0 ? 0 : ceil_div(window_tokens, page_size) + 1;
}

}  // namespace shoal
