#include "runtime/check/rates.h"

#include <chrono>

#include "base/units.h"
#include "runtime/check/device_rows.h"

namespace shoal::check {
namespace {

// Sizes grow until a call takes this long, so a slow device is not held for minutes.
constexpr double kLongCallSeconds = 0.05;
constexpr int64_t kCallsTimed = 4;

// The mean of some calls that are queued back to back.
double seconds_of(Device& device, const std::function<void()>& call, int64_t calls = kCallsTimed) {
  wait_for(device);
  const auto start = std::chrono::steady_clock::now();
  for (int64_t i = 0; i < calls; ++i) call();
  wait_for(device);
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  return took.count() / static_cast<double>(calls);
}

double gemm_seconds(std::unique_ptr<Device> device, int64_t rows, const MatrixShape& shape) {
  Workload workload = conformance::workload_of(rows);
  workload.matrices = {shape};
  device->reserve(workload);
  conformance::Random random(1);
  const auto matrix =
      conformance::HostMatrix::overlapping(random, shape.rows(), shape.columns, shape.format);
  const auto weight = device->pack(shape, [&](int64_t) { return matrix.source(); });
  DeviceArrays arrays(*device);
  const Linear op{arrays.repeated(rows, shape.columns, random.normals(7 * shape.columns)),
                  weight.get(),
                  {},
                  arrays.rows(rows, shape.rows())};
  const auto run = [&] { device->ops().run(op); };
  const double first = seconds_of(*device, run, 1);
  if (first > 4 * kLongCallSeconds) return first;
  return std::min({seconds_of(*device, run), seconds_of(*device, run), seconds_of(*device, run)});
}

Finding bandwidth(const conformance::OpenDevice& open) {
  constexpr int64_t kColumns = 4096;
  for (int64_t rows = 128;; rows *= 4) {
    const int64_t bytes = rows * kColumns * int64_t{sizeof(BF16)};
    const double seconds = gemm_seconds(open(), 1, {{rows}, kColumns});
    if (seconds < kLongCallSeconds && bytes < kGiB) continue;
    const double rate = static_cast<double>(bytes) / seconds;
    return {
        .subject = "memory bandwidth",
        .text = fmt::format("{:.4g} GB/s, reading {} of weights", rate / 1e9, format_bytes(bytes)),
        .rate = rate};
  }
}

Finding gemm_rate(const conformance::OpenDevice& open, WeightFormat format) {
  for (int64_t size = 256;; size *= 2) {
    const double seconds = gemm_seconds(open(), size, {{size}, size, format});
    if (seconds < kLongCallSeconds && size < 8192) continue;
    const double rate = 2 * static_cast<double>(size * size * size) / seconds;
    return {.subject = fmt::format("{} GEMM", format_name(format)),
            .text = fmt::format("{:.4g} TFLOP/s at {} rows, columns and terms", rate / 1e12, size),
            .rate = rate};
  }
}

}  // namespace

Findings measure_device(const conformance::OpenDevice& open) {
  return {bandwidth(open), gemm_rate(open, WeightFormat::kBF16),
          gemm_rate(open, WeightFormat::kBlockFp8)};
}

std::vector<double> measure_links(Device& device, Fabric& fabric, int64_t rank, int64_t ranks) {
  const int64_t bytes = (device.is_host() ? 4 : 32) * kMiB;
  const Buffer from = device.allocate(bytes);
  const Buffer to = device.allocate(bytes);
  const std::vector<Parcel> one_byte_each = equal_parcels(ranks, 1);
  std::vector<double> rates(ranks);
  for (int64_t shift = 1; shift < ranks; ++shift) {
    const int64_t sender = (rank + ranks - shift) % ranks;
    std::vector<Parcel> sent(ranks);
    std::vector<Parcel> received(ranks);
    sent[(rank + shift) % ranks].bytes = received[sender].bytes = bytes;
    for (int run = 0; run < 3; ++run) {
      fabric.all_to_all(from.get(), one_byte_each, to.get(), one_byte_each);  // All start together.
      const double seconds =
          seconds_of(device, [&] { fabric.all_to_all(from.get(), sent, to.get(), received); });
      rates[sender] = std::max(rates[sender], static_cast<double>(bytes) / seconds);
    }
  }
  return rates;
}

}  // namespace shoal::check
