#include <algorithm>
#include <cmath>

#include "compute/reference/reference_ops.h"

namespace shoal::reference {
namespace {

constexpr float kUnitEpsilon = 1e-6F;

int64_t index_of(PageId id) { return static_cast<int64_t>(id); }

void scale_to_length(View<const float, 1> in, float length, float* out) {
  const float scale = length / std::sqrt(dot(in.data, in.data, in.shape[0]) + kUnitEpsilon);
  for (int64_t i = 0; i < in.shape[0]; ++i) out[i] = in[i] * scale;
}

// One head's state, a position at a time. An entry is [key; u; a], as in the log.
class Recurrence {
 public:
  Recurrence(const DeltaRule& op, int64_t head)
      : op_(op),
        head_(head),
        key_head_(head * op.key.shape[1] / op.value.shape[1]),
        keys_(op.key.shape[2]),
        values_(op.value.shape[2]),
        state_(keys_ * values_) {}

  void load(View<float, 3> states, PageId id) {
    std::copy_n(states[index_of(id)][head_].data, state_.size(), state_.begin());
  }
  void save(View<float, 3> states, PageId id) const {
    std::ranges::copy(state_, states[index_of(id)][head_].data);
  }

  void replay(const float* entry) {
    decay(entry);
    correct(entry);
  }

  // Takes in token `row`, and writes its entry and its output.
  void advance(int64_t row, float* entry) {
    scale_to_length(op_.key.as<float>()[row][key_head_], 1, entry);
    const float rate = std::exp(op_.log_rates[head_]);
    const int64_t decays = op_.decays.shape[2];
    for (int64_t c = 0; c < decays; ++c) {
      const float x = op_.decays[row][head_][c] + op_.bias[head_ * decays + c];
      entry[keys_ + values_ + c] = std::exp(
          op_.lower_bound < 0 ? op_.lower_bound * sigmoid(rate * x) : -rate * log_add_exp(x, 0));
    }
    decay(entry);
    float* u = entry + keys_;
    read(entry, u);
    const float strength = sigmoid(op_.strengths[row][head_]);
    for (int64_t j = 0; j < values_; ++j)
      u[j] = strength * (op_.value.as<float>()[row][head_][j] - u[j]);
    correct(entry);

    std::vector<float> query(keys_);
    scale_to_length(op_.query.as<float>()[row][key_head_], 1 / std::sqrt(static_cast<float>(keys_)),
                    query.data());
    read(query.data(), op_.out.as<float>()[row][head_].data);
  }

 private:
  void decay(const float* entry) {
    for (int64_t i = 0; i < keys_; ++i) {
      const float kept = entry[keys_ + values_ + i % op_.decays.shape[2]];
      for (int64_t j = 0; j < values_; ++j) state_[i * values_ + j] *= kept;
    }
  }
  void correct(const float* entry) {
    for (int64_t i = 0; i < keys_; ++i) {
      for (int64_t j = 0; j < values_; ++j) state_[i * values_ + j] += entry[i] * entry[keys_ + j];
    }
  }
  void read(const float* key, float* out) const {
    std::fill_n(out, values_, 0.0F);
    for (int64_t i = 0; i < keys_; ++i) {
      for (int64_t j = 0; j < values_; ++j) out[j] += key[i] * state_[i * values_ + j];
    }
  }

  const DeltaRule& op_;
  int64_t head_;
  int64_t key_head_;
  int64_t keys_;
  int64_t values_;
  std::vector<float> state_;
};

void run_head(const DeltaRule& op, const Sequence& sequence, int64_t head) {
  const StateSpan& span = sequence.state;
  const int64_t first = sequence.length - sequence.tokens;
  Recurrence state(op, head);
  if (span.checkpoint != kReservedPage) {
    state.load(op.checkpoints, span.checkpoint);
  } else if (span.from > 0) {
    state.load(op.slots, span.slot);
  }
  if (span.to == span.from && span.to > 0) state.save(op.slots, span.slot);
  std::vector<float> passing(op.log_width());
  for (int64_t position = span.from; position < sequence.length; ++position) {
    float* logged =
        &op.logs[index_of(span.slot)][position % kLoggedPositions][head * op.log_width()];
    if (position < first) {
      state.replay(logged);
    } else {
      state.advance(sequence.first_token + position - first,
                    position >= span.to ? logged : passing.data());
      const PageId checkpoint = op.sequences.checkpoint_after(sequence, position);
      if (checkpoint != kReservedPage) state.save(op.checkpoints, checkpoint);
    }
    if (position + 1 == span.to) state.save(op.slots, span.slot);
  }
}

void convolve(const ShortConv& op, const Sequence& sequence) {
  const int64_t channels = op.in.shape[1];
  const int64_t first = sequence.length - sequence.tokens;
  const auto recent = [&](int64_t position) {
    return op.slots[index_of(sequence.state.slot)][position % kRecentInputs].data;
  };
  // Each is among the last kConvTaps - 1 positions before `end`.
  const auto saved = [&](PageId checkpoint, int64_t end, int64_t position) {
    return op.checkpoints[index_of(checkpoint)][position - end + kConvTaps - 1].data;
  };
  if (const PageId checkpoint = sequence.state.checkpoint; checkpoint != kReservedPage) {
    for (int64_t p = first - kConvTaps + 1; p < first; ++p)
      std::copy_n(saved(checkpoint, first, p), channels, recent(p));
  }
  for (int64_t position = first; position < sequence.length; ++position) {
    const int64_t row = sequence.first_token + position - first;
    std::copy_n(op.in.as<float>()[row].data, channels, recent(position));
    for (int64_t c = 0; c < channels; ++c) {
      float sum = 0;
      for (int64_t back = std::min(position, kConvTaps - 1); back >= 0; --back)
        sum += op.weight[kConvTaps - 1 - back][c] * recent(position - back)[c];
      op.out.as<float>()[row][c] = sum * sigmoid(sum);
    }
    const PageId checkpoint = op.sequences.checkpoint_after(sequence, position);
    if (checkpoint == kReservedPage) continue;
    for (int64_t p = position - kConvTaps + 2; p <= position; ++p)
      std::copy_n(recent(p), channels, saved(checkpoint, position + 1, p));
  }
}

}  // namespace

void ReferenceOps::run(const ShortConv& op) {
  for (int64_t s = 0; s < op.sequences.rows.shape[0]; ++s) {
    const Sequence& sequence = op.sequences.rows[s];
    for (int64_t t = 0; t < sequence.tokens; ++t)
      std::fill_n(op.out.as<float>()[sequence.first_token + t].data, op.out.shape[1], 0.0F);
    if (sequence.length > 0) convolve(op, sequence);
  }
}

void ReferenceOps::run(const DeltaRule& op) {
  for (int64_t s = 0; s < op.sequences.rows.shape[0]; ++s) {
    const Sequence& sequence = op.sequences.rows[s];
    for (int64_t head = 0; head < op.out.shape[1]; ++head) {
      for (int64_t t = 0; t < sequence.tokens; ++t)
        std::fill_n(op.out.as<float>()[sequence.first_token + t][head].data, op.out.shape[2], 0.0F);
      if (sequence.length > 0) run_head(op, sequence, head);
    }
  }
}

}  // namespace shoal::reference
