// Rotary embedding, and the writes to the cache.

#include <algorithm>

#include "backend/cpu/cpu_ops.h"

namespace shoal::cpu {
namespace {

enum class Pairing { kInterleaved, kHalfSplit };

// Rotates `angles.shape[0]` values in place.
void rotate(float* values, View<const float, 1> angles, Pairing pairing) {
  const int64_t pairs = angles.shape[0] / 2;
  const int64_t step = pairing == Pairing::kInterleaved ? 2 : 1;
  const int64_t partner = pairing == Pairing::kInterleaved ? 1 : pairs;
  for (int64_t i = 0; i < pairs; ++i, values += step) {
    const float a = values[0];
    const float b = values[partner];
    const float cosine = angles[i];
    const float sine = angles[pairs + i];
    values[0] = a * cosine - b * sine;
    values[partner] = a * sine + b * cosine;
  }
}

BF16* entry_of(const KvLayer& cache, const StepToken& token) {
  return cache.as<BF16>().data + token.slot * cache.shape[2];
}

}  // namespace

// Here and below padding stores nothing: its rows share a slot, and threads would race for it.
void CpuOps::run(const MlaStore& op) {
  const Kernels& kernels = context_.kernels;
  const auto [tokens, heads, width] = op.query.shape;
  const int64_t latent = op.gain.shape[0];
  const int64_t rope = op.rope.shape[1];
  context_.pool.for_each_row(tokens, heads * width, [&](int64_t t, int worker) {
    const StepToken& token = op.tokens[t];
    const View<const float, 1> angles = op.rope[token.position];
    for (int64_t head = 0; head < heads; ++head) {
      rotate(op.query.as<float>()[t][head].data + width - rope, angles, Pairing::kInterleaved);
    }
    if (token.is_padding()) return;
    const float* compressed = op.compressed.as<float>()[t].data;
    float* entry = context_.scratch.workers[worker].row.data();
    kernels.rms_norm(compressed, op.gain.data, op.epsilon, latent, entry);
    std::copy_n(compressed + latent, rope, entry + latent);
    rotate(entry + latent, angles, Pairing::kInterleaved);
    kernels.narrow(entry, latent + rope, entry_of(op.cache, token));
  });
}

void CpuOps::run(const GqaStore& op) {
  const Kernels& kernels = context_.kernels;
  const auto [tokens, heads, width] = op.query.shape;
  const int64_t kv_heads = op.key.shape[1];
  context_.pool.for_each_row(tokens, heads * width, [&](int64_t t, int worker) {
    const StepToken& token = op.tokens[t];
    const View<const float, 1> angles = op.rope[token.position];
    for (int64_t head = 0; head < heads; ++head) {
      rotate(op.query.as<float>()[t][head].data, angles, Pairing::kHalfSplit);
    }
    if (token.is_padding()) return;
    BF16* entry = entry_of(op.cache, token);
    float* key = context_.scratch.workers[worker].row.data();
    for (int64_t head = 0; head < kv_heads; ++head) {
      std::copy_n(op.key.as<float>()[t][head].data, width, key);
      rotate(key, angles, Pairing::kHalfSplit);
      kernels.narrow(key, width, entry + head * width);
      kernels.narrow(op.value.as<float>()[t][head].data, width, entry + (kv_heads + head) * width);
    }
  });
}

}  // namespace shoal::cpu
