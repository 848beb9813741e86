#include <algorithm>
#include <cmath>

#include "compute/conformance/scenarios.h"

namespace shoal::conformance {
namespace {

// An array of states on the host, which is NaN until it is seeded.
struct HostStates {
  explicit HostStates(const Shape<3>& sizes)
      : shape(sizes), values(Extents<3>::dense(sizes).elements(), kNan) {}

  View<float, 2> operator[](PageId id) {
    return View<float, 3>(values.data(), shape)[static_cast<int64_t>(id)];
  }
  View<float, 3> place(Rig& rig) const { return rig.floats<3>(shape, values, Strides::kDense); }

  Shape<3> shape;
  std::vector<float> values;
};

template <int Rank>
void seed(Random& random, View<float, Rank> dense, float spread) {
  std::generate_n(dense.data, dense.elements(), [&] { return spread * random.normal(); });
}

std::vector<float> columns_of(std::span<const float> rows, int64_t width, int64_t first,
                              int64_t count) {
  std::vector<float> values;
  for (int64_t row = 0; row < std::ssize(rows) / width; ++row)
    std::ranges::copy(rows.subspan(row * width + first, count), std::back_inserter(values));
  return values;
}

std::vector<float> decay_biases(const Recurrence& layer, Random& random) {
  std::vector<float> biases = random.normals(layer.heads * layer.decays(), 0.5F, -3);
  for (int64_t i = 0; layer.extreme && i < std::ssize(biases); ++i) {
    const int64_t head = i / layer.decays();
    if (head == 1) biases[i] = -20;
    if (head % 2 == 0) biases[i] = head == 2 && i % 2 == 1 ? -100 : 100;
  }
  return biases;
}

// One position of a log, as the op might have left it.
void seed_entries(const Recurrence& layer, Random& random, std::span<const float> biases,
                  float* entry) {
  const float least = layer.lower_bound < 0 ? std::exp(layer.lower_bound) : 0;
  std::vector<float> key;
  for (int64_t head = 0; head < layer.heads; ++head) {
    if (head % (layer.heads / layer.key_heads) == 0)
      key = random.normals(layer.key_width, 1 / std::sqrt(static_cast<float>(layer.key_width)));
    entry = std::ranges::copy(key, entry).out;
    entry = std::ranges::copy(random.normals(layer.value_width, 0.5F), entry).out;
    for (const float bias : biases.subspan(head * layer.decays(), layer.decays()))
      *entry++ = std::max(least, std::exp(-std::exp(bias + random.normal())));
  }
}

// A token's output is small where its query misses the keys, and its error is not. So a row here is
// all that one head gave.
Result by_head(Result out, int64_t heads) {
  std::vector<float> values;
  for (int64_t head = 0; head < heads; ++head) {
    std::ranges::copy(columns_of(out.values, heads * out.width, head * out.width, out.width),
                      std::back_inserter(values));
  }
  out.width = std::ssize(values) / heads;
  out.values = std::move(values);
  return out;
}

Result padding_of(const Result& out, const Batch& batch) {
  Result padding{"padding", {0}};
  const int64_t width = std::ssize(out.values) / batch.rows();
  for (int64_t row = 0; row < batch.rows(); ++row) {
    if (batch.tokens[row].is_padding())
      std::copy_n(&out.values[row * width], width, std::back_inserter(padding.values));
  }
  return padding;
}

}  // namespace

Workload Recurrence::workload(const Batch& batch) const {
  Workload workload = batch.workload();
  workload.delta = {*this};
  return workload;
}

std::vector<float> Recurrence::random_inputs(Random& random, const Batch& batch) const {
  std::vector<float> inputs = batch.random_rows(random, input_width());
  const View<float, 2> rows(inputs.data(), {batch.rows(), input_width()});
  const int64_t keys_end = 2 * key_heads * key_width;
  for (int64_t row = 0; extreme && row < batch.rows(); ++row) {
    for (int64_t i = keys_end - key_width; i < keys_end; ++i) rows[row][i] += 2;
  }
  // So short a query and key that the epsilon shows.
  for (int64_t i = 0; i < keys_end; ++i) rows[0][i] *= 1e-4F;
  if (const Sequence& last = batch.sequences.back(); last.first_token > 0 && last.length > 0)
    rows[last.first_token][keys_end] = kNan;
  return inputs;
}

void Recurrence::feed(Rig& rig, std::span<const float> inputs, ShortConv& op) const {
  const Shape<2> shape{std::ssize(inputs) / input_width(), channels()};
  op.in = rig.activations<2>(shape, columns_of(inputs, input_width(), 0, channels()));
  op.out = rig.activations<2>(shape);
}

void Recurrence::feed(Rig& rig, std::span<const float> inputs, DeltaRule& op) const {
  const int64_t rows = std::ssize(inputs) / input_width();
  int64_t taken = 0;
  const auto next = [&](int64_t count) {
    return columns_of(inputs, input_width(), std::exchange(taken, taken + count), count);
  };
  op.query = rig.activations<3>({rows, key_heads, key_width}, next(key_heads * key_width));
  op.key = rig.activations<3>({rows, key_heads, key_width}, next(key_heads * key_width));
  op.value = rig.activations<3>({rows, heads, value_width}, next(heads * value_width));
  op.decays = rig.floats<3>({rows, heads, decays()}, next(heads * decays()));
  op.strengths = rig.floats<2>({rows, heads}, next(heads));
  op.out = rig.activations<3>({rows, heads, value_width});
}

ShortConv Recurrence::place_conv(Rig& rig, const StateBatch& batch) const {
  Random random(1);
  const std::vector<float> weights = random.normals(kConvTaps * channels(), 0.5F);
  HostStates slots({batch.state_slots, kRecentInputs, channels()});
  HostStates checkpoints({batch.checkpoints, kConvTaps - 1, channels()});
  for (const auto& [first_token, tokens, length, first_page, span] : batch.sequences) {
    if (span.checkpoint != kReservedPage) {
      seed(random, checkpoints[span.checkpoint], 1);
      continue;
    }
    for (int64_t p = std::max<int64_t>(length - tokens - kRecentInputs, 0); p < length - tokens;
         ++p)
      seed(random, slots[span.slot][p % kRecentInputs], 1);
  }
  ShortConv op{.weight = rig.floats<2>({kConvTaps, channels()}, weights, Strides::kDense),
               .sequences = batch.place_with_state(rig),
               .slots = slots.place(rig),
               .checkpoints = checkpoints.place(rig)};
  feed(rig, random_inputs(random, batch), op);
  return op;
}

DeltaRule Recurrence::place_rule(Rig& rig, const StateBatch& batch) const {
  constexpr float kStateSpread = 0.2F;  // That of some dozens of tokens.
  Random random(2);
  const std::vector<float> biases = decay_biases(*this, random);
  const std::vector<float> log_rates = random.normals(heads, 0.3F);
  HostStates slots({batch.state_slots, heads, key_width * value_width});
  HostStates logs({batch.state_slots, kLoggedPositions, heads * log_width()});
  HostStates checkpoints({batch.checkpoints, heads, key_width * value_width});
  for (const auto& [first_token, tokens, length, first_page, span] : batch.sequences) {
    if (span.from > 0) {
      seed(random,
           span.checkpoint != kReservedPage ? checkpoints[span.checkpoint] : slots[span.slot],
           kStateSpread);
    }
    for (int64_t p = span.from; p < length - tokens; ++p)
      seed_entries(*this, random, biases, logs[span.slot][p % kLoggedPositions].data);
  }
  DeltaRule op{.bias = rig.list(biases),
               .log_rates = rig.list(log_rates),
               .lower_bound = lower_bound,
               .sequences = batch.place_with_state(rig),
               .slots = slots.place(rig),
               .logs = logs.place(rig),
               .checkpoints = checkpoints.place(rig)};
  feed(rig, random_inputs(random, batch), op);
  return op;
}

Results Recurrence::convolve(Rig& rig, const StateBatch& batch) const {
  const ShortConv op = place_conv(rig, batch);
  rig.run(op);
  // exp()'s argument is rounded, and may be as large as 8.
  return {rig.read("out", op.out, summing(kConvTaps) + 8 * 8 * summing(1)),
          rig.read("slots", op.slots), rig.read("checkpoints", op.checkpoints)};
}

Results Recurrence::advance(Rig& rig, const StateBatch& batch) const {
  const DeltaRule op = place_rule(rig, batch);
  rig.run(op);
  // The matrix form chains five products: the keys' with each other and with the state, the solve
  // for u, the update, and the query's. The rule shrinks old errors, but each token rounds a decay.
  const double variance = 5 * rig.precision().fp32_gemm(key_width + kStateBlock) +
                          summing(op.sequences.max_tokens + kLoggedPositions);
  const Result out = rig.read("out", op.out, variance);
  Result slots = rig.read("slots", op.slots, variance);
  std::vector<float> logs = rig.read("logs", op.logs).values;
  // What a sequence need not leave in its own slot is arbitrary.
  for (const Sequence& sequence : batch.sequences) {
    if (sequence.length == 0) continue;
    const auto slot = static_cast<int64_t>(sequence.state.slot);
    if (sequence.state.to == 0)
      std::fill_n(&slots.values[slot * op.slots.stride[0]], op.slots.stride[0], kNan);
    for (int64_t p = sequence.length; p < sequence.state.to + kLoggedPositions; ++p) {
      std::fill_n(View<float, 3>(logs.data(), op.logs)[slot][p % kLoggedPositions].data,
                  op.logs.shape[2], kNan);
    }
  }
  const auto logged = [&](const char* name, int64_t first, int64_t count, double of_part) {
    std::vector<float> values = columns_of(logs, log_width(), first, count);
    const int64_t all = std::ssize(values);
    return Result{name, std::move(values), all, DType::kF32, of_part};
  };
  return {by_head(out, heads),
          padding_of(out, batch),
          std::move(slots),
          rig.read("checkpoints", op.checkpoints, variance),
          logged("logged keys", 0, key_width, rig.precision().fp32_gemm(key_width)),
          logged("logged u", key_width, value_width, variance),
          logged("logged decays", key_width + value_width, decays(), 8 * 8 * summing(1))};
}

}  // namespace shoal::conformance
