#pragma once

// Where a request's recurrent state lies.
//
// A running request has a slot. It holds the state before a settled position, which starts a block,
// and a short log of the positions since. Going back over rejected drafts only shortens the log.
// A checkpoint holds the state at the end of a page, for any request with that prefix.

#include <algorithm>

#include "base/ids.h"

namespace shoal {

// A recurrence advances in blocks of so many positions. Pages are a whole number of them.
inline constexpr int64_t kStateBlock = 16;
// A row has at most so many tokens that are not final: its last sure one, and its drafts.
inline constexpr int64_t kMostOpenTokens = 8;

// The latest position at which a row whose last sure token is at `position` may leave the state.
// The next row may start one before that token, if a draw is discarded.
constexpr int64_t settled_position(int64_t position) {
  return std::max<int64_t>(position - 1, 0) / kStateBlock * kStateBlock;
}

// What a row does with its request's state. Slots and checkpoints each have ids of their own, of
// which the first is reserved.
struct StateSpan {
  PageId slot = kReservedPage;
  // If set, the row starts at `from` and takes its state from this, not from the slot.
  PageId checkpoint = kReservedPage;
  // Settled positions: before the row, and after it. The state before position 0 is zero.
  int32_t from = 0;
  int32_t to = 0;
};

constexpr PageId slot_of_request(int32_t request_index) { return PageId{request_index + 1}; }

}  // namespace shoal
