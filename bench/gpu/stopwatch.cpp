#include "bench/gpu/stopwatch.h"

#include <fmt/format.h>

#include "bench/gpu/arrays.h"
#include "bench/gpu/method.h"
#include "compute/cuda/cuda_module.h"

namespace shoal::bench {
namespace {

GraphQueue queue_of(Device& device) {
  return {[&device](const Call& calls) { return device.capture(calls); },
          [&device] { wait_for(device); }};
}

}  // namespace

Stopwatch::Stopwatch(GpuOptions options) : options_(std::move(options)) {
  const std::unique_ptr<Device> device = open_cuda_device(options_.module, 0);
  Arrays arrays(*device);
  const int64_t bytes = options_.size(kGiB, kKiB);
  const auto from = arrays.random<1>(DType::kFp8, {bytes});
  const auto to = arrays.zeros<1>(DType::kFp8, {bytes});
  const double seconds =
      median(sample(queue_of(*device), [&] { device->upload(to.data, from.data, bytes); }));
  copy_bytes_per_second_ = 2 * static_cast<double>(bytes) / seconds;
  if (options_.rehearse) return;
  fmt::print("{}; a copy reads and writes {:.0f} GB/s\n{:<56}{:>10}{:>8}{:>8}{:>9}{:>8}{:>8}\n",
             device->description(), copy_bytes_per_second_ / 1e9, "", "us", "spread", "GB/s",
             "of copy", "TFLOPS", "ratio");
}

int64_t Stopwatch::cold_copies(int64_t bytes) const {
  return options_.size(copies_to_stay_cold(bytes), 1);
}

std::vector<double> Stopwatch::time(Device& device, int64_t copies,
                                    const std::function<void(int64_t)>& call, int samples) const {
  const GraphQueue queue = queue_of(device);
  if (!options_.rehearse) return sample_in_graph(queue, copies, call, samples);
  const Call first = [&] { call(0); };
  first();
  return {mean_seconds(queue, queue.capture(first))};
}

void Stopwatch::print(const Line& line, std::string_view ending) const {
  if (options_.rehearse) return fmt::print("rehearsed {}\n", line.name);
  const auto [least, most] = std::ranges::minmax(line.seconds);
  const double middle = median(line.seconds);
  const double bytes = static_cast<double>(line.cost.bytes) / middle;
  const double flops = static_cast<double>(line.cost.flops) / middle;
  fmt::print("{:<56}{:10.1f}{:7.1f}%{:8.0f}{:8.0f}%{:>8}{}\n", line.name, 1e6 * middle,
             100 * (most - least) / middle, bytes / 1e9, 100 * bytes / copy_bytes_per_second_,
             line.cost.flops == 0 ? "" : fmt::format("{:.0f}", flops / 1e12), ending);
}

}  // namespace shoal::bench
