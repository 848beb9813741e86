#pragma once

// How a warp takes sixteen value columns of a head's state through a prepared block.
//
// It holds them transposed, as sums of [16 values, 8 keys]. A sum's registers then serve as an A
// operand as they lie, so no product needs another warp. Rows and columns are renumbered, so that a
// lane has two neighbouring values and four neighbouring keys or tokens, and reads each B operand
// 16 bytes at a time.

#include "compute/cuda/recurrent/delta_block.cuh"

namespace shoal::cuda {

inline constexpr int kStateTiles = kDeltaWidth / 16;

// A lane's part of 16 values by 16 keys or tokens.
struct ValueTile {
  float sums[2][4] = {};

  // The first of its two values, and of its four columns.
  static SHOAL_DEVICE int own_two() { return lane_index() / 4 * 2; }
  static SHOAL_DEVICE int own_four() { return lane_index() % 4 * 4; }

  SHOAL_DEVICE float& at(int column, int value) { return sums[column / 2][column % 2 + 2 * value]; }
};

// The same as the left factor of products.
class TileOperand {
 public:
  SHOAL_DEVICE explicit TileOperand(ValueTile tile) {
    SHOAL_UNROLL
    for (int i = 0; i < 8; ++i) halves_[i / 4][i % 4] = to_tf32(tile.at(i / 2, i % 2));
  }

  // Collective: column n of `to` gains the product with the 16 values at row(n).
  SHOAL_DEVICE void multiply(const auto& row, ValueTile& to) const {
    const int served = lane_index() / 8 * 4 + lane_index() / 4 % 2;  // In the first sum.
    const Quad b[2] = {load_quad(row(served) + ValueTile::own_four()),
                       load_quad(row(served + 2) + ValueTile::own_four())};
    SHOAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int first = i / 2 * 2;
      mma_tf32(to.sums[i % 2], halves_[i / 2], {b[i % 2].at[first], b[i % 2].at[first + 1]});
    }
  }

 private:
  float halves_[2][4];
};

// A warp's columns are in one of these two. In memory, each four keys may be followed by padding.
template <int Padding = 0>
class StoredState {
 public:
  static constexpr int kStride = 4 * kDeltaWidth + Padding;

  // `warp` counts among the head's.
  SHOAL_DEVICE StoredState(float* head, int warp)
      : own_(head + (lane_index() % 4 * kStride + warp * kWarpColumns + ValueTile::own_two())) {}

  SHOAL_DEVICE ValueTile get(int index) const {
    ValueTile tile;
    SHOAL_UNROLL
    for (int key = 0; key < 4; ++key) {
      const FloatPair pair = pair_at(index, key);
      tile.at(key, 0) = pair.low;
      tile.at(key, 1) = pair.high;
    }
    return tile;
  }

  SHOAL_DEVICE void set(int index, ValueTile tile) const {
    SHOAL_UNROLL
    for (int key = 0; key < 4; ++key) pair_at(index, key) = {tile.at(key, 0), tile.at(key, 1)};
  }

 private:
  SHOAL_DEVICE FloatPair& pair_at(int index, int key) const {
    return *reinterpret_cast<FloatPair*>(own_ + (4 * index * kStride + key * kDeltaWidth));
  }

  float* own_;
};

struct HeldState {
  ValueTile tiles[kStateTiles];

  SHOAL_DEVICE ValueTile get(int index) const { return tiles[index]; }
  SHOAL_DEVICE void set(int index, const ValueTile& tile) { tiles[index] = tile; }
};

SHOAL_DEVICE void copy_state(auto&& to, const auto& from) {
  SHOAL_UNROLL
  for (int index = 0; index < kStateTiles; ++index) to.set(index, from.get(index));
}

// One warp's pass over the block from position `start`. Its functions are collective.
class BlockStep {
 public:
  SHOAL_DEVICE BlockStep(const DeltaHead& head, int warp, int32_t start, const BlockOperands& block)
      : head_(head), warp_(warp), start_(start), block_(block) {}

  // Writes the outputs, and logs each u that is to stay. If the block is whole, the state passes
  // it, and goes to its checkpoint.
  SHOAL_DEVICE void run(auto& state, const WarpValues& values) {
    SHOAL_UNROLL
    for (int index = 0; index < kStateTiles; ++index) {
      const int key = 16 * index;
      const TileOperand tile(state.get(index));
      tile.multiply([&](int token) { return &block_.keys[token][key]; }, u_);
      tile.multiply([&](int token) { return &block_.queries[token][key]; }, out_);
    }
    apply_factors(values);
    solve();
    if (start_ + kBlockTokens <= head_.sequence.length) update(state);
    add_matches();
    write();
    if (block_.checkpoint == kReservedPage) return;
    copy_state(StoredState<>(head_.checkpoint(block_.checkpoint), warp_), state);
  }

