#pragma once

#include "backend/cuda/kernel/fragments.h"
#include "backend/cuda/kernel/launch.cuh"
#include "backend/cuda/kernel/vectors.cuh"

namespace shoal::cuda {

// See fragments.h. Each load is collective and reads 16 rows from `row`, and 32-byte step `step`.
template <int Rows>
struct alignas(kPanelBytes) Panel {
  Chunk chunks[Rows * kPanelChunks];

  SHOAL_DEVICE Chunk& at(int row, int chunk) { return chunks[chunk_index(row, chunk)]; }

  SHOAL_DEVICE void load_a(uint32_t (&a)[4], int row, int step) {
    load_matrices(a, source(source_of_a(lane_index()), row, step));
  }

  // Eight rows in b[0] and b[1], and the next eight in b[2] and b[3].
  SHOAL_DEVICE void load_two_b(uint32_t (&b)[4], int row, int step) {
    load_matrices(b, source(source_of_two_b(lane_index()), row, step));
  }

  // The same for 16-bit values when the sum runs down the rows: eight columns, then the next eight.
  SHOAL_DEVICE void load_two_b_transposed(uint32_t (&b)[4], int row, int step) {
    load_matrices_transposed(b, source(source_of_a(lane_index()), row, step));
  }

 private:
  // `row` is a multiple of 8, so it moves whole rows and leaves their permutation alone.
  SHOAL_DEVICE const Chunk* source(Place place, int row, int step) const {
    return &chunks[row * kPanelChunks + chunk_index(place.row, 2 * step + place.column)];
  }
};

// How a block fills a panel: eight neighbouring threads a row, in as many rounds as it takes.
template <int Rows, int Threads>
struct PanelFill {
  static constexpr int kRowsPerRound = Threads / kPanelChunks;
  static constexpr int kRounds = Rows / kRowsPerRound;
  static_assert(Rows % kRowsPerRound == 0);

  static SHOAL_DEVICE int row(int round) {
    return round * kRowsPerRound + thread_index() / kPanelChunks;
  }
  static SHOAL_DEVICE int chunk() { return thread_index() % kPanelChunks; }
};

}  // namespace shoal::cuda
