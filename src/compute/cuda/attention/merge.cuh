#pragma once

#include "compute/cuda/attention/window.cuh"

namespace shoal::cuda {

// Joins the pieces of each unit that was cut. Blocks (x, y) take the unit that attention's block x
// started, with a thread for eight values.
struct MergeKernel {
  static constexpr int kThreads = 128;

  struct Partial {
    RowSum sum;
    Vector values{};

    SHOAL_DEVICE void add(const Partial& later) {
      const Join join(sum, later.sum);
      sum = {join.maximum, join.total};
      SHOAL_UNROLL
      for (int i = 0; i < kVector; ++i) values.at[i] = join(values.at[i], later.values.at[i]);
    }
  };

  Partials partials;
  int32_t group;
  View<BF16, 3> out;
  AttentionWindow window;

  SHOAL_DEVICE void run() const {
    const auto block = static_cast<int32_t>(block_index().x);
    const int item = (static_cast<int>(block_index().y) * kThreads + thread_index()) * kVector;
    const int row = item / partials.width;
    const int column = item % partials.width;
    if (row >= partials.cuts[block].head.rows) return;
    const CutUnit cut = partials.cuts[block];
    const auto read = [&](int32_t follower, int slot) {
      const int32_t owner = block + follower * cut.share.team;
      return Partial{*partials.sums_of(owner, slot, row),
                     load_vector(partials.values_of(owner, slot, row) + column)};
    };
    Partial all = partials.fixed_spans ? join_spans(cut, read) : join_pieces(cut, read);
    float (&values)[kVector] = all.values.at;
    if (window.sinks != nullptr) {
      const WindowResult result(window, cut.head, row, group, all.sum);
      SHOAL_UNROLL
      for (int i = 0; i < kVector; i += 2) {
        const FloatPair pair = result(column, i, values[i], values[i + 1]);
        values[i] = pair.low;
        values[i + 1] = pair.high;
      }
    } else {
      SHOAL_UNROLL
      for (float& value : values) value *= all.sum.inverse();
    }
    store_vector(&out[cut.head.token(row, group)][cut.head.head(row, group)][column], all.values);
  }

  static SHOAL_DEVICE Partial join_pieces(const CutUnit& cut, const auto& read) {
    const int32_t followers = cut.share.followers(cut.head.unit_tiles);
    Partial all = read(0, kHeadSlot);
    SHOAL_UNROLL_BY(8)
    for (int32_t follower = 1; follower <= followers; ++follower)
      all.add(read(follower, kTailSlot));
    return all;
  }

  static SHOAL_DEVICE Partial join_spans(const CutUnit& cut, const auto& read) {
    const int32_t tiles = cut.head.unit_tiles;
    int32_t span = spans_of(cut.head.end_tile);
    Partial all = span >= kStretchSpans ? read(0, kHeadSlot) : Partial{};
    Partial open = span % kStretchSpans > 0 ? read(0, kOpenSlot) : Partial{};
    for (int32_t follower = 1; span < spans_of(tiles); ++follower) {
      const int32_t first = span;
      const int32_t end = spans_of(cut.share.cut(follower + 1, tiles));
      while (span < end) {
        const bool loose = is_loose(span, first);
        open.add(read(follower, loose ? loose_slot(span) : stretch_slot(span)));
        span = loose ? span + 1 : span + kStretchSpans < end ? span + kStretchSpans : end;
        if (span % kStretchSpans > 0 && span < spans_of(tiles)) continue;
        all.add(open);
        open = {};
      }
    }
    return all;
  }
};

}  // namespace shoal::cuda
