#pragma once

#include "bench/gpu/peers/product.h"
#include "bench/gpu/peers/rows.h"
#include "bench/gpu/peers/stream.h"

namespace shoal::bench {

template <class T>
T* random_array(Stream& stream, int64_t count, Spread spread = {}) {
  constexpr DType kType = std::is_same_v<T, Fp8>    ? DType::kFp8
                          : std::is_same_v<T, BF16> ? DType::kBF16
                                                    : DType::kF32;
  T* array = stream.allocate<T>(count);
  fill_randomly(stream.handle(), array, kType, count, spread);
  return array;
}

// A product's arrays, with copies of its weights to take turns over.
class ColdProduct {
 public:
  // The input is random, or else the SwiGLU of `gated`: see round_swiglu().
  ColdProduct(Stream& stream, const ProductShape& shape, int64_t copies,
              const BF16* gated = nullptr);

  Product at(int64_t copy) const;
  // Times each briefly, and keeps the fastest for multiply().
  void choose(std::vector<Way> ways);
  const std::string& setting() const { return way_.setting; }

  void round() const;
  void multiply(int64_t copy) const { way_.launch(at(copy)); }

  // check() throws unless round() and then multiply(copies - 1) have run rightly since spoil().
  void spoil() const;
  void check() const;

 private:
  int64_t scale_count() const;

  Stream& stream_;
  int64_t copies_;
  bool swiglu_;
  Product first_;
  Way way_;
};

}  // namespace shoal::bench