 private:
  SHOAL_DEVICE void apply_factors(const WarpValues& values) {
    const int first = ValueTile::own_four();
    const Quad key_factors = load_quad(&block_.key_factors[first]);
    const Quad query_factors = load_quad(&block_.query_factors[first]);
    SHOAL_UNROLL
    for (int t = 0; t < 4; ++t) {
      const auto pair =
          *reinterpret_cast<const FloatPair*>(&values[first + t][ValueTile::own_two()]);
      SHOAL_UNROLL
      for (int v = 0; v < 2; ++v) {
        u_.at(t, v) = fmaf(key_factors.at[t], u_.at(t, v), v == 0 ? pair.low : pair.high);
        out_.at(t, v) *= query_factors.at[t];
      }
    }
  }

  // Substitutes forwards, in FP32. An inverted matrix would need earlier tokens' right-hand sides,
  // and the log has only their u. Four lanes share the tokens: each in turn finishes its own, and
  // hands them to the later ones.
  SHOAL_DEVICE void solve() {
    const int own = lane_index() % 4;
    SHOAL_UNROLL
    for (int turn = 0; turn < 4; ++turn) {
      Quad corrections[4];
      SHOAL_UNROLL
      for (int t = 0; t < 4; ++t) corrections[t] = block_.corrections[turn][t][own];
      const auto correct = [&](int first, int s, int v, float by) {
        SHOAL_UNROLL
        for (int t = first; t < 4; ++t) u_.at(t, v) = fmaf(corrections[t].at[s], by, u_.at(t, v));
      };
      SHOAL_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int s = i / 2;
        const float mine = u_.at(s, i % 2);
        if (own == turn) correct(s + 1, s, i % 2, mine);
        if (turn == 3) continue;
        const float theirs = shuffle(mine, lane_index() - own + turn);
        if (own > turn) correct(0, s, i % 2, theirs);
      }
    }
  }

  SHOAL_DEVICE void update(auto& state) const {
    const TileOperand u(u_);
    SHOAL_UNROLL
    for (int index = 0; index < kStateTiles; ++index) {
      const Quad kept = load_quad(&block_.kept[16 * index + ValueTile::own_four()]);
      ValueTile tile = state.get(index);
      SHOAL_UNROLL
      for (int i = 0; i < 8; ++i) tile.at(i / 2, i % 2) *= kept.at[i / 2];
      u.multiply([&](int key) { return block_.aged_keys[16 * index + key]; }, tile);
      state.set(index, tile);
    }
  }

  // A later token's u meets a zero, which would not hide a NaN. So such a u is left out, and spoils
  // its own token's output instead. It has spoilt each later u already.
  SHOAL_DEVICE void add_matches() {
    ValueTile finite;
    SHOAL_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float u = u_.at(i / 2, i % 2);
      finite.at(i / 2, i % 2) = is_finite(u) ? u : 0;
      if (!is_finite(u)) out_.at(i / 2, i % 2) = u;
    }
    TileOperand(finite).multiply([&](int token) { return block_.matches[token]; }, out_);
  }

  SHOAL_DEVICE void write() {
    const int32_t first = start_ + ValueTile::own_four();
    const int column = warp_ * kWarpColumns + ValueTile::own_two();
    const Activations<3>& out = head_.op.out;
    BF16* to = reinterpret_cast<BF16*>(out.data) + head_.row(first) * out.stride[0] +
               head_.head * out.stride[1] + column;
    SHOAL_UNROLL
    for (int t = 0; t < 4; ++t) {
      if (head_.is_new(first + t)) store_pair(to + t * out.stride[0], out_.at(t, 0), out_.at(t, 1));
    }
    if (start_ < head_.sequence.state.to) return;
    SHOAL_UNROLL
    for (int t = 0; t < 4; ++t) {
      if (!head_.is_new(first + t)) continue;
      float* logged = head_.entry(first + t) + kDeltaWidth + column;
      logged[0] = u_.at(t, 0);
      logged[1] = u_.at(t, 1);
    }
  }

  const DeltaHead& head_;
  int warp_;
  int32_t start_;
  const BlockOperands& block_;
  ValueTile u_;
  ValueTile out_;
};

}  // namespace shoal::cuda
