#pragma once

// Where tensor-core operands lie in shared memory and in a warp's registers.
//
// A warp adds A[16, 32 bytes] * transpose(B[8, 32 bytes]) to each 16 x 8 part of a sum. Counted in
// bytes, TF32, BF16 and FP8 operands have the same layout, so one loader serves all.

namespace shoal::cuda {

struct Place {
  int row = 0;
  int column = 0;

  bool operator==(const Place&) const = default;
};

// Register `index` of `lane`. Columns of A and B count 4-byte words.
constexpr Place place_in_a(int lane, int index) {
  return {lane / 4 + index % 2 * 8, lane % 4 + index / 2 * 4};
}
constexpr Place place_in_b(int lane, int index) { return {lane / 4, lane % 4 + index * 4}; }
constexpr Place place_in_sum(int lane, int index) {
  return {lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2};
}

// A panel is a tile of shared memory whose rows are 128 bytes: eight chunks of 16.
inline constexpr int kChunkBytes = 16;
inline constexpr int kPanelChunks = 8;
inline constexpr int kPanelBytes = kPanelChunks * kChunkBytes;
inline constexpr int kPanelSteps = kPanelChunks / 2;  // wgmma instructions along a row

// Chunks are permuted within each row, so that a chunk of eight rows covers all 32 banks.
constexpr int chunk_index(int row, int chunk) { return row * kPanelChunks + (chunk ^ (row & 7)); }

// The row and the chunk that a lane gives to load_matrices(), within 16 rows of two chunks, to get
// one A operand.
constexpr Place source_of_a(int lane) { return {lane % 16, lane / 16}; }

}  // namespace shoal::cuda
