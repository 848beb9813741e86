#pragma once

// Partial results: the softmax's state over some of a row's keys, and how two of them are joined.
//
// By default a piece is summed in one go. In deterministic mode the sum has a fixed shape, wherever
// the keys are cut: each span of kSpanKeys positions is summed from nothing, a stretch of
// kStretchSpans spans is joined from left to right, and so are the stretches. A span that a row
// cannot see changes none of its bits.
//
// A block joins all that this shape lets it, in slots of its own, few enough to fit L2. So a unit
// that is not cut, as in prefill, leaves nothing for the merge.

#include "compute/cuda/attention/schedule.cuh"

namespace shoal::cuda {

// Of a row's terms. Its values are summed beside it, and divided by `total` at the very end.
struct alignas(8) RowSum {
  float maximum = -kInfinity;  // The base-2 logarithm that the terms are relative to.
  float total = 0;

  SHOAL_DEVICE float inverse() const { return total == 0 ? 0 : 1 / total; }
};

// A row may have seen no key yet, and -infinity minus itself is NaN.
SHOAL_DEVICE float base_of(float maximum) { return maximum == -kInfinity ? 0 : maximum; }

// Both kernels join through this, with one rounding that no compiler can change.
struct Join {
  SHOAL_DEVICE Join(const RowSum& earlier, const RowSum& later)
      : maximum(fmaxf(earlier.maximum, later.maximum)),
        earlier_weight(fast_exp2(earlier.maximum - base_of(maximum))),
        later_weight(fast_exp2(later.maximum - base_of(maximum))),
        total((*this)(earlier.total, later.total)) {}

  SHOAL_DEVICE float operator()(float earlier, float later) const {
    return fmaf(earlier, earlier_weight, later * later_weight);
  }

  float maximum;
  float earlier_weight;
  float later_weight;
  float total;
};

// A block's slots. The first two serve pieces that start their unit, and the rest its one piece
// that does not.
inline constexpr int kNoPartial = -1;
inline constexpr int kHeadSlot = 0;  // All whole stretches so far, or by default the whole piece.
inline constexpr int kOpenSlot = 1;  // The spans after those.
inline constexpr int kTailSlot = 1;  // By default, in place of all below.
// A span of a stretch that an earlier block started.
constexpr int loose_slot(int32_t span) { return 1 + span % kStretchSpans; }
constexpr int stretch_slot(int32_t span) { return kStretchSpans + span / kStretchSpans; }

constexpr int32_t spans_of(int32_t tiles) { return (tiles + kSpanTiles - 1) / kSpanTiles; }
constexpr bool is_loose(int32_t span, int32_t first_span) {
  return span / kStretchSpans * kStretchSpans < first_span;
}

// What becomes of a sum once its keys are done.
struct Ending {
  int joined_first = kNoPartial;
  int joined_next = kNoPartial;
  int left_in = kNoPartial;  // If none, it is the row's result.
};

constexpr Ending ending_of_piece(const Piece& piece) {
  if (piece.first_tile > 0) return {.left_in = kTailSlot};
  return {.left_in = piece.end_tile < piece.unit_tiles ? kHeadSlot : kNoPartial};
}

constexpr Ending ending_of_span(const Piece& piece, int32_t span) {
  if (is_loose(span, piece.first_tile / kSpanTiles)) return {.left_in = loose_slot(span)};
  const int open = piece.first_tile > 0 ? stretch_slot(span) : kOpenSlot;
  const int so_far = span % kStretchSpans > 0 ? open : kNoPartial;
  const bool last = span + 1 >= spans_of(piece.unit_tiles);
  if (piece.first_tile > 0 || (!last && (span + 1) % kStretchSpans > 0)) {
    return {so_far, kNoPartial, open};
  }
  return {so_far, span >= kStretchSpans ? kHeadSlot : kNoPartial, last ? kNoPartial : kHeadSlot};
}

// What a block tells the merge: the piece with which it started a unit that others go on with.
struct CutUnit {
  Piece head;
  Share share;
};
static_assert(sizeof(CutUnit) == AttentionScratch::kCutBytes);

struct Partials {
  bool fixed_spans = false;
  int32_t block_slots = 0;
  int32_t rows = 0;  // Of a slot.
  int32_t width = 0;
  float* values = nullptr;  // [blocks, block_slots, rows, width]
  RowSum* sums = nullptr;   // [blocks, block_slots, rows, a copy for each thread that has the row]
  CutUnit* cuts = nullptr;  // [blocks]. Null if units are taken whole.

  constexpr float* values_of(int32_t block, int slot, int row) const {
    return values + (int64_t{block * block_slots + slot} * rows + row) * width;
  }
  constexpr RowSum* sums_of(int32_t block, int slot, int row) const {
    constexpr int kSums = AttentionScratch::kSlotSums;
    return sums + ((block * block_slots + slot) * kSums + row * (kSums / rows));
  }
};

}  // namespace shoal::cuda
