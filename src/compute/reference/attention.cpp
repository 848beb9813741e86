#include <algorithm>
#include <cmath>
#include <functional>

#include "compute/ops/fp8_cache.h"
#include "compute/reference/reference_ops.h"

namespace shoal::reference {
namespace {

// A sequence's entries: [length, values].
std::vector<float> entries_of(const Fp8Entry& entry, const KvLayer& cache, const PageId* pages,
                              int64_t length) {
  std::vector<float> values(length * entry.values());
  for (int64_t j = 0; j < length; ++j) {
    load(entry, cache, slot_of(pages, cache.shape[1], j), &values[j * entry.values()]);
  }
  return values;
}

using VectorAt = std::function<const float*(int64_t position)>;

// One query over the first `keys` positions. No keys give zero.
void attend(View<const float, 1> query, int64_t keys, const VectorAt& key, const VectorAt& value,
            float scale, View<float, 1> out) {
  std::fill_n(out.data, out.shape[0], 0.0F);
  if (keys == 0) return;
  std::vector<float> weights(keys);
  for (int64_t j = 0; j < keys; ++j) weights[j] = scale * dot(query.data, key(j), query.shape[0]);
  softmax(weights);
  for (int64_t j = 0; j < keys; ++j) {
    const float* values = value(j);
    for (int64_t i = 0; i < out.shape[0]; ++i) out[i] += weights[j] * values[i];
  }
}

// Attention in which head h finds its key and its value at fixed offsets in each cache entry.
template <class Op>
void attend_in_place(const Op& op, const Fp8Entry& entry,
                     const std::function<int64_t(int64_t head)>& key_offset, int64_t value_offset,
                     const MlaDecode* sparse = nullptr) {
  const View<const float, 3> query = op.query.template as<float>();
  for (int64_t s = 0; s < op.sequences.rows.shape[0]; ++s) {
    const Sequence& sequence = op.sequences.rows[s];
    const std::vector<float> entries =
        entries_of(entry, op.cache, op.sequences.pages.data + sequence.first_page, sequence.length);
    for (int64_t t = 0; t < sequence.tokens; ++t) {
      const int64_t row = sequence.first_token + t;
      const int64_t position = sequence.length == 0 ? -1 : sequence.length - sequence.tokens + t;
      const int64_t keys = sparse != nullptr ? sparse->selected_keys(position) : position + 1;
      for (int64_t head = 0; head < query.shape[1]; ++head) {
        const auto key = [&](int64_t j) {
          const int64_t at = sparse != nullptr ? sparse->selected_key(row, position, j) : j;
          return &entries[at * entry.values() + key_offset(head)];
        };
        const auto value = [&](int64_t j) { return key(j) + value_offset; };
        attend(query[row][head], keys, key, value, op.softmax_scale,
               op.out.template as<float>()[row][head]);
      }
    }
  }
}

// [tokens, heads, width] as one head's [tokens, width].
template <class T>
View<T, 2> head_of(View<T, 3> all, int64_t head) {
  return {all[0][head].data, Extents<2>{{all.shape[0], all.shape[2]}, {all.stride[0], 1}}};
}

const PlainMatrix& plain(const MlaUp* weights) {
  return static_cast<const PlainMlaUp*>(weights)->matrix;
}

}  // namespace

void store(const std::vector<float>& values, const Fp8Entry& entry, const KvLayer& cache,
           int64_t slot) {
  const int64_t first = slot * cache.shape[2];
  if (cache.type == DType::kFp8) return entry.write(values.data(), cache.data + first);
  std::ranges::copy(values, cache.as<float>().data + first);
}

void load(const Fp8Entry& entry, const KvLayer& cache, int64_t slot, float* out) {
  const int64_t first = slot * cache.shape[2];
  if (cache.type == DType::kFp8) return entry.read(cache.data + first, out);
  std::copy_n(cache.as<float>().data + first, entry.values(), out);
}

void rotate(float* values, View<const float, 1> cos_sin, Pairing pairing) {
  const int64_t pairs = cos_sin.shape[0] / 2;
  for (int64_t i = 0; i < pairs; ++i) {
    float& a = values[pairing == Pairing::kInterleaved ? 2 * i : i];
    float& b = values[pairing == Pairing::kInterleaved ? 2 * i + 1 : i + pairs];
    const float rotated_a = a * cos_sin[i] - b * cos_sin[pairs + i];
    b = a * cos_sin[pairs + i] + b * cos_sin[i];
    a = rotated_a;
  }
}

void softmax(std::span<float> values) {
  const float largest = std::ranges::max(values);
  double sum = 0;  // A vocabulary's worth of terms would lose digits in FP32.
  for (float& value : values) {
    value = std::exp(value - largest);
    sum += value;
  }
  for (float& value : values) value /= static_cast<float>(sum);
}

void ReferenceOps::run(const MlaStore& op) {
  const auto query = op.query.as<float>();
  const int64_t latent = op.gain.shape[0];
  const int64_t rope = op.rope.shape[1];
  for (int64_t t = 0; t < op.tokens.shape[0]; ++t) {
    const auto cos_sin = op.rope[op.tokens[t].position];
    for (int64_t head = 0; head < query.shape[1]; ++head) {
      rotate(query[t][head].data + query.shape[2] - rope, cos_sin, Pairing::kInterleaved);
    }
    const float* compressed = op.compressed.as<float>()[t].data;
    std::vector<float> entry(compressed, compressed + latent + rope);
    rms_norm(entry.data(), op.gain, op.epsilon, entry.data());
    rotate(&entry[latent], cos_sin, Pairing::kInterleaved);
    store(entry, Fp8Entry::mla(latent, rope), op.cache, op.tokens[t].slot);
  }
}

void ReferenceOps::run(const MlaAbsorb& op) {
  const MlaUpShape& shape = op.weights->shape();
  const auto query = op.query.as<float>();
  const auto out = op.out.as<float>();
  std::vector<float> row(shape.latent);
  for (int64_t head = 0; head < shape.heads; ++head) {
    for (int64_t t = 0; t < query.shape[0]; ++t) {
      std::fill_n(out[t][head].data, shape.latent, 0.0F);
      std::copy_n(query[t][head].data + shape.nope, query.shape[2] - shape.nope,
                  out[t][head].data + shape.latent);
    }
    for (int64_t n = 0; n < shape.nope; ++n) {
      plain(op.weights).values.read_row(head * (shape.nope + shape.value) + n, row.data());
      for (int64_t t = 0; t < query.shape[0]; ++t) {
        float* sums = out[t][head].data;
        const float factor = query[t][head][n];
        for (int64_t i = 0; i < shape.latent; ++i) sums[i] += factor * row[i];
      }
    }
  }
}

void ReferenceOps::run(const MlaDecode& op) {
  const int64_t latent = op.out.shape[2];
  attend_in_place(
      op, Fp8Entry::mla(latent, op.query.shape[2] - latent), [](int64_t) { return int64_t{0}; }, 0,
      op.selected.data != nullptr ? &op : nullptr);
}

void ReferenceOps::run(const MlaValues& op) {
  const MlaUpShape& shape = op.weights->shape();
  for (int64_t head = 0; head < shape.heads; ++head) {
    multiply(head_of(op.in.as<float>(), head), plain(op.weights),
             head * (shape.nope + shape.value) + shape.nope, head_of(op.out.as<float>(), head));
  }
}

void ReferenceOps::run(const MlaPrefill& op) {
  const MlaUpShape& shape = op.weights->shape();
  const auto query = op.query.as<float>();
  const int64_t tokens = query.shape[0];
  const int64_t key_width = query.shape[2];

  std::vector<float> memory(op.length * (shape.latent + key_width + shape.value));
  const View<float, 2> all(memory.data(), {op.length, shape.latent + key_width + shape.value});
  const auto latents = all.slice(1, 0, shape.latent);
  const auto keys = all.slice(1, shape.latent, key_width);
  const auto values = all.slice(1, shape.latent + key_width, shape.value);
  const Fp8Entry layout = Fp8Entry::mla(shape.latent, key_width - shape.nope);
  const std::vector<float> entries = entries_of(layout, op.cache, op.pages.data, op.length);
  for (int64_t j = 0; j < op.length; ++j) {
    const float* entry = &entries[j * layout.values()];
    std::copy_n(entry, shape.latent, latents[j].data);
    std::copy_n(entry + shape.latent, key_width - shape.nope, keys[j].data + shape.nope);
  }

  for (int64_t head = 0; head < shape.heads; ++head) {
    const int64_t first_row = head * (shape.nope + shape.value);
    multiply(latents, plain(op.weights), first_row, keys.slice(1, 0, shape.nope));
    multiply(latents, plain(op.weights), first_row + shape.nope, values);
    for (int64_t j = 0; j < op.length && op.adapters.data != nullptr; ++j) {
      const int32_t adapter = op.adapters[0][0];
      add_low_rank(op.adapted, 0, adapter, latents[j].data, first_row, keys[j].rows(0, shape.nope));
      add_low_rank(op.adapted, 0, adapter, latents[j].data, first_row + shape.nope, values[j]);
    }
    for (int64_t t = 0; t < tokens; ++t) {
      attend(
          query[t][head], op.length - tokens + t + 1, [&](int64_t j) { return keys[j].data; },
          [&](int64_t j) { return values[j].data; }, op.softmax_scale, op.out.as<float>()[t][head]);
    }
  }
}

void ReferenceOps::run(const QkSquares& op) {
  for (int64_t t = 0; t < op.out.shape[0]; ++t) {
    for (const int64_t part : {0, 1}) {
      const auto row = (part == 0 ? op.query : op.key).as<float>()[t];
      op.out[t][part] = dot(row.data, row.data, row.shape[0]);
    }
  }
}

void ReferenceOps::run(const QkNorm& op) {
  for (int64_t t = 0; t < op.query.shape[0]; ++t) {
    for (const int64_t part : {0, 1}) {
      const auto row = (part == 0 ? op.query : op.key).as<float>()[t];
      const auto& gain = part == 0 ? op.query_gain : op.key_gain;
      float squares = 0;
      for (int64_t rank = 0; rank < op.squares.shape[0]; ++rank)
        squares += op.squares[rank][t][part];
      const auto width = static_cast<float>(op.squares.shape[0] * row.shape[0]);
      const float scale = 1 / std::sqrt(squares / width + op.epsilon);
      for (int64_t i = 0; i < row.shape[0]; ++i) row[i] = gain[i] * (row[i] * scale);
    }
  }
}

void ReferenceOps::run(const GqaStore& op) {
  const int64_t kv_heads = op.key.shape[1];
  const int64_t width = op.key.shape[2];
  for (int64_t t = 0; t < op.tokens.shape[0]; ++t) {
    const auto cos_sin = op.rope[op.tokens[t].position];
    for (int64_t head = 0; head < op.query.shape[1]; ++head) {
      rotate(op.query.as<float>()[t][head].data, cos_sin, Pairing::kHalfSplit);
    }
    std::vector<float> entry(2 * kv_heads * width);
    for (int64_t head = 0; head < kv_heads; ++head) {
      std::copy_n(op.key.as<float>()[t][head].data, width, &entry[head * width]);
      rotate(&entry[head * width], cos_sin, Pairing::kHalfSplit);
      std::copy_n(op.value.as<float>()[t][head].data, width, &entry[(kv_heads + head) * width]);
    }
    store(entry, Fp8Entry::gqa(kv_heads, width), op.cache, op.tokens[t].slot);
  }
}

void ReferenceOps::run(const GqaAttention& op) {
  const int64_t width = op.query.shape[2];
  const int64_t kv_heads = kv_heads_of(op.cache, width);
  const int64_t group = op.query.shape[1] / kv_heads;
  attend_in_place(
      op, Fp8Entry::gqa(kv_heads, width), [&](int64_t head) { return head / group * width; },
      kv_heads * width);
}

}  // namespace shoal::reference
