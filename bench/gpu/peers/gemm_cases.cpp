#include <fmt/format.h>

#include "bench/gpu/peers/cases.h"
#include "bench/gpu/peers/cold_product.h"
#include "bench/gpu/peers/cublas.h"
#include "bench/gpu/peers/deep_gemm.h"

namespace shoal::bench {
namespace {

using WayFinder = std::function<std::vector<Way>(Stream&, const Product&)>;

std::vector<PeerTime> time_dense(const DenseCase& work, const WayFinder& find_ways) {
  const ProductShape shape{work.fp8 ? Form::kFp8 : Form::kBf16, 1, work.rows, work.n, work.k};
  const int64_t copies = copies_to_stay_cold(shape.weight_bytes());
  Stream stream;
  ColdProduct product(stream, shape, copies);
  product.choose(find_ways(stream, product.at(0)));
  product.spoil();
  std::vector<PeerTime> times;
  times.push_back({"", product.setting(), stream.time(copies, [&](int64_t copy) {
                     product.round();
                     product.multiply(copy);
                   })});
  product.check();
  if (!work.fp8) return times;
  times.push_back(
      {"GEMM alone", "", stream.time(copies, [&](int64_t copy) { product.multiply(copy); })});
  product.check();
  return times;
}

}  // namespace

std::vector<PeerTime> time_deep_gemm(const DenseCase& work) {
  return time_dense(work, [](Stream& stream, const Product& example) {
    return deep::ways(stream.handle(), example.shape);
  });
}

std::vector<PeerTime> time_cublas(const DenseCase& work) {
  DenseCase padded = work;
  if (work.fp8) padded.rows = round_up(work.rows, kCublasFp8Rows);
  std::vector<PeerTime> times = time_dense(padded, cublas_ways);
  if (padded.rows != work.rows) times[0].setting += fmt::format(", on {} rows", padded.rows);
  return times;
}

std::vector<PeerTime> time_deep_gemm(const GroupedCase& work, Form form) {
  const ProductShape up_shape{form, work.groups, work.rows, 2 * work.width, work.hidden};
  const ProductShape down_shape{form, work.groups, work.rows, work.hidden, work.width};
  const int64_t copies = copies_to_stay_cold(up_shape.weight_bytes() + down_shape.weight_bytes());
  Stream stream;
  ColdProduct up(stream, up_shape, copies);
  ColdProduct down(stream, down_shape, copies, up.at(0).out);
  up.choose(deep::ways(stream.handle(), up_shape));
  down.choose(deep::ways(stream.handle(), down_shape));
  up.spoil();
  down.spoil();
  const auto whole = stream.time(copies, [&](int64_t copy) {
    up.round();
    up.multiply(copy);
    down.round();
    down.multiply(copy);
  });
  up.check();
  down.check();
  const auto alone = stream.time(copies, [&](int64_t copy) {
    up.multiply(copy);
    down.multiply(copy);
  });
  up.check();
  down.check();
  return {{"", fmt::format("{}, then {}", up.setting(), down.setting()), whole},
          {"GEMMs alone", "", alone}};
}

}  // namespace shoal::bench
