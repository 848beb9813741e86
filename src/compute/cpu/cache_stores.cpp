// The ops that rotate queries and write a token's key to a cache.

#include <algorithm>
#include <cmath>

#include "compute/cpu/entries.h"

namespace shoal::cpu {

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
      rotate_last(op.query.as<float>()[t][head].data, width, angles);
    }
    if (token.is_padding()) return;
    const float* compressed = op.compressed.as<float>()[t].data;
    float* entry = context_.scratch.workers[worker].row.data();
    kernels.rms_norm(compressed, op.gain.data, op.epsilon, latent, entry);
    std::copy_n(compressed + latent, rope, entry + latent);
    rotate(entry + latent, angles, Pairing::kInterleaved);
    store(kernels, entry, Fp8Entry::mla(latent, rope), op.cache, token.slot);
  });
}

void CpuOps::run(const GqaStore& op) {
  const auto [tokens, heads, width] = op.query.shape;
  const int64_t kv_heads = op.key.shape[1];
  context_.pool.for_each_row(tokens, heads * width, [&](int64_t t, int worker) {
    const StepToken& token = op.tokens[t];
    const View<const float, 1> angles = op.rope[token.position];
    for (int64_t head = 0; head < heads; ++head) {
      rotate(op.query.as<float>()[t][head].data, angles, Pairing::kHalfSplit);
    }
    if (token.is_padding()) return;
    float* entry = context_.scratch.workers[worker].row.data();
    for (int64_t head = 0; head < kv_heads; ++head) {
      std::copy_n(op.key.as<float>()[t][head].data, width, entry + head * width);
      rotate(entry + head * width, angles, Pairing::kHalfSplit);
      std::copy_n(op.value.as<float>()[t][head].data, width, entry + (kv_heads + head) * width);
    }
    store(context_.kernels, entry, Fp8Entry::gqa(kv_heads, width), op.cache, token.slot);
  });
}

void CpuOps::run(const WindowStore& op) {
  const Kernels& kernels = context_.kernels;
  const auto [tokens, heads, width] = op.query.shape;
  context_.pool.for_each_row(tokens, heads * width, [&](int64_t t, int worker) {
    const StepToken& token = op.tokens[t];
    const View<const float, 1> angles = op.rope[token.position];
    for (int64_t head = 0; head < heads; ++head) {
      float* query = op.query.as<float>()[t][head].data;
      if (op.norms_query) {
        const float mean = kernels.sum_of_squares(query, width) / static_cast<float>(width);
        kernels.scale(query, 1 / std::sqrt(mean + op.epsilon), width, query);
      }
      rotate_last(query, width, angles);
    }
    if (token.is_padding()) return;
    float* entry = context_.scratch.workers[worker].row.data();
    kernels.rms_norm(op.key.as<float>()[t].data, op.gain.data, op.epsilon, width, entry);
    rotate_last(entry, width, angles);
    store(kernels, entry, window_entry(width, op.rope), op.window, token.window_slot);
  });
}

void CpuOps::run(const IndexStore& op) {
  const Kernels& kernels = context_.kernels;
  const auto [tokens, heads, width] = op.query.shape;
  context_.pool.for_each_row(tokens, heads * width, [&](int64_t t, int worker) {
    const StepToken& token = op.tokens[t];
    float* values = context_.scratch.workers[worker].row.data();
    const View<const float, 1> angles = op.rope[token.position];
    for (int64_t head = 0; head < heads; ++head) {
      std::copy_n(op.query.as<float>()[t][head].data, width, values);
      rotate(values + op.first_rotated, angles, op.pairing);
      op.head_weights[t][head] *= encode_for_index(kernels, {values, values + width},
                                                   op.query_codes.as<Fp8>()[t][head].data);
    }
    if (token.is_padding() || op.key.data == nullptr) return;
    layer_norm(kernels, op.key.as<float>()[t].data, op.gain, op.bias.data, op.epsilon, values);
    rotate(values + op.first_rotated, angles, op.pairing);
    store(kernels, values, op.cache, token.slot);
  });
}

}  // namespace shoal::cpu
