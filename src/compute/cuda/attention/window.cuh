#pragma once

// What WindowAttention adds to the other forms.
//
// A tile of rows reads `window_keys` keys for its tokens' windows, and then the pooled entries. The
// former are a ring in which position p is key p % window_keys. So tokens share them with no tile
// lost to alignment, and a row meets its keys in an order that depends on its position alone.

#include <numbers>

#include "compute/cuda/attention/attention.h"
#include "compute/cuda/attention/softmax.cuh"
#include "compute/cuda/kernel/vectors.cuh"

namespace shoal::cuda {

// The part of the ring that one row sees.
struct WindowSight {
  int32_t newest;  // The key of its own position.
  int32_t keys;

  // In positions.
  constexpr int32_t age_of(int32_t key, int32_t window_keys) const {
    return newest >= key ? newest - key : newest - key + window_keys;
  }
};

// Lives in shared memory.
template <int Rows>
class TileWindow {
 public:
  // By the lanes of one warp. Padding reads no key, so its rows may see anything.
  SHOAL_DEVICE void set(const QueryTile& tile, const Schedule<Rows>& schedule,
                        int32_t window_tokens) {
    const auto positions = [&](int row) { return tile.positions(row, schedule.group); };
    const auto seen = [&](int row) {
      return positions(row) < window_tokens ? positions(row) : window_tokens;
    };
    for (int row = lane_index(); row < Rows; row += kWarpSize) {
      sights_[row] = {(positions(row) - 1) % schedule.window_keys, seen(row)};
    }
    if (lane_index() != 0) return;
    last_position_ = positions(tile.rows - 1) - 1;
    all_ = {last_position_ % schedule.window_keys, last_position_ + 1 - positions(0) + seen(0)};
  }

  // A key that no row sees repeats the last position, since its own may hold NaN or have no page.
  SHOAL_DEVICE int32_t position_of(int32_t key, int32_t window_keys) const {
    const int32_t age = all_.age_of(key, window_keys);
    return last_position_ - (age < all_.keys ? age : 0);
  }

  // Hides from this thread's two rows what they do not see of the tile from `first_key`.
  SHOAL_DEVICE void mask(Scores& scores, const int (&rows)[2], int32_t first_key,
                         int32_t window_keys) const {
    SHOAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const WindowSight sight = sights_[rows[half]];
      if (sight.keys == window_keys) continue;
      SHOAL_UNROLL
      for (int nth = 0; nth < kTileKeys / 4; ++nth) {
        const int i = nth / 2 * 4 + 2 * half + nth % 2;
        const int32_t key = first_key + place_in_wide_sum(lane_index(), i).column;
        if (sight.age_of(key, window_keys) >= sight.keys) scores[i] = -kInfinity;
      }
    }
  }

 private:
  WindowSight sights_[Rows];
  WindowSight all_;  // What any row sees.
  int32_t last_position_;
};

// Turns a row's finished sums into its result. Both kernels use it, with the same roundings.
class WindowResult {
 public:
  static constexpr int kFirstRotated = kWindowWidth - kMlaRope;

  SHOAL_DEVICE WindowResult(const AttentionWindow& window, const Piece& piece, int row,
                            int32_t group, RowSum sum) {
    int32_t position = piece.positions(row, group) - 1;
    if (window.turned_by != nullptr && position >= 0)
      position = window.turned_by[piece.token(row, group)].position;
    cos_ = position >= 0 ? window.rope[position].data : nullptr;
    sum.total += fast_exp2(fmaf(window.sinks[piece.head(row, group)], std::numbers::log2e_v<float>,
                                -base_of(sum.maximum)));
    inverse_ = sum.inverse();
  }

  // For the pair at `column` + `offset`, where `column` is a multiple of 8 and `offset` is less.
  SHOAL_DEVICE FloatPair operator()(int column, int offset, float low, float high) const {
    low *= inverse_;
    high *= inverse_;
    if (column < kFirstRotated || cos_ == nullptr) return {low, high};
    const float* cos = cos_ + (column - kFirstRotated + offset) / 2;
    const float sin = cos[kMlaRope / 2];
    return {fmaf(low, *cos, high * sin), fmaf(high, *cos, -low * sin)};
  }

 private:
  const float* cos_;  // Null for padding.
  float inverse_;
};

}  // namespace shoal::cuda
