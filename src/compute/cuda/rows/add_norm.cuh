#pragma once

#include "compute/cuda/kernel/fp8.cuh"
#include "compute/cuda/kernel/norm.cuh"
#include "compute/cuda/kernel/reduce.cuh"

namespace shoal::cuda {

// What the norms share. `Threads` neighbouring threads take turns over a row, and keep their first
// turns in registers.
struct RowNorm {
  static constexpr int kHeldTurns = 2;

  const float* gain;
  float epsilon;
  RoundedRows rounded;
  bool power_of_two_scales;

  // Collective. A thread's values at a column are update(column, read(column)), which must leave
  // them for read() to find again. add_up() sums over the threads.
  template <int Threads>
  SHOAL_DEVICE void run(int64_t row, const auto& read, View<BF16, 1> out, const auto& update,
                        const auto& add_up) const {
    const auto width = static_cast<int>(out.shape[0]);
    const auto column = [](int turn) {
      return (turn * Threads + thread_index() % Threads) * kVector;
    };
    Vector held[kHeldTurns] = {};
    SHOAL_UNROLL
    for (int turn = 0; turn < kHeldTurns; ++turn) {
      if (column(turn) < width) held[turn] = read(column(turn));
    }
    float squares = 0;
    SHOAL_UNROLL
    for (int turn = 0; turn < kHeldTurns; ++turn) {
      if (column(turn) < width) held[turn] = update(column(turn), held[turn]);
      squares += sum_of_squares(held[turn]);
    }
    SHOAL_UNROLL_BY(1)
    for (int turn = kHeldTurns; column(turn) < width; ++turn) {
      squares += sum_of_squares(update(column(turn), read(column(turn))));
    }
    Vector gains[kHeldTurns] = {};
    SHOAL_UNROLL
    for (int turn = 0; turn < kHeldTurns; ++turn) {
      if (column(turn) < width) gains[turn] = load_vector(gain + column(turn));
    }
    const float scale = inverse_rms(add_up(squares), width, epsilon);

    const auto store = [&](int at, const Vector& values, const Vector& factors) {
      const Chunk normed = at < width ? to_chunk(normalized(values, scale, factors)) : Chunk{};
      if (at < width) *reinterpret_cast<Chunk*>(&out[at]) = normed;
      if (!rounded.exist()) return;
      store_rounded(rounded, row, at, to_vector(normed), at < width, power_of_two_scales);
    };
    SHOAL_UNROLL
    for (int turn = 0; turn < kHeldTurns; ++turn) {
      if (turn * Threads * kVector < width) store(column(turn), held[turn], gains[turn]);
    }
    SHOAL_UNROLL_BY(1)
    for (int turn = kHeldTurns; turn * Threads * kVector < width; ++turn) {
      const int at = column(turn);
      store(at, at < width ? read(at) : Vector{}, at < width ? load_vector(gain + at) : Vector{});
    }
  }
};

// AddNorm, for kernels with a block a token. They may make its delta themselves.
struct AddNormRows {
  static constexpr int kThreads = 512;
  using Shared = BlockReducer<kThreads>;

  static AddNormRows of(const Queue& queue, const AddNorm& op) {
    return {op.residual,
            op.out.as<BF16>(),
            {op.gain.data, op.epsilon, op.rounded, queue.power_of_two_scales}};
  }

  View<float, 2> residual;
  View<BF16, 2> out;
  RowNorm norm;

  SHOAL_DEVICE void prefetch() const { prefetch_gains<kThreads>(norm.gain, out.shape[1]); }

  // If it `adds`, delta(column) gives eight values. Each thread reads back only what it wrote.
  SHOAL_DEVICE void run(Shared& block, bool adds, const auto& delta) const {
    const int64_t row = block_index().x;
    const auto add_delta = [&](int column, Vector values) {
      if (adds) {
        add_scaled(values, 1, delta(column));
        store_vector(&residual[row][column], values);
      }
      return values;
    };
    norm.run<kThreads>(
        row, [&](int column) { return load_vector(&residual[row][column]); }, out[row], add_delta,
        [&](float squares) { return block.reduce(squares, Sum()); });
  }
};

}  // namespace shoal::cuda
