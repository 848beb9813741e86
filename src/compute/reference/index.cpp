#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "compute/ops/fp8_cache.h"
#include "compute/reference/reference_ops.h"

namespace shoal::reference {
namespace {

std::vector<float> hadamard(const std::vector<float>& in) {
  std::vector<float> out(in.size());
  for (size_t a = 0; a < in.size(); ++a) {
    for (size_t b = 0; b < in.size(); ++b) out[a] += std::popcount(a & b) % 2 == 0 ? in[b] : -in[b];
    out[a] /= std::sqrt(static_cast<float>(in.size()));
  }
  return out;
}

// Writes row `row` of a dense array, and returns its scale.
float encode(const std::vector<float>& values, const Activations<3>& array, int64_t row) {
  const int64_t first = row * array.shape[2];
  if (array.type == DType::kFp8) return quantize(values, array.as<Fp8>().data + first);
  std::ranges::copy(values, array.as<float>().data + first);
  return 1;
}

std::vector<float> codes_of(const ConstActivations<3>& array, int64_t first_row, int64_t rows) {
  std::vector<float> codes(rows * array.shape[2]);
  for (int64_t i = 0; i < std::ssize(codes); ++i) {
    codes[i] = load_as_float(array.type, array.data, first_row * array.shape[2] + i);
  }
  return codes;
}

std::vector<float> scores_of(const IndexSelect& op, int64_t token, const PageId* pages,
                             int64_t keys) {
  const auto [tokens, heads, width] = op.query_codes.shape;
  const std::vector<float> query = codes_of(op.query_codes, token * heads, heads);
  std::vector<float> scores(keys);
  for (int64_t j = 0; j < keys; ++j) {
    const int64_t slot = slot_of(pages, op.cache.keys.shape[1], j);
    const std::vector<float> key = codes_of(op.cache.keys, slot, 1);
    for (int64_t head = 0; head < heads; ++head) {
      const float match = dot(&query[head * width], key.data(), width);
      scores[j] += op.head_weights[token][head] * std::max(match, 0.0F);
    }
    scores[j] *= op.cache.scales.data[slot];
    if (std::isnan(scores[j])) scores[j] = 0;  // Sorting needs an order.
  }
  return scores;
}

}  // namespace

void store(const std::vector<float>& key, const IndexCache& cache, int64_t slot) {
  cache.scales.data[slot] = encode(hadamard(key), cache.keys, slot);
}

void ReferenceOps::run(const IndexStore& op) {
  const auto [tokens, heads, width] = op.query.shape;
  for (int64_t t = 0; t < tokens; ++t) {
    const auto rotated = [&](std::vector<float> values) {
      rotate(&values[op.first_rotated], op.rope[op.tokens[t].position], op.pairing);
      return values;
    };
    for (int64_t head = 0; head < heads; ++head) {
      const float* query = op.query.as<float>()[t][head].data;
      op.head_weights[t][head] *=
          encode(hadamard(rotated({query, query + width})), op.query_codes, t * heads + head);
    }
    if (op.key.data == nullptr) continue;
    store(rotated(layer_norm(op.key.as<float>()[t].data, op.gain, op.bias, op.epsilon)), op.cache,
          op.tokens[t].slot);
  }
}

void ReferenceOps::run(const IndexSelect& op) {
  for (int64_t s = 0; s < op.sequences.rows.shape[0]; ++s) {
    const Sequence& sequence = op.sequences.rows[s];
    for (int64_t t = 0; t < sequence.tokens && sequence.length > 0; ++t) {
      const int64_t token = sequence.first_token + t;
      const int64_t keys = (sequence.length - sequence.tokens + t + 1) / op.ratio;
      std::vector<int32_t> best =
          rank_descending(scores_of(op, token, &op.sequences.pages[sequence.first_page], keys));
      best.resize(std::min(keys, op.selected.shape[1]));
      std::ranges::sort(best);
      std::ranges::copy(best, op.selected[token].data);
    }
  }
}

}  // namespace shoal::reference
