#pragma once

// What a step tells the kernels, in device memory, so that a captured graph serves any batch.

#include <cstdint>

#include "base/ids.h"
#include "base/recurrent_state.h"
#include "compute/ops/view.h"

namespace shoal {

// One row of the activations.
struct StepToken {
  TokenRef token;
  int32_t position = 0;
  int64_t slot = 0;         // Its cache entry: page * page_size + offset.
  int64_t window_slot = 0;  // The same in its window page, if the model has any.
  int32_t adapter = 0;      // See RowAdapters.

  // The default value is padding: it writes to the reserved page and goes to no expert.
  constexpr bool is_padding() const { return slot == 0; }
};

// One request's part of a step. Its tokens are consecutive rows and are the last of its keys.
struct Sequence {
  int32_t first_token = 0;
  int32_t tokens = 0;      // 0 only in padding after the last row.
  int32_t length = 0;      // Keys, this step's included. 0 marks padding, whose output is zero.
  int64_t first_page = 0;  // Where its pages start in the step's page list.
  StateSpan state;         // If the model has recurrent state. No two sequences share a slot.
};

// The cache entry that holds position `position` of a sequence whose pages start at `pages`.
constexpr int64_t slot_of(const PageId* pages, int64_t page_size, int64_t position) {
  return static_cast<int64_t>(pages[position / page_size]) * page_size + position % page_size;
}

// Sequences that together cover an op's rows, in order.
struct Sequences {
  View<const Sequence, 1> rows;
  View<const PageId, 1> pages;  // The step's page list. Entries of no sequence are arbitrary.
  int64_t max_tokens = 1;       // No sequence has more query tokens.
  // The window page beside each of `pages`, if the model has any. Those that lie wholly before a
  // sequence's window are arbitrary.
  View<const PageId, 1> window_pages;
  // If the model has recurrent state: beside each of `pages`, the checkpoint that gets the state
  // after the page's last position, or the reserved one for none. Only those count whose position
  // is among a sequence's tokens.
  View<const PageId, 1> checkpoints;
  int64_t page_size = 0;  // For the ops of a recurrence, which have no cache to tell it.

  // The checkpoint that the sequence must write after `position`, or the reserved one.
  constexpr PageId checkpoint_after(const Sequence& sequence, int64_t position) const {
    if ((position + 1) % page_size != 0) return kReservedPage;
    return checkpoints[sequence.first_page + position / page_size];
  }
};

// One layer's cache: [pages, page_size, width], dense. Unwritten entries may hold NaN.
// An MLA entry is [latent; rope]. A grouped-query entry is every key head, then every value head.
// Its type is the back end's cache type, or FP8 with the entries of fp8_cache.h.
using KvLayer = Activations<3>;

}  // namespace shoal
