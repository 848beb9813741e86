#pragma once

#include "compute/cuda/kernel/fragments.h"
#include "compute/cuda/kernel/launch.cuh"
#include "compute/cuda/kernel/vectors.cuh"

namespace shoal::cuda {

// See fragments.h and descriptors.h.
template <int Rows>
struct alignas(kPanelBytes) Panel {
  Chunk chunks[Rows * kPanelChunks];

  SHOAL_DEVICE Chunk& at(int row, int chunk) { return chunks[chunk_index(row, chunk)]; }

  // Collective: 16 rows from `row`, a multiple of 8, and 32-byte step `step`.
  SHOAL_DEVICE void load_a(uint32_t (&a)[4], int row, int step) {
    const Place place = source_of_a(lane_index());
    load_matrices(a, &chunks[row * kPanelChunks + chunk_index(place.row, 2 * step + place.column)]);
  }

  // Collective: the reverse, for a panel of 16 rows.
  SHOAL_DEVICE void store_a(const uint32_t (&a)[4], int step) {
    const Place place = source_of_a(lane_index());
    store_matrices(&at(place.row, 2 * step + place.column), a);
  }

  // For wgmma, from a row that is a multiple of 8.
  SHOAL_DEVICE Descriptor operand(int row = 0) const {
    return Descriptor::at(shared_address(chunks)) + row * kPanelBytes;
  }

  // The same for 16-bit values when the sum runs down the rows. Columns go on in the next panel.
  SHOAL_DEVICE Descriptor transposed_operand(int row) const {
    return Descriptor::at(shared_address(chunks), sizeof(chunks)) + row * kPanelBytes;
  }
};

// How a block's first `Threads` threads fill a panel: eight neighbouring threads a row, in as many
// rounds as it takes.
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
