// Pooling. A channel's recurrence needs no other channel, so threads first share the channels, and
// then the entries that were completed.

#include <algorithm>
#include <array>

#include "base/error.h"
#include "compute/cpu/entries.h"

namespace shoal::cpu {
namespace {

constexpr int64_t kMostSeries = 2;
constexpr int64_t kPooledChannels = 128;  // Of each series, in one task.

// Takes some channels through a sequence's tokens. A group's means go to its last token's row of
// the scratch.
void advance_channels(const Context& context, const PoolKeys& op, const Sequence& sequence,
                      int64_t first_channel) {
  const int64_t width = op.gain.shape[0];
  const int64_t count = std::min(kPooledChannels, width - first_channel);
  const int64_t series = op.series();
  const int64_t ratio = op.ratio();
  const int64_t page_size = op.page_size();
  // As in a state: each series' means, then each one's logarithms.
  std::array<std::array<float, kPooledChannels>, 2 * kMostSeries> parts;
  const auto kept = [&](int64_t position, int64_t part) {
    return op.state_after(sequence, position) + part * width + first_channel;
  };

  const View<const float, 2> values =
      op.norm_bias.data != nullptr ? context.scratch.pooled : op.values;
  const int64_t first = sequence.length - sequence.tokens;
  for (int64_t part = 0; op.continues(first) && part < 2 * series; ++part) {
    std::copy_n(kept(first - 1, part), count, parts[part].data());
  }
  for (int64_t position = first; position < sequence.length; ++position) {
    const int64_t row = sequence.first_token + position - first;
    const int64_t place = position % ratio;
    for (int64_t s = series - 1; s >= 0; --s) {
      const int64_t channel = s * width + first_channel;
      float* means = parts[s].data();
      float* logs = parts[series + s].data();
      std::array<float, kPooledChannels> gates;
      context.kernels.blend(&op.gates[row][channel], 1, &op.bias[place][channel], 1, count,
                            gates.data());
      if (place == 0 && (s == 0 || position == 0)) {
        std::copy_n(&values[row][channel], count, means);
        std::copy_n(gates.data(), count, logs);
        continue;
      }
      if (place == 0) {
        std::copy_n(parts[s - 1].data(), count, means);
        std::copy_n(parts[series + s - 1].data(), count, logs);
      }
      context.kernels.add_to_means(&values[row][channel], gates.data(), count, means, logs);
    }
    if (std::min(sequence.length - position, page_size - position % page_size) <= kKeptStates) {
      for (int64_t part = 0; part < 2 * series; ++part) {
        std::copy_n(parts[part].data(), count, kept(position, part));
      }
    }
    if (place == ratio - 1) {
      std::copy_n(parts[series - 1].data(), count, &context.scratch.pooled[row][first_channel]);
    }
  }
}

void store_group(const Context& context, const PoolKeys& op, const Sequence& sequence,
                 int64_t group) {
  const int64_t width = op.gain.shape[0];
  const int64_t after = sequence.length - (group + 1) * op.ratio();
  const int64_t row = sequence.first_token + sequence.tokens - 1 - after;
  float* entry = context.scratch.pooled[row].data;
  if (op.norm_bias.data == nullptr)
    context.kernels.rms_norm(entry, op.gain.data, op.epsilon, width, entry);
  if (op.unrotated.data != nullptr) std::copy_n(entry, width, op.unrotated.as<float>()[row].data);
  rotate_last(entry, width, op.rope[group * op.ratio()]);
  const int64_t slot =
      slot_of(&op.sequences.pages[sequence.first_page], op.page_size() / op.ratio(), group);
  if (op.is_for_index()) return store(context.kernels, entry, op.index, slot);
  store(context.kernels, entry, window_entry(width, op.rope), op.cache, slot);
}

}  // namespace

void CpuOps::run(const PoolKeys& op) {
  const std::span<const Sequence> sequences(op.sequences.rows.data, op.sequences.rows.shape[0]);
  const int64_t tokens = op.values.shape[0];
  const int64_t width = op.gain.shape[0];
  SHOAL_CHECK(tokens <= context_.scratch.pooled.shape[0] && op.series() <= kMostSeries,
              "{} tokens of {} series exceed the reserved workload", tokens, op.series());
  if (sequences.empty()) return;
  for (int64_t t = 0; op.unrotated.data != nullptr && t < tokens; ++t)
    std::fill_n(op.unrotated.as<float>()[t].data, width, 0.0F);
  if (op.norm_bias.data != nullptr) {
    context_.pool.for_each_row(tokens, width, [&](int64_t t, int /*worker*/) {
      layer_norm(context_.kernels, op.values[t].data, op.gain, op.norm_bias.data, op.epsilon,
                 context_.scratch.pooled[t].data);
    });
  }

  constexpr int64_t kCost = 8;  // Of an exp() and a log(), in light passes over a value.
  const int64_t blocks = ceil_div(width, kPooledChannels);
  const int64_t work = tokens / std::ssize(sequences) * op.series() * kPooledChannels * kCost;
  context_.pool.for_each_row(
      std::ssize(sequences) * blocks, work, [&](int64_t index, int /*worker*/) {
        const Sequence& sequence = sequences[index / blocks];
        if (sequence.length > 0)
          advance_channels(context_, op, sequence, index % blocks * kPooledChannels);
      });
  for (const Sequence& sequence : sequences) {
    if (sequence.length == 0) continue;
    const int64_t first = (sequence.length - sequence.tokens) / op.ratio();
    context_.pool.for_each_row(
        sequence.length / op.ratio() - first, width,
        [&](int64_t index, int /*worker*/) { store_group(context_, op, sequence, first + index); });
  }
}

}  // namespace shoal::cpu
