#pragma once

#include <span>

#include "compute/ops/device.h"
#include "compute/ops/fp8_cache.h"
#include "model/checkpoint/tensor_source.h"

namespace shoal::bench {

// Makes and owns a benchmark's inputs on a device. They are random, since zeros run faster.
class Arrays {
 public:
  explicit Arrays(Device& device) : device_(device) {}

  template <int Rank>
  Activations<Rank> zeros(DType type, const std::array<int64_t, Rank>& shape) {
    const auto extents = Extents<Rank>::dense(shape);
    return {memory_.emplace_back(device_.allocate(extents.elements() * size_of(type))).get(), type,
            extents};
  }

  // Spread evenly from -1 to 1.
  template <int Rank>
  Activations<Rank> random(DType type, const std::array<int64_t, Rank>& shape) {
    const Activations<Rank> array = zeros<Rank>(type, shape);
    fill_randomly(array.data, type, array.elements());
    return array;
  }

  View<float, 2> floats(int64_t rows, int64_t width) {
    return random<2>(DType::kF32, {rows, width}).as<float>();
  }

  template <class T>
  View<T, 1> list(const std::vector<T>& values) {
    const auto bytes = std::as_bytes(std::span(values));
    std::byte* array = memory_.emplace_back(device_.allocate(std::ssize(bytes))).get();
    repeat(bytes, array, std::ssize(bytes));
    return {reinterpret_cast<T*>(array), std::array<int64_t, 1>{std::ssize(values)}};
  }

  KvLayer cache(const Fp8Entry& layout, int64_t pages, int64_t page_size, bool fp8);

  const Matrix* weights(const MatrixShape& shape);
  const Ffns* weights(const FfnShape& shape);
  const MlaUp* weights(const MlaUpShape& shape);

  // Throws unless the last values of a dense BF16 result are finite and not all zero.
  template <int Rank>
  void require_result(const Activations<Rank>& result) {
    require_values(result.data + 2 * (result.elements() - result.shape.back()),
                   result.shape.back());
  }

 private:
  void repeat(std::span<const std::byte> pattern, std::byte* to, int64_t bytes);
  void fill_randomly(std::byte* to, DType type, int64_t count);
  void require_values(const std::byte* values, int64_t count);
  MatrixSource source(int64_t rows, int64_t columns, WeightFormat format);

  Device& device_;
  std::unique_ptr<TensorSource> source_ = dummy_source();
  std::vector<Buffer> memory_;
  std::vector<std::shared_ptr<const void>> weights_;
  uint64_t draws_ = 0;
};

}  // namespace shoal::bench
