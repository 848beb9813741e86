#include <algorithm>
#include <cmath>

#include "compute/reference/reference_ops.h"

namespace shoal::reference {
namespace {

Fp8Entry window_entry(int64_t width, const RopeTable& rope) {
  return Fp8Entry::mla(width - rope.shape[1], rope.shape[1]);
}

void rotate_last(std::span<float> values, View<const float, 1> cos_sin) {
  rotate(values.last(cos_sin.shape[0]).data(), cos_sin, Pairing::kInterleaved);
}

void rotate_back(std::span<float> values, View<const float, 1> cos_sin) {
  std::vector<float> back(cos_sin.data, cos_sin.data + cos_sin.shape[0]);
  for (size_t i = back.size() / 2; i < back.size(); ++i) back[i] = -back[i];
  rotate_last(values, {back.data(), cos_sin.shape});
}

// Takes token `row`, which is at `position`, into a state of PoolKeys.
void advance(const PoolKeys& op, int64_t row, int64_t position, std::vector<float>& state) {
  const int64_t width = op.gain.shape[0];
  const int64_t channels = op.bias.shape[1];
  float* means = state.data();
  float* log_weights = means + channels;
  const bool starts_group = position % op.ratio() == 0;
  const float* given = op.values[row].data;
  const std::vector<float> values = op.norm_bias.data == nullptr
                                        ? std::vector(given, given + channels)
                                        : layer_norm(given, op.gain, op.norm_bias, op.epsilon);
  for (int64_t c = channels - 1; c >= 0; --c) {
    const float value = values[c];
    const float gate = op.gates[row][c] + op.bias[position % op.ratio()][c];
    if (starts_group && (c < width || position == 0)) {
      means[c] = value;
      log_weights[c] = gate;
      continue;
    }
    const int64_t from = starts_group ? c - width : c;
    const float mean = means[from];
    const float log_weight = log_weights[from];
    means[c] = mean + sigmoid(gate - log_weight) * (value - mean);
    log_weights[c] = log_add_exp(log_weight, gate);
  }
}

void store_group(const PoolKeys& op, const PageId* pages, int64_t row, int64_t group,
                 const std::vector<float>& state) {
  const int64_t width = op.gain.shape[0];
  const float* means = &state[(op.series() - 1) * width];
  std::vector<float> entry(means, means + width);
  if (op.norm_bias.data == nullptr) rms_norm(means, op.gain, op.epsilon, entry.data());
  if (op.unrotated.data != nullptr) std::ranges::copy(entry, op.unrotated.as<float>()[row].data);
  rotate_last(entry, op.rope[group * op.ratio()]);
  const int64_t slot = slot_of(pages, op.page_size() / op.ratio(), group);
  if (op.is_for_index()) return store(entry, op.index, slot);
  store(entry, window_entry(width, op.rope), op.cache, slot);
}

// [keys, width]: what token `row` reads.
std::vector<float> visible_entries(const WindowAttention& op, const Sequence& sequence, int64_t row,
                                   int64_t position) {
  const int64_t width = op.query.shape[2];
  std::vector<float> entries;
  const auto add = [&](const KvLayer& cache, View<const PageId, 1> pages, int64_t index) {
    entries.resize(entries.size() + width);
    load(window_entry(width, op.rope), cache,
         slot_of(&pages[sequence.first_page], cache.shape[1], index), &*(entries.end() - width));
  };
  for (int64_t j = std::max<int64_t>(position + 1 - op.window_tokens, 0); j <= position; ++j) {
    add(op.window, op.sequences.window_pages, j);
  }
  for (int64_t j = 0; j < op.pooled_entries(position); ++j) {
    add(op.pooled, op.sequences.pages, op.selected.data != nullptr ? op.selected[row][j] : j);
  }
  return entries;
}

}  // namespace

void ReferenceOps::run(const WindowStore& op) {
  const auto query = op.query.as<float>();
  const int64_t width = query.shape[2];
  const std::vector<float> ones(width, 1);
  for (int64_t t = 0; t < op.tokens.shape[0]; ++t) {
    const auto cos_sin = op.rope[op.tokens[t].position];
    for (int64_t head = 0; head < query.shape[1]; ++head) {
      float* values = query[t][head].data;
      if (op.norms_query) rms_norm(values, {ones.data(), {width}}, op.epsilon, values);
      rotate_last({values, values + width}, cos_sin);
    }
    std::vector<float> entry(width);
    rms_norm(op.key.as<float>()[t].data, op.gain, op.epsilon, entry.data());
    rotate_last(entry, cos_sin);
    store(entry, window_entry(width, op.rope), op.window, op.tokens[t].window_slot);
  }
}

void ReferenceOps::run(const PoolKeys& op) {
  for (int64_t t = 0; op.unrotated.data != nullptr && t < op.unrotated.shape[0]; ++t)
    std::fill_n(op.unrotated.as<float>()[t].data, op.unrotated.shape[1], 0.0F);
  for (int64_t s = 0; s < op.sequences.rows.shape[0]; ++s) {
    const Sequence& sequence = op.sequences.rows[s];
    if (sequence.length == 0) continue;
    const int64_t first = sequence.length - sequence.tokens;
    std::vector<float> state(op.states.shape[2]);
    if (op.continues(first))
      std::copy_n(op.state_after(sequence, first - 1), state.size(), state.begin());
    for (int64_t position = first; position < sequence.length; ++position) {
      advance(op, sequence.first_token + position - first, position, state);
      std::ranges::copy(state, op.state_after(sequence, position));
      if ((position + 1) % op.ratio() != 0) continue;
      store_group(op, &op.sequences.pages[sequence.first_page],
                  sequence.first_token + position - first, position / op.ratio(), state);
    }
  }
}

void ReferenceOps::run(const WindowAttention& op) {
  const auto [tokens, heads, width] = op.query.shape;
  for (int64_t s = 0; s < op.sequences.rows.shape[0]; ++s) {
    const Sequence& sequence = op.sequences.rows[s];
    for (int64_t t = 0; t < sequence.tokens; ++t) {
      const int64_t row = sequence.first_token + t;
      const auto out = op.out.as<float>()[row];
      for (int64_t head = 0; head < heads; ++head) std::fill_n(out[head].data, width, 0.0F);
      if (sequence.length == 0) continue;
      const int64_t position = sequence.length - sequence.tokens + t;
      const std::vector<float> entries = visible_entries(op, sequence, row, position);
      const int64_t keys = std::ssize(entries) / width;
      for (int64_t head = 0; head < heads; ++head) {
        const float* query = op.query.as<float>()[row][head].data;
        std::vector<float> weights(keys + 1, op.sinks[head]);
        for (int64_t j = 0; j < keys; ++j) {
          weights[j] = op.softmax_scale * dot(query, &entries[j * width], width);
        }
        softmax(weights);
        for (int64_t j = 0; j < keys; ++j) {
          for (int64_t i = 0; i < width; ++i) out[head][i] += weights[j] * entries[j * width + i];
        }
        rotate_back({out[head].data, out[head].data + width},
                    op.rope[op.tokens.data != nullptr ? op.tokens[row].position : position]);
      }
    }
  }
}

}  // namespace shoal::reference
