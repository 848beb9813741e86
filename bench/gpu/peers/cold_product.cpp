#include "bench/gpu/peers/cold_product.h"

#include <cmath>
#include <limits>

#include "bench/gpu/peers/checks.h"

namespace shoal::bench {
namespace {

// The range of dummy weights' codes, since a GPU's power and clock depend on the bits.
constexpr float kLargestCode = 111;

std::vector<int32_t> group_layout(const ProductShape& shape) {
  if (shape.form == Form::kMasked) {
    return std::vector(shape.groups, static_cast<int32_t>(shape.rows));
  }
  std::vector<int32_t> groups(shape.all_rows());
  for (size_t i = 0; i < groups.size(); ++i) groups[i] = static_cast<int32_t>(i / shape.rows);
  return groups;
}

}  // namespace

ColdProduct::ColdProduct(Stream& stream, const ProductShape& shape, int64_t copies,
                         const BF16* gated)
    : stream_(stream), copies_(copies), swiglu_(gated != nullptr), first_{shape} {
  const int64_t rows = shape.all_rows();
  const int64_t weights = copies * shape.groups * shape.n * shape.k;
  const float largest = std::sqrt(3 / static_cast<float>(shape.k));  // For a gain of 1.
  first_.in = swiglu_ ? gated : random_array<BF16>(stream, rows * shape.k, {.uneven = shape.fp8()});
  first_.out = stream.allocate<BF16>(rows * shape.n);
  if (!shape.fp8()) {
    first_.weights =
        reinterpret_cast<std::byte*>(random_array<BF16>(stream, weights, {-largest, largest}));
    return;
  }
  first_.weights = reinterpret_cast<std::byte*>(
      random_array<Fp8>(stream, weights, {-kLargestCode, kLargestCode}));
  const float scale = largest / kLargestCode;
  first_.weight_scales =
      random_array<float>(stream, copies * scale_count(), {0.5F * scale, 1.5F * scale});
  RoundedInput& rounded = first_.rounded;
  rounded = {stream.allocate<Fp8>(rows * shape.k), nullptr, rows, shape.k, shape.slab_rows()};
  rounded.scales = stream.allocate<float>(rounded.scale_rows() * rounded.scale_stride());
  if (shape.form != Form::kFp8) first_.layout = stream.upload(group_layout(shape));
}

// Of one copy, with padding so that each starts as aligned as an allocation.
int64_t ColdProduct::scale_count() const {
  return round_up(first_.shape.weight_bytes() / (kFp8Block * kFp8Block), 64);
}

Product ColdProduct::at(int64_t copy) const {
  Product op = first_;
  op.weights += copy * op.shape.weight_bytes();
  if (op.shape.fp8()) op.weight_scales += copy * scale_count();
  return op;
}

void ColdProduct::choose(std::vector<Way> ways) {
  round();
  way_ = ways.front();
  if (ways.size() == 1) {
    multiply(0);  // The next product may read the output.
    return;
  }
  double best = std::numeric_limits<double>::infinity();
  for (Way& way : ways) {
    const double seconds = stream_.time(copies_, [&](int64_t copy) { way.launch(at(copy)); }, 1)[0];
    if (seconds >= best) continue;
    best = seconds;
    way_ = std::move(way);
  }
}

void ColdProduct::round() const {
  if (!first_.shape.fp8()) return;
  (swiglu_ ? round_swiglu : round_rows)(stream_.handle(), first_.in, first_.rounded);
}

void ColdProduct::spoil() const {
  const ProductShape& shape = first_.shape;
  stream_.spoil(first_.out, 2 * shape.all_rows() * shape.n);
  if (shape.fp8()) stream_.spoil(first_.rounded.codes, shape.all_rows() * shape.k);
}

void ColdProduct::check() const {
  if (first_.shape.fp8()) check_rounding(stream_, first_.in, first_.rounded, swiglu_);
  check_product(stream_, at(copies_ - 1));
}

}  // namespace shoal::bench
