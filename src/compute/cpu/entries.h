#pragma once

// The last steps that queries and cache entries take.

#include "compute/cpu/cpu_ops.h"
#include "compute/ops/fp8_cache.h"

namespace shoal::cpu {

void layer_norm(const Kernels& kernels, const float* in, View<const float, 1> gain,
                const float* bias, float epsilon, float* out);

enum class Turn { kForward, kBack };

// Rotates `angles.shape[0]` values in place.
void rotate(float* values, View<const float, 1> angles, Pairing pairing,
            Turn turn = Turn::kForward);

// The last of `width` values, in interleaved pairs.
inline void rotate_last(float* values, int64_t width, View<const float, 1> angles,
                        Turn turn = Turn::kForward) {
  rotate(values + width - angles.shape[0], angles, Pairing::kInterleaved, turn);
}

inline Fp8Entry window_entry(int64_t width, const RopeTable& rope) {
  return Fp8Entry::mla(width - rope.shape[1], rope.shape[1]);
}

// `entry` gives the cache's shape, whether or not it is FP8.
void store(const Kernels& kernels, const float* values, const Fp8Entry& entry, const KvLayer& cache,
           int64_t slot);

// Steps 3 and 4 of IndexStore, which spoil `values`. The first returns the scale.
float encode_for_index(const Kernels& kernels, std::span<float> values, Fp8* codes);
void store(const Kernels& kernels, float* key, const IndexCache& cache, int64_t slot);

}  // namespace shoal::cpu
