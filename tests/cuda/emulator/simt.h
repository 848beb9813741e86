#pragma once

// src/backend/cuda/sm90/simt.h for the host. That file says what each function does.

#include <bit>
#include <cmath>
#include <cstdint>
#include <utility>

#include "base/number_formats.h"
#include "cuda/emulator/thread_block.h"

#define SHOAL_DEVICE inline
#define SHOAL_UNROLL
#define SHOAL_UNROLL_BY(count)

namespace shoal::cuda {

using EntryPoint = void (*)(const void* argument, void* shared);

template <class Call>
const void* entry_point() {
  static constexpr EntryPoint kEntry = [](const void* argument, void* shared) {
    static_cast<const Call*>(argument)->run(shared);
  };
  return static_cast<const void*>(&kEntry);
}

inline int thread_index() { return ThreadBlock::current().thread_index(); }
inline Grid block_index() { return ThreadBlock::current().index(); }
inline void sync_block() { ThreadBlock::current().meet_block(); }
uint32_t shuffle_word(uint32_t value, int source);

inline int32_t atomic_add(int32_t* target, int32_t value) {
  return std::exchange(*target, *target + value);
}
inline int32_t atomic_or(int32_t* target, int32_t value) {
  return std::exchange(*target, *target | value);
}

// A copy spoils its target at once and lands as late as the hardware may let it.
void start_copy(void* shared, const void* global, int bytes, bool valid);
void land_copies(int pending_groups);

template <int Bytes>
void copy_async(void* shared, const void* global, bool valid) {
  start_copy(shared, global, Bytes, valid);
}
inline void commit_copies() { ++ThreadBlock::current().thread().open_group; }
template <int Pending>
void wait_for_copies() {
  land_copies(Pending);
}

void load_matrices(uint32_t (&out)[4], const void* row);
void load_matrices_transposed(uint32_t (&out)[4], const void* row);
void mma_bf16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma_fp8(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

inline uint32_t pack_bf16(float low, float high) {
  return static_cast<uint32_t>(to_bf16(high)) << 16 | static_cast<uint32_t>(to_bf16(low));
}
inline uint16_t pack_fp8(float low, float high) {
  return static_cast<uint32_t>(to_fp8(high)) << 8 | static_cast<uint32_t>(to_fp8(low));
}
inline void unpack_fp8(uint16_t pair, float& low, float& high) {
  low = to_float(static_cast<Fp8>(pair & 0xFF));
  high = to_float(static_cast<Fp8>(pair >> 8));
}

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
inline float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

}  // namespace shoal::cuda
