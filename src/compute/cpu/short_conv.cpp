// A task convolves some channels of one token. A sequence's first also takes the others that read
// its slot, and then refills the slot.

#include <algorithm>
#include <array>

#include "compute/cpu/cpu_ops.h"

namespace shoal::cpu {
namespace {

constexpr int64_t kConvChannels = 1024;
constexpr int64_t kEarlierTaps = kConvTaps - 1;
constexpr std::array<float, kConvChannels> kNoInput{};

class Convolution {
 public:
  Convolution(const ShortConv& op, const Sequence& sequence, int64_t channel)
      : op_(op), sequence_(sequence), channel_(channel) {}

  void run(const Kernels& kernels, int64_t row) const {
    if (sequence_.length == 0) {
      std::fill_n(&op_.out.as<float>()[row][channel_], count_, 0.0F);
      return;
    }
    const int64_t position = first_ + row - sequence_.first_token;
    if (position >= first_ + kEarlierTaps) convolve(kernels, position);
    if (position > first_) return;

    const int64_t length = sequence_.length;
    if (const PageId start = sequence_.state.checkpoint; start != kReservedPage) {
      for (int64_t i = 0; i < kEarlierTaps; ++i)
        std::copy_n(saved(start, i), count_, recent(first_ - kEarlierTaps + i));
    }
    for (int64_t p = first_; p < std::min(first_ + kEarlierTaps, length); ++p) convolve(kernels, p);
    for (int64_t p = std::max(first_, length - kRecentInputs); p < length; ++p)
      std::copy_n(input(p), count_, recent(p));
  }

 private:
  void convolve(const Kernels& kernels, int64_t position) const {
    std::array<const float*, kConvTaps> inputs;
    for (int64_t tap = 0; tap < kConvTaps; ++tap)
      inputs[tap] = input(position - kEarlierTaps + tap);
    kernels.convolve(inputs, op_.weight.slice(1, channel_, count_),
                     &op_.out.as<float>()[row_of(position)][channel_]);
    const PageId checkpoint = op_.sequences.checkpoint_after(sequence_, position);
    for (int64_t i = 0; checkpoint != kReservedPage && i < kEarlierTaps; ++i)
      std::copy_n(inputs[i + 1], count_, saved(checkpoint, i));
  }

  int64_t row_of(int64_t position) const { return sequence_.first_token + position - first_; }
  const float* input(int64_t position) const {
    if (position >= first_) return &op_.in.as<float>()[row_of(position)][channel_];
    return position >= 0 ? recent(position) : kNoInput.data();
  }
  float* recent(int64_t position) const {
    return &op_.slots[static_cast<int64_t>(sequence_.state.slot)][position % kRecentInputs]
                     [channel_];
  }
  float* saved(PageId checkpoint, int64_t index) const {
    return &op_.checkpoints[static_cast<int64_t>(checkpoint)][index][channel_];
  }

  const ShortConv& op_;
  const Sequence& sequence_;
  int64_t channel_;
  int64_t count_ = std::min(kConvChannels, op_.in.shape[1] - channel_);
  int64_t first_ = sequence_.length - sequence_.tokens;
};

}  // namespace

void CpuOps::run(const ShortConv& op) {
  const std::span<const Sequence> sequences(op.sequences.rows.data, op.sequences.rows.shape[0]);
  const auto [tokens, channels] = op.in.shape;
  const int64_t parts = ceil_div(channels, kConvChannels);
  context_.pool.for_each_row(
      tokens * parts, 2 * kConvTaps * std::min(channels, kConvChannels),
      [&](int64_t index, int /*worker*/) {
        const int64_t row = index / parts;
        const Sequence& sequence = *std::ranges::partition_point(sequences, [&](const Sequence& s) {
          return s.tokens > 0 && s.first_token + s.tokens <= row;
        });
        Convolution(op, sequence, index % parts * kConvChannels).run(context_.kernels, row);
      });
}

}  // namespace shoal::cpu
