#pragma once

#include "compute/cuda/kernel/fp8.cuh"
#include "compute/cuda/kernel/norm.cuh"
#include "compute/cuda/kernel/reduce.cuh"

namespace shoal::cuda {

// The second half of both norms.
struct NormOutput {
  const float* gain;
  RoundedRows rounded;
  bool power_of_two_scales;

  // Collective over `Threads` neighbouring threads, which take turns over a row.
  template <int Threads, class In>
  SHOAL_DEVICE void store(int64_t row, const In* in, float scale, View<BF16, 1> out) const {
    for (int first = 0; first < out.shape[0]; first += Threads * kVector) {
      const int i = first + thread_index() % Threads * kVector;
      const bool live = i < out.shape[0];
      Chunk normed{};
      if (live) {
        normed = to_chunk(normalized(load_vector(in + i), scale, gain + i));
        *reinterpret_cast<Chunk*>(&out[i]) = normed;
      }
      if (rounded.exist()) {
        store_rounded(rounded, row, i, to_vector(normed), live, power_of_two_scales);
      }
    }
  }
};

// AddNorm, for kernels with a block a token. They may make its delta themselves.
struct AddNormRows {
  static constexpr int kThreads = 512;
  using Shared = BlockReducer<kThreads>;

  static AddNormRows of(const Queue& queue, const AddNorm& op) {
    return {op.residual,
            op.epsilon,
            op.out.as<BF16>(),
            {op.gain.data, op.rounded, queue.power_of_two_scales}};
  }

  View<float, 2> residual;
  float epsilon;
  View<BF16, 2> out;
  NormOutput output;

  // If it `adds`, delta(column) gives eight values. Each thread reads back only what it wrote.
  SHOAL_DEVICE void run(Shared& block, bool adds, const auto& delta) const {
    const int64_t row = block_index().x;
    const int64_t hidden = residual.shape[1];
    float squares = 0;
    for (int i = thread_index() * kVector; i < hidden; i += kThreads * kVector) {
      Vector values = load_vector(&residual[row][i]);
      if (adds) {
        add_scaled(values, 1, delta(i));
        store_vector(&residual[row][i], values);
      }
      squares += sum_of_squares(values);
    }
    const float scale = inverse_rms(block.reduce(squares, Sum()), hidden, epsilon);
    output.store<kThreads>(row, residual[row].data, scale, out[row]);
  }
};

}  // namespace shoal::cuda
