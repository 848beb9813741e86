// Times DeltaRule's one form on the CPU against the plain rule, which takes a token at a time.
// Usage: delta_bench [THREADS]

#include <fmt/format.h>

#include <cmath>
#include <cstdlib>

#include "bench/single_step.h"
#include "bench/timing.h"
#include "compute/conformance/random_data.h"
#include "compute/cpu/cpu_device.h"
#include "compute/cpu/thread_pool.h"

namespace shoal::bench {
namespace {

constexpr int64_t kStateFloats = kHeadWidth * kHeadWidth;
constexpr int64_t kPrompt = 512;
constexpr int64_t kAllStateBytes = 256 * kMiB;  // Far more than any cache holds.
constexpr int64_t kPairs = 15;

// Layers of one shape. They take turns, so that each finds its states in memory, as in a model.
class Layers {
 public:
  Layers(const DeltaWorkload& shape, int64_t streams, int64_t count, int threads)
      : shape_(shape),
        streams_(streams),
        count_(count),
        device_(make_cpu_device({threads})),
        pool_(threads) {
    device_->reserve({.delta = {shape}});
    const int64_t slots = 1 + count_ * streams;
    const auto inputs = [&](int64_t heads, int64_t width, float spread, float mean = 0) {
      return filled<3>({kPrompt, heads, width}, spread, mean);
    };
    const float unit = 1 / std::sqrt(float{kHeadWidth});
    op_ = {.query = inputs(shape.key_heads, kHeadWidth, unit),
           .key = inputs(shape.key_heads, kHeadWidth, unit),
           .value = inputs(shape.heads, kHeadWidth, 1),
           .decays = inputs(shape.heads, shape.decays(), 1),
           .strengths = filled<2>({kPrompt, shape.heads}, 1),
           .bias = filled<1>({shape.heads * shape.decays()}, 0, -3),
           .log_rates = filled<1>({shape.heads}, 0),
           .lower_bound = shape.lower_bound,
           .sequences = {.page_size = INT32_MAX},
           .slots = filled<3>({slots, shape.heads, kStateFloats}, 0),
           .logs = filled<3>({slots, kLoggedPositions, shape.heads * shape.log_width()}, 0),
           .out = inputs(shape.heads, kHeadWidth, 0)};
    decays_ = inputs(shape.heads, kHeadWidth, 0.01F, 0.9F);
  }

  // Each takes `tokens` more of every stream through every layer.
  void run_blocks(int64_t tokens) {
    std::vector<Sequence> rows(streams_);
    DeltaRule op = op_;
    op.value = op.value.rows(0, streams_ * tokens);
    op.sequences.rows = {rows.data(), {streams_}};
    op.sequences.max_tokens = tokens;
    for (int64_t layer = 0; layer < count_; ++layer) {
      for (int64_t s = 0; s < streams_; ++s) {
        rows[s] = {static_cast<int32_t>(s * tokens),
                   static_cast<int32_t>(tokens),
                   static_cast<int32_t>(length_ + tokens),
                   0,
                   {.slot = static_cast<PageId>(slot_of(layer, s)),
                    .from = static_cast<int32_t>(settled_position(length_ - 1)),
                    .to = static_cast<int32_t>(settled_position(length_ + tokens - 1))}};
      }
      device_->ops().run(op);
    }
    length_ += tokens;
  }

  // Its norms and decays are given, which favours it.
  void run_steps(int64_t tokens) {
    for (int64_t layer = 0; layer < count_; ++layer) {
      pool_.for_each(streams_ * shape_.heads, [&](int64_t index, int /*worker*/) {
        const int64_t s = index / shape_.heads;
        const int64_t head = index % shape_.heads;
        const int64_t key_head = head * shape_.key_heads / shape_.heads;
        for (int64_t t = s * tokens; t < (s + 1) * tokens; ++t) {
          SingleStep{op_.query.as<float>()[t][key_head].data,
                     op_.key.as<float>()[t][key_head].data,
                     op_.value.as<float>()[t][head].data,
                     decays_[t][head].data,
                     0.5F,
                     op_.slots[slot_of(layer, s)][head].data,
                     op_.out.as<float>()[t][head].data}
              .run();
        }
      });
    }
  }

  int64_t heads_in_all() const { return count_ * streams_ * shape_.heads; }

 private:
  int64_t slot_of(int64_t layer, int64_t stream) const { return 1 + layer * streams_ + stream; }

  template <int Rank>
  View<float, Rank> filled(const std::array<int64_t, Rank>& sizes, float spread, float mean = 0) {
    const int64_t count = Extents<Rank>::dense(sizes).elements();
    auto* values = reinterpret_cast<float*>(
        memory_.emplace_back(device_->allocate(count * size_of(DType::kF32))).get());
    std::generate_n(values, count,
                    [&] { return spread == 0 ? mean : mean + spread * random_.normal(); });
    return {values, sizes};
  }

  DeltaWorkload shape_;
  int64_t streams_;
  int64_t count_;
  std::unique_ptr<Device> device_;
  cpu::ThreadPool pool_;
  conformance::Random random_{1};
  std::vector<Buffer> memory_;
  DeltaRule op_;
  View<float, 3> decays_;
  int64_t length_ = kStateBlock;
};

// A trial of decode is a block of steps, since they differ in cost.
void compare(const DeltaWorkload& shape, int64_t streams, int64_t tokens, int threads) {
  const int64_t layer_bytes = streams * shape.heads * kStateFloats * size_of(DType::kF32);
  Layers layers(shape, streams, tokens == 1 ? ceil_div(kAllStateBytes, layer_bytes) : 1, threads);
  const int64_t calls = tokens == 1 ? kStateBlock : 1;
  const auto microseconds = [&](void (Layers::*run)(int64_t)) {
    const double seconds = seconds_of([&] {
      for (int64_t call = 0; call < calls; ++call) (layers.*run)(tokens);
    });
    return 1e6 * seconds / static_cast<double>(calls * tokens * layers.heads_in_all());
  };
  std::vector<double> blocks;
  std::vector<double> steps;
  std::vector<double> ratios;
  for (int64_t pair = 0; pair < kPairs; ++pair) {
    blocks.push_back(microseconds(&Layers::run_blocks));
    steps.push_back(microseconds(&Layers::run_steps));
    ratios.push_back(blocks.back() / steps.back());
  }
  fmt::print("{:>5} {:>6} {:>7} {:>6} {:8.2f} {:8.2f} {:6.2f} ({:.2f} to {:.2f})\n", shape.heads,
             shape.decays(), streams, tokens, median(blocks), median(steps), median(ratios),
             std::ranges::min(ratios), std::ranges::max(ratios));
}

}  // namespace
}  // namespace shoal::bench

int main(int argc, char** argv) {
  using namespace shoal;
  using bench::kHeadWidth;
  const int threads = argc > 1 ? static_cast<int>(std::strtol(argv[1], nullptr, 10)) : 2;
  fmt::print("Microseconds for one token of one head, on {} threads\n", threads);
  fmt::print("heads decays streams tokens   blocks    steps  ratio\n");
  // Qwen3.5-35B's heads, and GLM-5.3-Flash's.
  for (const DeltaWorkload& shape : {DeltaWorkload{32, 16, kHeadWidth, kHeadWidth},
                                     {64, 64, kHeadWidth, kHeadWidth, kLeastLogDecay}}) {
    bench::compare(shape, 1, 1, threads);
    bench::compare(shape, 16, 1, threads);
    bench::compare(shape, 1, bench::kPrompt, threads);
  }
}
