#pragma once

// Reductions over a warp or a block. Every thread takes part and gets the same bits, and the order
// of additions is fixed.

#include <cmath>
#include <limits>
#include <type_traits>

#include "compute/cuda/kernel/launch.cuh"

namespace shoal::cuda {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

SHOAL_DEVICE bool is_finite(float value) { return fabsf(value) < kInfinity; }

struct Sum {
  template <class T>
  SHOAL_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  SHOAL_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }  // Skips NaN.
  template <class T>
  SHOAL_DEVICE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

template <class T>
SHOAL_DEVICE T shuffle(T value, int source) {
  if constexpr (std::is_same_v<T, float>) {
    return float_of(shuffle_word(bits_of(value), source));
  } else if constexpr (std::is_same_v<T, uint64_t>) {
    const uint64_t high = shuffle_word(static_cast<uint32_t>(value >> 32), source);
    return high << 32 | shuffle_word(static_cast<uint32_t>(value), source);
  } else {
    static_assert(std::is_same_v<T, int32_t>);
    return static_cast<T>(shuffle_word(static_cast<uint32_t>(value), source));
  }
}

// Reduces each run of `Lanes` lanes on its own.
template <int Lanes = kWarpSize, class T, class Op>
SHOAL_DEVICE T warp_reduce(T value, Op op) {
  if constexpr (Lanes == kWarpSize && std::is_same_v<T, uint64_t> && std::is_same_v<Op, Max>) {
    const uint64_t high = warp_max(static_cast<uint32_t>(value >> 32));
    return high << 32 | warp_max(value >> 32 == high ? static_cast<uint32_t>(value) : 0);
  } else {
    SHOAL_UNROLL
    for (int distance = 1; distance < Lanes; distance *= 2) {
      value = op(value, shuffle(value, lane_index() ^ distance));
    }
    return value;
  }
}

// Collective: whether this is the last of `count` warps, of any blocks, to come here. It can then
// read what they wrote. No warp waits, so the blocks need not run at the same time.
SHOAL_DEVICE bool warp_arrives_last(uint32_t* counter, int count) {
  sync_warp();
  const bool last = lane_index() == 0 && arrives_last(counter, count);
  sync_warp();
  return shuffle_word(last ? 1 : 0, 0) != 0;
}

// The sum over this lane and the lower ones.
SHOAL_DEVICE int32_t warp_scan(int32_t value) {
  SHOAL_UNROLL
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int32_t lower = shuffle(value, (lane_index() + kWarpSize - distance) % kWarpSize);
    if (lane_index() >= distance) value += lower;
  }
  return value;
}

// Lives in shared memory. Each call is also a barrier.
template <int Threads>
class BlockReducer {
 public:
  template <class T, class Op>
  SHOAL_DEVICE T reduce(T value, Op op) {
    return warp_reduce<kWarps>(exchange(warp_reduce(value, op)), op);
  }

  struct Scan {
    int32_t before;  // The sum over lower threads.
    int32_t total;
  };

  SHOAL_DEVICE Scan scan(int32_t value) {
    const int32_t through = warp_scan(value);
    const int32_t of_warp = exchange(through);
    const int32_t of_lower_warps = warp_reduce(lane_index() < warp_index() ? of_warp : 0, Sum());
    return {of_lower_warps + through - value, warp_reduce<kWarps>(of_warp, Sum())};
  }

 private:
  static constexpr int kWarps = Threads / kWarpSize;
  static_assert((kWarps & (kWarps - 1)) == 0);

  // Gives lane l the value of the last lane of warp l % kWarps.
  template <class T>
  SHOAL_DEVICE T exchange(T value) {
    T* of_warp = reinterpret_cast<T*>(words_);
    if (lane_index() == kWarpSize - 1) of_warp[warp_index()] = value;
    sync_block();
    value = of_warp[lane_index() % kWarps];
    sync_block();
    return value;
  }

  uint64_t words_[kWarps];
};

// Orders by value and then by falling index, so that the largest is the first of its ties.
// No rank is 0.
using Rank = uint64_t;

SHOAL_DEVICE Rank rank_of(float value, int32_t index) {
  const uint32_t bits = value == 0 ? 0 : bits_of(value);  // -0 ties with 0.
  const uint64_t rising = (bits & 0x80000000) != 0 ? ~bits : bits | 0x80000000;
  return rising << 32 | ~static_cast<uint32_t>(index);
}

SHOAL_DEVICE int32_t index_of(Rank rank) { return static_cast<int32_t>(~rank); }

inline constexpr Rank kAboveAllRanks = ~Rank{0};

// Calls visit(value, index) on this thread's share, by rising index. Loads go out `Batch` at a
// time, since a thread that waited for each would spend most of its time waiting.
template <int Threads, int Batch = 8>
SHOAL_DEVICE void for_each_value(const float* values, int count, const auto& visit) {
  int first = thread_index() % Threads;
  for (; first + (Batch - 1) * Threads < count; first += Batch * Threads) {
    float batch[Batch];
    SHOAL_UNROLL
    for (int i = 0; i < Batch; ++i) batch[i] = values[first + i * Threads];
    SHOAL_UNROLL
    for (int i = 0; i < Batch; ++i) visit(batch[i], first + i * Threads);
  }
  SHOAL_UNROLL_BY(4)
  for (; first < count; first += Threads) visit(values[first], first);
}

// The highest rank under `ceiling` among this thread's share of the values, or 0.
template <int Threads>
SHOAL_DEVICE Rank highest_rank_below(Rank ceiling, const float* values, int count) {
  Rank best = 0;
  for_each_value<Threads>(values, count, [&](float value, int index) {
    const Rank rank = rank_of(value, index);
    if (rank < ceiling && rank > best) best = rank;
  });
  return best;
}

// The highest rank among this thread's share of the values, or kAboveAllRanks if one is not finite.
template <int Threads>
SHOAL_DEVICE Rank highest_finite_rank(const float* values, int count) {
  float largest = -kInfinity;
  int32_t first = 0;
  float poison = 0;
  for_each_value<Threads, 16>(values, count, [&](float value, int index) {
    poison = fmaf(value, 0, poison);
    if (value > largest) first = index;
    largest = fmaxf(largest, value);
  });
  return is_finite(poison) ? rank_of(largest, first) : kAboveAllRanks;
}

}  // namespace shoal::cuda
