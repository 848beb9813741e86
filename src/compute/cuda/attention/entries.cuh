#pragma once

// What kernels do to a vector on its way to a cache, with eight values a thread.

#include "compute/cuda/kernel/fp8.cuh"
#include "compute/cuda/kernel/norm.cuh"

namespace shoal::cuda {

// Both rotate the eight values from `first` of the width. `cos` is a row of a RopeTable.
template <int Width>
SHOAL_DEVICE Vector rotate_interleaved(const Vector& values, const float* cos, int first) {
  Vector rotated;
  SHOAL_UNROLL
  for (int i = 0; i < kVector; ++i) {
    const int angle = (first + i) / 2;
    const float partner = i % 2 == 0 ? -values.at[i ^ 1] : values.at[i ^ 1];
    rotated.at[i] = values.at[i] * cos[angle] + partner * cos[Width / 2 + angle];
  }
  return rotated;
}

// Collective: neighbouring lanes hold the rest. The width is a power of two.
SHOAL_DEVICE Vector rotate_half_split(const Vector& values, const float* cos, int first,
                                      int width) {
  const int half = width / 2;
  Vector rotated;
  SHOAL_UNROLL
  for (int i = 0; i < kVector; ++i) {
    const int angle = (first & (half - 1)) + i;
    const float other = shuffle(values.at[i], lane_index() ^ (half / kVector));
    const float partner = first < half ? -other : other;
    rotated.at[i] = values.at[i] * cos[angle] + partner * cos[half + angle];
  }
  return rotated;
}

// A cache entry that threads fill eight values at a time. `layout` gives its shape in either type.
struct EntryWriter {
  SHOAL_DEVICE EntryWriter(const KvLayer& cache, const Fp8Entry& shape, int64_t slot)
      : layout(shape),
        is_fp8(cache.type == DType::kFp8),
        entry(cache.data + slot * cache.shape[2] * (is_fp8 ? 1 : 2)) {}

  // Collective: `Lanes` lanes hold a run of a vector. Those that are not `live` write nothing.
  template <int Lanes>
  SHOAL_DEVICE void write(bool live, int64_t vector, int first, const Vector& values) const {
    const int64_t index = vector * layout.width + first;
    if (!is_fp8) {
      if (live) store_vector(reinterpret_cast<BF16*>(entry) + index, values);
      return;
    }
    const float scale = power_of_two_scale_of<Lanes>(values.at);
    if (!live) return;
    store_codes(entry + index, values, scale);
    if (first % kFp8Block != 0) return;
    *reinterpret_cast<float*>(entry + layout.scale_offset(vector, first / kFp8Block)) = scale;
  }

  SHOAL_DEVICE BF16* plain() const {
    const int64_t offset = is_fp8 ? layout.plain_offset() : 2 * layout.vectors * layout.width;
    return reinterpret_cast<BF16*>(entry + offset);
  }

  Fp8Entry layout;
  bool is_fp8;
  std::byte* entry;
};

// Collective, on 16 lanes that hold an index vector. The first three rounds of butterflies are
// within a thread, and the rest between lanes.
SHOAL_DEVICE void hadamard(Vector& values) {
  SHOAL_UNROLL
  for (int distance = 1; distance < kIndexWidth; distance *= 2) {
    const Vector before = values;
    SHOAL_UNROLL
    for (int i = 0; i < kVector; ++i) {
      const float other = distance < kVector
                              ? before.at[(i ^ distance) % kVector]
                              : shuffle(before.at[i], lane_index() ^ (distance / kVector));
      const bool is_high = ((lane_index() * kVector + i) & distance) != 0;
      values.at[i] = is_high ? other - before.at[i] : other + before.at[i];
    }
  }
  SHOAL_UNROLL
  for (float& value : values.at) value *= 1 / sqrtf(kIndexWidth);
}

// A head or an entry of WindowAttention, which one warp holds. Its functions are collective.
class WindowVector {
 public:
  template <class T>
  SHOAL_DEVICE explicit WindowVector(const T* from)
      : halves_{load_vector(from + column(0)), load_vector(from + column(1))} {}

  // `gain` may be null.
  SHOAL_DEVICE void norm(const float* gain, float epsilon) {
    const float squares = sum_of_squares(halves_[0]) + sum_of_squares(halves_[1]);
    const float scale = inverse_rms(warp_reduce(squares, Sum()), kWindowWidth, epsilon);
    SHOAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Vector gains = gain != nullptr ? load_vector(gain + column(half)) : filled(1);
      halves_[half] = normalized(halves_[half], scale, gains);
    }
  }

  // `cos` is a row of a RopeTable.
  SHOAL_DEVICE void rotate(const float* cos) {
    if (in_rope() >= 0) halves_[1] = rotate_interleaved<kMlaRope>(halves_[1], cos, in_rope());
  }

  SHOAL_DEVICE void store(BF16* to) const {
    store_vector(to + column(0), halves_[0]);
    store_vector(to + column(1), halves_[1]);
  }

  SHOAL_DEVICE void store(const KvLayer& cache, int64_t slot) const {
    const EntryWriter entry(cache, Fp8Entry::mla(kWindowWidth - kMlaRope, kMlaRope), slot);
    const bool is_plain = in_rope() >= 0;
    entry.write<kRunLanes>(true, 0, column(0), halves_[0]);
    entry.write<kRunLanes>(!is_plain, 0, column(1), is_plain ? Vector{} : halves_[1]);
    if (is_plain) store_vector(entry.plain() + in_rope(), halves_[1]);
  }

 private:
  static_assert(2 * kWarpSize * kVector == kWindowWidth);

  static SHOAL_DEVICE int column(int half) { return (half * kWarpSize + lane_index()) * kVector; }
  // The second half's place among the rotated values, or below 0.
  static SHOAL_DEVICE int in_rope() { return column(1) - (kWindowWidth - kMlaRope); }

  Vector halves_[2];
};

}  // namespace shoal::cuda
