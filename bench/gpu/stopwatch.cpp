#include "bench/gpu/stopwatch.h"

#include <fmt/format.h>

#include <cstdio>

#include "base/arithmetic.h"
#include "bench/gpu/arrays.h"
#include "bench/timing.h"
#include "compute/cuda/cuda_module.h"

namespace shoal::bench {
namespace {

constexpr int64_t kColdBytes = 256 * kMiB;  // Four times the largest L2.
constexpr int64_t kLeastGraphCalls = 8;
constexpr double kSampleSeconds = 0.03;
constexpr int kSamples = 5;

}  // namespace

Stopwatch::Stopwatch(GpuOptions options) : options_(std::move(options)) {
  const std::unique_ptr<Device> device = open_cuda_device(options_.module, 0);
  Arrays arrays(*device);
  const int64_t bytes = options_.size(kGiB, kKiB);
  const auto from = arrays.random<1>(DType::kFp8, {bytes});
  const auto to = arrays.zeros<1>(DType::kFp8, {bytes});
  const double seconds =
      median(sample(*device, [&] { device->upload(to.data, from.data, bytes); }));
  copy_bytes_per_second_ = 2 * static_cast<double>(bytes) / seconds;
  if (options_.rehearse) return;
  fmt::print("{}; a copy reads and writes {:.0f} GB/s\n{:<56}{:>10}{:>8}{:>8}{:>9}{:>8}\n",
             device->description(), copy_bytes_per_second_ / 1e9, "", "us", "spread", "GB/s",
             "of copy", "TFLOPS");
}

int64_t Stopwatch::cold_copies(int64_t bytes) const {
  return options_.size(ceil_div(kColdBytes, bytes), 1);
}

std::vector<double> Stopwatch::sample(Device& device, const std::function<void()>& call) const {
  const auto mean_of = [&](int64_t calls) {
    const double seconds = seconds_of([&] {
      for (int64_t i = 0; i < calls; ++i) call();
      wait_for(device);
    });
    return seconds / static_cast<double>(calls);
  };
  const double warm_up = mean_of(1);
  if (options_.rehearse) return {warm_up};
  const auto calls = static_cast<int64_t>(kSampleSeconds / mean_of(1)) + 1;
  std::vector<double> samples(kSamples);
  for (double& seconds : samples) seconds = mean_of(calls);
  return samples;
}

std::vector<double> Stopwatch::time(Device& device, int64_t copies,
                                    const std::function<void(int64_t)>& call) const {
  const int64_t calls = options_.size(round_up(kLeastGraphCalls, copies), 1);
  const auto all = [&] {
    for (int64_t i = 0; i < calls; ++i) call(i % copies);
  };
  all();
  std::vector<double> samples = sample(device, device.capture(all));
  for (double& seconds : samples) seconds /= static_cast<double>(calls);
  return samples;
}

void Stopwatch::print(std::string_view name, const Cost& cost, std::vector<double> seconds) const {
  if (options_.rehearse) return fmt::print("rehearsed {}\n", name);
  const auto [least, most] = std::ranges::minmax(seconds);
  const double middle = median(std::move(seconds));
  const double bytes = static_cast<double>(cost.bytes) / middle;
  const double flops = static_cast<double>(cost.flops) / middle;
  fmt::print("{:<56}{:10.1f}{:7.1f}%{:8.0f}{:8.0f}%{:>8}\n", name, 1e6 * middle,
             100 * (most - least) / middle, bytes / 1e9, 100 * bytes / copy_bytes_per_second_,
             cost.flops == 0 ? "" : fmt::format("{:.0f}", flops / 1e12));
  std::fflush(stdout);
}

}  // namespace shoal::bench
