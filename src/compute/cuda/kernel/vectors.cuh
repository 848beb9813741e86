#pragma once

// Eight values a thread, moved 16 bytes at a time. Addresses must be multiples of 16.

#include "base/number_formats.h"
#include "simt.h"

namespace shoal::cuda {

inline constexpr int kVector = 8;

struct alignas(16) Chunk {
  uint32_t words[4];
};

struct alignas(8) Fp8Vector {
  uint16_t pairs[kVector / 2];
};

struct alignas(8) FloatPair {
  float low, high;
};

struct alignas(16) Vector {
  float at[kVector];
};

SHOAL_DEVICE Chunk to_chunk(const Vector& values) {
  Chunk chunk;
  SHOAL_UNROLL
  for (int i = 0; i < kVector; i += 2)
    chunk.words[i / 2] = pack_bf16(values.at[i], values.at[i + 1]);
  return chunk;
}

SHOAL_DEVICE void unpack_bf16(uint32_t pair, float& low, float& high) {
  low = float_of(pair << 16);
  high = float_of(pair & 0xFFFF0000);
}

SHOAL_DEVICE Vector to_vector(const Chunk& chunk) {
  Vector values;
  SHOAL_UNROLL
  for (int i = 0; i < kVector; i += 2)
    unpack_bf16(chunk.words[i / 2], values.at[i], values.at[i + 1]);
  return values;
}

// A copy, so that it is one load.
SHOAL_DEVICE Chunk load_chunk(const BF16* from) { return *reinterpret_cast<const Chunk*>(from); }

SHOAL_DEVICE Vector load_vector(const BF16* from) { return to_vector(load_chunk(from)); }

SHOAL_DEVICE Vector load_vector(const float* from) {
  return *reinterpret_cast<const Vector*>(from);
}

SHOAL_DEVICE void store_vector(BF16* to, const Vector& values) {
  *reinterpret_cast<Chunk*>(to) = to_chunk(values);
}

SHOAL_DEVICE void store_vector(float* to, const Vector& values) {
  *reinterpret_cast<Vector*>(to) = values;
}

SHOAL_DEVICE void copy_vector(BF16* to, const BF16* from) {
  *reinterpret_cast<Chunk*>(to) = *reinterpret_cast<const Chunk*>(from);
}

// Two neighbours, as a tensor core leaves them. The address must be a multiple of their size.
SHOAL_DEVICE void store_pair(BF16* to, float low, float high) {
  *reinterpret_cast<uint32_t*>(to) = pack_bf16(low, high);
}

SHOAL_DEVICE void store_pair(float* to, float low, float high) {
  *reinterpret_cast<FloatPair*>(to) = {low, high};
}

SHOAL_DEVICE Vector filled(float value) {
  return {{value, value, value, value, value, value, value, value}};
}

SHOAL_DEVICE Vector scaled(Vector values, float factor) {
  SHOAL_UNROLL
  for (float& value : values.at) value *= factor;
  return values;
}

SHOAL_DEVICE void add_scaled(Vector& sum, float weight, const Vector& values) {
  SHOAL_UNROLL
  for (int i = 0; i < kVector; ++i) sum.at[i] += weight * values.at[i];
}

}  // namespace shoal::cuda
