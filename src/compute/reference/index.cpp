#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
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

// The indices of as many of the best as fit, rising.
void write_best(std::span<const float> scores, View<int32_t, 1> out) {
  std::vector<int32_t> best = rank_descending(scores);
  best.resize(std::min(std::ssize(scores), out.shape[0]));
  std::ranges::sort(best);
  std::ranges::copy(best, out.data);
}

void make_shortlist(const Shortlist& list, int64_t token, std::span<float> scores) {
  std::vector<float> best(ceil_div(std::ssize(scores), list.block_keys), -INFINITY);
  for (int64_t j = 0; j < std::ssize(scores); ++j)
    best[j / list.block_keys] = std::max(best[j / list.block_keys], scores[j]);
  if (!best.empty()) best.back() = INFINITY;
  write_best(best, list.blocks[token]);
}

void follow_shortlist(const Shortlist& list, int64_t token, std::span<float> scores) {
  const int64_t count =
      std::min(ceil_div(std::ssize(scores), list.block_keys), list.blocks.shape[1]);
  const std::span listed(list.blocks[token].data, count);
  for (int64_t j = 0; j < std::ssize(scores); ++j) {
    if (!std::ranges::binary_search(listed, j / list.block_keys)) scores[j] = -INFINITY;
  }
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
      std::vector<float> scores =
          scores_of(op, token, &op.sequences.pages[sequence.first_page], keys);
      if (op.shortlist.blocks.data != nullptr)
        (op.shortlist.is_made ? make_shortlist : follow_shortlist)(op.shortlist, token, scores);
      write_best(scores, op.selected[token]);
    }
  }
}

}  // namespace shoal::reference
