#pragma once

#include <cstring>
#include <deque>
#include <span>
#include <utility>

#include "compute/conformance/random_data.h"
#include "compute/conformance/tolerance.h"
#include "compute/ops/device.h"

namespace shoal::conformance {

template <int Rank>
using Shape = std::array<int64_t, Rank>;

enum class Strides { kGaps, kDense };

// A small workload with no weights, for a case to add to.
Workload workload_of(int64_t tokens);
Precision precision_of(const Device& device);

// Drives a Device through its interface alone. Whatever an array does not hold is poison, which
// is NaN as a number and far out of range as an index: its gaps, its margins, and all of it if no
// values are given. Reading an array throws an Error if its gaps or margins were written to.
class Rig {
 public:
  // Inputs are rounded to `precision`, so that every device gets the same numbers.
  Rig(std::unique_ptr<Device> device, const Workload& workload, const Precision& precision);

  Device& device() { return *device_; }
  const Precision& precision() const { return precision_; }
  bool is_reference() const { return device_->sizing().cache_type() == DType::kF32; }

  template <int Rank>
  Activations<Rank> activations(const Shape<Rank>& shape, std::span<const float> values = {},
                                Strides strides = Strides::kGaps) {
    return place<Rank>(shape, values, strides, device_->sizing().activation_type(),
                       precision_.activation);
  }

  template <int Rank>
  View<float, Rank> floats(const Shape<Rank>& shape, std::span<const float> values = {},
                           Strides strides = Strides::kGaps) {
    return place<Rank>(shape, values, strides, DType::kF32, DType::kF32).template as<float>();
  }

  KvLayer cache(const Shape<3>& shape, std::span<const float> values = {}) {
    return place<3>(shape, values, Strides::kDense, device_->sizing().cache_type(),
                    precision_.cache);
  }

  template <int Rank>
  Activations<Rank> typed(DType type, const Shape<Rank>& shape,
                          std::span<const float> values = {}) {
    return place<Rank>(shape, values, Strides::kDense, type, type);
  }

  template <class T>
  std::vector<T> fetch(const View<T, 1>& array) {
    std::vector<T> values(array.shape[0]);
    device_->download(values.data(), array.data, std::ssize(values) * int64_t{sizeof(T)});
    wait_for(*device_);
    return values;
  }

  template <class T>
  View<T, 1> list(const std::vector<T>& values) {
    const auto bytes = std::as_bytes(std::span(values));
    return {reinterpret_cast<T*>(upload({bytes.begin(), bytes.end()})),
            Shape<1>{std::ssize(values)}};
  }

  template <int Rank>
  View<int32_t, Rank> integers(const Shape<Rank>& shape) {
    const int64_t bytes = Extents<Rank>::dense(shape).elements() * 4;
    return {reinterpret_cast<int32_t*>(upload(poison(bytes))), shape};
  }

  // A copy that ops can read. Like weights, it is not refilled in a replay.
  const std::byte* in_host_memory(std::span<const std::byte> bytes);

  const Matrix* pack(const MatrixShape& shape, std::span<const HostMatrix> parts);
  const Matrix* random_weights(const MatrixShape& shape, Random& random);
  const Ffns* random_weights(const FfnShape& shape, Random& random);
  const MlaUp* random_weights(const MlaUpShape& shape, Random& random);

  template <class Op>
  void run(const Op& op) {
    launch([&ops = device_->ops(), op] { ops.run(op); });
  }

  // Frees every array and weight.
  void clear() {
    allocations_.clear();
    weights_.clear();
  }

  // From now on each op is also captured.
  void start_capture() { mode_ = Mode::kCapture; }
  // The same calls will follow again. They refill the same arrays and replay the captured graphs.
  void start_replay() { mode_ = Mode::kReplay; }

  template <int Rank>
  Result read(std::string name, const Activations<Rank>& array, double variance = 0) {
    return {std::move(name), gather(array.data, array.type, rows_of(array)), array.shape.back(),
            array.type, variance};
  }

  template <int Rank>
  Result read(std::string name, const View<float, Rank>& array, double variance = 0) {
    return read(std::move(name), Activations<Rank>(array), variance);
  }

  template <int Rank>
  Result read(std::string name, const View<int32_t, Rank>& array) {
    Result result =
        read(std::move(name), View<float, Rank>(reinterpret_cast<float*>(array.data), array));
    for (float& value : result.values) value = static_cast<float>(std::bit_cast<int32_t>(value));
    return result;
  }

 private:
  enum class Mode { kRun, kCapture, kReplay };

  // Where an array's rows start, in elements.
  struct Rows {
    std::vector<int64_t> starts;
    int64_t width;
  };

  struct Allocation {
    Buffer memory;
    int64_t bytes;
  };

  // Keeps what aligned rows need, so the gap is a multiple of 16 bytes in every format.
  static constexpr int64_t kGap = 8;

  template <int Rank>
  static Rows rows_of(const Extents<Rank>& extents) {
    Rows rows{{0}, extents.shape.back()};
    for (int axis = 0; axis + 1 < Rank; ++axis) {
      for (const int64_t start : std::exchange(rows.starts, {})) {
        for (int64_t i = 0; i < extents.shape[axis]; ++i) {
          rows.starts.push_back(start + i * extents.stride[axis]);
        }
      }
    }
    return rows;
  }

  template <int Rank>
  Activations<Rank> place(const Shape<Rank>& shape, std::span<const float> values, Strides strides,
                          DType type, DType rounded_to) {
    Extents<Rank> extents = Extents<Rank>::dense(shape);
    for (int axis = Rank - 2; axis >= 0 && strides == Strides::kGaps; --axis) {
      extents.stride[axis] = extents.stride[axis + 1] * shape[axis + 1] + kGap;
    }
    return {scatter(values, type, rounded_to, rows_of(extents)), type, extents};
  }

  static std::vector<std::byte> poison(int64_t bytes);
  std::byte* upload(const std::vector<std::byte>& bytes);
  std::byte* scatter(std::span<const float> values, DType type, DType rounded_to, const Rows& rows);
  std::vector<float> gather(const std::byte* array, DType type, const Rows& rows);
  void launch(const std::function<void()>& call);

  std::unique_ptr<Device> device_;
  Precision precision_;
  Mode mode_ = Mode::kRun;
  std::deque<Allocation> allocations_;  // In a replay the front is reused and moves to the back.
  std::vector<std::shared_ptr<const void>> weights_;
  std::deque<std::function<void()>> graphs_;
};

}  // namespace shoal::conformance
